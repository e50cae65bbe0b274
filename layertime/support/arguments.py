"""Turns a caller's arguments into plain Python values, which JSON can hold, or refuses them."""

from __future__ import annotations

import contextlib
import operator
import os
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from layertime.errors import InputError

MOST_COUNT = 2**31 - 1


def wrong_type(what: str, wanted: str, value: object) -> InputError:
    return InputError(f"{what} must be {wanted}, not {described(value)}.")


def described(value: object) -> str:
    if isinstance(value, int) and value.bit_length() > 128:
        return "a number so large"
    if value is None or isinstance(value, str | bytes | int | float | list | tuple | np.generic):
        return reprlib.repr(value)
    return f"an object of type {type(value).__name__}"


def store(frozen: object, **values: object) -> None:
    """Set fields of a frozen dataclass, from its `__post_init__`."""
    for name, value in values.items():
        object.__setattr__(frozen, name, value)


def count(what: str, value: Any, least: int, most: int = MOST_COUNT) -> int:
    """A Python or NumPy integer in range. True is not one: `gpu=True` would mean GPU 1."""
    if not isinstance(value, bool | np.bool_):
        with contextlib.suppress(TypeError):
            if least <= (whole := operator.index(value)) <= most:
                return whole
    raise wrong_type(what, f"a whole number from {least} to {most:,}", value)


def optional_count(what: str, value: object, least: int, most: int = MOST_COUNT) -> int | None:
    return None if value is None else count(what, value, least, most)


def number(what: str, value: Any, wanted: str) -> float:
    is_text = isinstance(value, str | bytes | bytearray)
    if not is_text and not isinstance(value, np.complexfloating) and not getattr(value, "ndim", 0):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            return float(value)
    raise wrong_type(what, wanted, value)


def switch(what: str, value: object) -> bool:
    if value is None or isinstance(value, int | np.integer | np.bool_):
        return bool(value)
    raise wrong_type(what, "True or False", value)


def items(what: str, wanted: str, value: Any) -> list[object]:
    if not isinstance(value, str | bytes | Mapping):
        with contextlib.suppress(TypeError):
            return list(value)
    raise wrong_type(what, wanted, value)


def one_or_more(value: Any) -> list[Any]:
    """None is an empty list."""
    if isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) == 1:
        return list(value)
    return [] if value is None else [value]


def listed(value: Any) -> list[Any]:
    """A list may also be written as on the command line, with commas."""
    return value.split(",") if isinstance(value, str) else one_or_more(value)


def names(what: str, value: object, wanted: str = "a name or a list of names") -> list[str]:
    found = [value] if isinstance(value, str) else items(what, wanted, value)
    if not all(isinstance(name, str) for name in found):
        raise wrong_type(what, wanted, value)
    return [str(name) for name in found]


def path(what: str, value: Any) -> str:
    with contextlib.suppress(TypeError, UnicodeError):
        if b"\0" not in os.fsencode(value):
            return os.fsdecode(value)
    raise wrong_type(what, "a file's name, as a string or a Path", value)
