"""TransferQueue's side, for its own interpreter, on a Ray cluster that reaches only itself.

Each line of input is `[tokens, trajectories in a put, puts at once, seconds]`, and is answered by a
rate.
"""

import asyncio
import json
import os
import signal
import sys
import uuid

from benchmarks.bus.workload import GROUPS_PER_STEP, STEP_SIZE, Answers, rate_of
from tests.support.ray_cluster import RayCluster

STEPS_AHEAD = 2
"""As under Tailrace's default staleness bound."""
FIELDS = ["ids", "logprobs", "reward"]
PATIENCE_S = 120
# The fastest of those tried on two cores. Its defaults (8 threads, 2 units) are for a cluster.
STORAGE = {"num_data_storage_units": 1}
VARIABLES = {
    "OMP_NUM_THREADS": 1,
    "TQ_NUM_THREADS": 1,
    "TQ_CLIENT_ZMQ_IO_THREADS": 1,
    "TQ_SOCKET_POOL_SIZE": STEPS_AHEAD * GROUPS_PER_STEP,
    "TQ_PRE_ALLOC_SAMPLE_NUM": STEP_SIZE,
}


class Producer:
    def __init__(self):
        import transfer_queue

        transfer_queue.init()
        self._client = transfer_queue.get_client()

    async def prepare(self, tokens, put_size, at_once):
        """Every step has the same tensors, so that building them is not timed."""
        import torch
        from tensordict import TensorDict

        answers = Answers(tokens)
        ids, logprobs, rewards = zip(*(answers[n] for n in range(STEP_SIZE)), strict=True)

        def matrix(rows, dtype):
            return torch.frombuffer(bytearray(b"".join(rows)), dtype=dtype).view(STEP_SIZE, -1)

        fields = {
            "ids": matrix(ids, torch.int32),
            "logprobs": matrix(logprobs, torch.float32),
            "reward": torch.tensor(rewards).view(STEP_SIZE, 1),
        }
        self._batches = TensorDict(fields, batch_size=STEP_SIZE).split(put_size)
        self._turns = asyncio.Semaphore(at_once)

    async def put_step(self, partition):
        async def put(batch):
            async with self._turns:
                await self._client.async_put(batch, partition_id=partition)

        await asyncio.gather(*map(put, self._batches))


def measure(producer, tokens, put_size, at_once, seconds):
    """A partition for each step. It is asked for once it is whole, so no time goes to polling."""
    import ray
    import transfer_queue

    client, answers, run, puts = transfer_queue.get_client(), Answers(tokens), uuid.uuid4().hex, {}

    def put(step):
        puts[step] = producer.put_step.remote(f"{run}-{step}")

    def take_step(step):
        ray.get(puts.pop(step))
        meta = client.get_meta(FIELDS, STEP_SIZE, f"{run}-{step}", task_name="train")
        data = client.get_data(meta)
        columns = (data[name] for name in FIELDS)
        ids, logprobs, rewards = (
            (each.values() if each.is_nested else each).numpy().reshape(STEP_SIZE, -1)
            for each in columns
        )
        for row, reward in enumerate(rewards[:, 0].tolist()):
            answers.check(int(reward), ids[row].tobytes(), logprobs[row].tobytes(), reward)
        client.clear_samples(meta)
        put(step + STEPS_AHEAD)

    ray.get(producer.prepare.remote(tokens, put_size, at_once))
    for step in range(STEPS_AHEAD):
        put(step)
    rate = rate_of(take_step, seconds)
    for step, pending in puts.items():
        ray.get(pending)
        client.clear_partition(f"{run}-{step}")
    return rate


def main():
    answers, sys.stdout = os.fdopen(os.dup(1), "w"), sys.stderr
    os.dup2(2, 1)
    for name, value in VARIABLES.items():
        os.environ.setdefault(name, str(value))
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"no answer in {PATIENCE_S} s"))
    signal.alarm(PATIENCE_S)
    cluster = RayCluster()
    try:
        # A CPU is only a count to Ray: the controller, the storage unit and the producer.
        cluster.add("head", cpus=3)
        # Ray reads its variables when it is imported.
        os.environ.update(cluster.env)
        import ray
        import transfer_queue
        from omegaconf import OmegaConf

        ray.init()
        transfer_queue.init(OmegaConf.create({"backend": {"SimpleStorage": STORAGE}}))
        producer = ray.remote(Producer).remote()
        for line in sys.stdin:
            *case, seconds = json.loads(line)
            signal.alarm(PATIENCE_S + int(seconds))
            print(measure(producer, *case, seconds), file=answers, flush=True)
            signal.alarm(0)
        ray.shutdown()
    finally:
        cluster.close()


if __name__ == "__main__":
    main()
