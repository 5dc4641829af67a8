"""The entry point of the `tailrace` command."""

import sys
from contextlib import nullcontext

from tailrace.cluster.launch.spawn import head_start

_LOAD_A_MODEL = ("train", "check", "eval")


def main() -> None:
    """Has the fork server import torch while this process imports the command line."""
    command = next(iter(sys.argv[1:]), None)
    with head_start() if command in _LOAD_A_MODEL else nullcontext():
        from tailrace.cmd.main import main as run

        run()


if __name__ == "__main__":
    main()
