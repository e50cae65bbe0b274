"""Operators that sum over some axes: normalisations, softmax and reductions."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from layertime.readers.onnx.drafts import (
    IDENTITY,
    InvalidNodeError,
    Node,
    UnsupportedNodeError,
    Value,
)
from layertime.readers.onnx.operators.elementwise import combine, power

_REDUCTIONS = {
    "ReduceSum": "SUM",
    "ReduceMean": "MEAN",
    "ReduceMax": "MAX",
    "ReduceMin": "MIN",
    "ReduceL1": "SUM",
    "ReduceL2": "L2",
    "ReduceSumSquare": "SUM",
}


def _per_channel(node: Node, index: int, what: str) -> Value:
    value, channels = node.weight(index, what), math.prod(node.x.shape[1:2])
    if node.op == "GroupNormalization" and value.size == node.get("num_groups"):  # until opset 21
        data = None if value.data is None else value.data.repeat(channels // value.size)
        return Value(value.name, (channels,), value.element, True, data, value.from_weights)
    if value.size != channels:
        raise InvalidNodeError(f"its {what} has {value.size:,} values for {channels:,} channels")
    return value.reshaped((channels,))


def _batch_norm(node: Node) -> None:
    if not node.get("spatial", 1) and math.prod(node.x.shape[2:]) > 1:
        raise UnsupportedNodeError("with statistics for each pixel")
    if not all(value.is_constant for value in node.inputs[1:]):
        _normalize_by_bottoms(node)
        return
    scale, bias, mean, variance = (
        _per_channel(node, index, what)
        for index, what in enumerate(("scale", "bias", "mean", "variance"), 1)
    )
    counter = Value.of("", np.ones(1, np.float32))  # Caffe divides its statistics by this
    node.add(
        "BatchNorm",
        params=[mean, variance, counter, scale, bias],
        eps=node.get("epsilon", 1e-5),
        moving_average_fraction=node.get("momentum", 0.9),
        scale_bias=True,
    )


def _normalize_by_bottoms(node: Node) -> None:
    """TensorFlow's layer normalisation computes the statistics, and hands them to this operator."""
    x, spread = node.x, (node.x.shape[1], *[1] * (node.x.rank - 2))
    if any(value.size != spread[0] for value in node.inputs[1:]):
        raise InvalidNodeError("its operands do not have one value for each channel")
    scale, bias, mean, variance = (
        value.reshaped(spread)
        if value.is_constant
        else node.add("Reshape", [value], node.between(spread))
        for value in node.inputs[1:]
    )
    eps = node.get("epsilon", 1e-5)
    inverse = power(node, variance, node.between(spread), power=-0.5, shift=eps)
    for op, operand in (("Sub", mean), ("Mul", inverse), ("Mul", scale), ("Add", bias)):
        if not operand.holds_only(1 if op == "Mul" else 0):
            x = combine(node, op, x, operand, node.between(x.shape))
    node.add(IDENTITY, [x])


def _group_norm(node: Node) -> None:
    groups, eps = node.get("num_groups"), node.get("epsilon", 1e-5)
    if node.x.rank < 2 or (groups is not None and (groups < 1 or node.x.shape[1] % groups)):
        raise InvalidNodeError("its input has no channels that divide into its groups")
    params = [_per_channel(node, 1, "scale"), _per_channel(node, 2, "bias")]
    if groups is None:
        node.add("InstanceNorm", params=params, eps=eps)
    else:
        node.add("GroupNorm", params=params, group=groups, eps=eps)


def _layer_norm(node: Node) -> None:
    """A pattern takes the scale and the bias in, if they have their usual shape."""
    shape, axis = node.x.shape, node.axis_of(node.get("axis", -1))
    y = node.add(
        "LayerNorm",
        top=node.between(shape),
        axis=axis,
        num_axes=len(shape) - axis,
        eps=node.get("epsilon", 1e-5),
        scale_term=False,
        bias_term=False,
    )
    for op, operand in (("Mul", node.input(1)), ("Add", node.input(2))):
        if operand:
            y = combine(node, op, y, operand, node.between(shape))
    node.add(IDENTITY, [y])


def _lrn(node: Node) -> None:
    if node.x.rank != 4 or node.get("size") % 2 == 0:
        raise UnsupportedNodeError("of an even size, or not on images")
    node.add(
        "LRN",
        local_size=node.get("size"),
        alpha=node.get("alpha", 1e-4),
        beta=node.get("beta", 0.75),
        k=node.get("bias", 1.0),
    )


def _softmax(node: Node) -> None:
    x, flattens = node.x, node.opset < 13  # the axis and all after it then count as one
    axis = node.axis_of(node.get("axis", min(1, x.rank - 1) if flattens else -1))
    if not flattens or math.prod(x.shape[axis + 1 :]) == 1:
        node.add(node.op, axis=axis)
        return
    shape = (*x.shape[:axis], math.prod(x.shape[axis:]))
    rows = node.add("Reshape", top=node.between(shape))
    node.add("Reshape", [node.add(node.op, [rows], node.between(shape), axis=axis)])


def _reduce(node: Node) -> None:
    axes = sorted({node.axis_of(axis) for axis in node.setting("axes", 1, [])})
    x = node.x
    if node.op == "ReduceSumSquare":
        x = power(node, x, node.between(x.shape), power=2)
    elif node.op == "ReduceL1":
        x = node.add("AbsVal", [x], node.between(x.shape))
    if not axes and (node.get("noop_with_empty_axes") or not node.x.rank):
        node.add("AbsVal" if node.op == "ReduceL2" else IDENTITY, [x])
        return
    node.add(
        "Reduce",
        [x],
        operation=_REDUCTIONS[node.op],
        axis=axes or list(range(node.x.rank)),
        keep_dims=bool(node.get("keepdims", 1)),
    )


def _global_pool(node: Node) -> None:
    if node.x.rank < 3:
        node.add(IDENTITY)
        return
    operation = "MAX" if node.op == "GlobalMaxPool" else "MEAN"
    node.add("Reduce", operation=operation, axis=list(range(2, node.x.rank)), keep_dims=True)


TRANSLATIONS: dict[str, Callable[[Node], object]] = {
    **dict.fromkeys(_REDUCTIONS, _reduce),
    "BatchNormalization": _batch_norm,
    "GlobalAveragePool": _global_pool,
    "GlobalMaxPool": _global_pool,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "LogSoftmax": _softmax,
    "LRN": _lrn,
    "Softmax": _softmax,
}
