"""The memory estimate beside a fake-tensor trace of the real step, for the Qwen3 family.

It needs no GPU and no weights. `ratio` is the estimate over the trace, in the case where that is
furthest from 1. The last line of output is one JSON object.
"""

import itertools
import multiprocessing
import time
from typing import NamedTuple

import torch

from benchmarks.memory.shapes import QWEN3, config_of
from benchmarks.memory.trace import plan_of, trace_reference, trace_trainer
from benchmarks.report import parser_of, report
from tailrace.core.processes import available_cores
from tailrace.models.adapter import adapter_for
from tailrace.planning.memory import estimate_memory

RANKS, TOKENS, LORA_RANKS = (1, 8, 64), (8192, 32768), (0, 16)


class Case(NamedTuple):
    model: str
    tokens: int
    role: str = "reference"
    ranks: int = 1
    lora: int = 0
    checkpointing: bool = False


def cases(models):
    for model, tokens in itertools.product(models, TOKENS):
        yield Case(model, tokens)
        for settings in itertools.product(RANKS, LORA_RANKS, (False, True)):
            yield Case(model, tokens, "trainer", *settings)


def compare(case, config=None, **overrides):
    """The traced and the estimated bytes."""
    config = config or config_of(case.model)
    train = {"ranks": case.ranks, "activation_checkpointing": case.checkpointing}
    plan = plan_of(config, case.tokens, {"train": train, "lora.rank": case.lora} | overrides)
    settings = plan.model, plan.lora, plan.recipe.train, case.tokens
    entropies = bool(plan.recipe.algorithm.entropy_coef)
    estimated = getattr(estimate_memory(adapter_for(config), *settings, entropies), case.role)
    trace = trace_trainer if case.role == "trainer" else trace_reference
    return trace(config, plan), estimated


def main():
    parser = parser_of(__doc__)
    parser.add_argument("--models", nargs="+", choices=QWEN3, default=QWEN3)
    parser.add_argument("--processes", type=int, default=available_cores())
    args, began = parser.parse_args(), time.monotonic()
    todo, ratios = list(cases(args.models)), {}
    torch.set_num_threads(1)
    row = "{:14} {:>6} {:9} {:>5} {:>4} {!s:13} {:>10} {:>9} {:>6}".format
    print(row(*Case._fields, "traced GiB", "estimated", "ratio"))
    # A process for each case, since torch's trackers and caches leave much behind.
    with multiprocessing.get_context("fork").Pool(args.processes, maxtasksperchild=1) as pool:
        for case, (traced, estimated) in zip(todo, pool.imap(compare, todo), strict=True):
            ratios[case] = estimated / traced
            sizes = (f"{each / 2**30:.2f}" for each in (traced, estimated))
            print(row(*case, *sizes, f"{ratios[case]:.3f}"), flush=True)
    furthest = max(ratios, key=lambda case: abs(ratios[case] - 1))
    result = {
        "ratio": round(ratios[furthest], 3),
        "furthest": furthest._asdict(),
        "lowest": round(min(ratios.values()), 3),
        "cases": len(ratios),
        "seconds": round(time.monotonic() - began),
    }
    highest = {m: max(r for case, r in ratios.items() if case.model == m) for m in args.models}
    report(result, args.plot, {"Estimate over trace, at most": highest})


if __name__ == "__main__":
    main()
