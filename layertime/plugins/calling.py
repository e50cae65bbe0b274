"""Calls a user's function, and turns its faults into errors that point to the user's own line."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from types import CodeType
from typing import Any

import numpy as np

from layertime.errors import OutOfMemoryError, Place, RunError
from layertime.errors.places import Line, innermost_line, shown_name
from layertime.layers.base import Array, Arrays, Shape
from layertime.support.units import listing, plural, shape_text

Results = dict[str, Shape | None]  # by name, in the order in which they are returned; None: any
_prints_to_stderr = ContextVar("prints_to_stderr", default=False)


@contextlib.contextmanager
def printing_to_stderr() -> Iterator[None]:
    """For the commands, whose stdout may be JSON."""
    token = _prints_to_stderr.set(True)
    try:
        yield
    finally:
        _prints_to_stderr.reset(token)


class UserFunction:
    def __init__(
        self, function: Callable[..., Any], owner: str, role: str, may_give_none: bool = False
    ) -> None:
        """`owner` is such as "engine mine", and `role` such as "forward"."""
        self.function, self.title = function, f"the {role} of {owner}"
        self.may_give_none = may_give_none  # for a bottom that takes no gradient, such as a label
        code = _code_of(function)
        self._start = Line(code.co_filename, code.co_firstlineno) if code else None

    def call(self, layer: str, *arguments: Any) -> Any:
        try:
            return self._run(arguments)
        except MemoryError as error:
            cause = f"{self.title} ran out of memory. {describe(error)}"
            remedy = "Allocate less at a time, or try a smaller batch."
            line = self._line_of(error)
            raise self.error(layer, cause, line, remedy, OutOfMemoryError) from None
        except (Exception, SystemExit) as error:
            cause = f"{self.title} raised {describe(error)}"
            raise self.error(layer, cause, self._line_of(error)) from error

    def _run(self, arguments: Sequence[Any]) -> Any:
        if not _prints_to_stderr.get():
            return self.function(*arguments)
        with contextlib.redirect_stdout(sys.stderr):
            return self.function(*arguments)

    def answer(self, layer: str, *arguments: Any) -> bool:
        """For a function that says yes or no."""
        said = self.call(layer, *arguments)
        if not isinstance(said, bool | np.bool_):
            cause = f"{self.title} returned {type(said).__name__}. It must return True or False."
            raise self.error(layer, cause)
        return bool(said)

    @property
    def place(self) -> Place | None:
        return self._start.place if self._start else None

    def arrays(self, layer: str, returned: Any, expected: Results, xp: Any) -> Arrays:
        """What a call returned, as a list, if it is what was expected."""
        # Where one array is due, a list is more likely its rows than several results.
        is_list_of_results = isinstance(returned, list) and (
            len(expected) > 1 or len(returned) == 1
        )
        found = list(returned) if isinstance(returned, tuple) or is_list_of_results else [returned]
        if fault := _fault_in(found, expected, xp, self.may_give_none):
            raise self.error(layer, f"{self.title} {fault}")
        return found

    def changed_input(
        self, layer: str, name: str, array: Array, arguments: Sequence[Any]
    ) -> RunError:
        """It runs once more with that argument locked, which makes NumPy stop at the very line."""
        line = None
        if isinstance(array, np.ndarray):
            array.flags.writeable = False
        try:
            self._run(arguments)
        except Exception as error:
            line = self._line_of(error)
        cause = f"{self.title} changed its input {name}, which other layers may need."
        return self.error(layer, cause, line, remedy="Work on a copy.")

    def error(
        self,
        layer: str,
        cause: str,
        line: Line | None = None,
        remedy: str = "",
        kind: type[RunError] = RunError,
    ) -> RunError:
        """At that line, or else where the function starts."""
        line = line or self._start
        if line is None:
            return kind(cause, remedy=remedy, layer=layer)
        return kind(cause, line.place, remedy=f"{remedy} {line.quoted}".strip(), layer=layer)

    def _line_of(self, error: BaseException) -> Line | None:
        return innermost_line(error, self._start.file if self._start else "")


def describe(error: BaseException) -> str:
    text = str(error)
    if isinstance(error, OSError):  # it quotes the whole path of a file that it could not open
        for file in (error.filename, error.filename2):
            if isinstance(file, str):
                text = text.replace(repr(file), repr(shown_name(file)))
    text = " ".join(text.split())
    return f"{type(error).__name__}: {text.rstrip('.')}." if text else f"{type(error).__name__}."


def _code_of(function: Any) -> CodeType | None:
    function = inspect.unwrap(function)
    while isinstance(function, functools.partial):
        function = function.func
    if not inspect.isroutine(function):
        function = type(function).__call__
    code: CodeType | None = getattr(function, "__code__", None)
    return code


def _fault_in(found: list[Any], expected: Results, xp: Any, may_give_none: bool) -> str:
    if len(found) == 1 and found[0] is None:
        return f"returned nothing. It must return {listing(list(expected))}."
    if len(found) != len(expected):
        return f"returned {plural(len(found), 'value')}. It must return {listing(list(expected))}."
    for array, (name, shape) in zip(found, expected.items(), strict=True):
        if array is None and may_give_none:
            continue
        if not isinstance(array, xp.ndarray | np.generic):
            kind = "NumPy" if xp is np else "CuPy"
            given = f"{type(array).__module__}.{type(array).__name__}".removeprefix("builtins.")
            given = "None" if array is None else f"a {given}"
            return f"returned {given} as {name}. It must be a {kind} array, as its inputs are."
        if array.dtype.kind not in "fiub":
            return f"returned {name} as {array.dtype}. It must hold real numbers."
        if shape is not None and array.shape != shape:
            shapes = (shape_text(each) if each else "a scalar" for each in (array.shape, shape))
            return "returned {} as {}. It must be {}.".format(name, *shapes)
    return ""
