"""The store: the tokens and scores of the groups in flight, and which of them are trained."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count, groupby, repeat
from operator import attrgetter

from msgspec.structs import replace

from tailrace.core.errors import shorten
from tailrace.core.records import (
    EpisodeRecord,
    Group,
    ImageRef,
    Outcome,
    Payload,
    Score,
    Segment,
    SegmentRow,
    ToolResult,
    Trajectory,
)

_LIMITS = ("max_turns", "max_tokens", "context", "timeout")


@dataclass(slots=True)
class _Run:
    """Consecutive segments of one version that came in batches, and are not yet in their record.

    Most are not read until their group is whole, so they are joined without becoming `Segment`s.
    """

    record: Trajectory
    version: int
    end: int
    """The sequence of the next segment."""
    tokens: list[bytes]
    logprobs: list[bytes]

    def settle(self, join: bool) -> None:
        """Adds them to the record: each as it came, or as one segment."""
        segments, version = self.record.segments, self.version
        if join:
            tokens, logprobs = b"".join(self.tokens), b"".join(self.logprobs)
            segments.append(Segment(len(segments), version, tokens, logprobs))
        else:
            numbers = count(len(segments))
            segments += map(Segment, numbers, repeat(version), self.tokens, self.logprobs)


class Store:
    """The groups in flight by id. A write that is sent twice changes nothing."""

    def __init__(self) -> None:
        self._groups: dict[int, Group] = {}
        self._unscored: dict[int, int] = {}
        self._runs: defaultdict[int, dict[tuple[int, ...], _Run]] = defaultdict(dict)
        """A group's runs, each trajectory's in order. The key of one that can grow is its episode
        and trajectory; that of an earlier one also has its end."""

    def __getitem__(self, group: int) -> Group:
        """The group with all that is stored of it. After an `extend`, ask for it again."""
        if group in self._runs:
            for run in self._runs.pop(group).values():
                run.settle(join=False)
        return self._groups[group]

    def __len__(self) -> int:
        return len(self._groups)

    def __contains__(self, group: int) -> bool:
        return group in self._groups

    def open(self, group: int, row: int, size: int, baseline: bool = False) -> None:
        episodes = [EpisodeRecord() for _ in range(size)]
        episodes += [EpisodeRecord(use="baseline")] if baseline else []
        self._groups[group], self._unscored[group] = Group(group, row, episodes), len(episodes)

    def restore(self, group: Group) -> None:
        self._groups[group.id] = group
        self._unscored[group.id] = sum(each.outcome is None for each in group.episodes)

    def copy(self, group: int) -> Group:
        """A copy that later writes do not change. Segments are immutable, so they are shared."""
        episodes = [
            replace(
                episode,
                trajectories=[replace(t, segments=t.segments[:]) for t in episode.trajectories],
                results=dict(episode.results),
            )
            for episode in self[group].episodes
        ]
        return replace(self._groups[group], episodes=episodes)

    def begin(
        self,
        group: int,
        episode: int,
        trajectory: int,
        policy: str,
        ids: Payload,
        images: tuple[ImageRef, ...] = (),
    ) -> None:
        trajectories = self._groups[group].episodes[episode].trajectories
        if trajectory == len(trajectories):
            trajectories.append(Trajectory(policy, ids, images=images))
        else:
            _check_resend(trajectory, len(trajectories), f"trajectory of group {group}")

    def append(
        self, group: int, episode: int, trajectory: int, segment: Segment
    ) -> Trajectory | None:
        """Returns the trajectory that has grown. A resend changes nothing and returns None."""
        record = self[group].episodes[episode].trajectories[trajectory]
        if segment.sequence != len(record.segments):
            _check_resend(segment.sequence, len(record.segments), f"segment of group {group}")
            return None
        record.segments.append(segment)
        return record

    def extend(
        self, rows: Iterable[SegmentRow], accepts: Callable[[int, int], bool], policy: str
    ) -> int:
        """Like `append` for each row whose group and attempt `accepts` allows.

        Returns how many of the new tokens `policy` made.
        """
        size, last_group, last_attempt = 0, -1, -1
        runs = None
        for group, attempt, episode, trajectory, sequence, version, tokens, logprobs in rows:
            if group != last_group or attempt != last_attempt:
                last_group, last_attempt = group, attempt
                runs = self._runs[group] if accepts(group, attempt) else None
            if runs is None:
                continue
            run = runs.get((episode, trajectory))
            if run and run.end == sequence and run.version == version:
                run.end += 1
                run.tokens.append(tokens)
                run.logprobs.append(logprobs)
            else:
                record = self._groups[group].episodes[episode].trajectories[trajectory]
                if sequence != (stored := run.end if run else len(record.segments)):
                    _check_resend(sequence, stored, f"segment of group {group}")
                    continue
                if run:
                    runs[episode, trajectory, run.end] = runs.pop((episode, trajectory))
                run = _Run(record, version, sequence + 1, [tokens], [logprobs])
                runs[episode, trajectory] = run
            if run.record.policy == policy:
                size += len(tokens)
        return size // 4

    def remember(self, group: int, episode: int, key: str, result: ToolResult) -> None:
        if (record := self._groups[group].episodes[episode]).outcome is None:
            record.results[key] = result

    def score(self, group: int, episode: int, outcome: Outcome) -> bool:
        """Ends an episode. A resend changes nothing and returns False."""
        record = self._groups[group].episodes[episode]
        if record.outcome is not None:
            return False
        record.outcome, record.results = outcome, {}
        self._unscored[group] -= 1
        return True

    def compact(self, group: int) -> None:
        """Joins neighbouring segments of one version, in a group that is written to no more.

        All that reads it later then pays by the version, and not by `rollout.segment_tokens`.
        """
        episodes = self._groups[group].episodes
        with_records = [t for episode in episodes for t in episode.trajectories if t.segments]
        for run in self._runs.pop(group, {}).values():
            run.settle(join=True)
        for each in with_records:
            each.segments = compacted(each).segments

    def is_whole(self, group: int) -> bool:
        return self._unscored[group] == 0

    def scored_share(self, group: int) -> float:
        return 1 - self._unscored[group] / len(self._groups[group].episodes)

    def remove(self, group: int) -> Group:
        removed = self[group]
        del self._groups[group], self._unscored[group]
        return removed


def compacted(trajectory: Trajectory) -> Trajectory:
    """A copy with one segment for each run of tokens from one version."""
    runs = enumerate(groupby(trajectory.segments, attrgetter("version")))
    return replace(trajectory, segments=[_joined(n, list(run)) for n, (_, run) in runs])


def _joined(sequence: int, run: list[Segment]) -> Segment:
    tokens = b"".join([each.raw_tokens for each in run])
    if (version := run[0].version) is None:
        images = tuple(image for each in run for image in each.images)
        return Segment(sequence, None, tokens, None, images=images)
    logprobs = b"".join([each.raw_logprobs or b"" for each in run])
    columns = {
        name: Payload(b"".join(each.columns[name].data for each in run if name in each.columns))
        for name in run[0].columns
    }
    return Segment(sequence, version, tokens, logprobs, columns)


def _check_resend(number: int, stored: int, what: str) -> None:
    if number > stored:
        raise ValueError(f"a {what} is missing: got number {number} after {stored} were stored")


def masked(group: Group, oldest: int) -> Group:
    """A copy in which tokens from before version `oldest` are context, like the environment's."""
    episodes = [
        replace(
            episode,
            trajectories=[_masked(each, oldest) for each in episode.trajectories],
            masked_tokens=sum(n for version, n in episode.sampled() if version < oldest),
        )
        for episode in group.episodes
    ]
    return replace(group, episodes=episodes)


