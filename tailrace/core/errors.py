"""The errors that reach users. Each is one line that names the cause."""

import difflib
import errno
import re
from collections.abc import Iterable

import msgspec

_SMALLER_PLAN = "cluster.gpu_memory_gb, to plan for less of the GPU"
_ASKED = re.compile(
    r"out of memory\. Tried to allocate (?P<size>[\d.]+ \w+)"
    r"|can't allocate memory: you tried to allocate (?P<bytes>\d+) bytes"
)
_UNSIZED = re.compile(r"CUDA error: out of memory|CUBLAS_STATUS_ALLOC_FAILED")


class TailraceError(Exception):
    """Base of the errors that Tailrace raises on purpose."""

    exit_status = 1

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback, which would only bury the message."""
        return [f"{type(self).__name__}: {self}"]


class InputError(TailraceError):
    """The recipe, data, reward or model cannot be used as given."""

    exit_status = 2


class RunError(TailraceError):
    """A run started and could not go on."""


class FatalError(RunError):
    """A failure that a restart would only repeat."""


class KilledError(RunError):
    """A process was killed from outside. It is restarted even if the run had not yet begun."""


class StopError(RunError):
    """A run was asked to stop, and failed while it did. It can be resumed."""


class Failure(msgspec.Struct, frozen=True):
    """An error in a form that can be sent to another process."""

    message: str
    bad_input: bool = False
    fatal: bool = False
    killed: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        bad_input, killed = isinstance(error, InputError), isinstance(error, KilledError)
        return cls(describe(error), bad_input, is_fatal(error), killed)

    def error(self) -> TailraceError:
        if self.bad_input:
            return InputError(self.message)
        kind = FatalError if self.fatal else KilledError if self.killed else RunError
        return kind(self.message)


def is_fatal(error: BaseException) -> bool:
    disk_is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    return disk_is_full or isinstance(error, InputError | FatalError)


def describe(error: BaseException) -> str:
    """One line of bounded length for any exception."""
    text = " ".join(str(error).split())
    if not isinstance(error, TailraceError):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    return shorten(text, 1000)


def shorten(text: str, limit: int) -> str:
    """`text` cut to `limit` characters, and safe to encode as UTF-8."""
    text = text if len(text) <= limit else text[: limit - 3] + "..."
    return text.encode(errors="replace").decode()


def counted(number: float, noun: str) -> str:
    return f"{number:,.10g} {noun}{'s' * (number != 1)}"


def printable(text: str) -> str:
    """Escapes newlines and control characters, so that untrusted text is safe in a terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def suggestion(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A "did you mean" clause with the known word nearest to `word`; empty if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {prefix}{nearest[0]}?" if nearest else ""


def out_of_memory(text: str, remedy: str) -> str | None:
    """The cause and the remedy, if `text` tells of an allocation that failed."""
    asked = _ASKED.search(text)
    if not asked and not _UNSIZED.search(text):
        return None
    on_gpu = not (asked and asked["bytes"])
    size = asked and (asked["size"] or f"{int(asked['bytes']) / 2**30:,.2f} GiB")
    cause = f"ran out of {'GPU ' * on_gpu}memory{f' asking for {size}' if size else ''}"
    if remedy:
        return f"{cause}; {remedy}" + f"; or lower {_SMALLER_PLAN}" * on_gpu
    return f"{cause}; lower {_SMALLER_PLAN}" if on_gpu else cause


def explained(error: Exception, role: str, remedy: str) -> Exception:
    """The error itself, or for a lack of memory one that names the keys to change."""
    cause = out_of_memory(str(error), remedy)
    return RunError(f"the {role} {cause}") if cause else error
