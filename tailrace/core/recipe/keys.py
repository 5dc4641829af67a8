"""How a recipe key is declared: the types of its value, and `key()` for everything else.

A key is one field of a section, such as those in `config.py`. Its validation, the handling of its
paths, what a resume or `join` may do with it, and its row in `docs/recipe.md` follow from that.
"""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, get_args, get_origin

from msgspec import NODEFAULT, Meta, Struct
from msgspec.structs import fields, replace

Count = Annotated[int, Meta(ge=1, le=10**9)]
Natural = Annotated[int, Meta(ge=0, le=10**9)]
Size = Annotated[int, Meta(ge=1, le=65_536)]
Processes = Annotated[int, Meta(ge=1, le=1024)]
Positive = Annotated[float, Meta(gt=0)]
NonNegative = Annotated[float, Meta(ge=0)]
Seconds = Annotated[float, Meta(gt=0, le=10**6)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Share = Annotated[float, Meta(gt=0, le=1)]
Beta = Annotated[float, Meta(ge=0, lt=1)]
Text = Annotated[str, Meta(min_length=1)]
Texts = tuple[Text, ...]
Files = Text | Texts
Range = tuple[NonNegative, NonNegative]
"""A pair [low, high]."""
Table = dict[str, Any]
"""Keys and values of the user's choice."""

Kind = Literal["data", "code", "model", "template", "program", "command", "folder"]
OnResume = Literal["fixed", "free", "ignored"]


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    """The base of a recipe's sections, whose fields are its keys."""


class Key(Struct, frozen=True):
    """The declaration of one key or section. `key()` sets the fields from `description` on."""

    annotation: Any
    default_value: Any
    children: "dict[str, Key]" = {}
    """The keys of a section."""
    item: "Key | None" = None
    """Each entry of a table whose names the user chooses, such as `eval.sets` or `reward.args`."""
    description: str = ""
    """For the docs, in Markdown. They add the choices and what the key needs."""
    default: str = ""
    """The default in words, where its value alone would not tell it."""
    on_resume: OnResume = "fixed"
    """Whether a resume refuses a change ("fixed"), prints it ("free") or does not compare the value
    ("ignored"). Only a key on which no stored token, score or order of rows depends may be free."""
    on_join: bool = False
    """Whether `tailrace join` may override it for its own worker."""
    names: Kind | None = None
    """What the value names, if it may be a path. Such files are fingerprinted and uploaded."""
    choices: tuple[str, ...] = ()
    """The built-in parts that the key chooses from. It also takes a custom function."""
    needs: str = ""
    """Without this the key has no effect, and setting it is refused. "a.b|a.c" means that one of
    those keys is set, and "a.b=x|y" that this key has one of those values."""

    def walk(self, prefix: str = "") -> "Iterator[tuple[str, Key]]":
        """The sections and keys below this one, by dotted name. It does not enter tables."""
        for name, child in self.children.items():
            yield prefix + name, child
            yield from child.walk(f"{prefix}{name}.")


def key(description: str = "", **facts: Any) -> Meta:
    """Declares a key, within `Annotated`. It takes the fields of `Key`, and limits such as `ge`.

    A key inherits `on_resume` and `on_join` from its section, unless it gives its own. msgspec puts
    no limits on a union, so an optional key has them in its type, as in `Count | None`.
    """
    limits = {name: facts.pop(name) for name in ("ge", "gt", "le", "lt") if name in facts}
    implied = {"names": "code"} if "choices" in facts else {}
    return Meta(extra={"description": description, **implied, **facts}, **limits)


def declaration(annotation: Any, default: Any = NODEFAULT, parent: Key | None = None) -> Key:
    """Reads the declaration of a key, or of a section and all that is in it, from its type."""
    base, *metas = get_args(annotation) if get_origin(annotation) is Annotated else (annotation,)
    facts = {"on_resume": parent.on_resume, "on_join": parent.on_join} if parent else {}
    facts |= {name: value for meta in metas for name, value in (meta.extra or {}).items()}
    declared = Key(annotation, default, **facts)  # type: ignore[arg-type]
    if get_origin(base) is dict:
        return replace(
            declared, default_value={}, item=declaration(get_args(base)[1], {}, declared)
        )
    members = fields(base) if isinstance(base, type) and issubclass(base, Section) else ()
    children = {each.name: declaration(each.type, each.default, declared) for each in members}
    return replace(declared, children=children)
