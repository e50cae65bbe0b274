"""Writes each layer type as ONNX's operators.

A new type needs an entry in `LAYERS`, and any new operator a line in `torch_operators.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from layertime.binding.bound import BoundNet
from layertime.graph.plan import Step
from layertime.layers.base import Shape
from layertime.layers.batch_norm import Normalizing
from layertime.layers.window import Window
from layertime.runtimes.operations import NoTranslationError, Translation, refusal


def translate(net: BoundNet, runtime: str) -> Translation:
    g = Translation(net)
    for step in net.plan.steps:
        if not (step.tops and step.tops[0] in net.plan.inputs):
            g.step = step
            try:
                g.names.update(zip(step.tops, _tops(g, step), strict=True))
            except NoTranslationError as error:
                raise refusal(step, runtime, error) from None
    return g


def _tops(g: Translation, step: Step) -> list[str]:
    bottoms = [g.names[edge] for edge in step.bottoms]
    if step in g.absorbed:
        return bottoms
    kinds = (kind.__name__ for kind in type(step.layer).__mro__)
    write = next((LAYERS[kind] for kind in kinds if kind in LAYERS), _untranslatable)
    made = write(g, step.layer, *bottoms)
    tops = [made] if isinstance(made, str) else made
    if len(tops) != len(step.tops):
        raise NoTranslationError(f"with {len(step.tops)} tops")
    return tops


def _window(window: Window) -> dict[str, Shape]:
    pads = (*window.pad, *window.pad_after)
    return {"strides": window.stride, "pads": pads, "dilations": window.dilation}


def _convolution(g: Translation, layer: Any, *bottoms: str) -> list[str]:
    conv, operator = layer.conv, "Conv"
    if len(layer.bottoms[0]) != 2 + len(conv.size) or not 1 <= len(conv.size) <= 3:
        raise NoTranslationError("on these axes")
    settings = _window(conv.window)
    if hasattr(layer, "output_padding"):
        operator = "ConvTranspose"
        settings = _window(layer.written_window) | {"output_padding": layer.output_padding}
    return [g.op(operator, x, *g.params(), group=conv.groups, **settings) for x in bottoms]


def _pooling(g: Translation, layer: Any, x: str) -> str:
    pool, window = layer.pool, layer.pool.window
    if pool.method == "STOCHASTIC" or pool.has_empty_windows:
        raise NoTranslationError("that is stochastic, or has windows outside its input,")
    operator = "MaxPool" if pool.method == "MAX" else "AveragePool"
    if window.span == pool.size and not any(
        (*window.pad, *window.pad_after, *(gap - 1 for gap in window.dilation))
    ):
        return g.op(f"Global{operator}", x)
    # Only where it changes the size, since it keeps some of ONNX Runtime's fast paths away.
    rounded_down = Window(
        window.kernel, window.stride, window.pad, window.dilation, pad_end=window.pad_end
    )
    rounds_up = rounded_down.output_size(pool.size) != pool.output_size
    counting = {} if pool.method == "MAX" else {"count_include_pad": int(pool.counts_pad)}
    settings = _window(window) | counting
    return g.op(operator, x, kernel_shape=window.kernel, ceil_mode=int(rounds_up), **settings)


def _inner_product(g: Translation, layer: Any, x: str) -> str:
    rows = g.shaped(x, layer.bottoms[0], (layer.rows, layer.depth))
    y = g.op("Gemm", rows, *g.params(), transB=int(not layer.transposed))
    return g.shaped(y, (layer.rows, layer.outputs), layer.tops[0])


def _batch_norm(g: Translation, layer: Normalizing, x: str) -> str:
    """With the Scale that follows it, as both runtimes have the two in one."""
    channels, after = (layer.channels,), g.reader_of(g.step.tops[0])
    stored = [g.net.arrays[weight.data] for weight in g.step.weights]
    statistics = layer.stored_statistics(np, stored, np.float32)
    affine: list[str] = []
    if layer.affine is not None:
        affine = [g.param(layer.affine + index, channels) for index in range(2)]
    elif after and after.type == "Scale" and getattr(after.layer, "is_per_channel", False):
        g.absorbed[after] = g.step
        affine = [g.param(index, of=after) for index in range(len(after.weights))]
    neutral = [np.ones(channels, np.float32), np.zeros(channels, np.float32)]
    constants = [g.constant(np.array(each)) for each in (*neutral[len(affine) :], *statistics)]
    settings = {"epsilon": layer.eps, "training_mode": int(layer.uses_batch)}
    # While it trains, ONNX's also gives the new statistics.
    count = 3 if layer.uses_batch else 1
    return g.several(count, "BatchNormalization", x, *affine, *constants, **settings)[0]


def _standardizing(g: Translation, layer: Any, x: str) -> str:
    shape = layer.bottoms[0]
    own = shape[1:2] if hasattr(layer, "groups") else tuple(shape[axis] for axis in layer.axes)
    scale = g.param(0) if layer.has_scale else g.constant(np.ones(own, np.float32))
    bias = (
        g.param(-1 + len(layer.params)) if layer.has_bias else g.constant(np.zeros(own, np.float32))
    )
    if hasattr(layer, "groups"):
        if layer.groups == shape[1] and len(shape) > 2:
            return g.op("InstanceNormalization", x, scale, bias, epsilon=layer.eps)
        return g.op(
            "GroupNormalization", x, scale, bias, epsilon=layer.eps, num_groups=layer.groups
        )
    # The runtimes normalise only the last axes.
    order = (*(axis for axis in range(len(shape)) if axis not in layer.axes), *layer.axes)
    is_last = order == tuple(range(len(shape)))
    x = x if is_last else g.op("Transpose", x, perm=order)
    y = g.op("LayerNormalization", x, scale, bias, axis=-len(own), epsilon=layer.eps)
    return y if is_last else g.op("Transpose", y, perm=tuple(np.argsort(order).tolist()))


def _lrn(g: Translation, layer: Any, x: str) -> str:
    if layer.across:
        settings = {"alpha": layer.alpha * layer.size, "beta": layer.beta, "bias": layer.k}
        return g.op("LRN", x, size=layer.size, **settings)
    window = {"kernel_shape": layer.window.kernel, "ceil_mode": 0} | _window(layer.window)
    means = g.op("AveragePool", g.op("Mul", x, x), count_include_pad=1, **window)
    scale = g.affine(means, layer.alpha * layer.window.taps, 1)
    return g.op("Mul", x, g.op("Pow", scale, -layer.beta))


def _relu(g: Translation, layer: Any, x: str) -> str:
    if layer.leak:
        x = g.op("LeakyRelu", x, alpha=layer.leak)
    if layer.ceiling < math.inf:
        return g.op("Clip", x, None if layer.leak else 0.0, float(layer.ceiling))
    return x if layer.leak else g.op("Relu", x)


def _power(g: Translation, layer: Any, x: str) -> str:
    x = g.affine(x, layer.scale, layer.shift)
    if layer.power == 0.5:
        return g.op("Sqrt", x)
    return x if layer.power == 1 else g.op("Pow", x, float(layer.power))


def _eltwise(g: Translation, layer: Any, *bottoms: str) -> str:
    operator = {"SUM": "Add", "PROD": "Mul", "MAX": "Max"}[layer.operation]
    if operator == "Add" and layer.coefficients == [1, -1]:
        return g.op("Sub", *bottoms)
    terms = map(g.affine, bottoms, layer.coefficients)
    return reduce(lambda a, b: g.op(operator, a, b), terms)


def _broadcast(g: Translation, layer: Any, x: str, operand: str | None = None) -> str:
    """Scale and Bias."""
    if operand is None:
        operand = g.param(0, layer.spread)
    else:
        operand = g.shaped(operand, layer.bottoms[1], layer.spread)
    if not hasattr(layer, "has_bias"):
        return g.op("Add", x, operand)
    y = g.op("Mul", x, operand)
    return g.op("Add", y, g.param(len(layer.params) - 1, layer.spread)) if layer.has_bias else y


def _transposing(g: Translation, layer: Any, x: str) -> str:
    moved = g.op("Transpose", g.shaped(x, layer.bottoms[0], layer.grid), perm=tuple(layer.order))
    return g.shaped(moved, tuple(layer.grid[axis] for axis in layer.order), layer.tops[0])


def _cut(g: Translation, layer: Any, x: str, *_: str) -> str:
    parts = [range(*part.indices(n)) for part, n in zip(layer.kept, layer.bottoms[0], strict=True)]
    starts, steps = tuple(part.start for part in parts), tuple(part.step for part in parts)
    stops = tuple(part.stop if part.stop >= 0 else -(2**62) for part in parts)
    return g.op("Slice", x, starts, stops, tuple(range(len(parts))), steps)


def _pad(g: Translation, layer: Any, x: str) -> str:
    begins = [
        inside.start - kept.start for inside, kept in zip(layer.inside, layer.kept, strict=True)
    ]
    ends = np.subtract(layer.tops[0], layer.bottoms[0]) - begins
    value = float(layer.config["value"]) if layer.mode == "CONSTANT" else None
    return g.op("Pad", x, (*begins, *ends.tolist()), value, mode=layer.mode.lower())


def _resize(g: Translation, layer: Any, x: str) -> str:
    coordinates, rounding = layer.config["coordinates"].lower(), layer.config["rounding"].lower()
    if not layer.is_linear and all(
        np.array_equal(layer.table(s.axis).places[0], np.arange(s.outputs) * s.length // s.outputs)
        for s in layer.stretches
    ):
        coordinates, rounding = "asymmetric", "floor"  # the same pixels, in PyTorch's only way
    if any(not math.isclose(s.scale * s.length, s.outputs, rel_tol=1e-6) for s in layer.stretches):
        raise NoTranslationError("whose scale gives no whole size")
    return _resized(g, layer, x, "linear" if layer.is_linear else "nearest", coordinates, rounding)


def _resized(
    g: Translation, layer: Any, x: str, mode: str, coordinates: str, rounding: str = "floor"
) -> str:
    settings = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    return g.op("Resize", x, None, None, layer.tops[0], mode=mode, **settings)


def _upsample(g: Translation, layer: Any, x: str, *mask: str) -> str:
    if mask:
        raise NoTranslationError("with a mask")
    return _resized(g, layer, x, "nearest", "asymmetric")


def _interp(g: Translation, layer: Any, x: str, *_: str) -> str:
    if tuple(layer.cropped) != layer.bottoms[0][2:]:
        raise NoTranslationError("that crops")
    return _resized(g, layer, x, "linear", "align_corners")


def _labels(g: Translation, layer: Any, labels: str, shape: Shape) -> str:
    return g.op("Cast", g.shaped(labels, layer.bottoms[1], shape), to=np.int64)


def _softmax_loss(g: Translation, layer: Any, x: str, labels: str) -> str:
    images, _, places = layer.split
    scores = g.shaped(x, layer.bottoms[0], layer.split[: 2 + (places > 1)])
    labels = _labels(g, layer, labels, (images, places)[: 1 + (places > 1)])
    ignoring = {} if layer.ignored is None else {"ignore_index": layer.ignored}
    reduction = "sum" if layer.divisor else "mean"
    loss = g.op("SoftmaxCrossEntropyLoss", scores, labels, reduction=reduction, **ignoring)
    return g.affine(loss, 1 / (layer.divisor or 1))


def _accuracy(g: Translation, layer: Any, x: str, labels: str) -> str:
    if layer.ignored is not None:
        raise NoTranslationError("with ignore_label")
    scores = g.shaped(x, layer.bottoms[0], layer.split)
    labels = _labels(g, layer, labels, (layer.split[0], 1, layer.split[2]))
    as_high = g.op("GreaterOrEqual", scores, g.op("GatherElements", scores, labels, axis=1))
    rank = g.op("ReduceSum", g.op("Cast", as_high, to=float), (1,), keepdims=0)
    hits = g.op("Cast", g.op("LessOrEqual", rank, float(layer.config["top_k"])), to=float)
    return g.op("ReduceMean", hits, (0, 1), keepdims=0)


def _euclidean_loss(g: Translation, layer: Any, a: str, b: str) -> str:
    shape = layer.bottoms[0]
    gap = g.op("Sub", a, g.shaped(b, layer.bottoms[1], shape))
    total = g.op("ReduceSum", g.op("Mul", gap, gap), tuple(range(len(shape))), keepdims=0)
    return g.affine(total, 0.5 / shape[0])


def _reduce(g: Translation, layer: Any, x: str) -> str:
    operator = f"Reduce{layer.operation.title()}"
    return g.op(operator, x, layer.axes, keepdims=int(layer.config["keep_dims"]))


def _slice(g: Translation, layer: Any, x: str) -> list[str]:
    lengths = tuple(stop - start for start, stop in pairwise(layer.edges))
    return g.several(len(lengths), "Split", x, lengths, axis=layer.along)


def _gather(g: Translation, layer: Any, x: str) -> str:
    indices = g.constant(np.array(layer.indices, np.int64))
    return g.shaped(g.op("Gather", x, indices, axis=layer.along), layer.listed, layer.tops[0])


def _embed(g: Translation, layer: Any, words: str) -> str:
    table, *bias = g.params()
    y = g.op("Gather", table, g.op("Cast", words, to=np.int64), axis=0)
    return g.op("Add", y, *bias) if bias else y


def _elementwise(g: Translation, layer: Any, *bottoms: str) -> str:
    """Its types have ONNX's names. But there, false and true have a type of their own."""
    operator, masks = layer.spec.type, layer.formula.masks
    if operator in ("Mod", "Fmod", "Quotient"):
        raise NoTranslationError
    y = g.op(operator, *(g.op("Cast", x, to=bool) for x in bottoms[:masks]), *bottoms[masks:])
    return y if any(layer.formula.slopes) else g.op("Cast", y, to=float)


