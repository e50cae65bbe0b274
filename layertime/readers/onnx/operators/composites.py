"""Operators that are spelt out in simpler ones: rare, old, quantised or fused ones, and sequences.

The simpler ones are read like any node of the graph, so their shapes are inferred, and those on
constants are folded: a quantised layer's weights are dequantised once, while the model is read.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from layertime.readers.onnx.drafts import InvalidNodeError, Node, UnsupportedNodeError, Value

OPSET = 21  # of the simpler operators
RUNTIME = "com.microsoft"  # ONNX Runtime's own domain
USUAL_SUM = 2**22  # sums of products of bytes mostly cancel, and stay below this


class Steps:
    """`g.Add(x, 1.0)` reads such a node, and gives its output, or a list if `parts` is given.

    An operand may be a number, which takes the last tensor's type, or a list of indices.
    """

    def __init__(self, node: Node, read: Callable[[NodeProto, list[Value | None]], list[Value]]):
        self._node, self._read, self._count = node, read, 0

    def __getattr__(self, op: str) -> Callable[..., Any]:
        return partial(self.step, op)

    def step(self, op: str, *operands: Any, parts: int = 0, **attributes: Any) -> Any:
        whole = self._node.proto
        like = [operand for operand in operands if isinstance(operand, Value)][-1]
        inputs = [self._value(operand, like) for operand in operands]
        proto = helper.make_node(
            op,
            [f"x{index}" if value else "" for index, value in enumerate(inputs)],
            [self._name() for _ in range(parts or 1)],
            whole.name,
            **attributes,
        )
        proto.metadata_props.extend(whole.metadata_props)  # which say whose module it is
        outputs = self._read(proto, inputs)
        return outputs if parts else outputs[0]

    def _name(self) -> str:
        self._count += 1
        return f"{max(self._node.proto.output, key=bool)}/part{self._count}"

    def _value(self, operand: Any, like: Value) -> Value | None:
        if operand is None or isinstance(operand, Value):
            return operand
        own = (
            np.int64 if isinstance(operand, list) else helper.tensor_dtype_to_np_dtype(like.element)
        )
        return Value.of(self._name(), np.asarray(operand, own))


def _attributes(node: Node, *without: str) -> dict[str, Any]:
    kept = [each for each in node.proto.attribute if not each.name.startswith(without)]
    return {each.name: node.get(each.name) for each in kept if node.get(each.name) != []}


# Rare and old operators


def _selu(g: Steps, node: Node) -> Any:
    return g.Mul(g.Elu(node.x, alpha=node.get("alpha", 1.6732632)), node.get("gamma", 1.050701))


def _celu(g: Steps, node: Node) -> Any:
    alpha = node.get("alpha", 1.0)
    return g.Mul(g.Elu(g.Div(node.x, alpha)), alpha)


def _thresholded_relu(g: Steps, node: Node) -> Any:
    return g.Where(g.Greater(node.x, node.get("alpha", 1.0)), node.x, 0)


def _is_inf(g: Steps, node: Node) -> Any:
    above, below = (node.get(f"detect_{sign}", 1) for sign in ("positive", "negative"))
    if above and below:
        return g.IsInf(node.x)
    return g.Equal(node.x, math.inf if above else -math.inf if below else math.nan)


def _lp_normalization(g: Steps, node: Node) -> Any:
    norm = g.step(f"ReduceL{node.get('p', 2)}", node.x, [node.get("axis", -1)])
    return g.Div(node.x, g.Add(norm, g.CastLike(g.Equal(norm, 0), norm)))  # zeros stay zeros


def _affine(g: Steps, node: Node) -> Any:
    return g.Add(g.Mul(node.x, node.get("alpha", 1.0)), node.get("beta", 0.0))


def _image_scaler(g: Steps, node: Node) -> Any:
    bias = np.reshape(node.get("bias", [0]), (-1, 1, 1))
    return g.Add(g.Mul(node.x, node.get("scale", 1.0)), bias)


def _crop(g: Steps, node: Node) -> Any:
    (left, top, right, bottom), (_, _, height, width) = node.get("border"), node.x.shape
    rows, columns = node.get("scale") or (height - top - bottom, width - left - right)
    if min(left, top, rows - 1, columns - 1, height - top - rows, width - left - columns) < 0:
        raise InvalidNodeError("what it keeps does not lie within its input")
    return g.Slice(node.x, [top, left], [top + rows, left + columns], [2, 3])


# What ONNX Runtime fuses when it optimises a file


def _fused_conv(g: Steps, node: Node) -> Any:
    y = g.Conv(*map(node.input, range(3)), **_attributes(node, "activation"))
    if node.input(3):
        y = g.Add(y, node.input(3))
    activation, numbers = node.get("activation", "Identity"), node.get("activation_params", [])
    if activation == "Clip":
        return g.Clip(y, *numbers)
    return _activated(g, y, activation, **dict(zip(("alpha", "beta"), numbers, strict=False)))


def _fused_gemm(g: Steps, node: Node) -> Any:
    y = g.Gemm(*node.inputs, **_attributes(node, "activation"))
    numbers = {name: node.get(f"activation_{name}") for name in ("alpha", "beta")}
    return _activated(g, y, node.get("activation", "Identity"), **numbers)


def _quick_gelu(g: Steps, node: Node) -> Any:
    return g.Mul(node.x, g.Sigmoid(g.Mul(node.x, node.get("alpha", 1.702))))


def _activated(g: Steps, x: Value, op: str, **numbers: Any) -> Any:
    usual = ("Identity", "Relu", "LeakyRelu", "Elu", "Sigmoid", "HardSigmoid", "Tanh", "Softplus")
    if op not in (*usual, "Softsign", "HardSwish"):
        raise UnsupportedNodeError(f"with the activation {op}")
    return g.step(op, x, **numbers)


# Quantised operators. An operand comes with its scale and its zero point.


def _real(g: Steps, node: Node, first: int, axis: int = 1) -> Any:
    return g.DequantizeLinear(*map(node.input, range(first, first + 3)), axis=axis)


def _quantized(g: Steps, node: Node, y: Value, first: int, like: int = 0) -> Any:
    scale, zero_point = node.input(first), node.input(first + 1)
    type = None if zero_point else node.inputs[like].element
    return g.QuantizeLinear(y, scale, zero_point, output_dtype=type) if scale else y


def _real_bias(g: Steps, node: Node, index: int) -> Any:
    """It counts in the steps of the product."""
    if not (bias := node.input(index)):
        return None
    return g.Mul(g.CastLike(bias, node.input(1)), g.Mul(node.input(1), node.input(4)))


def _qlinear_conv(g: Steps, node: Node) -> Any:
    x, w, bias = _real(g, node, 0), _real(g, node, 3, axis=0), _real_bias(g, node, 8)
    return _quantized(g, node, g.Conv(x, w, bias, **_attributes(node, "channels_last")), 6)


def _qlinear_matmul(g: Steps, node: Node) -> Any:
    return _quantized(g, node, g.MatMul(_real(g, node, 0, -2), _real(g, node, 3, -1)), 6)


def _qgemm(g: Steps, node: Node) -> Any:
    a, b = _real(g, node, 0), _real(g, node, 3, axis=0 if node.get("transB") else 1)
    y = g.Gemm(a, b, _real_bias(g, node, 6), beta=node.get("alpha"), **_attributes(node))
    return _quantized(g, node, y, 7)


def _qlinear(op: str, operands: int, g: Steps, node: Node) -> Any:
    if node.get("channels_last"):
        raise UnsupportedNodeError("with its channels last")
    if (
        op == "Softmax"
        and node.get("opset", 13) < 13
        and node.get("axis", -1) not in (-1, node.x.rank - 1)
    ):
        raise UnsupportedNodeError("over several axes")
    reals = [_real(g, node, 3 * index) for index in range(operands)]
    y = g.step(op, *reals, **_attributes(node, "channels_last", "opset"))
    return _quantized(g, node, y, 3 * operands)


def _qlinear_concat(g: Steps, node: Node) -> Any:
    reals = [_real(g, node, first) for first in range(2, len(node.proto.input), 3)]
    return _quantized(g, node, g.Concat(*reals, axis=node.get("axis")), 0, like=2)


def _centred(g: Steps, value: Value | None, zero_point: Value | None, ones_after: int = 0) -> Any:
    """As floats. Zero points in a list belong to the axis that has this many after it."""
    value = g.Cast(value, to=TensorProto.FLOAT)
    if not zero_point or zero_point.holds_only(0):
        return value
    if zero_point.rank == 1 and zero_point.size > 1:
        zero_point = g.Reshape(zero_point, [-1] + [1] * ones_after)
    return g.Sub(value, g.Cast(zero_point, to=TensorProto.FLOAT))


def _integer_product(g: Steps, node: Node) -> Any:
    x, w, x_zero, w_zero = map(node.input, range(4))
    if node.op == "ConvInteger":
        x, w = _centred(g, x, x_zero), _centred(g, w, w_zero, node.x.rank - 1)
        sums = g.Conv(x, w, **_attributes(node))
    else:
        sums = g.MatMul(_centred(g, x, x_zero, 1), _centred(g, w, w_zero))
    sums.element, sums.reach = TensorProto.INT32, USUAL_SUM
    return sums


def _scaled_matmul(g: Steps, node: Node) -> Any:
    """Dynamic quantisation, once ONNX Runtime has fused it."""
    if node.op == "DynamicQuantizeMatMul":
        a, a_scale, a_zero = g.DynamicQuantizeLinear(node.x, parts=3)
        b, b_scale, b_zero, bias = map(node.input, range(1, 5))
    else:
        a, b, a_scale, b_scale, a_zero, b_zero, bias = map(node.input, range(7))
    a, b = g.DequantizeLinear(a, a_scale, a_zero, axis=-2), g.Mul(_centred(g, b, b_zero), b_scale)
    return g.Add(g.MatMul(a, b), bias) if bias else g.MatMul(a, b)


def _quantized_lstm(g: Steps, node: Node) -> Any:
    """Only its weights are rounded. The runtime also rounds what each step multiplies."""

    def matrices(index: int, first: int) -> Any:
        by_gate = g.Transpose(node.input(index), perm=[0, 2, 1])
        count = by_gate.shape[0]  # of directions
        scale, zero_point = (g.Reshape(node.input(i), [count, -1, 1]) for i in (first, first + 1))
        return g.Mul(_centred(g, by_gate, zero_point), scale)

    others = map(node.input, range(3, 8))
    return g.LSTM(node.x, matrices(1, 8), matrices(2, 10), *others, parts=3, **_attributes(node))


# Sequences, which are lists of values here: they make no layers.


def _sequence(items: list[Value]) -> Value:
    return Value("", (len(items),), TensorProto.UNDEFINED, items=items)


def _place(node: Node, index: int, default: int, beyond: int = 0) -> int:
    place, (count,) = int(node.number("position", index, default)), node.x.shape
    if not -count <= place < count + beyond:
        raise InvalidNodeError(f"its position is {place}, in a sequence of {count}")
    return place + count if place < 0 else place


def _insert(g: Steps, node: Node) -> Any:
    (count,), items = node.x.shape, node.x.items
    assert items is not None
    place = _place(node, 2, count, beyond=1)
    if place < len(items):  # otherwise both share one list, so that a chain of these is linear
        items = items[:count]
    items.insert(place, node.inputs[1])
    return _sequence(items)


def _erase(g: Steps, node: Node) -> Any:
    items = node.x.tensors
    del items[_place(node, 1, -1)]
    return _sequence(items)


def _at(g: Steps, node: Node) -> Any:
    assert node.x.items is not None
    return g.Identity(node.x.items[_place(node, 1, 0)])


def _split_to_sequence(g: Steps, node: Node) -> Any:
    axis, given = node.axis_of(node.get("axis", 0)), node.input(1)
    length, sizes = node.x.shape[axis], node.setting("split", 1, [1])
    if not given or not given.rank:  # one size for all but the last
        sizes = [min(sizes[0], length - start) for start in range(0, length, sizes[0])]
    parts = g.Split(node.x, sizes, axis=axis, parts=len(sizes))
    drops_axis = not given and not node.get("keepdims", 1)
    return _sequence([g.Squeeze(part, [axis]) for part in parts] if drops_axis else parts)


def _concat_from_sequence(g: Steps, node: Node) -> Any:
    axis, parts = node.get("axis"), node.x.tensors
    if node.get("new_axis"):
        parts = [g.Unsqueeze(part, [axis]) for part in parts]
    return g.Concat(*parts, axis=axis)


Composite = Callable[[Steps, Node], Any]  # it gives a new value, or a list with one for each output

SEQUENCES: dict[tuple[str, str], Composite] = {
    ("", "ConcatFromSequence"): _concat_from_sequence,
    ("", "SequenceAt"): _at,
    ("", "SequenceConstruct"): lambda g, node: _sequence(node.inputs),
    ("", "SequenceEmpty"): lambda g, node: _sequence([]),
    ("", "SequenceErase"): _erase,
    ("", "SequenceInsert"): _insert,
    ("", "SequenceLength"): lambda g, node: Value.of("", np.int64(node.x.shape[0])),
    ("", "SplitToSequence"): _split_to_sequence,
}
QUANTIZED: dict[tuple[str, str], Composite] = {
    ("", "ConvInteger"): _integer_product,
    ("", "MatMulInteger"): _integer_product,
    ("", "QLinearConv"): _qlinear_conv,
    ("", "QLinearMatMul"): _qlinear_matmul,
    (RUNTIME, "DequantizeLinear"): lambda g, node: _real(g, node, 0, node.get("axis", 1)),
    (RUNTIME, "DynamicQuantizeLSTM"): _quantized_lstm,
    (RUNTIME, "DynamicQuantizeMatMul"): _scaled_matmul,
    (RUNTIME, "MatMulIntegerToFloat"): _scaled_matmul,
    (RUNTIME, "QGemm"): _qgemm,
    (RUNTIME, "QLinearConcat"): _qlinear_concat,
    (RUNTIME, "QuantizeLinear"): lambda g, node: g.QuantizeLinear(
        *node.inputs, **_attributes(node)
    ),
    **{(RUNTIME, f"QLinear{op}"): partial(_qlinear, op, 2) for op in ("Add", "Mul")},
    **{
        (RUNTIME, f"QLinear{op}"): partial(_qlinear, op, 1)
        for op in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
    },
}
# By domain and name.
COMPOSITES: dict[tuple[str, str], Composite] = {
    ("", "Affine"): _affine,
    ("", "Celu"): _celu,
    ("", "Crop"): _crop,
    ("", "Erfc"): lambda g, node: g.Sub(1, g.Erf(node.x)),  # Keras writes it, but ONNX has none
    ("", "ImageScaler"): _image_scaler,
    ("", "IsInf"): _is_inf,
    ("", "LpNormalization"): _lp_normalization,
    ("", "Selu"): _selu,
    ("", "ThresholdedRelu"): _thresholded_relu,
    (RUNTIME, "FusedConv"): _fused_conv,
    (RUNTIME, "FusedGemm"): _fused_gemm,
    (RUNTIME, "QuickGelu"): _quick_gelu,
    **QUANTIZED,
    **SEQUENCES,
}
