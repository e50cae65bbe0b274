"""Operators that go value for value: activations, arithmetic, comparisons, casts and rounding."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import defs

from layertime.layers.base import Shape
from layertime.layers.elementwise import FORMULAS, whole_range
from layertime.readers.onnx.drafts import (
    FLOAT_TYPES,
    IDENTITY,
    Draft,
    InvalidNodeError,
    Node,
    UnsupportedNodeError,
    Value,
)
from layertime.spec.batching import with_length
from layertime.spec.schema import SCHEMA, members


def power(
    node: Node,
    x: Value,
    top: Value | None = None,
    *,
    power: float = 1,
    scale: float = 1,
    shift: float = 0,
) -> Value:
    """(scale · x + shift) ^ power"""
    if (power, scale, shift) == (1, 1, 0):
        return node.add(IDENTITY, [x], top)
    return node.add("Power", [x], top, power=power, scale=scale, shift=shift)


def clip(node: Node, x: Value, low: float, high: float, top: Value | None = None) -> Value:
    if (low, high) == (0, math.inf):
        return node.add("ReLU", [x], top)
    if (low, high) == (0, 6):
        return node.add("ReLU6", [x], top)
    return node.add("Clip", [x], top, min=min(low, high), max=high)


def combine(node: Node, op: str, a: Value, b: Value, top: Value | None = None) -> Value:
    """Two operands, broadcast. With a single number for one, it is a function of the other."""
    top = top or node.y
    if a.is_constant and op in ("Add", "Mul", "Max", "Min"):
        a, b = b, a
    x, number = (b, a.number) if a.is_constant else (a, b.number)
    if (op, number) in (("Max", -math.inf), ("Min", math.inf)) and x.shape == top.shape:
        return node.add(IDENTITY, [x], top)
    if number is None or x.shape != top.shape or not (number == 0 or 1e-30 < abs(number) < 1e30):
        return node.add(op, [a, b], top)
    comes_first = x is b
    if op == "Add":
        return power(node, x, top, shift=number)
    if op == "Mul":
        return power(node, x, top, scale=number)
    if op == "Sub" and comes_first:
        return power(node, x, top, scale=-1, shift=number)
    if op == "Sub":
        return power(node, x, top, shift=-number)
    if op == "Div" and number:
        power(node, x, top, scale=1 / number, power=-1 if comes_first else 1)
        node.drafts[-1].parts = [Draft(op, node.proto, [a, b], [top])]
        return top
    if op == "Pow" and not comes_first:
        return power(node, x, top, power=number)
    if op == "Max":
        return clip(node, x, number, math.inf, top)
    if op == "Min":
        return clip(node, x, -math.inf, number, top)
    return node.add(op, [a, b], top)


def _binary(node: Node) -> None:
    if node.op == "Div" and node.y.is_integer:
        _by_formula(node, "Quotient")
    else:
        combine(node, node.op, *node.inputs)


def _by_formula(node: Node, type: str = "") -> None:
    type = type or ("Fmod" if node.get("fmod") else node.op)
    operands = zip(node.inputs, FORMULAS[type].slopes, strict=True)
    node.add(type, [value if slope else _fixed(value) for value, slope in operands])


def _fixed(value: Value) -> Value:
    """What gets no gradient is no parameter."""
    return replace(value, from_weights=False) if value.from_weights else value


def _variadic(node: Node) -> None:
    op = node.op if node.op in ("Max", "Min") else "Add"
    total, *others = sorted(node.inputs, key=lambda value: value.is_constant)
    for other in others:
        shape = np.broadcast_shapes(total.shape, other.shape)
        total = combine(node, op, total, other, node.between(shape))
    power(node, total, scale=1 / len(node.inputs) if node.op == "Mean" else 1)


def _clip(node: Node) -> None:
    if all(bound.is_constant for bound in node.inputs[1:]):
        clip(node, node.x, node.number("min", 1, -math.inf), node.number("max", 2, math.inf))
        return
    y = node.x
    for op, bound in (("Max", node.input(1)), ("Min", node.input(2))):
        if bound:
            y = combine(node, op, y, _shaped(node, bound, ()), node.between(y.shape))
    node.add(IDENTITY, [y])


def _shaped(node: Node, value: Value, shape: Shape) -> Value:
    if value.size != math.prod(shape):
        raise InvalidNodeError(f"{value.name} must hold {math.prod(shape):,} values")
    if value.is_constant:
        return _fixed(value).reshaped(shape)
    return value if value.shape == shape else node.add("Reshape", [value], node.between(shape))


def _prelu(node: Node) -> None:
    x, slope = node.inputs
    if slope.is_constant and x.rank >= 2 and slope.size == 1:
        node.add("PReLU", params=[slope.reshaped(())], channel_shared=True)
    elif slope.is_constant and x.rank >= 2 and slope.aligned(x.rank)[1] == slope.size:
        node.add("PReLU", params=[slope.reshaped((slope.size,))])
    elif x.is_constant:
        raise UnsupportedNodeError("with its slope computed from the input")
    else:
        below = clip(node, x, -math.inf, 0, node.between(x.shape))
        leaked = combine(node, "Mul", below, slope, node.between(x.shape))
        node.add("Add", [clip(node, x, 0, math.inf, node.between(x.shape)), leaked])


def _cast(node: Node) -> None:
    """Every blob has the precision that the user chose, so only rounding to integers matters."""
    x, y = node.x, node.y
    if y.element in (*FLOAT_TYPES, x.element) or _holds_all_of(y.type, x):
        node.add(IDENTITY)
    else:
        node.add("Cast", to=_target(node, "cast_param"))


def _holds_all_of(type: str, x: Value) -> bool:
    if not (x.is_integer or x.type == "BOOL") or "INT" not in type:
        return False
    (low, high), (least, most) = whole_range(type), whole_range(x.type)
    return type in ("INT32", "INT64") or (low <= least and most <= high)


def _target(node: Node, block: str) -> str:
    if node.y.type not in members(SCHEMA[block]["to"].kind):
        raise UnsupportedNodeError(f"to {node.y.type.lower()}")
    return node.y.type


def _rescale(node: Node) -> None:
    """One scale and one zero point for the whole tensor are settings. Others are bottoms."""
    type, given = node.op.removesuffix("Linear"), node.inputs[1:]
    settings: dict[str, Any] = {"to": _target(node, "quantize_param")} if type == "Quantize" else {}
    if all(value.number is not None for value in given):
        settings |= zip(("scale", "zero_point"), (value.number for value in given), strict=False)
        node.add(type, **settings)
    else:
        node.add(type, [node.x, *(_spread(node, value) for value in given)], **settings)


def _spread(node: Node, value: Value) -> Value:
    """A scale or a zero point, in a shape that broadcasts with the input."""
    if value.size == 1:
        return _shaped(node, value, ())
    axis = node.axis_of(node.get("axis", 1))
    length, block = node.x.shape[axis], node.get("block_size")
    if not block:
        return _shaped(node, value, (length,) + (1,) * (node.x.rank - axis - 1))
    if block < 0 or value.shape != with_length(node.x.shape, axis, math.ceil(length / block)):
        raise InvalidNodeError(f"{value.name} does not have one value for each block")
    index = [place // block for place in range(length)]
    return node.add("Gather", [_fixed(value)], node.between(node.x.shape), axis=axis, index=index)


def _dynamic_quantize(node: Node) -> None:
    node.drafts.append(Draft("DynamicQuantize", node.proto, [node.x], list(node.outputs)))


def _dropout(node: Node) -> None:
    node.add("Dropout", dropout_ratio=node.number("ratio", 1, 0.5))


def _as(type: str) -> Callable[[Node], object]:
    return lambda node: node.add(type)


TRANSLATIONS: dict[str, Callable[[Node], object]] = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Pow"), _binary),
    **dict.fromkeys(("Sum", "Mean", "Max", "Min"), _variadic),
    **{op: _as(op) for op in ("Sigmoid", "HardSwish", "Erf", "Mish", "Exp", "Log")},
    **{op: _by_formula for op in FORMULAS if defs.has(op)},
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _rescale),
    "Abs": _as("AbsVal"),
    "Cast": _cast,
    "CastLike": _cast,
    "Clip": _clip,
    "Dropout": _dropout,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "Elu": lambda node: node.add("ELU", alpha=node.get("alpha", 1.0)),
    "Gelu": lambda node: node.add("GELU", approximate=node.get("approximate") == "tanh"),
    "HardSigmoid": lambda node: node.add(
        "HardSigmoid", alpha=node.get("alpha", 0.2), beta=node.get("beta", 0.5)
    ),
    "Identity": _as(IDENTITY),
    "LeakyRelu": lambda node: node.add("ReLU", negative_slope=node.get("alpha", 0.01)),
    "Neg": lambda node: power(node, node.x, scale=-1),
    "PRelu": _prelu,
    "Reciprocal": lambda node: power(node, node.x, power=-1),
    "Relu": _as("ReLU"),
    "Softplus": _as("BNLL"),
    "Sqrt": lambda node: power(node, node.x, power=0.5),
    "Swish": lambda node: node.add("Swish", beta=node.get("alpha", 1.0)),
    "Tanh": _as("TanH"),
}
