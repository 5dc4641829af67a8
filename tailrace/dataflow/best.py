"""Keeping the export that has done best in one evaluation set.

The trainer exports each version that the set will see as a candidate. Its result may come before
or after that. A result is compared only with one that was measured in the same way.
"""

import shutil

import msgspec
from msgspec.structs import replace

from tailrace.core.metrics import EvalMetrics
from tailrace.core.plan import PolicyPlan
from tailrace.core.rundir import RunDir, read_json, unpublished, unused, write_json

_RESULT, _METHOD = "evaluation.json", "method.json"


class Best:
    """Moves a candidate export to `best/` if its result beats the one there, else deletes it."""

    def __init__(self, run_dir: RunDir, plan: PolicyPlan) -> None:
        self._run_dir, self._name = run_dir, plan.recipe.run.keep_best
        self._results: dict[int, EvalMetrics] = {}
        self._method = _method(plan, self._name) if self._name else {}

    def evaluated(self, result: EvalMetrics) -> None:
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

    def _best_result(self) -> EvalMetrics | None:
        record = self._run_dir.best / _RESULT
        return read_json(record, EvalMetrics) if record.exists() else None

    def _is_comparable(self, kept: EvalMetrics, result: EvalMetrics) -> bool:
        if (record := self._run_dir.best / _METHOD).exists():
            return read_json(record, object) == self._method
        # An older run may lack that file, and its mean then leaves out failed rewards.
        old, new = ((e.name, e.rows, e.k, e.sampling) for e in (kept, result))
        if is_alike := old == new and not kept.reward_failures:
            write_json(record, self._method)
        return is_alike

    def _is_better(self, result: EvalMetrics) -> bool:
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
