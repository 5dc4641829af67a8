"""TransferQueue's side, for its own interpreter, on a Ray cluster that reaches only itself.

Each line of input is `[tokens, trajectories in a put, seconds]`, and is answered by a rate.
"""

import json
import os
import sys
import uuid

import psutil

from benchmarks.bus.workload import STEP_SIZE, Answers, rate_of
from tests.support.ray_cluster import RayCluster

STEPS_AHEAD = 2
"""As under Tailrace's default staleness bound."""
FIELDS = ["ids", "logprobs", "reward"]


class Producer:
    def __init__(self):
        import transfer_queue

        transfer_queue.init()
        self._client = transfer_queue.get_client()

    def prepare(self, tokens, put_size):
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

    def put_step(self, partition):
        for batch in self._batches:
            self._client.put(batch, partition_id=partition)


def measure(producer, tokens, put_size, seconds):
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

    ray.get(producer.prepare.remote(tokens, put_size))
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
    # With fewer cores than its default of 8, it would log a warning at every call.
    os.environ.setdefault("TQ_NUM_THREADS", str(min(8, psutil.cpu_count(logical=False))))
    cluster = RayCluster()
    try:
        # A CPU is only a count to Ray: the controller, two storage units and the producer.
        cluster.add("head", cpus=4)
        # Ray reads its variables when it is imported.
        os.environ.update(cluster.env)
        import ray
        import transfer_queue

        ray.init()
        transfer_queue.init()
        producer = ray.remote(Producer).remote()
        for line in sys.stdin:
            print(measure(producer, *json.loads(line)), file=answers, flush=True)
        ray.shutdown()
    finally:
        cluster.close()


if __name__ == "__main__":
    main()
