"""The demo job in TRL's GRPOTrainer. Runs in the benchmark's own environment."""

import argparse
import json
import re
from pathlib import Path

from datasets import Dataset
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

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

    rows = [
        {"prompt": [{"role": "user", "content": row["prompt"]}], "answer": row["answer"]}
        for row in job["rows"]
    ]
    config = GRPOConfig(
        output_dir=str(args.output),
        max_steps=job["steps"],
        per_device_train_batch_size=job["groups_per_step"] * job["group_size"],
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
        reward_funcs=last_number,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model(str(args.output / "final"))
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    lines = [json.dumps({"reward_mean": reward}) + "\n" for reward in rewards]
    (args.output / "metrics.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
