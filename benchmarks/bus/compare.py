"""The bus beside TransferQueue and a bare ZeroMQ hop, in trajectories a second.

Each figure is the median of its rounds. Then comes the cost of a ledger decision. The last line of
output is one JSON object.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

from benchmarks.bus import hop, roles
from benchmarks.bus.decisions import decision_costs
from benchmarks.bus.workload import GROUP_SIZE, STEP_SIZE
from benchmarks.report import parser_of, report
from tailrace.cluster.launch import spawn
from tailrace.dataflow.service import run_coordinator

SHORT, LONG, SEGMENT, MANY = 1024, 16_384, 64, 64
NAMES = {
    "tailrace": "Tailrace, one segment",
    "tailrace_segments": f"Tailrace, segments of {SEGMENT}",
    "tailrace_64_producers": f"Tailrace, {MANY} producers",
    "tailrace_64_producers_segments": "Tailrace, both",
    "bare_hop": "one bare ZeroMQ hop",
    "transferqueue_in_turn": "TransferQueue, groups in turn",
    "transferqueue": f"TransferQueue, {MANY} groups at once",
    "transferqueue_step_puts": "TransferQueue, whole steps",
}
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
    """Gives a function that measures it."""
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


def peer_cases(peer, tokens):
    return {
        "transferqueue_in_turn": partial(peer, tokens, GROUP_SIZE, 1),
        "transferqueue": partial(peer, tokens, GROUP_SIZE, MANY),
        "transferqueue_step_puts": partial(peer, tokens, STEP_SIZE, MANY),
    }


def own_cases(tokens):
    return {
        "tailrace": partial(through_tailrace, tokens, tokens, 1),
        "tailrace_segments": partial(through_tailrace, tokens, SEGMENT, 1),
        "tailrace_64_producers": partial(through_tailrace, tokens, tokens, MANY),
        "tailrace_64_producers_segments": partial(through_tailrace, tokens, SEGMENT, MANY),
        "bare_hop": partial(through_one_hop, tokens),
    }


def rates_of(cases_of, rounds, seconds):
    """By length and case. The cases take turns, so that a slow moment costs each one round."""
    runs = {tokens: defaultdict(list) for tokens in (SHORT, LONG)}
    for _, tokens in product(range(rounds), runs):
        for key, measure in cases_of(tokens).items():
            runs[tokens][key].append(rate := measure(seconds))
            print(f"{tokens:,} tokens, {NAMES[key]}: {rate:,.0f} a second", flush=True)
    return {n: {key: round(median(each)) for key, each in run.items()} for n, run in runs.items()}


def result_of(rates, costs):
    """`ratio` is for default segments, against the faster way of putting groups into the peer."""
    short = rates[SHORT]
    ours = short["tailrace_segments"]
    theirs = max(short["transferqueue"], short["transferqueue_in_turn"])
    return {
        "ratio": round(ours / theirs, 1),
        "ratio_in_turn": round(ours / short["transferqueue_in_turn"], 1),
        "ratio_step_puts": round(ours / short["transferqueue_step_puts"], 1),
        "ratio_one_segment": round(short["tailrace"] / theirs, 1),
        "tokens_per_s": ours * SHORT,
        "tokens_per_s_one_segment": short["tailrace"] * SHORT,
        "trajectories_per_s": rates,
        "decision_growth": round(max(each[100_000] / each[1_000] for each in costs.values()), 2),
        "decision_us": costs,
    }


def panels_of(rates, costs):
    panels = {
        f"{tokens:,} tokens: trajectories/s": {NAMES[key]: rate for key, rate in each.items()}
        for tokens, each in rates.items()
    }
    panels["Ledger decision: µs"] = {
        f"Tailrace, {rule}, {groups:,} groups": cost
        for rule, each in costs.items()
        for groups, cost in each.items()
    }
    return panels


def main():
    parser = parser_of(__doc__)
    parser.add_argument("--peer-python", required=True, help="an interpreter with TransferQueue")
    parser.add_argument("--seconds", type=float, default=1.5, help="of each measurement")
    parser.add_argument("--rounds", type=int, default=3, help="measurements of each case")
    args = parser.parse_args()
    if "GLIBC_TUNABLES" not in os.environ:
        # Roles run with the launcher's setting of the allocator. Every side gets it.
        tunables = {"GLIBC_TUNABLES": spawn.ENVIRONMENT["GLIBC_TUNABLES"]}
        os.execve(sys.executable, sys.orig_argv, os.environ | tunables)
    ours = rates_of(own_cases, args.rounds, args.seconds)
    # Only now, since even an idle Ray cluster takes a share of the cores.
    with transfer_queue(args.peer_python) as peer:
        theirs = rates_of(partial(peer_cases, peer), args.rounds, args.seconds)
    rates = {tokens: ours[tokens] | theirs[tokens] for tokens in ours}
    costs = decision_costs()
    report(result_of(rates, costs), args.plot, panels_of(rates, costs))


if __name__ == "__main__":
    main()
