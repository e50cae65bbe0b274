"""Builds a `NetSpec` from Python values, under the same schema as a prototxt.

build_spec("tiny", [
    {"type": "Input", "top": "x", "input_param": {"shape": {"dim": [1, 3, 8, 8]}}},
    {"type": "ReLU", "bottom": "x", "top": "y"},
])
"""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from typing import Any

from layertime.errors import InputError, Place, did_you_mean
from layertime.spec.netspec import Message, NetSpec
from layertime.spec.schema import SCHEMA, expected, fits

Fields = Mapping[str, Any]  # a block is a mapping, and a repeated field may be a list or array


def build_spec(name: str, layers: Sequence[Fields], **fields: Any) -> NetSpec:
    net = build_message("net", {"name": name, **fields, "layer": list(layers)}, Place(name))
    return NetSpec(name, net)


def input_layer(shapes: Mapping[str, Sequence[int]]) -> Fields:
    """An Input layer with a top of each name."""
    written = [{"dim": list(shape)} for shape in shapes.values()]
    return {"type": "Input", "top": list(shapes), "input_param": {"shape": written}}


def build_message(kind: str, fields: Fields, place: Place) -> Message:
    message, known = Message(kind, place), SCHEMA[kind]
    for name, given in fields.items():
        if name not in known:
            remedy = did_you_mean(name, known)
            raise InputError(f"{kind} has no field {name}.", place, remedy=remedy, field=name)
        if known[name].repeated and isinstance(given, array) and given:
            message.values[name] = _checked_array(name, given, known[name].kind, place)
            continue
        is_list = known[name].repeated and isinstance(given, list | tuple)
        for value in given if is_list else [given]:
            message.add(name, _checked(name, value, known[name].kind, place), place)
    return message


def _checked_array(name: str, numbers: array[int], kind: str, place: Place) -> Any:
    """It stays packed, since it may hold millions."""
    for extreme in (min(numbers), max(numbers)):
        _checked(name, extreme, kind, place)
    return numbers


def _checked(name: str, value: Any, kind: str, place: Place) -> Any:
    if kind == "any":
        return None
    if kind in SCHEMA and isinstance(value, Mapping):
        return build_message(kind, value, place)
    if kind not in SCHEMA and fits(value, kind):
        return float(value) if kind == "float" else value
    wanted = "a mapping" if kind in SCHEMA else expected(kind)
    raise InputError(f"{name} must be {wanted}, not {value!r}.", place, field=name)
