"""The job that every part of the GPU benchmark works on.

Its model is random, of Qwen3-0.6B's shape, so nothing is downloaded. Without a GPU it is tiny.
"""

import json
import random

import torch

from benchmarks.memory.shapes import config_of
from benchmarks.rewards import lottery
from tailrace.engines.conformance.bench import SERVED_SHAPE, WORDS, write_model

ON_GPU = torch.cuda.device_count() > 0
DEVICE = "cuda" if ON_GPU else "cpu"
GROUP_SIZE = 8
GROUPS, PROMPT, ANSWER = (32, 128, 256) if ON_GPU else (4, 16, 16)
WARM_STEPS, STEPS = 2, 7


def recipe_in(folder):
    return {
        "model": {"name": str(folder / "model"), "device": DEVICE},
        "data": {"train": str(folder / "rows.jsonl"), "chat": True},
        "reward": {"fn": f"{lottery.__file__}:reward"},
        "rollout": {"group_size": GROUP_SIZE, "max_new_tokens": ANSWER},
        "train": {"groups_per_step": GROUPS, "steps": STEPS, "lr": 1e-6},
        "engine": {"cuda_graphs": True},
        "weights": {"transport": "shared"},
        "cluster": {"gpus": 1} if ON_GPU else {},
        "checkpoint": {"every": 0},
        "run": {"export_dtype": "bfloat16"},
    }


def rows():
    rng = random.Random(0)
    prompts = (" ".join(rng.choices(WORDS[6:], k=PROMPT - 3)) for _ in range(GROUPS * STEPS))
    return [{"prompt": each, "answer": ""} for each in prompts]


def prepare(folder):
    """Writes the model and the data."""
    shape = SERVED_SHAPE
    if ON_GPU:
        config = config_of("Qwen3-0.6B", dtype="bfloat16")
        keys = (*shape, "vocab_size", "tie_word_embeddings", "max_position_embeddings", "dtype")
        shape = {key: getattr(config, key) for key in (*keys, "initializer_range")}
    write_model(folder / "model", "qwen3", shape)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows()))


def prompts_of(groups, seed):
    """The ids of each sample's prompt."""
    rng = random.Random(seed)
    prompts = [rng.choices(range(6, len(WORDS)), k=PROMPT) for _ in range(groups)]
    return [each for each in prompts for _ in range(GROUP_SIZE)]
