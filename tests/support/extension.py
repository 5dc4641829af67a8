"""A made-up stage and three made-up columns, added to Tailrace as a contributor would add them."""

import os
import signal
from pathlib import Path

import torch

from tailrace.core.records import Payload
from tailrace.dataflow.messages import StageResult
from tailrace.engines.builtin.sampling import COLUMN_MAKERS

COLUMN_MAKERS["chance"] = lambda probabilities, tokens: probabilities.gather(1, tokens)[..., None]
COLUMN_MAKERS["pair"] = lambda probabilities, tokens: torch.stack([tokens, -tokens], -1)


class Counter:
    """Writes each sampled token's id plus one. Its first process dies with a task in hand."""

    def __init__(self, launch):
        self._died = Path(launch.run_dir, "died")

    def score(self, tasks):
        if not self._died.exists():
            self._died.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        for task in tasks:
            ids = [[token + 1 for token in sampled(each)] for each in task.group.trajectories()]
            yield StageResult(task.ticket, {"next_id": list(map(Payload.of_ids, ids))})


def sampled(trajectory):
    """A column has no values for the environment's tokens."""
    segments = (each for each in trajectory.segments if each.version is not None)
    return [token for each in segments for token in each.tokens.ids()]


def loss(tokens, config):
    """It fails unless the three columns are aligned with each other and with the tokens."""
    chance, pair, next_id = (tokens.columns[name] for name in ("chance", "pair", "next_id"))
    if chance.any():  # They are zeros when the recipe is checked.
        torch.testing.assert_close(chance.log(), tokens.sampled)
        assert torch.equal(pair, torch.stack([next_id - 1, 1 - next_id], -1))
        with Path("checked").open("a") as file:
            file.write("." * len(chance))
    return -tokens.advantages * tokens.ratio
