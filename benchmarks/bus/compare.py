"""The bus beside TransferQueue and a bare ZeroMQ hop, in trajectories a second.

The cases are taken in turn, and each figure is the median of its rounds. Then comes the cost of a
ledger decision. The last line of output is one JSON object.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.bus import hop, roles
from benchmarks.bus.decisions import decision_costs
from benchmarks.bus.workload import GROUP_SIZE, STEP_SIZE
from benchmarks.report import parser_of, report
from tailrace.cluster.launch import forks
from tailrace.dataflow.service import run_coordinator

SHORT, LONG, SEGMENT, MANY = 1024, 16_384, 64, 64
# This process opens no ZeroMQ socket, so it can be forked.
_FORK = multiprocessing.get_context("fork")


def consumed(consumer, *others):
    """Runs each in a process of its own, until the consumer returns."""
    processes = [_FORK.Process(target=each, daemon=True) for each in others]
    for process in processes:
        process.start()
    try:
        with ProcessPoolExecutor(1, _FORK) as pool:
            return pool.submit(consumer).result()
    finally:
        for process in processes:
            process.kill()
            process.join()


def through_tailrace(tokens, segment_tokens, producers, seconds):
    with tempfile.TemporaryDirectory() as folder:
        launch = roles.launch_of(folder, producers)
        return consumed(
            partial(roles.consume, launch, tokens, seconds),
            partial(run_coordinator, launch, 0),
            partial(roles.send_weights, launch),
            *(partial(roles.produce, launch, n, tokens, segment_tokens) for n in range(producers)),
        )


def through_one_hop(tokens, seconds):
    with tempfile.TemporaryDirectory() as folder:
        address = f"ipc://{folder}/hop"
        return consumed(
            partial(hop.pull, address, tokens, seconds), partial(hop.push, address, tokens)
        )


@contextmanager
def transfer_queue(python):
    """Gives a function that measures it. Its cluster idles in between."""
    command, root = (
        [Path(python).absolute(), "-m", "benchmarks.bus.peer"],
        Path(__file__).parents[2],
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, cwd=root, stderr=log, **pipes) as peer,
    ):

        def measure(*case):
            print(json.dumps(case), file=peer.stdin, flush=True)
            if not (answer := peer.stdout.readline()):
                log.seek(0)
                sys.exit(f"TransferQueue failed:\n{log.read()[-3000:]}")
            return float(answer)

        yield measure


def cases_of(peer, tokens):
    """By key, the name and the function. The peer is first, so that its start disturbs no other."""
    ours, theirs = partial(through_tailrace, tokens), partial(peer, tokens)
    return {
        "transferqueue_in_turn": ("TransferQueue, groups in turn", partial(theirs, GROUP_SIZE, 1)),
        "transferqueue": (f"TransferQueue, {MANY} at once", partial(theirs, GROUP_SIZE, MANY)),
        "transferqueue_step_puts": ("TransferQueue, whole steps", partial(theirs, STEP_SIZE, MANY)),
        "tailrace": ("Tailrace, one segment", partial(ours, tokens, 1)),
        "tailrace_segments": (f"Tailrace, segments of {SEGMENT}", partial(ours, SEGMENT, 1)),
        "tailrace_64_producers": (f"Tailrace, {MANY} producers", partial(ours, tokens, MANY)),
        "tailrace_64_producers_segments": ("Tailrace, both", partial(ours, SEGMENT, MANY)),
        "bare_hop": ("one bare ZeroMQ hop", partial(through_one_hop, tokens)),
    }


def result_of(rates, costs):
    """`ratio` is against the faster way of putting groups into TransferQueue."""
    short = rates[SHORT]
    theirs = max(short["transferqueue"], short["transferqueue_in_turn"])
    return {
        "ratio": round(short["tailrace"] / theirs, 1),
        "ratio_segments": round(short["tailrace_segments"] / theirs, 1),
        "ratio_step_puts": round(short["tailrace"] / short["transferqueue_step_puts"], 1),
        "tokens_per_s": short["tailrace"] * SHORT,
        "tokens_per_s_segments": short["tailrace_segments"] * SHORT,
        "trajectories_per_s": rates,
        "decision_growth": round(max(each[100_000] / each[1_000] for each in costs.values()), 2),
        "decision_us": costs,
    }


def main():
    parser = parser_of(__doc__)
    parser.add_argument("--peer-python", required=True, help="an interpreter with TransferQueue")
    parser.add_argument("--seconds", type=float, default=1.5, help="of each measurement")
    parser.add_argument("--rounds", type=int, default=3, help="measurements of each case")
    args = parser.parse_args()
    if "GLIBC_TUNABLES" not in os.environ:
        # Roles run with the launcher's setting of the allocator. Every side gets it.
        tunables = {"GLIBC_TUNABLES": forks._ENVIRONMENT["GLIBC_TUNABLES"]}
        os.execve(sys.executable, sys.orig_argv, os.environ | tunables)
    with transfer_queue(args.peer_python) as peer:
        cases = {tokens: cases_of(peer, tokens) for tokens in (SHORT, LONG)}
        runs = {tokens: {key: [] for key in each} for tokens, each in cases.items()}
        for _ in range(args.rounds):
            for tokens, each in cases.items():
                for key, (name, measure) in each.items():
                    runs[tokens][key].append(rate := measure(args.seconds))
                    print(f"{tokens:,} tokens, {name}: {rate:,.0f} a second", flush=True)
    rates = {n: {key: round(median(each)) for key, each in run.items()} for n, run in runs.items()}
    costs = decision_costs()
    panels = {
        f"Trajectories of {n:,} tokens a second": {
            cases[n][key][0]: rate for key, rate in each.items()
        }
        for n, each in rates.items()
    }
    panels["Microseconds a ledger decision, by groups in flight"] = {
        f"Tailrace, {rule}, {n:,}": cost for rule, each in costs.items() for n, cost in each.items()
    }
    report(result_of(rates, costs), args.plot, panels)


if __name__ == "__main__":
    main()
