"""Evaluation: running and scoring every row of a set at one version, and summing up the scores."""

from statistics import fmean

import msgspec
from msgspec.structs import replace

from tailrace.core.errors import InputError, RunError
from tailrace.core.metrics import EvalMetrics, SampleLine, breakdown
from tailrace.core.plan import EvalPlan, PolicyPlan, derive_seed
from tailrace.core.recipe.config import Recipe
from tailrace.core.records import EpisodeRecord, Outcome, Payload, Score
from tailrace.dataflow.messages import Evaluated
from tailrace.engines.protocol import Engine
from tailrace.rollout.data.dataset import Dataset, TooLongError
from tailrace.rollout.environments.server import ServerLostError
from tailrace.rollout.episodes import EpisodeRunner
from tailrace.rollout.recorder import EpisodeRecorder
from tailrace.rollout.rewards import styles
from tailrace.rollout.tasks import run_together
from tailrace.staleness.filters import lowest_reward, with_reward
from tailrace.staleness.store import outcome_for_policy

EXAMPLES = 3
READABLE_SAMPLES = 200
"""How many samples of one evaluation are written out, unless `run.record_samples` is set."""


class Evaluation:
    """Evaluates one policy on one set. Other policies answer at the version they happen to hold."""

    def __init__(
        self, policy: PolicyPlan, plan: EvalPlan, runner: EpisodeRunner, engines: dict[str, Engine]
    ) -> None:
        self.generated_tokens, self._policy, recipe = 0, policy, policy.recipe
        self._recipe, self._plan, self._runner = recipe, plan, runner
        self._generators = runner.generators(engines, plan.name)
        given = recipe.eval_setting(plan.name, "max_new_tokens", recipe.rollout.max_new_tokens)
        self._prompts = runner.prompts(plan.name, given)

    async def run(self, version: int, max_sequences: int) -> Evaluated:
        """Evaluates `version`, which the engine must keep serving until this returns."""
        plan, tokens_before = self._plan, self.generated_tokens
        indices = iter(range(plan.rows))
        outcomes: dict[int, list[Outcome]] = {}

        async def take_rows() -> None:
            for index in indices:
                try:
                    outcomes[index] = await self._run_row_with_retries(version, index)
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

    async def _run_row_with_retries(self, version: int, index: int) -> list[Outcome]:
        """A row that loses its server every time counts as failed, with the cause."""
        for _ in range(self._recipe.rollout.retries + 1):
            try:
                return await self._run_row(version, index)
            except ServerLostError as error:
                score = styles.failed(f"row {index}: {error}")
        return [Outcome(score, finished=False, stop_reason="error")] * self._plan.samples

    async def _run_row(self, version: int, index: int) -> list[Outcome]:
        # The same draws for every version, so that two results differ by less noise.
        seed = self._recipe.run.seed, "eval", self._plan.name, index
        numbers = range(self._plan.samples)
        recorders = {
            n: EpisodeRecorder(EpisodeRecord(), self._generators, derive_seed(*seed, n))
            for n in numbers
        }
        outcomes: dict[int, Outcome] = {}

        async def scored(new: dict[int, Outcome]) -> None:
            outcomes.update(new)
            records = (recorders[number].record for number in new)
            for made_by, count in (
                s for each in records for s in each.sampled(self._policy.policy)
            ):
                if made_by != version:
                    raise RunError(f"the engine left version {version} during its evaluation")
                self.generated_tokens += count

        task = await self._runner.task(self._prompts, index, derive_seed(*seed))
        await self._runner.play(task, recorders, scored)
        field, limit_reward = self._policy.reward_field, self._recipe.agent.limit_reward
        return [outcome_for_policy(outcomes[n], field, limit_reward) for n in numbers]

    def _readable(self, samples: list[Outcome]) -> list[Payload]:
        if not self._recipe.run.record_samples:
            # Up to half of the room goes to failed samples, wherever in the set they are.
            failed = [each for each in samples if each.score.failure][: READABLE_SAMPLES // 2]
            sound = [each for each in samples if each.readable and not each.score.failure]
            samples = (failed + sound)[:READABLE_SAMPLES]
        if self._policy.reward_field == "reward":
            return [each.readable for each in samples if each.readable]
        return [_with_own_reward(each.readable, each.score) for each in samples if each.readable]


def _with_own_reward(readable: Payload, score: Score) -> Payload:
    """A sample's line with the reward of one of several policies, in place of the episode's."""
    line = msgspec.json.decode(readable.data, type=SampleLine)
    line = replace(line, reward=score.reward, failure=score.detail)
    return Payload.of_json(msgspec.json.encode(line))


def data_fingerprints(recipe: Recipe, train: Dataset) -> dict[str, int]:
    """Checksums of the training data and of each evaluation set, by recipe key."""
    sets = {recipe.eval_source(name).key: Dataset.of(recipe, name) for name in recipe.eval_sets()}
    return {key: each.fingerprint() for key, each in ({"data.train": train} | sets).items()}


def summarize(
    plan: EvalPlan, version: int, rows: list[list[Outcome]], tokens: int, skip_failures: bool
) -> EvalMetrics:
    """The metrics of an evaluation, from the outcomes of each row.

    A sample whose reward failed has not passed. Unless `skip_failures`, it scores the set's lowest
    reward, or 0 if that is lower. If all have failed, there is no mean.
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
