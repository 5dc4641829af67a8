"""Keeping the export that has done best in one evaluation set.

The trainer exports each version that the set will see as a candidate. Its result may come before
or after that.
"""

import shutil

import msgspec

from tailrace.core.metrics import EvalMetrics
from tailrace.core.rundir import RunDir, unpublished, unused, write_json

_RESULT = "evaluation.json"


class Best:
    def __init__(self, run_dir: RunDir, name: str | None) -> None:
        self._run_dir, self._name = run_dir, name
        self._results: dict[int, EvalMetrics] = {}

    def evaluated(self, result: EvalMetrics) -> None:
        if result.name == self._name:
            self._results[result.version] = result
            self.settle()

    def settle(self) -> None:
        best = self._run_dir.best
        for version, result in sorted(self._results.items()):
            candidate = self._run_dir.candidates / f"version-{version}"
            if not candidate.exists():
                continue
            del self._results[version]
            if (held := self._held()) and held.name != result.name:
                best.rename(unused(best.with_name("best-earlier")))
            if self._is_better(result):
                write_json(candidate / _RESULT, result)
                if best.exists():
                    best.rename(unpublished(best))
                candidate.rename(best)
                candidate = unpublished(best)
            shutil.rmtree(candidate, ignore_errors=True)

    def _held(self) -> EvalMetrics | None:
        record = self._run_dir.best / _RESULT
        return (
            msgspec.json.decode(record.read_bytes(), type=EvalMetrics) if record.exists() else None
        )

    def _is_better(self, result: EvalMetrics) -> bool:
        if result.reward_mean is None:
            return False
        return (held := self._held()) is None or result.reward_mean > (held.reward_mean or 0)
