"""Rewrites the tables of metrics in docs/ from the declarations of the metrics.

A table stands between `<!-- metrics: NAME -->` and `<!-- end -->`.
"""

import re
from pathlib import Path

from tailrace.core.metrics import EvalMetrics, StepMetrics, UpdateMetrics, declared
from tailrace.monitoring.exporters import FAMILIES

PAGES = [Path(__file__).parents[2] / "docs" / name for name in ("runs.md", "monitoring.md")]
_TABLE = re.compile(r"(<!-- metrics: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def with_tables(page: str) -> str:
    """The page with every table up to date."""
    tables = {"steps": _keys(StepMetrics), "evals": _keys(EvalMetrics), "prometheus": _families()}

    def table(match: re.Match[str]) -> str:
        head, *rows = tables[match[2]]
        lines = [f"| {' | '.join(row)} |" for row in (head, *rows)]
        return "\n".join([match[1], lines[0], "|---" * len(head) + "|", *lines[1:], "", match[3]])

    return _TABLE.sub(table, page)


def _keys(record: type) -> list[tuple[str, ...]]:
    """The trainer's figures come last."""
    metrics = declared(record)
    fields = sorted(metrics, key=UpdateMetrics.__struct_fields__.__contains__)
    return [("key", "meaning"), *((f"`{f}`", metrics[f].text.removesuffix(".")) for f in fields)]


def _families() -> list[tuple[str, ...]]:
    rows = []
    for name, each in FAMILIES.items():
        suffix = "_total" * (each.kind == "counter") + (f"{{{each.by}}}" if each.by else "")
        kind = f"step {each.kind}" if each in declared(StepMetrics).values() else str(each.kind)
        rows.append((f"`{name}{suffix}`", kind, each.text.removesuffix(".")))
    return [("`tailrace_...`", "type", "meaning"), *rows]


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(with_tables(path.read_text()))
