"""What the command remembers of a run's statuses."""

import time
from collections import Counter, deque

import msgspec

from tailrace.core.metrics import EvalMetrics, Status, StepMetrics
from tailrace.core.rundir import RunDir, read_lines

RATE_WINDOW_S = 20.0


class Progress:
    def __init__(self) -> None:
        self.status: Status | None = None
        self.stopping = False
        self.first_step: StepMetrics | None = None
        self.last_step: StepMetrics | None = None
        self.rewards: deque[float] = deque(maxlen=40)
        self.steps_with_signal = 0
        self.first_evals: dict[str, EvalMetrics] = {}
        self.last_evals: dict[str, EvalMetrics] = {}
        self._counts: deque[tuple[float, int, int]] = deque()
        self.restarts: Counter[str] = Counter()

    def recall(self, run_dir: RunDir) -> None:
        """Takes what the run's files hold, after a rollback or from an earlier command."""
        self.first_evals, self.last_evals, self.first_step, self.last_step = {}, {}, None, None
        for line in deque(read_lines(run_dir.metrics), maxlen=1):
            self.first_step = self.last_step = msgspec.json.decode(line, type=StepMetrics)
            self.steps_with_signal += self.last_step.zero_advantage_groups < self.last_step.groups
        for line in read_lines(run_dir.evals):
            self._evaluated(msgspec.json.decode(line, type=EvalMetrics))

    def _evaluated(self, result: EvalMetrics) -> None:
        self.first_evals.setdefault(result.name, result)
        self.last_evals[result.name] = result

    def update(self, status: Status, stopping: bool) -> None:
        self.status, self.stopping = status, stopping
        for step in status.new_steps:
            self.first_step, self.last_step = self.first_step or step, step
            self.rewards.append(step.reward_mean)
            self.steps_with_signal += step.zero_advantage_groups < step.groups
        for result in status.new_evals:
            self._evaluated(result)
        if status.phase == "starting":
            self._counts.clear()  # A rollback has lowered the totals.
        else:
            now, totals = time.monotonic(), status.totals
            self._counts.append((now, totals.generated_tokens, totals.trained_tokens))
            while now - self._counts[0][0] > RATE_WINDOW_S:
                self._counts.popleft()

    def rates(self) -> tuple[float, float]:
        """Tokens generated and trained a second, lately."""
        if len(self._counts) < 2:
            return 0.0, 0.0
        seconds, generated, trained = (
            new - old for old, new in zip(self._counts[0], self._counts[-1], strict=True)
        )
        return generated / seconds, trained / seconds
