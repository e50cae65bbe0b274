"""Keeps integers exact in blobs of floats, by following how large each can grow."""

from __future__ import annotations

import math

import numpy as np

from layertime.layers.base import Array
from layertime.layers.elementwise import whole_range
from layertime.readers.onnx.drafts import TOO_LARGE, DraftNet, Node, UnsupportedNodeError, Value

EXACT_IN_FP16, EXACT_IN_FP32 = 2**11, 2**24
# These make fractions of whole numbers, which runtimes round unalike, or sums that we don't follow.
_INEXACT = ("Pow", "Erf", "Gemm", "ReduceMean", "ReduceL2", "Einsum")
_GROWING = ("Add", "Sub", "Mul", "MatMul", "ReduceSum", "ReduceL1", "ReduceSumSquare", "Neg", "Abs")
_OPEN_ENDS = (2**31 - 1, 2**32 - 1)
_COUNTING = ("ArgMax", "ArgMin", "TopK")


def reach_of(value: Value) -> float:
    """The largest magnitude in a tensor of integers."""
    if value.data is not None:
        return max(-float(value.unrepeated.min(initial=0)), float(value.unrepeated.max(initial=0)))
    low, high = whole_range(value.type)
    return max(-low, high) if high < 2**16 else value.reach


def keep_exact(node: Node) -> None:
    """For a node that has just been drafted: refuses it, or makes it wrap as its type does."""
    if any(map(_is_rounded, _constants(node))):
        raise UnsupportedNodeError(f"on integers with a constant beyond {TOO_LARGE}")
    if not (wholes := [value for value in node.outputs if value.is_integer and value.size]):
        return
    if node.op in _INEXACT or any(d.settings.get("mode") == "LINEAR" for d in node.drafts):
        raise UnsupportedNodeError("on integers")
    reach = _reach(node)
    if reach > EXACT_IN_FP32:
        raise UnsupportedNodeError(f"on integers that may exceed {TOO_LARGE}")
    for value in wholes:
        value.reach = reach
    low, high = whole_range(wholes[0].type)
    if (node.op == "Sub" and low == 0) or (node.op in _GROWING and reach > high):
        unwrapped = node.drafts[-1].tops[0] = node.between(node.y.shape)
        unwrapped.reach = reach
        node.add("Cast", [unwrapped], to=node.y.type)


def _reach(node: Node) -> float:
    if node.op in _COUNTING:
        return node.x.shape[node.axis_of(node.get("axis", -1 if node.op == "TopK" else 0))]
    if node.op in ("Add", "Sub"):
        return sum(map(reach_of, node.inputs))
    if node.op in ("Mul", "MatMul"):
        terms = node.x.shape[-1] if node.op == "MatMul" else 1
        return terms * math.prod(map(reach_of, node.inputs))
    if node.op in _GROWING:
        each = reach_of(node.x) ** (2 if node.op == "ReduceSumSquare" else 1)
        return node.x.size // node.y.size * each
    if node.x.type == "BOOL" and node.op.startswith("Cast"):
        return 1
    reach = max(map(reach_of, _operands(node)), default=node.y.reach)
    for settings in (draft.settings for draft in node.drafts):  # what a Pad or a Clip puts in
        put_in = abs(settings.get("value", 0)), settings.get("min", 0), -settings.get("max", 0)
        reach = max(reach, *put_in)
    return reach


def _operands(node: Node) -> list[Value]:
    """Not a node's own inputs, among which are sizes and open ends."""
    operands = (value for draft in node.drafts for value in (*draft.bottoms, *draft.params))
    return [value for value in operands if value.is_integer]


def _constants(node: Node) -> list[Array]:
    """The integers that its layers will hold as floats, in blobs or as settings."""
    if node.op == "DequantizeLinear":  # which makes floats of them in any runtime
        return []
    held = [value.unrepeated for value in _operands(node) if value.data is not None]
    if node.y.is_integer:
        held += [
            x for draft in node.drafts for x in draft.settings.values() if isinstance(x, float)
        ]
    return held


def _is_rounded(numbers: Array) -> bool:
    """A type's greatest value stands for no limit, and still does once it is rounded up."""
    numbers = np.asarray(numbers)
    large = numbers[(numbers > EXACT_IN_FP32) | (numbers < -EXACT_IN_FP32)]
    return bool(((large.astype(np.float32) != large) & ~np.isin(large, _OPEN_ENDS)).any())


def beyond_fp16(net: DraftNet) -> str:
    """The name of a blob whose integers half precision might round, if there is one."""
    wholes = (top for draft in net.drafts for top in draft.tops if top.is_integer)
    return next((top.name for top in wholes if reach_of(top) > EXACT_IN_FP16), "")
