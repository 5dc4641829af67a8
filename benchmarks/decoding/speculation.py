"""Generating GSM8K answers with `engine.speculate` at "auto" and at false.

A step is 4 prompts with 8 answers each, all new to the engine. Both sides draw the same tokens, and
take turns pass by pass, so that the machine's noise meets both alike. The last line of output is
one JSON object.
"""

import bisect
import json
import os
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
from transformers import AutoTokenizer

from benchmarks import parts
from benchmarks.commands import apart, as_a_role
from benchmarks.report import parser_of, report
from tailrace.core.records import Sampling
from tailrace.engines.builtin.runner import Runner
from tailrace.engines.protocol import Request
from tailrace.models.hub import find_weights

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUPS, GROUP_SIZE = 4, 8
FULL = 0.75
"""A batch counts as full while this share of its sequences runs."""


class Side:
    """An engine's scheduler and runner, with the seconds and the tokens after each pass."""

    def __init__(self, plan, folder):
        self.runner = Runner(parts.spec_of(plan, folder))
        self.scheduler = self.runner.scheduler()

    def begin(self, requests):
        self.seconds, self.tokens, self.running = [0.0], [0], [len(requests)]
        self.answers = defaultdict(list)
        for number, request in requests.items():
            self.scheduler.submit(number, request)

    def one_pass(self):
        began = time.perf_counter()
        events = self.scheduler.advance(step := self.scheduler.schedule(), self.runner.run(step))
        self.seconds.append(self.seconds[-1] + time.perf_counter() - began)
        self.tokens.append(self.tokens[-1] + len(events))
        self.running.append(self.scheduler.running)
        for event in events:
            self.answers[event.request].append(event.token)

    def between(self, first, last):
        """The seconds from so many tokens until so many."""
        first, last = (self.seconds[bisect.bisect_left(self.tokens, n)] for n in (first, last))
        return last - first


def compare(plans, prompts, temperature, new_tokens):
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    with tempfile.TemporaryDirectory() as folder:
        plain, auto = sides = [Side(plan, folder) for plan in plans]
    seconds, lengths, same = defaultdict(lambda: [0.0, 0.0]), [], 0
    passes = [0, 0]
    for first in range(0, len(prompts) * GROUP_SIZE, GROUPS * GROUP_SIZE):
        requests = {
            n: Request(prompts[n // GROUP_SIZE], new_tokens, Sampling(temperature), n)
            for n in range(first, first + GROUPS * GROUP_SIZE)
        }
        for side in sides:
            side.begin(requests)
        while busy := [side for side in sides if not side.scheduler.idle]:
            min(busy, key=lambda side: side.tokens[-1]).one_pass()
        counts = plain.tokens
        full = sum(running >= FULL * len(requests) for running in plain.running)
        stretches = {
            "last_quarter": (counts[bisect.bisect(plain.seconds, 0.75 * plain.seconds[-1])], None),
            "full_batches": (counts[1], counts[full]),
            "whole_step": (0, None),
        }
        for name, (start, stop) in stretches.items():
            for n, side in enumerate(sides):
                seconds[name][n] += side.between(start, stop or side.tokens[-1])
        for n, side in enumerate(sides):
            passes[n] += sum(each > stretches["last_quarter"][0] for each in side.tokens)
        lengths += map(len, plain.answers.values())
        same += sum(plain.answers[n] == auto.answers[n] for n in requests)
    return {name: round(before / after, 2) for name, (before, after) in seconds.items()} | {
        "fewer_passes_in_last_quarter": round(passes[0] / passes[1], 2),
        "tokens": sum(lengths),
        "share_at_the_limit": round(lengths.count(new_tokens) / len(lengths), 2),
        "drafted": auto.scheduler.drafted_tokens,
        "accepted": auto.scheduler.accepted_draft_tokens,
        "share_of_same_answers": round(same / len(lengths), 2),
    }


def main():
    parser = parser_of(__doc__)
    parser.add_argument("data", type=Path, help="the folder of GSM8K's train.jsonl")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--temperatures", type=float, nargs="+", default=[1.0, 0.6])
    parser.add_argument("--new-tokens", type=int, default=1024)
    args = parser.parse_args()
    if not (source := args.data / "train.jsonl").is_file():
        parser.error(f"there is no {source}; give DATA=DIR")
    lines = map(json.loads, source.read_text().splitlines()[: GROUPS * args.steps])
    chats = [[{"role": "user", "content": each["question"]}] for each in lines]
    model = str(find_weights(MODEL))
    prompts = AutoTokenizer.from_pretrained(model).apply_chat_template(
        chats, add_generation_prompt=True, return_dict=False
    )
    recipe = {
        "model": {"name": model, "device": "cpu"},
        "data": {"train": "arithmetic"},
        "reward": {"fn": "exact"},
        "rollout": {"max_new_tokens": args.new_tokens},
    }
    plans = [parts.plan_of(recipe, engine__speculate=each) for each in (False, "auto")]
    with as_a_role():
        found = {t: apart(compare, plans, prompts, t, args.new_tokens) for t in args.temperatures}
    first = found[args.temperatures[0]]
    panels = {
        f"Speed with drafts, at temperature {temperature:g}": {
            f"Tailrace, {name.replace('_', ' ')}": each[name]
            for name in ("full_batches", "last_quarter", "whole_step")
        }
        for temperature, each in found.items()
    }
    result = {"ratio": first["last_quarter"], "full_batches": first["full_batches"]}
    report(result | {"by_temperature": found}, args.plot, panels)


if __name__ == "__main__":
    main()
