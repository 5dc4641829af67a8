"""Rewrites the tables of docs/recipe.md from the declarations of the recipe's keys.

A table stands between `<!-- keys: NAMES -->` and `<!-- end -->`. The names are sections or single
keys; a key that is named by itself is left out of its section's table. Every section needs a table.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from msgspec import NODEFAULT, inspect

from tailrace.core.recipe.keys import Key
from tailrace.core.recipe.schema import ROOT, value_types

PAGE = Path(__file__).parents[2] / "docs/recipe.md"
_TABLE = re.compile(r"(<!-- keys: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)
_HEAD = ["| key | default | meaning | resume |", "|---|---|---|---|"]


def with_tables(page: str) -> str:
    """The page with every table up to date."""
    named = [name for match in _TABLE.finditer(page) for name in match[2].split()]
    rows: dict[str, list[str]] = {name: [] for name in named}
    first_with: dict[int, str] = {}
    for name, key in _documented():
        # Keys that two sections inherit, as `data` and `eval` do, are described once.
        first = first_with.setdefault(id(key.annotation), name)
        meaning = (_default(key), _meaning(key)) if first == name else ("", f"As `{first}`")
        row = f"| `{name}` | {' | '.join(meaning)} | {_on_resume(key)} |"
        rows[name if name in rows else name.partition(".")[0]].append(row)

    def table(match: re.Match[str]) -> str:
        lines = [row for name in match[2].split() for row in rows[name]]
        lines.sort(key=lambda row: "| As `" in row)
        return "\n".join([match[1], *_HEAD, *lines, "", match[3]])

    return _TABLE.sub(table, page)


def _documented() -> Iterator[tuple[str, Key]]:
    """Each key, and for a table such as `reward.parts` the keys that only its entries have."""
    keys = [(name, key) for name, key in ROOT.walk() if not key.children]
    known = {id(key.annotation) for _, key in keys}
    for name, key in keys:
        yield name, key
        for inner, each in key.item.walk(f"{name}.NAME.") if key.item else ():
            if not each.children and id(each.annotation) not in known:
                yield inner, each


def _default(key: Key) -> str:
    value = key.default_value
    if key.default or value is NODEFAULT:
        return key.default or "required"
    if value in (None, (), {}):
        return "none"
    if isinstance(value, float):
        return f"`{value:g}`"
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _meaning(key: Key) -> str:
    meaning, kind = key.description, None if key.item else value_types(key)[0]
    if choices := kind.values if isinstance(kind, inspect.LiteralType) else key.choices:
        is_list = isinstance(kind, inspect.VarTupleType)
        meaning += f": {'a list of ' * is_list}{_either(choices)}"
    if key.needs:
        needed, _, values = key.needs.partition("=")
        meaning += f". Needs {_either(needed.split('|'))}"
        meaning += f" with {_either(values.split('|'))}" if values else ""
    return meaning


def _on_resume(key: Key) -> str:
    if key.on_resume == "ignored" and key.names in ("model", "data"):
        return "may move"  # Their contents are compared instead.
    return "no" if key.on_resume == "fixed" else "yes"


def _either(names: tuple[str, ...] | list[str]) -> str:
    *others, last = (f"`{name}`" for name in names)
    return f"{', '.join(others)} or {last}" if others else last


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text()))
