"""The coordinator's account of a run: its totals, the lines of its files, and its best export."""

import os
import shutil
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from tailrace.core import metrics
from tailrace.core.checkpoint import JournalState
from tailrace.core.plan import PolicyPlan
from tailrace.core.records import EpisodeRecord, Example, Group, Payload, Score
from tailrace.core.rundir import RunDir, append_lines, read_json, unpublished, unused, write_json

EXAMPLES = 3
READABLE_GROUPS = 4
"""How many of a step's trained, failed and dropped groups are each written out as text."""

_decode = msgspec.json.Decoder(metrics.SampleLine).decode
_RESULT, _METHOD = "evaluation.json", "method.json"


class Journal:
    """Counts what happens to one policy, and writes a line for each step, group and evaluation."""

    def __init__(self, run_dir: RunDir, plan: PolicyPlan, state: JournalState) -> None:
        self.totals = state.totals
        self.first_examples: list[Example] = []
        self.examples: list[Example] = []
        self.first_reward_failure = ""
        self._run_dir, self._transport, self._state = run_dir, plan.placement.transport, state
        self._records_all = plan.recipe.run.record_samples
        self._best = Best(run_dir, plan)
        self._counter = run_dir.counter.open("r+b" if run_dir.counter.exists() else "wb", 0)
        self._flushed: int | None = None
        self.flush()
        self._new_steps: deque[metrics.StepMetrics] = deque(maxlen=1000)
        self._new_evals: deque[metrics.EvalMetrics] = deque(maxlen=1000)
        self._step_began = 0.0
        self._failed_drops = 0
        self._shown_leases: list[Group] = []
        """The groups of this step that are in `uncommitted.jsonl`."""
        run_dir.uncommitted.unlink(missing_ok=True)

    def start(self, elapsed_s: float) -> None:
        self._step_began = elapsed_s

    def close(self) -> None:
        self._counter.close()

    def state(self) -> JournalState:
        """The state to keep in a checkpoint, with the lengths of the files as they are now."""
        files = filter(Path.exists, self._run_dir.histories)
        self._state.lengths = {path.name: path.stat().st_size for path in files}
        return self._state

    def flush(self) -> None:
        """Stores the count of generated tokens, before any message or line can depend on them.

        A rollback can then count the tokens that it discards, whichever process was killed.
        """
        if self._flushed != self.totals.generated_tokens:
            self._flushed = self.totals.generated_tokens
            os.pwrite(self._counter.fileno(), b"%20d\n" % self._flushed, 0)

    def reward_failed(self, score: Score) -> None:
        _add(self.totals.reward_failures, {score.failure: 1})
        self.first_reward_failure = self.first_reward_failure or score.detail

    def dropped(self, step: int, group: Group, reason: str, detail: str) -> None:
        self.flush()
        line = _group_line(group, "dropped") | {"reason": reason, "detail": detail}
        _add(self.totals.drops, {reason: 1})
        self._state.dropped_lengths.append(_length([line]) or 0)
        if reason == "filtered":
            rewards = (each.reward for each in group.episodes if each.reward is not None)
            self._state.filtered_rewards += rewards
        append_lines(self._run_dir.groups, [line])
        self._failed_drops += (has_failure := _has_failure(group))
        count = self._failed_drops if has_failure else len(self._state.dropped_lengths)
        if self._records_all or count <= READABLE_GROUPS:
            append_lines(self._run_dir.examples, _sample_lines(step, [group], reason))

    def leased(self, step: int, groups: list[Group]) -> None:
        """Writes out a few of the groups that go to the trainer, to be read if the step fails.

        Never all, even with `run.record_samples`, since the trainer waits for this.
        """
        shown = self._shown_leases
        new = _readable(shown + groups)[len(shown) :]
        shown += new
        if lines := list(_sample_lines(step, new, "leased")):
            append_lines(self._run_dir.uncommitted, lines)

    def committed(
        self,
        step: int,
        groups: list[Group],
        trained_as: list[Group],
        windows: list[Group],
        replays: list[Group],
        update: metrics.UpdateMetrics,
        elapsed_s: float,
    ) -> None:
        """Records a step. `trained_as` are its `groups` as the trainer got them, with any masks.

        Rewards and episodes are counted with their group, and tokens in the step that trains them.
        """
        self.flush()
        state, tally, replayed, lines = self._state, _Tally(), _Tally(), []
        for group, seen in zip(groups, trained_as, strict=True):
            rewarded = _rewarded([seen])
            masked = sum([each.masked_tokens for each in rewarded])
            trained = tally.add(rewarded)
            lines.append(_group_line(group, "committed", trained, masked) | {"step": step})
        tally.add(_rewarded(windows))
        continued = tally.continued
        unfinished = tally.add([e for group in windows for e in group.episodes if not e.outcome])
        replayed.add(_rewarded(replays))
        ages, replay_ages = tally.ages(step - 1), replayed.ages(step - 1)
        ended = [e.outcome for g in groups for e in g.episodes if e.outcome and e.use == "train"]
        outcomes = [each for each in ended if each.score.reward is not None]
        rewards = [each.score.reward for each in ended if each.score.reward is not None]
        line = metrics.StepMetrics(
            **asdict(update),
            **metrics.breakdown(ended),
            step=step,
            elapsed_s=round(elapsed_s, 3),
            step_s=round(elapsed_s - self._step_began, 3),
            groups=len(groups),
            samples=len(outcomes),
            reward_mean=fmean(rewards),
            reward_mean_unfiltered=fmean(rewards + state.filtered_rewards),
            reward_failures=len([each for each in ended if each.score.failure]),
            finished_fraction=fmean([outcome.finished for outcome in outcomes]),
            dropped_groups=len(state.dropped_lengths),
            generated_tokens=self.totals.generated_tokens - state.generated_before,
            accepted_draft_tokens=state.accepted_draft_tokens,
            trained_tokens=ages.total(),
            unfinished_tokens=unfinished,
            masked_tokens=sum(line["masked_tokens"] for line in lines),
            length_trained=_length([each for each in lines if not each["masked_tokens"]]),
            length_masked=_length([each for each in lines if each["masked_tokens"]]),
            length_dropped=fmean(state.dropped_lengths) if state.dropped_lengths else None,
            staleness_max=max(ages, default=0),
            staleness_mean=sum(age * n for age, n in ages.items()) / max(1, ages.total()),
            continued_trajectories=continued,
            weights_transport=self._transport,
            replayed_groups=[each.id for each in replays],
            replayed_tokens=replay_ages.total(),
            replay_staleness_max=max(replay_ages, default=None),
        )
        append_lines(self._run_dir.groups, lines)
        readable = groups if self._records_all else _readable(groups)
        self._run_dir.uncommitted.unlink(missing_ok=True)
        append_lines(self._run_dir.examples, _sample_lines(step, readable, "trained"))
        append_lines(self._run_dir.metrics, [line])
        self._close_step(line, ages, [o.example for o in outcomes if o.example][:EXAMPLES])

    def _close_step(
        self, line: metrics.StepMetrics, ages: Counter[int], examples: list[Example]
    ) -> None:
        self._new_steps.append(line)
        for field, each in metrics.STEP_COUNTERS.items():
            total, count = getattr(self.totals, each.total or field), getattr(line, field)
            if each.by:
                _add(total, count)
            else:
                setattr(self.totals, each.total or field, total + count)
        _add(self.totals.token_ages, ages)
        self.examples, self.first_examples = examples, self.first_examples or examples
        self._step_began, self._failed_drops, self._shown_leases = line.elapsed_s, 0, []
        self._state = JournalState(self.totals, generated_before=self.totals.generated_tokens)
        self._best.settle()

    def drafts_accepted(self, tokens: int) -> None:
        self._state.accepted_draft_tokens += tokens

    def evaluated(
        self, result: metrics.EvalMetrics, samples: list[Payload], elapsed_s: float
    ) -> None:
        line = replace(result, elapsed_s=round(elapsed_s, 3))
        write_evaluation(self._run_dir, line, samples)
        self._new_evals.append(line)
        self._best.evaluated(line)

    def publish_final(self) -> None:
        self._best.settle()
        shutil.rmtree(self._run_dir.candidates, ignore_errors=True)
        unpublished(self._run_dir.final).rename(self._run_dir.final)
        self._run_dir.finished.touch()

    def take_news(self) -> tuple[list[metrics.StepMetrics], list[metrics.EvalMetrics]]:
        news = list(self._new_steps), list(self._new_evals)
        self._new_steps.clear()
        self._new_evals.clear()
        return news


