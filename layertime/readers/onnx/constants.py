"""Computes the nodes that depend only on shapes and constants, so that they make no layers."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import defs, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from layertime.errors import InputError, Place
from layertime.layers.base import Array, Layer, Tensors
from layertime.readers.onnx.drafts import (
    FLOAT_TYPES,
    IDENTITY,
    Draft,
    InvalidNodeError,
    Node,
    UnsupportedNodeError,
    Value,
)
from layertime.readers.onnx.operators import TRANSLATIONS
from layertime.spec.build import build_message
from layertime.spec.netspec import layer_spec

# Limits in values. They rise to the sizes of a model's own tensors, which are never too large.
MOST_REPEATED = 2**28  # by ConstantOfShape or Expand, which take no memory until they are used
MOST_IN_ONE = 2**25
MOST_IN_ALL = 2**28
MACS_PER_VALUE = 256  # a product's multiply-adds count too, at this rate
# ONNX's reference computes the operators with these words in their names in Python loops.
_MOST_IN_LOOPS = {
    **dict.fromkeys(("Scatter", "GatherND"), 2**21),
    **dict.fromkeys(("ConvTranspose", "DeformConv", "Pool", "LRN", "RNN", "GRU", "LSTM"), 2**14),
    **dict.fromkeys(("Einsum", "GridSample", "Roi", "Col2Im", "DFT", "STFT"), 2**14),
}
# The shapes of their outputs depend on data, but their sizes are bound by their inputs'.
SELECTING = ("NonZero", "Unique", "Compress")
RANDOM = ("Random", "Bernoulli", "Multinomial")
# The reference is wrong on some forms of these, mostly old ones, so our own layers compute them.
_BY_OUR_LAYERS = (
    *("Softmax", "LogSoftmax", "GroupNormalization", "LRN", "MaxPool", "AveragePool"),
    *("ConvTranspose", "Resize", "Upsample", "Slice", "Squeeze", "Unsqueeze"),
)


class TooLargeError(Exception):
    pass


class ConstantEvaluator:
    def __init__(self, stored: Sequence[Value]) -> None:
        sizes = [value.size for value in stored if value.data is not None]
        self._most_in_one = max([MOST_IN_ONE, *sizes])
        self._most_in_all = MOST_IN_ALL + 4 * sum(sizes)
        self._made = 0
        self._stored = set(stored)
        self._evaluators: dict[tuple[Any, ...], ReferenceEvaluator] = {}

    def fold(self, node: Node) -> list[Value]:
        """`node.outputs` has their shapes, unless the operator is one of `SELECTING`."""
        values = self._values(node)
        if node.op == "Transpose" and node.x.rank == 2 and node.get("perm") != [0, 1]:
            values[0].transpose_of = node.x
        return values

    def _values(self, node: Node) -> list[Value]:
        from_weights = any(value.from_weights for value in node.inputs)
        if node.op in ("Shape", "Size"):
            return [Value.of(node.proto.output[0], _measure(node))]
        if any(value.data is None for value in node.inputs):
            return [replace(y, is_constant=True, from_weights=from_weights) for y in node.outputs]
        if node.op in ("ConstantOfShape", "Expand", "Identity"):
            results = [_repeat(node)]
            if node.op == "ConstantOfShape" and node.x in self._stored and node.y.size:
                # Models that are shared without weights have these in their place. Masks are whole.
                from_weights = abs(float(results[0].flat[0])) % 0.5 > 0
        else:
            self._check_limits(node)
            results = _corrected(node) or self._evaluate(node)
        return [
            Value.of(name, result, from_weights and _may_be_weights(node, result))
            for name, result in zip(node.proto.output, results, strict=False)
        ]

    def _check_limits(self, node: Node) -> None:
        largest = max((value.size for value in (*node.inputs, *node.outputs)), default=0)
        largest = max(largest, _product_cost(node))
        limits = [most for word, most in _MOST_IN_LOOPS.items() if word in node.op]
        _check(largest, min(limits, default=self._most_in_one), "one such node")
        self._made += largest
        _check(self._made, self._most_in_all, "all such nodes together")

    def _evaluate(self, node: Node) -> list[Array]:
        names = [f"x{index}" if name else "" for index, name in enumerate(node.proto.input)]
        feeds = dict(zip(filter(None, names), (value.data for value in node.inputs), strict=True))
        if node.op == "OneHot":  # the reference needs whole indices, and a depth with no axis
            feeds |= {"x0": feeds["x0"].astype(np.int64), "x1": feeds["x1"].squeeze()}
        try:
            evaluator = self._evaluator(node, names)
            with np.errstate(all="ignore"), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return [np.asarray(result) for result in evaluator.run(None, feeds)]
        except NotImplementedError:
            raise UnsupportedNodeError("on constants, which onnx cannot compute") from None
        except MemoryError:
            raise TooLargeError("it does not fit in memory") from None
        except Exception as error:  # the reference raises whatever NumPy does
            cause = error.__cause__ or error
            raise InvalidNodeError(str(cause).split("\n")[0][:200].rstrip(". ")) from None

    def _evaluator(self, node: Node, inputs: list[str]) -> ReferenceEvaluator:
        """Making one takes far longer than running it, so like nodes share one."""
        proto = node.proto
        attributes = [attribute.SerializeToString() for attribute in proto.attribute]
        key = (node.op, len(proto.output), *inputs, *attributes)
        if key not in self._evaluators:
            outputs = [f"y{index}" for index in range(len(proto.output))]
            alone = helper.make_node(node.op, inputs, outputs)
            alone.attribute.extend(proto.attribute)
            ends = [
                [helper.make_empty_tensor_value_info(name) for name in names if name]
                for names in (inputs, outputs)
            ]
            graph = helper.make_graph([alone], "constant", *ends)  # type: ignore[arg-type]
            # The reference lacks the old forms of these, which the newest include.
            opset = defs.onnx_opset_version() if "uantizeLinear" in node.op else node.opset
            self._evaluators[key] = ReferenceEvaluator(graph, opsets={"": opset})
        return self._evaluators[key]


def _check(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise TooLargeError(f"that takes {count:,} values, and the limit for {what} is {limit:,}")


def _product_cost(node: Node) -> int:
    if node.op == "Conv":
        filters, *window = node.inputs[1].shape
        macs = node.y.size * math.prod(window)
        columns = macs * node.get("group", 1) // max(filters, 1)
        return int(max(macs // MACS_PER_VALUE, columns))
    if node.op in ("MatMul", "Gemm"):
        return node.y.size * node.x.shape[-2 if node.get("transA") else -1] // MACS_PER_VALUE
    return 0


def _measure(node: Node) -> Array:
    if node.op == "Size":
        return np.int64(node.x.size)
    return np.array(node.x.shape[node.get("start") : node.get("end")], np.int64)


def _repeat(node: Node) -> Array:
    if node.op == "Identity":
        return node.x.data
    _check(node.y.size, MOST_REPEATED, "one such node")
    if node.op == "Expand":
        return np.broadcast_to(node.x.data, node.y.shape)
    fill = node.get("value")
    number = np.float32(0) if fill is None else numpy_helper.to_array(fill).ravel()[0]
    return np.broadcast_to(number, node.y.shape)


def _corrected(node: Node) -> list[Array]:
    """Nothing, where the reference is to be used."""
    if node.op == "BatchNormalization":
        return [_standardize(node)]
    if node.op == "Hardmax" and node.opset < 13:  # the axis and all after it counted as one
        rows = node.x.data.reshape(math.prod(node.x.shape[: node.get("axis", 1)]), -1)
        is_best = np.arange(rows.shape[1]) == rows.argmax(1)[:, None]
        return [is_best.astype(rows.dtype).reshape(node.x.shape)]
    if node.op in _BY_OUR_LAYERS and len(node.outputs) == 1 and node.y.size:
        with contextlib.suppress(UnsupportedNodeError):  # such as a cubic Resize
            TRANSLATIONS[node.op](node)
            data = node.x.data
            for draft in node.drafts:  # each reads the one before
                data = _forward(draft, data).reshape(draft.y.shape)
            return [data.astype(node.x.data.dtype, copy=False)]
    return []


def _forward(draft: Draft, x: Array) -> Array:
    if draft.type in ("Reshape", IDENTITY):
        return x
    kind = Layer.registry[draft.type]
    fields = {"type": draft.type, "bottom": draft.x.name, "top": "y", kind.block: draft.settings}
    try:
        layer = kind(layer_spec(build_message("layer", fields, Place("")), "TEST"), [x.shape])
    except InputError as error:
        raise InvalidNodeError(error.problems[0].cause.rstrip(".")) from None
    if draft.type != "StridedSlice":  # which keeps any type exact
        x = x.astype(np.float64)
    params = [value.data.astype(np.float64) for value in draft.params]
    with np.errstate(all="ignore"):
        return layer.forward(Tensors(np, np.zeros, [x], params, [], [], [], [], layer.constants()))[
            0
        ]


def _standardize(node: Node) -> Array:
    """The reference mixes both kinds of statistics. NFNets treat weights with the batch's."""
    x = node.x.data.astype(np.float64)
    try:
        scale, bias, mean, variance = (
            value.data.reshape(value.shape + (1,) * (x.ndim - 1 - value.rank))
            for value in node.inputs[1:]
        )
        if node.get("training_mode") or any(node.proto.output[1:]):
            axes = (0, *range(2, x.ndim))
            mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
        y = (x - mean) / np.sqrt(variance + node.get("epsilon", 1e-5)) * scale + bias
    except ValueError:
        raise InvalidNodeError("its operands do not have one value for each channel") from None
    return y.astype(node.x.data.dtype)


def _may_be_weights(node: Node, result: Array) -> bool:
    """Sizes and indices are none, whatever they were computed from."""
    element = helper.np_dtype_to_tensor_dtype(result.dtype)
    return element in FLOAT_TYPES or node.op == "QuantizeLinear" or element == node.x.element
