"""Layers as exporters take them apart."""

import math

import numpy as np

X = "x"
MASK = np.triu(np.full((6, 5), -100.0))


def gelu(g, root=2**0.5):
    return g.Mul(g.Mul(X, g.Add(g.Erf(g.Div(X, root)), 1)), 0.5)


def tanh_gelu(g):
    inner = g.Mul(math.sqrt(2 / math.pi), g.Add(X, g.Mul(0.044715, g.Mul(X, g.Mul(X, X)))))
    return g.Mul(g.Mul(0.5, X), g.Add(1, g.Tanh(inner)))


def standardized(g, axes, variance_axes=None):
    centred = g.Sub(X, g.ReduceMean(X, axes=axes))
    variance = g.ReduceMean(g.Pow(centred, 2), axes=variance_axes or axes)
    return g.Div(centred, g.Sqrt(g.Add(variance, 1e-2)))


def keras_norm(g, negates):
    mean = g.ReduceMean(X, axes=[3])
    centred = g.Sub(X, mean)
    deviation = g.Sqrt(g.Add(g.ReduceMean(g.Mul(centred, centred), axes=[3]), 1e-2))
    gain, bias = g.Mul(g.Reciprocal(deviation), g.weights(5)), g.weights(5)
    if negates:
        return g.Add(g.Mul(X, gain), g.Add(g.Mul(g.Neg(mean), gain), bias))
    return g.Add(g.Mul(X, gain), g.Sub(bias, g.Mul(mean, gain)))


def corrected_norm(g, axis, shape, variance_of=None, turned=False):
    """Keras 3 corrects the variance by the mean of what it has centred."""
    mean = g.ReduceMean(X, axes=[axis])
    centred = g.Sub(X, mean)
    inner = variance_of or g.Sub(X, mean)
    rest = g.ReduceMean(inner, axes=[axis])
    excess = g.Mul(rest, rest)
    if turned:  # tf2onnx leaves these behind when it moves the channels
        excess = g.Reshape(g.Transpose(excess, perm=[0, 2, 3, 1]), [-1, 1, 6, 5])
    variance = g.Max(g.Sub(g.ReduceMean(g.Mul(inner, inner), axes=[axis]), excess), 0)
    gain = g.Mul(g.Reciprocal(g.Sqrt(g.Add(variance, 1e-2))), g.weights(*shape))
    return g.Add(g.Mul(centred, gain), g.weights(*shape))


def group_norm(g, scale):
    groups = g.InstanceNormalization(g.Reshape(X, [0, 2, -1]), scale, np.zeros(2))
    return g.Add(g.Mul(g.Reshape(groups, g.Shape(X)), g.weights(4, 1, 1)), g.weights(4, 1, 1))


def padded(g, pads=(0, 0, 0, 1, 0, 0, 2, 1), value=0.0, mode="constant"):
    return g.Pad(X, list(pads), value, mode=mode)


def conv(g, x, **settings):
    return g.Conv(x, g.weights(3, 4, 3, 3), **settings)


def chunks(g, *edges):
    parts = [g.Slice(X, [start], [stop], [1]) for start, stop in edges]
    return g.Concat(*reversed(parts), axis=1)


def computed_statistics(g):
    mean = g.ReduceMean(X, axes=[0, 2, 3], keepdims=0)
    variance = g.ReduceSumSquare(X, axes=[0, 2, 3], keepdims=0)
    return g.BatchNormalization(X, np.ones(4), np.zeros(4), mean, variance)