def write_evaluation(run_dir: RunDir, result: metrics.EvalMetrics, samples: list[Payload]) -> None:
    """Writes an evaluation's samples, with those of one row as a group, and then its result."""
    path = run_dir.evaluation(result.name, result.version)
    fields = {"step": result.version, "set": result.name, "state": "evaluated"}
    lines = (_decode(each.data) for each in samples)
    path.parent.mkdir(exist_ok=True)
    unpublished(path).unlink(missing_ok=True)
    append_lines(unpublished(path), (replace(each, group=each.row, **fields) for each in lines))
    unpublished(path).replace(path)
    append_lines(run_dir.evals, [result])


def _add(counts: dict[Any, int], more: dict[Any, int]) -> None:
    for key, count in more.items():
        counts[key] = counts.get(key, 0) + count


def _readable(groups: list[Group]) -> list[Group]:
    """The groups of a step to write out as text: the first few, and a few with a failed reward."""
    first, rest = groups[:READABLE_GROUPS], groups[READABLE_GROUPS:]
    return first + list(filter(_has_failure, rest))[:READABLE_GROUPS]


def _has_failure(group: Group) -> bool:
    return any(each.outcome and each.outcome.score.failure for each in group.episodes)


def _sample_lines(step: int, groups: Iterable[Group], state: str) -> Iterator[metrics.SampleLine]:
    for group in groups:
        for episode in group.episodes:
            if (outcome := episode.outcome) and outcome.readable:
                fate = state if episode.use == "train" else episode.use
                reward = outcome.score.reward
                if outcome.score.failure:
                    fate, reward = "reward_failed", None
                line = replace(_decode(outcome.readable.data), failure=outcome.score.detail)
                yield replace(line, step=step, group=group.id, state=fate, reward=reward)


