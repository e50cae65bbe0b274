"""Builds dataclasses from parsed JSON, checking every value against its type annotation."""

from __future__ import annotations

import dataclasses
import types
import typing
from functools import cache
from typing import Any

LARGEST = 1e30
SMALLEST = 1e-30
_NAMES = {str: "text", bool: "true or false", list: "a list", dict: "an object"}


class DamageError(Exception):
    """Says which value is wrong, and how."""


@cache
def _hints(kind: Any) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def decode(kind: Any, value: Any, path: str = "") -> Any:
    """Keys that `kind` does not have are skipped: they hold derived figures."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if origin is types.UnionType:
        return None if value is None else decode(arguments[0], value, path)
    if kind in (int, float):
        return _number(kind, value, path)
    container: Any = dict if dataclasses.is_dataclass(kind) else origin or kind
    if not isinstance(value, container):
        raise DamageError(f"{path or 'the file'} should be {_NAMES[container]}")
    if origin is list:
        return [decode(arguments[0], item, f"{path}[{i}]") for i, item in enumerate(value)]
    if origin is dict:
        return {key: decode(arguments[1], item, f"{path}.{key}") for key, item in value.items()}
    return _record(kind, value, path) if dataclasses.is_dataclass(kind) else value


def _number(kind: Any, value: Any, path: str) -> float:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number or not (value == 0 or SMALLEST < value < LARGEST) or kind(value) != value:
        noun = "a whole number" if kind is int else "a finite number"
        raise DamageError(f"{path} should be {noun} from 0, not {str(value)[:40]}")
    number: float = kind(value)
    return number


def _record(kind: Any, value: dict[str, Any], path: str) -> Any:
    values = {}
    for field in dataclasses.fields(kind):
        place = f"{path}.{field.name}".lstrip(".")
        optional = not (field.default is field.default_factory is dataclasses.MISSING)
        hint = _hints(kind)[field.name]
        may_be_null = field.name in value and type(None) in typing.get_args(hint)
        if may_be_null or value.get(field.name) is not None:
            values[field.name] = decode(hint, value[field.name], place)
        elif not optional:
            raise DamageError(f"{place} is missing")
    return kind(**values)
