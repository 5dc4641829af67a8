"""The coordinator's account of a run: totals, and the lines of its files."""

from collections import Counter, defaultdict, deque
from statistics import fmean

import msgspec

from tailrace.core.metrics import EvalMetrics, StepMetrics, Totals, UpdateMetrics
from tailrace.core.records import Episode, Example, Group, Score
from tailrace.core.rundir import RunDir, append_lines, unpublished
from tailrace.staleness.filters import has_equal_rewards

EXAMPLES = 3


class Journal:
    def __init__(self, run_dir: RunDir, transport: str) -> None:
        self.totals = Totals()
        self.first_examples: list[Example] = []
        self.examples: list[Example] = []
        self.first_reward_failure = ""
        self._run_dir, self._transport = run_dir, transport
        self._new_steps: deque[StepMetrics] = deque(maxlen=1000)
        self._new_evals: deque[EvalMetrics] = deque(maxlen=1000)
        # Since the previous step.
        self._step_began = 0.0
        self._generated_before = 0
        self._dropped = 0
        self._filtered_rewards: list[float] = []

    def start(self, elapsed_s: float) -> None:
        self._step_began = elapsed_s

    def scored(self, score: Score) -> None:
        if score.failure:
            _increment(self.totals.reward_failures, score.failure)
            self.first_reward_failure = self.first_reward_failure or score.detail

    def dropped(self, group: Group, reason: str, detail: str) -> None:
        _increment(self.totals.drops, reason)
        self._dropped += 1
        if reason == "filtered":
            self._filtered_rewards += [e.reward for e in group.episodes if e.reward is not None]
        line = _group_line(group, "dropped") | {"reason": reason, "detail": detail}
        append_lines(self._run_dir.groups, [line])

    def committed(
        self, step: int, groups: list[Group], update: UpdateMetrics, elapsed_s: float
    ) -> None:
        episodes = [episode for group in groups for episode in group.episodes]
        trained = [episode for episode in episodes if episode.reward is not None]
        outcomes = [episode.outcome for episode in trained if episode.outcome]
        rewards = [episode.reward for episode in trained if episode.reward is not None]
        extras = defaultdict(list)
        for outcome in outcomes:
            for name, value in outcome.score.extras.items():
                extras[name].append(value)
        ages, continued = _token_ages(trained, step - 1)
        line = StepMetrics(
            **msgspec.structs.asdict(update),
            step=step,
            elapsed_s=round(elapsed_s, 3),
            step_s=round(elapsed_s - self._step_began, 3),
            groups=len(groups),
            samples=len(trained),
            reward_mean=fmean(rewards),
            reward_mean_unfiltered=fmean(rewards + self._filtered_rewards),
            reward_extras={name: fmean(values) for name, values in extras.items()},
            reward_failures=len(episodes) - len(trained),
            finished_fraction=fmean(outcome.finished for outcome in outcomes),
            zero_advantage_groups=sum(map(has_equal_rewards, groups)),
            dropped_groups=self._dropped,
            generated_tokens=self.totals.generated_tokens - self._generated_before,
            trained_tokens=ages.total(),
            staleness_max=max(ages),
            staleness_mean=sum(age * count for age, count in ages.items()) / ages.total(),
            continued_trajectories=continued,
            weights_transport=self._transport,
        )
        lines = [_group_line(group, "committed") | {"step": step} for group in groups]
        append_lines(self._run_dir.groups, lines)
        append_lines(self._run_dir.metrics, [line])
        self._close_step(line, ages, [o.example for o in outcomes if o.example][:EXAMPLES])

    def _close_step(self, line: StepMetrics, ages: Counter[int], examples: list[Example]) -> None:
        self._new_steps.append(line)
        self.totals.trained_tokens += line.trained_tokens
        self.totals.continued_trajectories += line.continued_trajectories
        self.totals.nonfinite_steps += line.nonfinite
        for age, count in ages.items():
            self.totals.token_ages[age] = self.totals.token_ages.get(age, 0) + count
        self.examples, self.first_examples = examples, self.first_examples or examples
        self._step_began, self._generated_before = line.elapsed_s, self.totals.generated_tokens
        self._dropped, self._filtered_rewards = 0, []

    def evaluated(self, metrics: EvalMetrics, elapsed_s: float) -> None:
        line = msgspec.structs.replace(metrics, elapsed_s=round(elapsed_s, 3))
        append_lines(self._run_dir.evals, [line])
        self._new_evals.append(line)

    def publish_final(self) -> None:
        unpublished(self._run_dir.final).rename(self._run_dir.final)

    def take_news(self) -> tuple[list[StepMetrics], list[EvalMetrics]]:
        news = list(self._new_steps), list(self._new_evals)
        self._new_steps.clear()
        self._new_evals.clear()
        return news


def _increment(counts: dict[str, int], key: str) -> None:
    counts[key] = counts.get(key, 0) + 1


def _token_ages(episodes: list[Episode], version: int) -> tuple[Counter[int], int]:
    """Policy tokens by age when trained from `version`, and the trajectories that span versions."""
    ages: Counter[int] = Counter()
    continued = 0
    for trajectory in (each for episode in episodes for each in episode.trajectories):
        for segment in trajectory.segments:
            if segment.version is not None:
                ages[version - segment.version] += len(segment.tokens)
        continued += len({segment.version for segment in trajectory.segments} - {None}) > 1
    return ages, continued


def _group_line(group: Group, state: str) -> dict[str, object]:
    tokens: Counter[int] = Counter()
    for episode in group.episodes:
        for segment in (each for t in episode.trajectories for each in t.segments):
            if segment.version is not None:
                tokens[segment.version] += len(segment.tokens)
    return {
        "group": group.id,
        "row": group.row,
        "engine": group.engine,
        "state": state,
        "rewards": [episode.reward for episode in group.episodes],
        "tokens_by_version": dict(tokens),
    }
