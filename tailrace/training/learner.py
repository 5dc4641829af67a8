"""One step of learning: gradients summed over groups as they come, divided once at the end."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tailrace.core.errors import RunError
from tailrace.core.metrics import UpdateMetrics
from tailrace.core.plan import Plan
from tailrace.core.records import Group, Trajectory
from tailrace.models.decoder import Decoder
from tailrace.training.advantages import grpo
from tailrace.training.logprobs import Scorer, pack_hidden
from tailrace.training.losses import ppo
from tailrace.training.optimizer import Optimizer, rate_factor
from tailrace.training.packing import Pack, Sequence, pack

MAX_NONFINITE_IN_A_ROW = 10


@dataclass(slots=True)
class _Sums:
    tokens: int = 0
    sampled_logprob: float = 0.0
    scored_tokens: int = 0
    packed_tokens: int = 0
    micro_batches: int = 0
    loss: float = 0.0
    clipped: float = 0.0
    gap: float = 0.0
    seconds: float = 0.0


class Learner:
    def __init__(self, plan: Plan) -> None:
        recipe = plan.recipe
        self.version = 0
        self.decoder = Decoder(plan.model, torch.device(plan.placement.trainer), "float32")
        self.decoder.verify(self._probe)
        self._plan, self._algorithm = plan, recipe.algorithm
        entropy = recipe.algorithm.entropy_coef != 0
        self._skip = recipe.train.skip_zero_advantage and not entropy
        chunk_tokens = recipe.train.logit_chunk_tokens
        self._scorer = Scorer(self.decoder, recipe.rollout.temperature, chunk_tokens, entropy)
        self._optimizer = Optimizer(self.decoder.parameters().values(), recipe.train)
        self._sums = _Sums()
        self._nonfinite_in_a_row = 0

    def micro_batches(self, groups: Iterable[Group]) -> Iterator[Pack]:
        """Counts the groups into the step, and returns what must go through `backward`."""
        sequences = [sequence for group in groups for sequence in self._sequences(group)]
        self._sums.tokens += sum(len(each.trained) for each in sequences)
        self._sums.sampled_logprob += sum(float(each.logprobs.sum()) for each in sequences)
        needed = (each for each in sequences if each.advantage or not self._skip)
        return pack(needed, self._plan.micro_batch_tokens)

    def backward(self, micro_batch: Pack) -> None:
        began = time.monotonic()
        device, mixed = self.decoder.device, self._plan.model.dtype == "bfloat16"
        with torch.autocast(device.type, torch.bfloat16, enabled=mixed):
            logprobs, entropies = self._scorer(micro_batch)
        sampled = torch.tensor(micro_batch.logprobs, device=device)
        advantages = torch.tensor(micro_batch.advantages, device=device)
        losses, clipped = ppo(logprobs, sampled, advantages, self._algorithm)
        loss = (losses - self._algorithm.entropy_coef * entropies).sum()
        loss.backward()
        sums = self._sums
        sums.loss += loss.item()
        sums.clipped += clipped.sum().item()
        sums.gap += (logprobs.detach() - sampled).abs().sum().item()
        sums.scored_tokens += len(sampled)
        sums.packed_tokens += len(micro_batch.tokens)
        sums.micro_batches += 1
        sums.seconds += time.monotonic() - began

    def step(self) -> UpdateMetrics:
        """Makes the next version, which equals this one if the gradient is not finite."""
        began = time.monotonic()
        sums, self._sums = self._sums, _Sums()
        self.version += 1
        lr = self._plan.lr * rate_factor(self._plan.recipe.train, self.version, self._plan.steps)
        norm = self._optimizer.step(lr, sums.tokens)
        self._nonfinite_in_a_row = self._nonfinite_in_a_row + 1 if norm is None else 0
        if self._nonfinite_in_a_row == MAX_NONFINITE_IN_A_ROW:
            raise RunError(
                f"the gradient was not finite in {MAX_NONFINITE_IN_A_ROW} steps in a row"
            )
        usable = norm is not None and sums.scored_tokens > 0
        return UpdateMetrics(
            loss=None if norm is None else sums.loss / sums.tokens,
            grad_norm=norm,
            lr=lr,
            entropy=-sums.sampled_logprob / sums.tokens,
            clip_fraction=sums.clipped / sums.tokens,
            logprob_gap=sums.gap / sums.scored_tokens if usable else None,
            computed_tokens=sums.packed_tokens,
            micro_batches=sums.micro_batches,
            nonfinite=norm is None,
            train_s=round(sums.seconds + time.monotonic() - began, 3),
        )

    def _sequences(self, group: Group) -> Iterable[Sequence]:
        advantages = grpo([episode.reward for episode in group.episodes])
        for episode, advantage in zip(group.episodes, advantages, strict=True):
            if advantage is not None:
                for trajectory in episode.trajectories:
                    self._check_bound(group, trajectory)
                    yield Sequence.of(trajectory, advantage)

    def _check_bound(self, group: Group, trajectory: Trajectory) -> None:
        bound = self._plan.recipe.staleness.bound
        for segment in trajectory.segments:
            if segment.version is not None and not 0 <= self.version - segment.version <= bound:
                raise RunError(
                    f"the staleness bound of {bound} is broken: group {group.id} has tokens of "
                    f"version {segment.version}, and the trainer is at {self.version}"
                )

    def _probe(self, prompts: list[list[int]]) -> Tensor:
        # Sequence `n` is given the target `n`, by which it is found again after sorting.
        sequences = [
            Sequence(np.array([*ids, n]), np.array([len(ids)]), np.zeros(1, np.float32), 0.0)
            for n, ids in enumerate(prompts)
        ]
        (packed,) = pack(sequences, max_tokens=1024)
        sources = packed.sources[np.argsort(packed.targets)].tolist()
        return self.decoder.logits(pack_hidden(self.decoder, packed)[sources])
