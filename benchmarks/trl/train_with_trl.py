"""A job in TRL's GRPOTrainer. Runs in the benchmark's own environment."""

import argparse
import json
import re
import time
from itertools import pairwise
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoProcessor, AutoTokenizer, TrainerCallback
from transformers.image_utils import load_image
from trl import GRPOConfig, GRPOTrainer

from benchmarks.rewards import lottery

NUMBER = re.compile(r"-?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<![\w.])\.\d+)")


class Clock(TrainerCallback):
    """Notes when each step has ended."""

    def __init__(self):
        self.times = []

    def on_step_end(self, *_, **__):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.times.append(time.monotonic())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path, help="JSON file with the settings and the rows")
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    job = json.loads(args.job.read_text())
    tokenizer, processor = AutoTokenizer.from_pretrained(job["model"]), None
    if "processor" in job:
        processor = AutoProcessor.from_pretrained(job["model"], **job["processor"])

    def last_number(completions, completion_ids, answer, **_):
        rewards = []
        for messages, ids, expected in zip(completions, completion_ids, answer, strict=True):
            numbers = NUMBER.findall(messages[0]["content"])
            right = bool(numbers) and float(numbers[-1].replace(",", "")) == float(expected)
            rewards.append(float(right and ids[-1] == tokenizer.eos_token_id))
        return rewards

    def by_lottery(completion_ids, **_):
        return list(map(lottery.of_ids, completion_ids))

    samples, parts = job["groups_per_step"] * job["group_size"], job.get("micro_batches", 1)
    rows = [
        {"prompt": [{"role": "user", "content": row["prompt"]}], "answer": row["answer"]}
        | ({"image": load_image(row["image"])} if processor else {})
        for row in job["rows"]
    ]
    on_gpu, clock = job.get("device") == "cuda", Clock()
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would plan anew for each length.
    config = GRPOConfig(
        output_dir=str(args.output),
        max_steps=job["steps"],
        per_device_train_batch_size=samples // parts,
        gradient_accumulation_steps=parts,
        num_generations=job["group_size"],
        max_completion_length=job["max_new_tokens"],
        temperature=1.0,
        learning_rate=job["lr"],
        lr_scheduler_type=job["schedule"],
        beta=0.0,
        seed=job["seed"],
        use_cpu=not on_gpu,
        bf16=on_gpu,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "bfloat16" if on_gpu else "float32"},
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = GRPOTrainer(
        model=job["model"],
        args=config,
        reward_funcs={"last_number": last_number, "lottery": by_lottery}[job["reward"]],
        train_dataset=Dataset.from_list(rows),
        processing_class=processor or tokenizer,
        callbacks=[clock],
    )
    if processor:  # As Tailrace does by default, it trains only the language model.
        trainer.model.model.vision_model.requires_grad_(False)
        trainer.model.model.connector.requires_grad_(False)
    clock.times.append(time.monotonic())
    trainer.train()
    trainer.save_model(str(args.output / "final"))
    with (args.output / "metrics.jsonl").open("w") as file:
        entries = (each for each in trainer.state.log_history if "reward" in each)
        for entry, (began, ended) in zip(entries, pairwise(clock.times), strict=True):
            tokens = round(entry["completions/mean_length"] * samples)
            line = {
                "reward_mean": entry["reward"],
                "trained_tokens": tokens,
                "step_s": ended - began,
            }
            print(json.dumps(line), file=file)


if __name__ == "__main__":
    main()
