"""Keeping the export that has done best in one evaluation set.

The trainer exports each version that the set will see as a candidate. Its result may come before
or after that. A result is compared only with one that was measured in the same way.
"""

import shutil

import msgspec
from msgspec.structs import replace

from tailrace.core.metrics import EvalMetrics
from tailrace.core.plan import PolicyPlan
from tailrace.core.rundir import RunDir, unpublished, unused, write_json

_RESULT, _METHOD = "evaluation.json", "method.json"


class Best:
    def __init__(self, run_dir: RunDir, plan: PolicyPlan) -> None:
        self._run_dir, self._name = run_dir, plan.recipe.run.keep_best
        self._results: dict[int, EvalMetrics] = {}
        self._method = _method(plan, self._name) if self._name else {}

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
            if (held := self._held()) and not self._is_comparable(held, result):
                best.rename(unused(best.with_name("best-earlier")))
            if self._is_better(result):
                write_json(candidate / _RESULT, result)
                write_json(candidate / _METHOD, self._method)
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

    def _is_comparable(self, held: EvalMetrics, result: EvalMetrics) -> bool:
        if (record := self._run_dir.best / _METHOD).exists():
            return bool(msgspec.json.decode(record.read_bytes()) == self._method)
        # Format 1 need not have that file. Its mean then leaves failed rewards out.
        old, new = ((e.name, e.rows, e.k, e.sampling) for e in (held, result))
        if is_alike := old == new and not held.reward_failures:
            write_json(record, self._method)
        return is_alike

    def _is_better(self, result: EvalMetrics) -> bool:
        if result.reward_mean is None:
            return False
        return (held := self._held()) is None or result.reward_mean > (held.reward_mean or 0)


def _method(plan: PolicyPlan, name: str) -> object:
    """All that decides on the set's mean reward, besides the weights."""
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
