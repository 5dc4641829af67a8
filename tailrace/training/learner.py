"""One step of learning: gradients summed over groups as they come, divided once at the end."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass

import torch
from torch import Tensor

from tailrace.core.errors import LastingError, RunError
from tailrace.core.metrics import UpdateMetrics
from tailrace.core.plan import Plan
from tailrace.core.records import Group, Trajectory
from tailrace.training.advantages import grpo
from tailrace.training.losses import kl, ppo
from tailrace.training.network import Network
from tailrace.training.optimizer import Optimizer, rate_factor
from tailrace.training.packing import Pack, Sequence, pack, share_out
from tailrace.training.team import Team

MAX_NONFINITE_IN_A_ROW = 10


@dataclass(slots=True)
class _Sums:
    """Of one rank's micro-batches."""

    scored_tokens: float = 0
    packed_tokens: float = 0
    micro_batches: float = 0
    loss: float = 0.0
    clipped: float = 0.0
    gap: float = 0.0
    kl: float = 0.0
    seconds: float = 0.0


class Learner:
    """Every rank makes the same calls, with the same groups."""

    def __init__(self, plan: Plan, team: Team | None = None) -> None:
        recipe = plan.recipe
        self.version = 0
        self._team = team or Team(torch.device(plan.placement.trainers[0]))
        self.network = Network(plan, self._team)
        self._plan, self._algorithm = plan, recipe.algorithm
        other_terms = self._algorithm.entropy_coef or self._algorithm.kl_coef
        self._skip = recipe.train.skip_zero_advantage and not other_terms
        self._optimizer = Optimizer(self.network.parameters.values(), recipe.train, self._team)
        self._sums = _Sums()
        self._tokens, self._sampled_logprob = 0, 0.0
        self._nonfinite_in_a_row = 0

    def state(self) -> dict[str, Tensor]:
        """The tensors of a checkpoint, by name: the live ones, so that loading fills them."""
        weights = self.network.parameters
        named = {f"weights/{name}": each.detach() for name, each in weights.items()}
        return named | self._optimizer.state(weights)

    def micro_batches(self, groups: Iterable[Group]) -> Iterator[Pack | None]:
        """Counts the groups into the step, and returns what this rank must pass to `backward`."""
        sequences = [sequence for group in groups for sequence in self._sequences(group)]
        self._tokens += sum(len(each.trained) for each in sequences)
        self._sampled_logprob += sum(float(each.logprobs.sum()) for each in sequences)
        needed = (each for each in sequences if each.advantage or not self._skip)
        return share_out(needed, self._plan.micro_batch_tokens, self._team.rank, self._team.size)

    def backward(self, micro_batch: Pack | None) -> None:
        began = time.monotonic()
        if micro_batch:
            self._loss(micro_batch).backward()
        else:
            # The other ranks need this one's shards, so it goes through the motions.
            (dummy,) = pack([Sequence.ending_in([0, 0])], 1)
            (self.network.score(dummy)[0].sum() * 0).backward()
        self._sums.seconds += time.monotonic() - began

    def _loss(self, micro_batch: Pack) -> Tensor:
        algorithm, sums, device = self._algorithm, self._sums, self._team.device
        logprobs, entropies = self.network.score(micro_batch, algorithm.entropy_coef != 0)
        sampled = torch.tensor(micro_batch.logprobs, device=device)
        advantages = torch.tensor(micro_batch.advantages, device=device)
        losses, clipped = ppo(logprobs, sampled, advantages, algorithm)
        loss = (losses - algorithm.entropy_coef * entropies).sum()
        if algorithm.kl_coef:
            reference = torch.tensor(micro_batch.reference, device=device)
            divergence = kl(logprobs, reference, algorithm).sum()
            loss = loss + algorithm.kl_coef * divergence
            sums.kl += divergence.item()
        sums.loss += loss.item()
        sums.clipped += clipped.sum().item()
        sums.gap += (logprobs.detach() - sampled).abs().sum().item()
        sums.scored_tokens += len(sampled)
        sums.packed_tokens += len(micro_batch.tokens)
        sums.micro_batches += 1
        return loss

    def step(self) -> UpdateMetrics:
        """Makes the next version, which equals this one if the gradient is not finite."""
        began = time.monotonic()
        sums = _Sums(*self._team.total(list(astuple(self._sums))))
        tokens, sampled_logprob = self._tokens, self._sampled_logprob
        self._sums, self._tokens, self._sampled_logprob = _Sums(), 0, 0.0
        self.version += 1
        lr = self._plan.lr * rate_factor(self._plan.recipe.train, self.version, self._plan.steps)
        norm = self._optimizer.step(lr, tokens)
        self._nonfinite_in_a_row = self._nonfinite_in_a_row + 1 if norm is None else 0
        if self._nonfinite_in_a_row == MAX_NONFINITE_IN_A_ROW:
            raise LastingError(
                f"the gradient was not finite in {MAX_NONFINITE_IN_A_ROW} steps in a row"
            )
        usable = norm is not None and sums.scored_tokens > 0
        return UpdateMetrics(
            loss=None if norm is None else sums.loss / tokens,
            grad_norm=norm,
            lr=lr,
            entropy=-sampled_logprob / tokens,
            kl=sums.kl / tokens if usable and self._algorithm.kl_coef else None,
            clip_fraction=sums.clipped / tokens,
            logprob_gap=sums.gap / sums.scored_tokens if usable else None,
            computed_tokens=int(sums.packed_tokens),
            micro_batches=int(sums.micro_batches),
            nonfinite=norm is None,
            train_s=round(sums.seconds / self._team.size + time.monotonic() - began, 3),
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
