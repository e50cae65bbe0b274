"""Keeps integers exact in blobs of floats, by following how large each can grow."""

from __future__ import annotations

import math

import numpy as np

from layertime.layers.elementwise import whole_range
from layertime.readers.onnx.drafts import IDENTITY, DraftNet, Node, UnsupportedNodeError, Value

EXACT_IN_FP16, EXACT_IN_FP32 = 2**11, 2**24
# These make fractions of whole numbers, which each runtime then rounds in its own way.
_FRACTIONAL = ("Pow", "Erf", "Gemm", "ReduceMean", "ReduceL2")
_GROWING = ("Add", "Sub", "Mul", "MatMul", "ReduceSum", "ReduceL1", "ReduceSumSquare", "Neg", "Abs")
_ROUNDING = ("Floor", "Ceil", "Round", "Cast", "Equal", "Mod", "Fmod")
_PLAIN_ARITHMETIC = (
    IDENTITY,
    "Reshape",
    "Permute",
    "Concat",
    "Power",
    "Clip",
    "ReLU",
    "Add",
    "Sub",
)
_COUNTING = ("ArgMax", "ArgMin", "TopK")


def reach_of(value: Value) -> float:
    """The largest magnitude in a tensor of integers."""
    if value.data is not None:
        return max(-float(value.unrepeated.min(initial=0)), float(value.unrepeated.max(initial=0)))
    low, high = whole_range(value.type)
    return max(-low, high) if high < 2**16 else value.reach


def keep_exact(node: Node) -> None:
    """For a node that has just been drafted: refuses it, or makes it wrap as its type does."""
    if not (wholes := [value for value in node.outputs if value.is_integer and value.size]):
        return
    if node.op in _FRACTIONAL or any(d.settings.get("mode") == "LINEAR" for d in node.drafts):
        raise UnsupportedNodeError("on integers")
    reach = _reach(node)
    if reach > EXACT_IN_FP32:
        raise UnsupportedNodeError("on integers that may exceed 2²⁴, which floats would round")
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
    # Not a node's own inputs, among which are sizes and open ends.
    operands = [value for draft in node.drafts for value in (*draft.bottoms, *draft.params)]
    return max((reach_of(value) for value in operands if value.is_integer), default=node.y.reach)


def keep_divisions(net: DraftNet) -> None:
    """Dividing by a number is drafted as a product, but 41 × (1 / 41) would round down to 0."""
    rounded: set[Value] = set()
    for draft in reversed(net.drafts):
        leads_there = not rounded.isdisjoint(draft.tops)
        if draft.type in _ROUNDING or (leads_there and draft.type in _PLAIN_ARITHMETIC):
            rounded.update(draft.bottoms)
        if leads_there and (draft.type, draft.node.op_type) == ("Power", "Div"):
            number = Value.of(f"{draft.y.name}/number", np.float64(1 / draft.settings["scale"]))
            draft.bottoms.insert(draft.settings["power"] == 1, number)
            draft.type, draft.settings = "Div", {}


def beyond_fp16(net: DraftNet) -> str:
    """The name of a blob whose integers half precision might round, if there is one."""
    wholes = (top for draft in net.drafts for top in draft.tops if top.is_integer)
    return next((top.name for top in wholes if reach_of(top) > EXACT_IN_FP16), "")
