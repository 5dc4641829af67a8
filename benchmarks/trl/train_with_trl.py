"""A job in TRL's GRPOTrainer. Runs in the benchmark's own environment."""

import argparse
import json
import re
import time
from pathlib import Path

from datasets import Dataset
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from benchmarks.rewards import lottery

NUMBER = re.compile(r"-?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<![\w.])\.\d+)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path, help="JSON file with the settings and the rows")
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    job = json.loads(args.job.read_text())
    tokenizer = AutoTokenizer.from_pretrained(job["model"])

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
        for row in job["rows"]
    ]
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
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = GRPOTrainer(
        model=job["model"],
        args=config,
        reward_funcs={"last_number": last_number, "lottery": by_lottery}[job["reward"]],
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
    )
    began = time.monotonic()
    trainer.train()
    step_s = (time.monotonic() - began) / job["steps"]
    trainer.save_model(str(args.output / "final"))
    with (args.output / "metrics.jsonl").open("w") as file:
        for entry in (each for each in trainer.state.log_history if "reward" in each):
            tokens = round(entry["completions/mean_length"] * samples)
            line = {"reward_mean": entry["reward"], "trained_tokens": tokens, "step_s": step_s}
            print(json.dumps(line), file=file)


if __name__ == "__main__":
    main()
