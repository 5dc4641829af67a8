"""An argument's value: a literal like JSON's or Python's, or bare text typed by a schema."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

Quotes = tuple[str, str]
"""The marks that open and close a string in which nothing is escaped."""

_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_SCALAR = re.compile(rf"(?:{'|'.join(_WORDS)})\b|-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?", re.ASCII)
_STRING = re.compile(r"""("{3}|'{3}|["'])((?:\\.|(?!\1)[^\\])*+)\1""", re.DOTALL)
_ESCAPE = re.compile(r"\\(?:[xuU]((?<=x)\w{2}|(?<=u)\w{4}|(?<=U)\w{8})|(.))", re.DOTALL)
_ESCAPED = dict(zip("ntrbf\\/\"'", "\n\t\r\b\f\\/\"'", strict=True))
_BARE_KEY = re.compile(r"""[^<"':,{}\[\]]+(?=:)""")
_SPACE = re.compile(r"\s*")
_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}


def read_literal(text: str, at: int, quotes: Quotes | None = None) -> tuple[Any, int]:
    """The value that starts at `at`, and where it ends. Raises ValueError if there is none."""
    at = skip_space(text, at)
    if quotes and text.startswith(quotes[0], at):
        end = text.index(quotes[1], at + len(quotes[0]))
        return text[at + len(quotes[0]) : end], end + len(quotes[1])
    if found := _STRING.match(text, at):
        halves = _ESCAPE.sub(_unescaped, found[2]).encode("utf-16", "surrogatepass")
        return halves.decode("utf-16"), found.end()
    if found := _SCALAR.match(text, at):
        word = found[0]
        return _WORDS[word] if word in _WORDS else json.loads(word), found.end()
    if closing := {"[": "]", "(": ")", "{": "}"}.get(text[at : at + 1]):
        return _read_container(text, at + 1, closing, quotes)
    raise ValueError("no value")


def _read_container(text: str, at: int, closing: str, quotes: Quotes | None) -> tuple[Any, int]:
    items: list[Any] = []
    item: Any
    while not text.startswith(closing, at := skip_space(text, at)):
        if closing == "}" and (bare := _BARE_KEY.match(text, at)):
            item, at = bare[0].strip(), bare.end()
        else:
            item, at = read_literal(text, at, quotes)
        if closing == "}":
            value, at = read_literal(text, _past(":", text, at), quotes)
            item = str(item), value
        items.append(item)
        if not text.startswith(closing, skip_space(text, at)):
            at = _past(",", text, at)
    return dict(items) if closing == "}" else items, at + 1


def _past(sign: str, text: str, at: int) -> int:
    if not text.startswith(sign, at := skip_space(text, at)):
        raise ValueError(f"no {sign}")
    return at + 1


def skip_space(text: str, at: int) -> int:
    return found.end() if (found := _SPACE.match(text, at)) else at


def _unescaped(found: re.Match[str]) -> str:
    if found[1]:
        return chr(min(int(found[1], 16), 0x110000))  # Past the last character, this raises.
    return _ESCAPED.get(found[2], found[0])


def typed(text: str, parameters: Mapping[str, Any], key: str) -> Any:
    """The value that bare text stands for. It stays text wherever the schema allows only that."""
    allowed = set(_types(properties(parameters).get(key), parameters))
    with suppress(ValueError, RecursionError):
        value, end = read_literal(text, 0)
        kinds = _TYPES.get(type(value), set())
        if kinds and not text[end:].strip() and ("string" not in allowed or kinds & allowed):
            return value
    return text


def properties(parameters: Mapping[str, Any]) -> Mapping[str, Any]:
    """The schema of each parameter. Some datasets list them without `properties` around them."""
    found = parameters.get("properties", parameters)
    return found if isinstance(found, Mapping) else {}


def _types(schema: Any, root: Mapping[str, Any], depth: int = 0) -> Iterator[str]:
    if not isinstance(schema, Mapping) or depth > 8:
        return
    named = schema.get("type", [])
    for name in named if isinstance(named, list) else [named]:
        yield "string" if str(name).lower().startswith("str") else str(name).lower()
    if schema.get("nullable"):
        yield "null"
    for value in [*(schema.get("enum") or ()), *([schema["const"]] if "const" in schema else ())]:
        yield from _TYPES.get(type(value), {"string"})
    inner = [each for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key) or ()]
    if "$ref" in schema:
        shared = root.get("$defs") or root.get("definitions") or {}
        inner.append(shared.get(str(schema["$ref"]).rpartition("/")[2]))
    for each in inner:
        yield from _types(each, root, depth + 1)