def _masked(trajectory: Trajectory, oldest: int) -> Trajectory:
    segments = [
        Segment(each.sequence, None, each.raw_tokens, None)
        if each.version is not None and each.version < oldest
        else each
        for each in trajectory.segments
    ]
    return replace(trajectory, segments=segments)


def outcome_for_policy(outcome: Outcome, field: str, limit_reward: float) -> Outcome:
    """The outcome with the score's `field` as its reward, for one of several policies."""
    score = outcome.score
    if field == "reward" or score.reward is None:
        return outcome
    # An episode that a limit has ended may not have come to its fields.
    usual = limit_reward if outcome.stop_reason in _LIMITS else None
    reward = score.extras.get(field, score.extras.get(f"episode/{field}", usual))
    if reward is None:
        has = shorten(", ".join(["reward", *score.extras]), 200)
        detail = f"the reward has no number named {field!r} for that policy; it has {has}"
        return replace(outcome, score=Score(None, score.extras, "error", detail))
    example = outcome.example and replace(outcome.example, reward=reward)
    return replace(outcome, score=replace(score, reward=reward), example=example)


def keep_only_policy(group: Group, policy: str) -> None:
    """Removes the other policies' trajectories. An episode that is left with none is spare."""
    for episode in group.episodes:
        episode.trajectories = [each for each in episode.trajectories if each.policy == policy]
        if episode.reward is not None and not episode.length:
            episode.use = "spare"
