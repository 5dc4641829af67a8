"""A task for quick experiments: a tiny model that has half learned to sort letters.

It is taught by example until it is sometimes right, as a pretrained model would be. The reward is
1 for the exact answer.
"""

import json
import math
import random
import string
import subprocess
import sys
import time
from statistics import fmean

import torch
from transformers import logging

from benchmarks.commands import TAILRACE
from tailrace.core.rundir import read_lines
from tailrace.engines.conformance.bench import END, PAD, load_plain, make_tokenizer, write_model

SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.05,
}
LETTERS = string.ascii_lowercase


def problem(rng, length):
    letters = rng.sample(LETTERS, length)
    return {"prompt": " ".join(letters), "answer": " ".join(sorted(letters))}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def pretrain(folder, lengths, accuracy):
    """Until an answer of the last length is sampled right with this probability."""
    logging.disable_progress_bar()
    model, tokenizer, rng = (
        load_plain(write_model(folder, "llama", SHAPE)),
        make_tokenizer(),
        random.Random(0),
    )
    adam, chances = torch.optim.AdamW(model.parameters(), 1e-3), [0.0] * 10

    def encode(row):
        prompt = tokenizer.encode(f"user {row['prompt']} assistant")
        answer = [*tokenizer.encode(row["answer"], add_special_tokens=False), END]
        padding = 2 * max(lengths) + 4 - len(prompt + answer)
        return prompt + answer + [PAD] * padding, [-100] * len(prompt) + answer + [-100] * padding

    while fmean(chances[-10:]) < accuracy:
        sizes = list(lengths) * (64 // len(lengths))
        ids, labels = torch.tensor([encode(problem(rng, n)) for n in sizes]).unbind(1)
        logits = model(ids).logits[:, :-1].transpose(1, 2)
        losses = torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="none").sum(1)
        losses.mean().backward()
        adam.step()
        adam.zero_grad()
        chances.append(losses[len(lengths) - 1 :: len(lengths)].neg().exp().mean().item())
    model.save_pretrained(folder)
    return folder


def train(folder, settings, target=math.inf):
    """The lines of a run's metrics and of its evaluations. It is stopped at the `target` reward."""
    folder.mkdir(parents=True)
    usual = {"model.device": "cpu", "reward.fn": "exact", "cluster.threads": 1, "run.dir": "run"}
    usual["data.chat"] = True
    (recipe := folder / "recipe.json").write_text(json.dumps(usual | settings, default=str))

    def read(name):
        return list(map(json.loads, read_lines(folder / "run" / f"{name}.jsonl")))

    with subprocess.Popen([*TAILRACE, "train", recipe], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and all(e["reward_mean"] < target for e in read("evals")):
            time.sleep(0.5)
        process.terminate()
    if process.returncode in (1, 2):
        sys.exit(f"the run of {settings} failed")
    return read("metrics"), read("evals")
