"""Activations and arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from layertime.readers.onnx.drafts import FLOAT_TYPES, IDENTITY, Node, UnsupportedNodeError, Value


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
        return power(node, x, top, scale=1 / number, power=-1 if comes_first else 1)
    if op == "Pow" and not comes_first:
        return power(node, x, top, power=number)
    if op == "Max":
        return clip(node, x, number, math.inf, top)
    if op == "Min":
        return clip(node, x, -math.inf, number, top)
    return node.add(op, [a, b], top)


def _binary(node: Node) -> None:
    if node.op in ("Div", "Pow") and node.y.element not in FLOAT_TYPES:
        raise UnsupportedNodeError("on integers")
    combine(node, node.op, *node.inputs)


def _variadic(node: Node) -> None:
    op = node.op if node.op in ("Max", "Min") else "Add"
    total, *others = sorted(node.inputs, key=lambda value: value.is_constant)
    for other in others:
        shape = np.broadcast_shapes(total.shape, other.shape)
        total = combine(node, op, total, other, node.between(shape))
    power(node, total, scale=1 / len(node.inputs) if node.op == "Mean" else 1)


def _clip(node: Node) -> None:
    clip(node, node.x, node.number("min", 1, -math.inf), node.number("max", 2, math.inf))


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
    before, after = node.x.element, node.y.element
    widens = before not in FLOAT_TYPES and after == TensorProto.INT64
    if not (after in FLOAT_TYPES or after == before or widens):
        raise UnsupportedNodeError(f"to {TensorProto.DataType.Name(after).lower()}")
    node.add(IDENTITY)


def _dropout(node: Node) -> None:
    node.add("Dropout", dropout_ratio=node.number("ratio", 1, 0.5))


def _as(type: str) -> Callable[[Node], object]:
    return lambda node: node.add(type)


TRANSLATIONS: dict[str, Callable[[Node], object]] = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Pow"), _binary),
    **dict.fromkeys(("Sum", "Mean", "Max", "Min"), _variadic),
    **{op: _as(op) for op in ("Sigmoid", "HardSwish", "Erf", "Mish", "Exp", "Log")},
    "Abs": _as("AbsVal"),
    "Cast": _cast,
    "CastLike": _cast,
    "Clip": _clip,
    "Dropout": _dropout,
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