# The types of the layers, the shapes of their parameters, and how an exporter spells them.
CASES = [
    ("GELU", [], gelu),
    ("GELU", [], tanh_gelu),
    ("Power Erf Power Eltwise Power", [], lambda g: gelu(g, root=1.41)),
    ("Swish", [], lambda g: g.Mul(X, g.Sigmoid(X))),
    ("Swish", [], lambda g: g.Mul(g.Sigmoid(g.Mul(X, 1.702)), X)),
    ("Sigmoid Eltwise Eltwise", [], lambda g: g.Add(g.Mul(X, gate := g.Sigmoid(X)), gate)),
    ("Mish", [], lambda g: g.Mul(X, g.Tanh(g.Softplus(X)))),
    ("Mish", [], lambda g: g.Mul(X, g.Tanh(g.Log(g.Add(g.Exp(X), 1))))),
    ("HardSwish", [], lambda g: g.Mul(X, g.HardSigmoid(X, alpha=1 / 6))),
    ("HardSwish", [], lambda g: g.Div(g.Mul(X, g.Clip(g.Add(X, 3), 0, 6)), 6)),
    ("HardSigmoid Eltwise", [], lambda g: g.Mul(X, g.HardSigmoid(X))),
    ("HardSigmoid", [], lambda g: g.Mul(g.Clip(g.Add(X, 3), 0, 6), 1 / 6)),
    ("ReLU6", [], lambda g: g.Min(g.Relu(X), 6)),
    ("TanH", [], lambda g: g.Tanh(g.Max(-math.inf, X))),
    ("Power", [], lambda g: g.Sub(1, g.Div(g.Neg(X), 4))),
    ("Power Power", [], lambda g: g.Add(g.Pow(X, 2), 1)),
    ("LayerNorm", [], lambda g: standardized(g, [2, 3])),
    (
        "LayerNorm",
        [(5,), (5,)],
        lambda g: g.Add(g.Mul(standardized(g, [3]), g.weights(5)), g.weights(5)),
    ),
    ("LayerNorm", [(4,)], lambda g: g.Mul(g.weights(4, 1, 1), standardized(g, [1]))),
    ("LayerNorm Scale", [(5,)], lambda g: g.Mul(standardized(g, [1]), g.weights(5))),
    (
        "LayerNorm Scale",
        [(5,), (5,)],
        lambda g: g.Mul(g.Add(standardized(g, [3]), g.weights(5)), g.weights(5)),
    ),
    ("Reduce Sub Power Reduce Power Div", [], lambda g: standardized(g, [3], [2])),
    ("LayerNorm", [(5,), (5,)], lambda g: keras_norm(g, negates=False)),
    ("LayerNorm", [(5,), (5,)], lambda g: keras_norm(g, negates=True)),
    ("LayerNorm", [(5,), (5,)], lambda g: corrected_norm(g, 3, [5])),
    ("LayerNorm", [(5,), (5,)], lambda g: corrected_norm(g, 3, [5], X)),
    ("LayerNorm", [(4,), (4,)], lambda g: corrected_norm(g, 1, [4, 1, 1], turned=True)),
    ("GroupNorm", [(4,), (4,)], lambda g: group_norm(g, np.ones(2))),
    (
        "Reshape InstanceNorm Reshape Scale",
        [(2,), (2,), (4,), (4,)],
        lambda g: group_norm(g, g.weights(2)),
    ),
    ("Reduce Power Reduce Reshape Reshape Power Sub Mul", [], computed_statistics),
    ("InnerProduct", [(5, 3), (3,)], lambda g: g.Add(g.weights(3), g.MatMul(X, g.weights(5, 3)))),
    ("InnerProduct", [(5, 1), (1,)], lambda g: g.Add(g.MatMul(X, g.weights(5, 1)), g.weights(1))),
    (
        "InnerProduct Bias",
        [(5, 6), (6,)],
        lambda g: g.Add(g.MatMul(X, g.weights(5, 6)), g.weights(6, 1)),
    ),
    (
        "Convolution",
        [(3, 4, 3, 3), (3,)],
        lambda g: g.Add(conv(g, X), g.Reshape(g.weights(3), [1, 3, 1, 1])),
    ),
    ("Convolution Bias", [(3, 4, 3, 3), (3,)], lambda g: g.Add(conv(g, X), g.weights(3))),
    (
        "Convolution",
        [(3, 4, 3, 3)],
        lambda g: conv(g, padded(g), pads=[1, 0, 0, 1], strides=[2, 2]),
    ),
    ("Pad Convolution", [(3, 4, 3, 3)], lambda g: conv(g, padded(g, value=1.0))),
    ("Pad Convolution", [(3, 4, 3, 3)], lambda g: conv(g, padded(g, mode="reflect"))),
    ("Pad Convolution", [(3, 4, 3, 3)], lambda g: conv(g, padded(g, (0, 0, -1, 0, 0, 0, 1, 1)))),
    ("Pooling", [], lambda g: g.AveragePool(padded(g), kernel_shape=[3, 3])),
    ("Pad Pooling", [], lambda g: g.AveragePool(padded(g), kernel_shape=[3, 3], pads=[1, 0, 0, 0])),
    ("Pad Pooling", [], lambda g: g.MaxPool(padded(g), kernel_shape=[3, 3])),
    ("Pooling", [], lambda g: g.MaxPool(padded(g, value=-math.inf), kernel_shape=[3, 3])),
    (
        "ShuffleChannel",
        [],
        lambda g: g.Reshape(
            g.Transpose(g.Reshape(X, [2, 2, 2, 6, 5]), perm=[0, 2, 1, 3, 4]), [2, 4, 6, 5]
        ),
    ),
    ("Slice Concat", [], lambda g: chunks(g, (0, 1), (1, 4))),
    ("StridedSlice StridedSlice Concat", [], lambda g: chunks(g, (0, 2), (1, 4))),
    ("Permute", [], lambda g: g.Transpose(g.Transpose(X, perm=[0, 2, 3, 1]), perm=[0, 1, 3, 2])),
    ("ReLU", [], lambda g: g.Identity(g.Squeeze(g.Unsqueeze(g.Relu(g.Cast(X, to=1)), [1]), [1]))),
    ("Slice Silence", [], lambda g: g.Split(X, parts=2, axis=1)[0]),
    # Stored weights are parameters wherever they are, and masks and single numbers are not.
    ("Bias", [(6, 5)], lambda g: g.Add(X, g.weights(6, 5))),
    ("Parameter Div", [(6, 5)], lambda g: g.Div(X, g.weights(6, 5))),
    ("Parameter MatMul", [(3, 6)], lambda g: g.MatMul(g.weights(3, 6), X)),
    ("Constant Add", [], lambda g: g.Add(X, MASK)),
    (
        "Constant Mul",
        [],
        lambda g: g.Mul(X, g.Cast(g.Range(np.int64(0), np.int64(5), np.int64(1)), to=1)),
    ),
    ("Constant Sub", [], lambda g: g.Sub(X, np.array([0.485, 0.456, 0.406, 0.3]).reshape(4, 1, 1))),
]
