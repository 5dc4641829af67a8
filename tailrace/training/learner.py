"""One step of learning: gradients are summed over groups as they come, and divided at the end.

So the trainer computes while later groups are still being generated. The split over micro-batches
and ranks does not change the gradient, unless a loss or mask compares a micro-batch's tokens.
"""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

from tailrace.core.errors import FatalError, RunError
from tailrace.core.metrics import UpdateMetrics
from tailrace.core.plan import PolicyPlan, derive_seed
from tailrace.core.records import EpisodeRecord, Group
from tailrace.core.roles import columns_of, stored_columns, trainer_holds_reference
from tailrace.models.devices import to_device, wait_for
from tailrace.training.advantages import Estimator, grpo
from tailrace.training.losses import Objective, Tokens, kl
from tailrace.training.network import Network
from tailrace.training.optimizer import Optimizer, rate_factor
from tailrace.training.packing import Pack, Sequence, pack, share_out, split_off_full
from tailrace.training.parallel.mesh import Mesh

MAX_NONFINITE_IN_A_ROW = 10

_Advantages = list[tuple[EpisodeRecord, float]]
"""A group's episodes, with their advantages."""


@dataclass
class _Sums:
    """Sums over one rank's micro-batches. Tensors stay on the device until the step ends."""

    scored_tokens: float = 0
    packed_tokens: float = 0
    micro_batches: float = 0
    loss: Any = 0.0
    clipped: Any = 0.0
    masked: Any = 0.0
    gap: Any = 0.0
    kl: Any = 0.0
    seconds: float = 0.0


@dataclass(slots=True)
class _Counts:
    """Counts over the whole step, which are the same on every rank."""

    tokens: int = 0
    sampled_logprob: float = 0.0
    divisor: int = 0
    open_divisor: int = 0
    """What the summed gradient of the current optimizer update will be divided by."""
    zero_advantage_groups: int = 0