def _same(operator: str, *settings: str) -> Callable[..., str]:
    """For a layer that is one operator, whose attributes it has under the same names."""
    return lambda g, layer, *bottoms: g.op(
        operator, *bottoms, **{name: layer.config[name] for name in settings}
    )


def _untranslatable(*_: Any) -> str:
    raise NoTranslationError


# By the name of a layer's class, or of the nearest class that it derives from.
LAYERS: dict[str, Callable[..., str | list[str]]] = {
    **{name: _same(name) for name in ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "MatMul")},
    **{name: _same(name) for name in ("Sigmoid", "Mish", "HardSwish", "Erf")},
    "TanH": _same("Tanh"),
    "AbsVal": _same("Abs"),
    "BNLL": _same("Softplus"),
    "ELU": _same("Elu", "alpha"),
    "Swish": _same("Swish", "beta"),
    "HardSigmoid": _same("HardSigmoid", "alpha", "beta"),
    "GELU": lambda g, layer, x: g.op(
        "Gelu", x, approximate="tanh" if layer.approximate else "none"
    ),
    "Elementwise": _elementwise,
    "ReLU": _relu,
    "PReLU": lambda g, layer, x: g.op("PRelu", x, g.param(0, layer.leak_shape)),
    "Clip": lambda g, layer, x: g.op("Clip", x, float(layer.low), float(layer.high)),
    "Power": _power,
    "Exp": lambda g, layer, x: g.op(
        "Exp", g.affine(x, layer.rate * layer.scale, layer.rate * layer.shift)
    ),
    "Log": lambda g, layer, x: g.affine(
        g.op("Log", g.affine(x, layer.scale, layer.shift)), 1 / layer.rate
    ),
    "Dropout": lambda g, layer, x: g.op("Dropout", x, float(layer.ratio)) if layer.ratio else x,
    "Convolution": _convolution,
    "Pooling": _pooling,
    "InnerProduct": _inner_product,
    "Embed": _embed,
    "Normalizing": _batch_norm,
    "Standardizing": _standardizing,
    "LRN": _lrn,
    "Softmax": lambda g, layer, x: g.op("Softmax", x, axis=layer.axis()),
    "LogSoftmax": lambda g, layer, x: g.op("LogSoftmax", x, axis=layer.along),
    "Eltwise": _eltwise,
    "Broadcasting": _broadcast,
    "Axpy": lambda g, layer, a, x, y: g.op(
        "Add", g.op("Mul", g.shaped(a, layer.bottoms[0], layer.spread), x), y
    ),
    "Reduce": _reduce,
    "Expand": lambda g, layer, x, *_: g.op("Expand", x, layer.tops[0]),
    "Tile": lambda g, layer, x: g.op(
        "Tile", x, tuple(np.floor_divide(layer.tops[0], layer.bottoms[0]).tolist())
    ),
    "Split": lambda g, layer, x: [x] * len(layer.tops),
    "Silence": lambda g, layer, *_: [],
    "Concat": lambda g, layer, *parts: g.op("Concat", *parts, axis=layer.along),
    "Slice": _slice,
    "Reshaping": lambda g, layer, x: g.shaped(x, layer.bottoms[0], layer.tops[0]),
    "Transposing": _transposing,
    "Cutting": _cut,
    "Gather": _gather,
    "Pad": _pad,
    "Resize": _resize,
    "Upsample": _upsample,
    "Interp": _interp,
    "Constant": lambda g, layer: g.constant(np.array(g.net.arrays[g.step.tops[0].data], order="C")),
    "Parameter": lambda g, layer: g.param(0),
    "SoftmaxWithLoss": _softmax_loss,
    "EuclideanLoss": _euclidean_loss,
    "Accuracy": _accuracy,
    "InfogainLoss": _untranslatable,
    "ContrastiveLoss": _untranslatable,
}
