"""The errors that layertime raises on purpose. Each message gives a cause and a remedy."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

MOST_PROBLEMS_SHOWN = 100


class Place(NamedTuple):
    """A position in a text file, counted from 1."""

    file: str
    line: int
    column: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


class LayertimeError(Exception):
    """The base of every error that layertime raises on purpose."""


class InputError(LayertimeError, ValueError):
    """A file or a setting is wrong. The command line exits with 2."""

    def __init__(self, cause: str, place: Place | None = None) -> None:
        super().__init__(f"{place}: {cause}" if place else cause)


class RunError(LayertimeError, RuntimeError):
    """The input is fine, but this machine cannot run it. The command line exits with 1."""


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


def all_at_once(problems: Sequence[object]) -> InputError:
    """One error that lists many problems, so that a user can fix them in one go."""
    lines = [str(problem) for problem in problems[:MOST_PROBLEMS_SHOWN]]
    if len(problems) > MOST_PROBLEMS_SHOWN:
        lines.append(f"... and {len(problems) - MOST_PROBLEMS_SHOWN} more")
    return InputError("\n".join(lines))


def did_you_mean(word: str, known: Iterable[str], cutoff: float = 0.7) -> str:
    """A suggestion to append to a sentence, or nothing if no known word is close."""
    by_lowercase = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word[:100].lower(), by_lowercase, n=1, cutoff=cutoff)
    return f" Did you mean {by_lowercase[near[0]]}?" if near else ""