def _rewarded(groups: list[Group]) -> list[EpisodeRecord]:
    return [each for group in groups for each in group.episodes if each.reward is not None]


class _Tally:
    """Counts the tokens to train by version, and the trajectories that span versions."""

    def __init__(self) -> None:
        self._tokens: dict[int, int] = {}
        self.continued = 0

    def add(self, episodes: list[EpisodeRecord]) -> int:
        """Returns how many tokens these episodes have to train."""
        tokens, added = self._tokens, 0
        for episode in episodes:
            for trajectory in episode.trajectories:
                for version, count in trajectory.untrained():
                    tokens[version] = tokens.get(version, 0) + count
                    added += count
                if len(segments := trajectory.segments) > 1:
                    self.continued += len({each.version for each in segments} - {None}) > 1
        return added

    def ages(self, version: int) -> Counter[int]:
        return Counter({version - made_by: count for made_by, count in self._tokens.items()})


def _length(lines: list[dict[str, Any]]) -> float | None:
    """The mean number of tokens that the policy made in an episode of these groups."""
    tokens: int = sum(sum(line["tokens_by_version"].values()) for line in lines)
    return tokens / sum(len(line["rewards"]) for line in lines) if lines else None


def _group_line(group: Group, state: str, trained: int = 0, masked: int = 0) -> dict[str, Any]:
    """A line of `groups.jsonl`, in which each token is trained, masked or dropped.

    `trained` does not count the tokens of the group's windows.
    """
    by_version: dict[int, int] = {}
    for trajectory in group.trajectories():
        if trajectory.retracted:
            _add(by_version, trajectory.retracted)
        for segment in trajectory.segments:
            if (version := segment.version) is not None:
                by_version[version] = by_version.get(version, 0) + segment.length
    trained += sum(sum(each.tokens_by_version.values()) for each in group.windows)
    return {
        "group": group.id,
        "row": group.row,
        "engine": group.engine,
        "state": state,
        "rewards": [episode.reward for episode in group.episodes],
        "tokens_by_version": by_version,
        "trained_tokens": trained,
        "masked_tokens": masked,
        "dropped_tokens": sum(by_version.values()) - trained - masked,
        **({"windows": group.windows} if group.windows else {}),
    }