class Learner:
    """Trains a policy's model: `learn` takes a step's groups, and `step` makes the next version.

    Every rank makes the same calls, with the same groups.
    """

    def __init__(self, plan: PolicyPlan, mesh: Mesh, images: str = "") -> None:
        recipe = plan.recipe
        self.version = 0
        self._mesh = mesh
        self.network = Network(plan, mesh, images)
        self._scores_reference = trainer_holds_reference(recipe)
        is_copy = self._scores_reference and not plan.lora
        self.reference = Network(plan, mesh, images, frozen=True) if is_copy else None
        """The starting model, unless a stage has it, or it is the policy without its adapter."""
        self._plan, self._algorithm = plan, recipe.algorithm
        self._limit = plan.max_episode_tokens or plan.max_new_tokens
        self._objective = Objective(recipe.algorithm)
        self._estimate = Estimator(recipe.algorithm, self._limit)
        self._columns = stored_columns(recipe)
        # A term that reads a column may apply to every sample.
        may_skip = self._objective.ignores_zero_advantage and not columns_of(recipe)
        self._skip = recipe.train.skip_zero_advantage and may_skip
        self._optimizer = Optimizer(self.network.parameters.values(), recipe.train, self._mesh)
        self._sums, self._counts = _Sums(), _Counts()
        self._held: dict[int, _Advantages] = {}
        self._left_over: list[Sequence] = []
        """Sequences that wait for enough others to fill a micro-batch."""
        self._norms: list[float | None] = []
        self._nonfinite_in_a_row = 0
        self._means = 0.0, 0.0

    @property
    def can_abandon(self) -> bool:
        """Whether the weights are still those of `version`."""
        return not self._norms

    def state(self) -> dict[str, Tensor]:
        """The tensors of a checkpoint, by name: the live ones, so that loading fills them."""
        weights = self.network.parameters
        named = {f"weights/{name}": each.detach() for name, each in weights.items()}
        return named | self._optimizer.state(weights)

    def learn(
        self, groups: Iterable[Group], last: bool = True, replays: Iterable[Group] = ()
    ) -> Iterator[Pack | None]:
        """Takes groups into the step, and yields each micro-batch once this rank has computed it.

        Until the `last` have come, it computes only full micro-batches; an algorithm that needs
        the whole batch computes none.
        """
        fresh = {each.id: self._check_and_estimate(each) for each in groups}
        self._held |= fresh | {each.id: self._check_and_estimate(each) for each in replays}
        idle = (not any(advantage for _, advantage in each) for each in fresh.values())
        self._counts.zero_advantage_groups += sum(idle)
        updates = self._plan.recipe.train.updates_per_step
        whole = updates > 1 or self._algorithm.normalize_batch or self._objective.needs_whole_update
        if whole and not last:
            return
        estimated, self._held = [self._held[id] for id in sorted(self._held)], {}
        if self._algorithm.normalize_batch:
            normal = iter(grpo([advantage for each in estimated for _, advantage in each]))
            estimated = [[(episode, next(normal)) for episode, _ in each] for each in estimated]
        parts = [
            self._sequences(estimated[n::updates]) for n in range(min(updates, len(estimated)) or 1)
        ]
        yield from self._learn_in_parts(parts, last)
        began = time.monotonic()
        wait_for(self._mesh.device)  # Or a GPU's work would be timed as a wait for rollouts.
        self._sums.seconds += time.monotonic() - began

    def _learn_in_parts(self, parts: list[list[Sequence]], last: bool) -> Iterator[Pack | None]:
        """Makes an optimizer update of each part but the last, whose gradient is left to `step`."""
        packs, proximal = [self._packs(each, last) for each in parts], {}
        for packed in (each for part in packs[1:] for each in part):
            if self._objective.needs_proximal:
                began = time.monotonic()
                proximal[id(packed)] = self.network.logprobs(packed or _dummy())
                self._sums.seconds += time.monotonic() - began
                yield packed
        for number, sequences in enumerate(parts):
            if number:
                self._update()
            self._count(sequences)
            if self._objective.needs_whole_update:
                self._means = _token_means(sequences)
            for packed in packs[number]:
                self._backward(packed, proximal.get(id(packed)))
                yield packed

    def step(self) -> UpdateMetrics:
        """Makes the next version. An update whose gradient is not finite is left out."""
        self._update()
        lr, counts, norms = self._rate(), self._counts, self._norms
        totals = self._mesh.all_reduce(list(map(float, vars(self._sums).values())))
        # Each of the ranks that shared a micro-batch has counted all of it.
        sums = _Sums(*(each / self._mesh.context.size for each in totals))
        self._sums, self._counts, self._norms = _Sums(), _Counts(), []
        self.version += 1
        finite = [each for each in norms if each is not None]
        sound = len(finite) == len(norms)
        usable = sound and sums.scored_tokens > 0
        return UpdateMetrics(
            loss=sums.loss / counts.divisor if sound else None,
            grad_norm=fmean(finite) if sound else None,
            lr=lr,
            entropy=-counts.sampled_logprob / counts.tokens,
            kl=sums.kl / counts.tokens if usable and self._algorithm.kl_coef else None,
            clip_fraction=sums.clipped / counts.tokens,
            masked_fraction=sums.masked / max(1, sums.scored_tokens),
            logprob_gap=sums.gap / sums.scored_tokens if usable else None,
            computed_tokens=int(sums.packed_tokens),
            micro_batches=int(sums.micro_batches),
            nonfinite=not sound,
            train_s=round(sums.seconds / self._mesh.data_size, 3),
            zero_advantage_groups=counts.zero_advantage_groups,
        )

    def _check_and_estimate(self, group: Group) -> _Advantages:
        """The group's advantages. It first checks the staleness bound again, on every segment."""
        bound = self._plan.recipe.staleness.bound
        for episode, version, _ in group.sampled():
            if episode.reward is not None and not 0 <= self.version - version <= bound:
                raise RunError(
                    f"the staleness bound of {bound} is broken: group {group.id} has tokens of "
                    f"version {version}, and the trainer is at {self.version}"
                )
        return self._estimate(group)

    def _sequences(self, groups: list[_Advantages]) -> list[Sequence]:
        return [
            Sequence.of(each, advantage, self._columns)
            for group in groups
            for episode, advantage in group
            for each in episode.trajectories
        ]

    def _packs(self, sequences: list[Sequence], last: bool) -> list[Pack | None]:
        """This rank's micro-batches. It leaves out sequences that can have no gradient."""
        mesh, tokens = self._mesh, self.network.max_tokens
        needed = self._left_over + [
            each for each in sequences if not self._skip or each.columns["advantages"].any()
        ]
        due, self._left_over = (
            (needed, []) if last else split_off_full(needed, tokens, mesh.data_size)
        )
        return list(share_out(due, tokens, mesh.data_index, mesh.data_size))

    def _count(self, sequences: list[Sequence]) -> None:
        counts, lengths = self._counts, [len(each.trained) for each in sequences]
        counts.tokens += sum(lengths)
        counts.sampled_logprob += _total(sequences, "logprobs")
        counts.open_divisor += self._objective.divisor(lengths, self._limit)

    def _backward(self, packed: Pack | None, proximal: Tensor | None) -> None:
        began = time.monotonic()
        computed = self._computed_columns(packed or _dummy())
        if packed:
            self._loss(packed, proximal, computed).backward()
        else:
            # The other ranks need this one's shards, so it computes a dummy with no gradient.
            (self.network.score(_dummy())[0].sum() * 0).backward()
        self._sums.seconds += time.monotonic() - began

    def _computed_columns(self, packed: Pack) -> dict[str, Tensor]:
        """The column "reference", if no stage has written it."""
        if not self._scores_reference:
            return {}
        return {"reference": (self.reference or self.network).starting_logprobs(packed)}

    def _loss(self, packed: Pack, proximal: Tensor | None, computed: dict[str, Tensor]) -> Tensor:
        algorithm, sums = self._algorithm, self._sums
        logprobs, entropies = self.network.score(packed, self._objective.needs_entropies)
        tokens = self._tokens(packed, logprobs, entropies, proximal, computed)
        losses, clipped, masked = self._objective(tokens)
        losses = losses - algorithm.entropy_coef * entropies
        if algorithm.kl_coef:
            divergence = kl(logprobs, tokens.columns["reference"], algorithm)
            losses = losses + algorithm.kl_coef * divergence
            sums.kl += divergence.detach().sum()
        loss = (losses * self._objective.shares(tokens)).sum()
        sums.loss += loss.detach()
        sums.clipped += clipped
        sums.masked += masked
        sums.gap += tokens.drift.abs().sum()
        sums.scored_tokens += len(logprobs)
        sums.packed_tokens += len(packed.tokens)
        sums.micro_batches += 1
        return loss

    def _tokens(
        self,
        packed: Pack,
        logprobs: Tensor,
        entropies: Tensor,
        proximal: Tensor | None,
        computed: dict[str, Tensor],
    ) -> Tokens:
        device = logprobs.device
        columns = {name: to_device(each, device) for name, each in packed.columns.items()}
        sampled, advantages = columns.pop("logprobs"), columns.pop("advantages")
        proximal = logprobs.detach() if proximal is None else proximal
        lengths = [len(each.trained) for each in packed.sequences]
        place = self.version, self._mesh.data_index, int(self._sums.micro_batches)
        rng = np.random.default_rng(derive_seed(self._plan.recipe.run.seed, "loss", *place))
        return Tokens(
            logprobs=logprobs,
            sampled=sampled,
            proximal=proximal,
            old=sampled if self._algorithm.correction == "ratio" else proximal,
            advantages=advantages,
            entropies=entropies.detach(),
            sequence=to_device(np.repeat(np.arange(len(lengths)), lengths), device),
            noise=to_device(rng.random(len(sampled), np.float32), device),
            mean_advantage=self._means[0],
            mean_sampled=self._means[1],
            columns=columns | computed,
        )

    def _rate(self) -> float:
        plan = self._plan
        return plan.lr * rate_factor(plan.recipe.train, self.version + 1, plan.steps)

    def _update(self) -> None:
        began, counts = time.monotonic(), self._counts
        self._norms.append(norm := self._optimizer.step(self._rate(), max(1, counts.open_divisor)))
        counts.divisor, counts.open_divisor = counts.divisor + counts.open_divisor, 0
        self._sums.seconds += time.monotonic() - began
        self._nonfinite_in_a_row = self._nonfinite_in_a_row + 1 if norm is None else 0
        if self._nonfinite_in_a_row == MAX_NONFINITE_IN_A_ROW:
            raise FatalError(
                f"the gradient was not finite in {MAX_NONFINITE_IN_A_ROW} updates in a row"
            )


def _total(sequences: list[Sequence], column: str) -> float:
    return sum(float(each.columns[column].sum(dtype=np.float64)) for each in sequences)


def _token_means(sequences: list[Sequence]) -> tuple[float, float]:
    """The mean advantage and the mean sampled log-probability, over all trained tokens."""
    count = max(1, sum(len(each.trained) for each in sequences))
    return _total(sequences, "advantages") / count, _total(sequences, "logprobs") / count


def _dummy() -> Pack:
    return next(pack([Sequence.ending_in([0, 0])], 1))
