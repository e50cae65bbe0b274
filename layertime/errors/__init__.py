"""Problems as data, and the errors that carry them."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from layertime.errors.places import Place as Place
from layertime.errors.places import short_traceback

MOST_PROBLEMS_SHOWN = 100


class Kind(Enum):
    INVALID = auto()  # a file or a setting is wrong
    BAD_SETTING = auto()  # a layer's setting is wrong, whatever its bottoms' shapes
    UNKNOWN_FIELD = auto()
    MISSPELT_FIELD = auto()  # unknown, but close to a known one
    UNKNOWN_TYPE = auto()
    MISSING_BLOB = auto()
    MISSING_SHAPE = auto()
    NO_SUCH_INPUT = auto()  # -shape names a blob that is not one; `field` has its name
    ASSUMPTION = auto()  # the file does not say, so layertime has chosen
    NOTE = auto()
    OUR_LIMIT = auto()  # a note on what layertime's own kernels make of the model
    MACHINE = auto()  # the input is fine, but this machine cannot run it


@dataclass(frozen=True)
class Problem:
    """An error, a warning or a note. Code decides by its fields, never by its wording."""

    kind: Kind
    cause: str
    remedy: str = ""
    place: Place | None = None
    layer: str = ""
    field: str = ""  # the setting at fault

    def __str__(self) -> str:
        place = f"{self.place}: " if self.place else ""
        layer = f"layer {self.layer}: " if self.layer else ""
        return f"{place}{layer}{self.cause} {self.remedy}".rstrip()


class LayertimeError(Exception):
    """The base of every error that layertime raises on purpose."""

    default_kind = Kind.INVALID

    def __init__(
        self,
        cause: str = "",
        place: Place | None = None,
        *,
        remedy: str = "",
        kind: Kind | None = None,
        layer: str = "",
        field: str = "",
    ) -> None:
        self.problems = [Problem(kind or self.default_kind, cause, remedy, place, layer, field)]
        super().__init__(str(self.problems[0]))

    def _render_traceback_(self) -> list[str]:
        """IPython shows this. The calls inside layertime would bury the message."""
        return short_traceback(self)


class InputError(LayertimeError, ValueError):
    """A file or a setting is wrong. The command line exits with 2."""


class RunError(LayertimeError, RuntimeError):
    """The input is fine, but this machine cannot run it. The command line exits with 1."""

    default_kind = Kind.MACHINE


class OutOfMemoryError(RunError):
    """The net needs more memory than it may use."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, after some of the work had finished. `partial` holds that much."""

    def __init__(self, partial: Any) -> None:
        super().__init__()
        self.partial = partial


@contextmanager
def partial_as(convert: Callable[[Any], Any]) -> Iterator[None]:
    """Put an interruption's partial work into the form that the caller would have returned."""
    try:
        yield
    except Interrupted as stop:
        raise Interrupted(convert(stop.partial)) from None


def all_at_once(problems: Sequence[Problem]) -> InputError:
    """One error that lists many problems, so that a user can fix them in one go."""
    lines = [str(problem) for problem in problems[:MOST_PROBLEMS_SHOWN]]
    if len(problems) > MOST_PROBLEMS_SHOWN:
        lines.append(f"... and {len(problems) - MOST_PROBLEMS_SHOWN} more")
    error = InputError("\n".join(lines))
    error.problems = list(problems)
    return error


def did_you_mean(word: str, known: Iterable[str], cutoff: float = 0.7) -> str:
    """A remedy for a typo, or nothing if no known word is close."""
    by_lowercase = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word[:100].lower(), by_lowercase, n=1, cutoff=cutoff)
    return f"Did you mean {by_lowercase[near[0]]}?" if near else ""