class Best:
    """Keeps the export that has done best in one evaluation set.

    The trainer exports each version that the set will see as a candidate, and its result may come
    before or after that. A result is compared only with one that was measured in the same way.
    """

    def __init__(self, run_dir: RunDir, plan: PolicyPlan) -> None:
        self._run_dir, self._name = run_dir, plan.recipe.run.keep_best
        self._results: dict[int, metrics.EvalMetrics] = {}
        self._method = _method(plan, self._name) if self._name else {}

    def evaluated(self, result: metrics.EvalMetrics) -> None:
        if result.name == self._name:
            self._results[result.version] = result
            self.settle()

    def settle(self) -> None:
        """Decides on each version that has both its result and its export by now."""
        best = self._run_dir.best
        for version, result in sorted(self._results.items()):
            candidate = self._run_dir.candidates / f"version-{version}"
            if not candidate.exists():
                continue
            del self._results[version]
            if (kept := self._best_result()) and not self._is_comparable(kept, result):
                best.rename(unused(best.with_name("best-earlier")))
            if self._is_better(result):
                write_json(candidate / _RESULT, result)
                write_json(candidate / _METHOD, self._method)
                if best.exists():
                    best.rename(unpublished(best))
                candidate.rename(best)
                candidate = unpublished(best)
            shutil.rmtree(candidate, ignore_errors=True)

    def _best_result(self) -> metrics.EvalMetrics | None:
        record = self._run_dir.best / _RESULT
        return read_json(record, metrics.EvalMetrics) if record.exists() else None

    def _is_comparable(self, kept: metrics.EvalMetrics, result: metrics.EvalMetrics) -> bool:
        if (record := self._run_dir.best / _METHOD).exists():
            return read_json(record, object) == self._method
        # An older run may lack that file, and its mean then leaves out failed rewards.
        old, new = ((e.name, e.rows, e.k, e.sampling) for e in (kept, result))
        if is_alike := old == new and not kept.reward_failures:
            write_json(record, self._method)
        return is_alike

    def _is_better(self, result: metrics.EvalMetrics) -> bool:
        if result.reward_mean is None:
            return False
        return (kept := self._best_result()) is None or result.reward_mean > (kept.reward_mean or 0)


def _method(plan: PolicyPlan, name: str) -> object:
    """Every setting that affects the set's mean reward, as JSON values."""
    recipe, settings = plan.recipe, next(each for each in plan.evals if each.name == name)
    method = {
        "settings": replace(settings, every=0, pass_reward=0),
        "rows": plan.fingerprints.get(recipe.eval_source(name).key),
        "reading": replace(recipe.eval_source(name), files=()),
        "longest_prompt": recipe.data.max_prompt_tokens,
        "scoring": plan.scoring,
        "on_failure": recipe.reward.on_failure,
    }
    return msgspec.json.decode(msgspec.json.encode(method))
