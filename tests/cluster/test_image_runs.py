"""A whole run with images from rows and from a tool, audited with plain transformers."""

import json

import pytest
import torch
from transformers import AutoModelForImageTextToText

from tailrace.cluster.audit import audit
from tailrace.models.processor import Processor, open_image
from tests.support import vision
from tests.support.runs import Job, slow

AGENT = """
import random
from PIL import Image

def look(seed: int) -> Image.Image:
    "Looks."
    return Image.frombytes("RGB", (32, 48), random.Random(seed).randbytes(3 * 32 * 48))

async def agent(episode):
    reply = await episode.generate(episode.messages, tools=[])
    call = {"name": "look", "arguments": {"seed": len(reply.text)}}
    seen = await episode.call({"function": call})
    asked = {"role": "user", "content": seen["content"]}
    await episode.generate([*episode.messages, reply.message, asked], tools=[])
"""


def plain_logprobs(model, processor, folder, line):
    ids = torch.tensor([line["prompt_ids"] + line["tokens"]])
    inputs = processor.inputs([open_image(folder / each["name"]) for each in line["images"]])
    inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[name] = (ids == processor.placeholder_id).long()
    with torch.no_grad():
        logits = model(**inputs).logits[0, len(line["prompt_ids"]) - 1 : -1]
    return logits.log_softmax(-1)[range(len(logits)), line["tokens"]].tolist()


@pytest.mark.parametrize("family", [slow("qwen2_5_vl"), slow("idefics3")])
def test_a_run_and_its_resume_train_on_the_images_that_were_shown(tmp_path, family):
    job = Job(tmp_path, folder := vision.build(tmp_path / "model", family))
    with (tmp_path / "rows.jsonl").open("w") as rows:
        for n in range(6):
            vision.picture(n).save(tmp_path / f"{n}.png")
            print(json.dumps({"prompt": "Which?", "image": f"{n}.png"}), file=rows)
    (tmp_path / "agent.py").write_text(AGENT)
    settings = ["agent.fn=agent.py:agent", 'agent.tools=["agent.py:look"]', "data.eval=rows.jsonl"]
    settings += ["train.groups_per_step=2", "run.record_samples=true", "reward.workers=1"]
    job.run(*settings, "train.steps=1")
    job.run(*settings, "train.steps=2")
    assert audit(job.dir).problems == []
    assert job.lines("metrics")[0]["logprob_gap"] < 1e-3  # Later tokens may be stale.
    model = AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
    processor, compared = Processor(str(folder), {}, False), 0
    for line in job.lines("samples"):
        sampled = [
            t for t, v in zip(line["tokens"], line["versions"], strict=True) if v is not None
        ]
        # Plain transformers cannot read a placeholder that the model has sampled.
        if processor.placeholder_id not in sampled and set(line["versions"]) <= {0, None}:
            plain = plain_logprobs(model, processor, job.dir / "images", line)
            known = [(a, b) for a, b in zip(line["logprobs"], plain, strict=True) if a is not None]
            assert max(abs(a - b) for a, b in known) < 1e-3
            compared += len(line["images"]) == 2
    assert compared
    assert {len(each["images"]) for each in job.lines("examples")} == {2}
