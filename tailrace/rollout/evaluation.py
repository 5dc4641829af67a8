"""Evaluating one set on the version that the engine is pinned to."""

from statistics import fmean

from msgspec.structs import replace

from tailrace.core.errors import InputError, RunError
from tailrace.core.metrics import EvalMetrics, breakdown
from tailrace.core.plan import EvalPlan, PolicyPlan, derive_seed
from tailrace.core.recipe.config import Recipe
from tailrace.core.records import EpisodeRecord, Outcome, Payload
from tailrace.dataflow.messages import Evaluated
from tailrace.engines.protocol import Engine
from tailrace.rollout.data.dataset import Dataset
from tailrace.rollout.data.prompts import TooLongError
from tailrace.rollout.episodes import EpisodeRunner, Task
from tailrace.rollout.recorder import EpisodeRecorder
from tailrace.rollout.tasks import run_together
from tailrace.staleness.filters import lowest_reward, with_reward
from tailrace.staleness.store import outcome_for_policy

EXAMPLES = 3
READABLE_SAMPLES = 200
"""Of one evaluation, unless all samples are recorded."""


class Evaluation:
    """It reports on one policy. The others play with the versions that their engines hold."""

    def __init__(
        self, own: PolicyPlan, plan: EvalPlan, runner: EpisodeRunner, engines: dict[str, Engine]
    ) -> None:
        self.generated_tokens, self._own, recipe = 0, own, own.recipe
        self._recipe, self._plan, self._runner = recipe, plan, runner
        self._generators = runner.generators(engines, plan.name)
        given = recipe.eval_setting(plan.name, "max_new_tokens", recipe.rollout.max_new_tokens)
        self._prompts = runner.prompts(plan.name, given)

    async def run(self, version: int, max_sequences: int) -> Evaluated:
        plan, tokens_before = self._plan, self.generated_tokens
        indices = iter(range(plan.rows))
        outcomes: dict[int, list[Outcome]] = {}

        async def take_rows() -> None:
            for index in indices:
                try:
                    outcomes[index] = await self._play(version, index)
                except TooLongError:
                    if self._recipe.data.overlong != "skip":
                        raise

        # Enough to fill the engine, but never a long queue in front of the training groups.
        await run_together(take_rows() for _ in range(-(-max_sequences // plan.samples)))
        if not (rows := [outcomes[index] for index in sorted(outcomes)]):
            raise InputError(f"every prompt of the evaluation set {plan.name} is too long")
        tokens, on_failure = self.generated_tokens - tokens_before, self._recipe.reward.on_failure
        metrics = summarize(plan, version, rows, tokens, skip_failures=on_failure == "skip")
        samples = [outcome for row in rows for outcome in row]
        scores = [each.score for each in samples if each.score.failure]
        # Only the first cause is shown, so the others travel without their text.
        failed = [
            replace(each, detail="" if n else f"evaluating {plan.name}, {each.detail}")
            for n, each in enumerate(scores)
        ]
        return Evaluated(metrics, failed, self._readable(samples))

    async def _play(self, version: int, index: int) -> list[Outcome]:
        # The same draws for every version, so that two results differ by less noise.
        seed = self._recipe.run.seed, "eval", self._plan.name, index
        numbers = range(self._plan.samples)
        recorders = {
            n: EpisodeRecorder(EpisodeRecord(), self._generators, derive_seed(*seed, n))
            for n in numbers
        }
        outcomes = {}

        async def scored(number: int, outcome: Outcome) -> None:
            outcomes[number] = outcome_for_policy(
                outcome, self._own.reward_field, self._recipe.agent.limit_reward
            )
            for made_by, count in recorders[number].record.sampled(self._own.policy):
                if made_by != version:
                    raise RunError(f"the engine left version {version} during its evaluation")
                self.generated_tokens += count

        problem = Task(index, *self._prompts[index], derive_seed(*seed))
        await self._runner.play(problem, recorders, scored)
        return [outcomes[number] for number in numbers]

    def _readable(self, samples: list[Outcome]) -> list[Payload]:
        if not self._recipe.run.record_samples:
            # Some room is kept for those that failed, wherever they are.
            failed = [each for each in samples if each.score.failure][: READABLE_SAMPLES // 2]
            sound = [each for each in samples if each.readable and not each.score.failure]
            samples = (failed + sound)[:READABLE_SAMPLES]
        return [each.readable for each in samples if each.readable]


def data_fingerprints(recipe: Recipe, train: Dataset) -> dict[str, int]:
    """Of the training data and of each evaluation set, by the key that names it."""
    sets = {recipe.eval_source(name).key: Dataset.of(recipe, name) for name in recipe.eval_sets()}
    return {key: each.fingerprint() for key, each in ({"data.train": train} | sets).items()}


def summarize(
    plan: EvalPlan, version: int, rows: list[list[Outcome]], tokens: int, skip_failures: bool
) -> EvalMetrics:
    """A sample whose reward failed has not passed, and scores the set's lowest reward, or 0.

    If all have failed, there is no mean.
    """
    samples = [outcome for row in rows for outcome in row]
    failures = sum(each.score.reward is None for each in samples)
    if not skip_failures and failures < len(samples):
        lowest = lowest_reward(samples)
        samples = [with_reward(each, lowest) for each in samples]
    rewards = [outcome.score.reward for outcome in samples if outcome.score.reward is not None]
    passes = [
        [each.score.reward is not None and each.score.reward >= plan.pass_reward for each in row]
        for row in rows
    ]
    spread = rows[:: max(1, len(rows) // EXAMPLES)][:EXAMPLES]
    return EvalMetrics(
        name=plan.name,
        version=version,
        reward_mean=fmean(rewards) if rewards else None,
        k=plan.samples,
        avg_at_k=fmean(map(fmean, passes)),
        pass_at_k=fmean(map(any, passes)),
        rows=len(rows),
        skipped_rows=plan.rows - len(rows),
        reward_failures=failures,
        finished_fraction=fmean(outcome.finished for outcome in samples),
        tokens_mean=tokens / len(samples),
        sampling=plan.sampling,
        examples=[row[0].example for row in spread if row[0].example],
        **breakdown(samples),
    )
