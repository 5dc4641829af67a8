"""Finding what a script has changed in its own modules since it imported them.

Another process imports those modules anew, and would miss an assignment such as
`rewards.tokenizer = tokenizer`. So a fresh Python imports them once here, and the globals that
differ from its own are sent along.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from tailrace.core import usercode
from tailrace.core.errors import InputError
from tailrace.core.objects.picklers import checksum_of

IMPORT_TIMEOUT_S = 900


def changed_globals(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """For each of these loaded modules, the globals that a fresh import would not give."""
    if not (modules := [sys.modules[each] for each in sorted(names)]):
        return {}
    fresh, changed = _fresh_checksums([each.__name__ for each in modules]), {}
    for module in (each for each in modules if each.__name__ in fresh):
        theirs, ours = fresh[module.__name__], _checksums(module).items()
        if found := {n: vars(module)[n] for n, checksum in ours if theirs.get(n) != checksum}:
            changed[module.__name__] = found
    return changed


def _checksums(module: ModuleType) -> dict[str, int]:
    """Of the globals that can be sent. The others, such as clients, are the module's to make."""
    values = list(vars(module).items())
    own = ((n, v) for n, v in values if not n.startswith("__") and not isinstance(v, ModuleType))
    return {name: found for name, value in own if (found := checksum_of(value)) is not None}


def _fresh_checksums(names: list[str]) -> dict[str, dict[str, int]]:
    """It leaves out a module that cannot be imported. Loading the objects will report that."""
    with tempfile.NamedTemporaryFile() as file, suppress(subprocess.TimeoutExpired):
        command = [sys.executable, "-P", "-m", __name__, file.name, json.dumps(sys.path), *names]
        quiet: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        subprocess.run(command, timeout=IMPORT_TIMEOUT_S, **quiet)
        found: dict[str, dict[str, int]] = json.loads(file.read() or "{}")
        return found
    return {}


def main() -> None:
    output, path, *names = sys.argv[1:]
    sys.path[:] = json.loads(path)
    for name in names:
        with suppress(InputError):
            usercode.load_value("", f"{name}:__name__")
    found = {each: _checksums(sys.modules[each]) for each in names if each in sys.modules}
    Path(output).write_text(json.dumps(found))


if __name__ == "__main__":
    main()
