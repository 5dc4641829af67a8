"""The parts of the GPU benchmark. `python -m benchmarks.gpu.parts NAME FOLDER` runs one."""

import asyncio
import json
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from statistics import median

import torch

from benchmarks import parts
from benchmarks.commands import metrics_of, train, update_seconds
from benchmarks.gpu.job import (
    ANSWER,
    DEVICE,
    GROUP_SIZE,
    GROUPS,
    ON_GPU,
    PROMPT,
    WARM_STEPS,
    prompts_of,
    recipe_in,
    rows,
)
from tailrace.core.records import (
    DEFAULT_POLICY,
    EpisodeRecord,
    Group,
    Outcome,
    Payload,
    Score,
    Segment,
    Trajectory,
)
from tailrace.models.devices import wait_for
from tailrace.training.learner import Learner
from tailrace.training.parallel.mesh import Mesh

SAMPLES = GROUPS * GROUP_SIZE


def whole_job(folder):
    """`tailrace train`, and the most of the GPU's memory that was in use meanwhile."""
    used = [0]
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(train, recipe_in(folder), folder / "job")
        while ON_GPU and not wait([running], 0.5).done:
            query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
            card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
            used.append(int(subprocess.check_output([*query, f"--id={card}"])) << 20)
        lines = running.result()
    run_dir = folder / "job/run"
    loads = json.loads((run_dir / "run.json").read_text())["plan"]["memory"]["loads"]
    return {
        # The first steps compile, and the last generates nothing.
        "tokens_per_s": _rate(lines[WARM_STEPS:-1]),
        "update_ms": round(1000 * median(update_seconds(run_dir)), 1),
        "first_step_s": lines[0]["elapsed_s"],
        "logprob_gap": round(max(line["logprob_gap"] for line in lines), 4),
        "peak_gib": _gib(max(used)),
        "planned_gib": _gib(sum(size for each in loads.values() for size in each.values())),
    }


def trl(folder, python):
    """The same job in TRL, whose second step is timed."""
    recipe = recipe_in(folder)
    job = {
        **recipe["train"],
        **recipe["rollout"],
        "model": recipe["model"]["name"],
        "device": DEVICE,
        "steps": 2,
        "rows": rows(),
        "schedule": "constant",
        "reward": "lottery",
        "micro_batches": GROUPS // 4,
        "seed": 0,
    }
    (path := folder / "job.json").write_text(json.dumps(job))
    command = [python, "-m", "benchmarks.trl.train_with_trl", path, folder / "trl"]
    subprocess.run(command, check=True)
    return {"tokens_per_s": _rate(metrics_of(folder / "trl")[1:])}


def engine(folder):
    """The built-in engine by itself, in tokens a second, and against the memory's bandwidth."""
    plan = parts.plan_of(recipe_in(folder), rollout__max_new_tokens=4 * ANSWER)
    rng = random.Random(0)
    lengths = (1 + int(rng.lognormvariate(0, 0.9) * ANSWER / 2) for _ in range(2 * SAMPLES))
    varied = [min(4 * ANSWER, each) for each in lengths]

    async def run():
        async with parts.running_engine(plan) as running:

            async def rate(groups, seed, limits=(ANSWER,) * SAMPLES):
                return round(await parts.engine_rate(running, prompts_of(groups, seed), limits))

            await rate(GROUPS, 0, [4] * SAMPLES)
            result = {"full": await rate(GROUPS, 1), "one_group": await rate(1, 2)}
            return result | {"varied": await rate(2 * GROUPS, 3, varied)}

    result, limit = asyncio.run(run()), _bandwidth()
    # A step must read the weights, each group's prompt, and each answer so far.
    cached = GROUPS * PROMPT + SAMPLES * ANSWER / 2
    step_bytes = plan.memory.weights + cached * plan.engines[0].cached_token_bytes
    share = step_bytes * result["full"] / SAMPLES / limit
    return result | {"bandwidth_gb_per_s": round(limit / 1e9), "of_bandwidth": round(share, 3)}


def generate(folder):
    """`generate` of transformers, with all prompts as one batch."""
    plan = parts.plan_of(recipe_in(folder))
    model = parts.load_model(plan).to(DEVICE)
    torch.backends.cuda.enable_cudnn_sdp(False)  # As in the engine: it plans anew for each length.

    def rate(limit):
        prompts = prompts_of(GROUPS, 1)
        return round(parts.generate_rate(model, prompts, limit, plan.model.stop_ids))

    rate(4)
    return {"full": rate(ANSWER)}


def trainer(folder):
    """The trainer by itself: against the matrix rate, and its peak memory against the estimate."""
    plan = parts.plan_of(recipe_in(folder))
    learner, times = Learner(plan, Mesh(torch.device(plan.placement.trainers[0]))), []
    for version in range(WARM_STEPS + 3):
        groups, began = _random_groups(version, plan.model.vocabulary), time.monotonic()
        list(learner.learn(groups))
        metrics = learner.step()
        wait_for(torch.device(DEVICE))
        times.append(time.monotonic() - began)
    seconds, computed = median(times[WARM_STEPS:]), metrics.computed_tokens
    peak = torch.cuda.max_memory_allocated() if ON_GPU else 0
    operations = 6 * computed * sum(each.numel() for each in learner.network.parameters.values())
    limit = parts.matrix_rate(DEVICE, getattr(torch, plan.model.dtype), 8192 if ON_GPU else 512)
    return {
        "tokens_per_s": round(SAMPLES * ANSWER / seconds),
        "matrix_tflops": round(limit / 1e12, 3),
        "of_matrix_rate": round(operations / seconds / limit, 3),
        "micro_batch_fill": round(computed / metrics.micro_batches / plan.micro_batch_tokens, 2),
        "peak_gib": _gib(peak),
        "estimated_gib": _gib(plan.memory.trainer),
    }


def _random_groups(version, vocabulary):
    rng = random.Random(version)

    def episode(prompt):
        ids, logprobs = rng.choices(range(vocabulary), k=ANSWER), [-12.0] * ANSWER
        segment = Segment.of(0, version, ids, logprobs)
        trajectory = Trajectory(DEFAULT_POLICY, Payload.of_ids(prompt), [segment])
        return EpisodeRecord([trajectory], Outcome(Score(rng.random()), True))

    prompts = prompts_of(GROUPS, version)[::GROUP_SIZE]
    return [Group(n, n, [episode(p) for _ in range(GROUP_SIZE)]) for n, p in enumerate(prompts)]


def _bandwidth():
    """Bytes a second, read and written, in the best of several large copies."""
    source = torch.rand(1 << (29 if ON_GPU else 24), device=DEVICE)
    target, times = source.clone(), []
    for _ in range(10):
        wait_for(source.device)
        began = time.monotonic()
        target.copy_(source)
        wait_for(source.device)
        times.append(time.monotonic() - began)
    return 2 * source.nbytes / min(times)


def _rate(steps):
    tokens, seconds = (sum(each[key] for each in steps) for key in ("trained_tokens", "step_s"))
    return round(tokens / seconds)


def _gib(size):
    """None for what a CPU does not measure."""
    return round(size / 2**30, 3) or None


if __name__ == "__main__":
    name, folder, *rest = sys.argv[1:]
    part = {each.__name__: each for each in (whole_job, trl, engine, generate, trainer)}[name]
    Path(folder, f"{name}.json").write_text(json.dumps(part(Path(folder), *rest)))
