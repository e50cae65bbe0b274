"""A translated net as a PyTorch module, with the calls that its user would have written."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from layertime.graph.plan import Step
from layertime.layers.base import Shape
from layertime.runtimes.operations import Node, NoTranslationError, Translation, refusal

# Their backward does not read their output, so a ReLU may work on that in place.
_MAY_BE_OVERWRITTEN = ("Conv", "ConvTranspose", "Gemm", "BatchNormalization", "Add")


class TranslatedModule(torch.nn.Module):
    """Its part `layers.N` is the Nth layer that computes."""

    def __init__(self, translation: Translation) -> None:
        super().__init__()
        self.inputs, self.outputs = list(translation.inputs), translation.outputs
        for name, values in translation.constants.items():
            tensor = torch.from_numpy(values)
            if name in translation.learned:
                self.register_parameter(name, torch.nn.Parameter(tensor))
            else:
                self.register_buffer(name, tensor)
        reads = Counter([*self.outputs, *(x for node in translation.nodes for x in node.inputs)])
        free = {
            node.outputs[0]
            for node in translation.nodes
            if node.operator in _MAY_BE_OVERWRITTEN and reads[node.outputs[0]] == 1
        }
        nodes: dict[Step, list[Node]] = {}
        for node in translation.nodes:
            nodes.setdefault(node.step, []).append(node)
        self.steps = list(nodes)
        self.layers = torch.nn.ModuleList(
            _Layer(own, free, _without_gradient(translation, step)) for step, own in nodes.items()
        )
        # The values that each layer is the last to need. Keeping them would cost memory and time.
        last = {x: index for index, own in enumerate(nodes.values()) for n in own for x in n.inputs}
        self._spent: list[list[str]] = [[] for _ in nodes]
        for operand, index in last.items():
            if isinstance(operand, str) and operand not in self.outputs:
                self._spent[index].append(operand)

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        values: dict[str, Any] = {**self._parameters, **self._buffers}
        values.update(zip(self.inputs, inputs, strict=True))
        layer: Any
        for layer, spent in zip(self.layers, self._spent, strict=True):
            values |= layer(*[values[name] for name in layer.reads])
            for name in spent:
                values.pop(name, None)
        return [values[name] for name in self.outputs]


def _without_gradient(translation: Translation, step: Step) -> set[str]:
    wanted = step.wanted.bottoms or [False] * len(step.bottoms)
    pairs = [
        (translation.names[edge], is_wanted)
        for edge, is_wanted in zip(step.bottoms, wanted, strict=True)
    ]
    return {name for name, _ in pairs} - {name for name, is_wanted in pairs if is_wanted}


class _Layer(torch.nn.Module):
    def __init__(self, nodes: list[Node], free: set[str], detached: set[str]) -> None:
        super().__init__()
        self.floats = torch.nn.Buffer(torch.empty(0))  # it follows the module into any precision
        made = {name for node in nodes for name in node.outputs}
        operands = dict.fromkeys(x for node in nodes for x in node.inputs)
        self.reads = [x for x in operands if isinstance(x, str) and x not in made]
        self._detached = detached.intersection(self.reads)
        self._calls = [(node, self._function(node, free)) for node in nodes]

    def _function(self, node: Node, free: set[str]) -> Callable[..., Any]:
        if node.operator == "Dropout":
            return lambda x, ratio: functional.dropout(x, ratio, self.training)
        if node.operator == "Cast":
            kinds = {np.int64: torch.long, bool: torch.bool}
            return lambda x, to: x.to(kinds.get(to, self.floats.dtype))
        if node.operator == "Relu" and node.inputs[0] in free - self._detached:
            return torch.relu_
        return OPERATORS[node.operator]

    def forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        values, made = dict(zip(self.reads, inputs, strict=True)), dict[str, Tensor]()
        for name in self._detached:
            values[name] = values[name].detach()
        for node, function in self._calls:
            operands = [values[x] if isinstance(x, str) else x for x in node.inputs]
            try:
                result = function(*operands, **node.attributes)
            except NoTranslationError as error:
                raise refusal(node.step, "pytorch", error) from None
            results = result if isinstance(result, tuple) else [result]
            made.update(zip(node.outputs, results, strict=False))
            values |= made
        return made


def _nd(name: str, x: Tensor) -> Callable[..., Tensor]:
    function: Callable[..., Tensor] = getattr(functional, f"{name}{x.ndim - 2}d")
    return function


def _pad(x: Tensor, pads: Shape, value: float | None, mode: str = "constant") -> Tensor:
    """ONNX lists what goes before, then what goes after. PyTorch pairs them, last axis first."""
    half = len(pads) // 2
    pairs = [(pads[axis], pads[half + axis]) for axis in reversed(range(half))]
    if mode != "constant":
        if any(map(any, pairs[x.ndim - 2 :])) or x.ndim < 3:
            raise NoTranslationError(f"in {mode} mode on the first two axes")
        pairs = pairs[: x.ndim - 2]
    mode = {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
    return functional.pad(x, [amount for pair in pairs for amount in pair], mode, value)


def _halves(pads: Shape) -> tuple[Shape, Shape]:
    return pads[: len(pads) // 2], pads[len(pads) // 2 :]


def _conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    strides: Shape,
    pads: Shape,
    dilations: Shape,
    group: int,
) -> Tensor:
    before, after = _halves(pads)
    if before != after:
        x, before = _pad(x, pads, 0), (0,) * len(before)
    return _nd("conv", x)(x, w, b, strides, before, dilations, group)


def _conv_transpose(x: Tensor, w: Tensor, b: Tensor | None = None, **settings: Any) -> Tensor:
    before, after = _halves(settings["pads"])
    even = before if before == after else 0
    y = _nd("conv_transpose", x)(
        x,
        w,
        b,
        settings["strides"],
        even,
        settings["output_padding"],
        settings["group"],
        settings["dilations"],
    )
    return y if before == after else _pad(y, tuple(-pad for pad in settings["pads"]), 0)


def _pool(x: Tensor, count_include_pad: int | None = None, **settings: Any) -> Tensor:
    """Without `count_include_pad` it takes maxima."""
    kernel, strides, gaps = settings["kernel_shape"], settings["strides"], settings["dilations"]
    (before, after), rounds_up = _halves(settings["pads"]), bool(settings["ceil_mode"])
    is_odd = before != after or any(
        2 * pad > size for pad, size in zip(before, kernel, strict=True)
    )
    if count_include_pad is not None and (max(gaps) > 1 or (is_odd and not count_include_pad)):
        raise NoTranslationError("that averages over such a window")
    if is_odd:
        x = _pad(x, settings["pads"], -math.inf if count_include_pad is None else 0)
        before = (0,) * len(before)
    if count_include_pad is None:
        return _nd("max_pool", x)(x, kernel, strides, before, gaps, rounds_up)
    return _nd("avg_pool", x)(x, kernel, strides, before, rounds_up, bool(count_include_pad))


def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float,
    training_mode: int,
) -> Tensor:
    return functional.batch_norm(x, mean, variance, scale, bias, bool(training_mode), eps=epsilon)


def _hard_sigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    is_pytorchs = math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5
    return functional.hardsigmoid(x) if is_pytorchs else (alpha * x + beta).clamp(0, 1)


def _slice(x: Tensor, starts: Shape, stops: Shape, axes: Shape, steps: Shape) -> Tensor:
    """PyTorch cannot step backwards."""
    parts = [
        range(*slice(*part).indices(n))
        for *part, n in zip(starts, stops, steps, x.shape, strict=True)
    ]
    x = x[tuple(slice(min(part), max(part) + 1, abs(part.step)) for part in parts)]
    backwards = [axis for axis in axes if steps[axis] < 0]
    return x.flip(backwards) if backwards else x


def _resize(x: Tensor, roi: None, scales: None, sizes: Shape, mode: str, **settings: str) -> Tensor:
    coordinates, rounding = settings["coordinate_transformation_mode"], settings["nearest_mode"]
    if sizes[:2] == x.shape[:2] and 3 <= x.ndim <= 5:
        if (mode, coordinates, rounding) == ("nearest", "asymmetric", "floor"):
            return functional.interpolate(x, sizes[2:])
        if mode == "linear" and coordinates in (
            "half_pixel",
            "pytorch_half_pixel",
            "align_corners",
        ):
            mode = ("linear", "bilinear", "trilinear")[x.ndim - 3]
            return functional.interpolate(x, sizes[2:], None, mode, coordinates == "align_corners")
    raise NoTranslationError(f"in {mode} mode with {coordinates} coordinates")


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, axes, keepdims: function(x, dim=axes, keepdim=bool(keepdims))


_IN_TORCH = """Add Sub Mul Div Pow MatMul Abs Sqrt Exp Log Erf Sin Cos Tan Sinh Cosh Tanh Asin Acos
    Atan Asinh Acosh Atanh Ceil Floor Round Sign IsInf IsNaN Greater Less Where Reshape Tile"""
_IN_FUNCTIONAL = "Relu Elu Gelu Mish Sigmoid Softplus Softsign HardSwish"

# Each takes the operator's inputs, and its attributes as keywords.
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _IN_TORCH.split()},
    **{name: getattr(functional, name.lower()) for name in _IN_FUNCTIONAL.split()},
    **{name: getattr(torch, f"logical_{name.lower()}") for name in ("Not", "And", "Or", "Xor")},
    "Equal": torch.eq,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "GreaterOrEqual": torch.ge,
    "LessOrEqual": torch.le,
    "Clip": torch.clamp,
    "LeakyRelu": lambda x, alpha: functional.leaky_relu(x, alpha),
    "PRelu": lambda x, leak: functional.prelu(x, leak.reshape(-1)),
    "Swish": lambda x, beta: functional.silu(x) if beta == 1 else x * (beta * x).sigmoid(),
    "HardSigmoid": _hard_sigmoid,
    "Softmax": lambda x, axis: x.softmax(axis),
    "LogSoftmax": lambda x, axis: x.log_softmax(axis),
    "SoftmaxCrossEntropyLoss": functional.cross_entropy,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Gemm": lambda x, w, b=None, transB=0: functional.linear(x, w if transB else w.T, b),
    "MaxPool": _pool,
    "AveragePool": _pool,
    "GlobalMaxPool": lambda x: _nd("adaptive_max_pool", x)(x, 1),
    "GlobalAveragePool": lambda x: _nd("adaptive_avg_pool", x)(x, 1),
    "BatchNormalization": _batch_norm,
    "LayerNormalization": lambda x, scale, bias, axis, epsilon: functional.layer_norm(
        x, x.shape[axis:], scale, bias, epsilon
    ),
    "GroupNormalization": lambda x, scale, bias, num_groups, epsilon: functional.group_norm(
        x, num_groups, scale, bias, epsilon
    ),
    "InstanceNormalization": lambda x, scale, bias, epsilon: functional.instance_norm(
        x, weight=scale, bias=bias, eps=epsilon
    ),
    "LRN": lambda x, size, alpha, beta, bias: functional.local_response_norm(
        x, size, alpha, beta, bias
    ),
    "ReduceSum": _reduction(torch.sum),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMin": _reduction(torch.amin),
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "Transpose": lambda x, perm: x.permute(perm),
    "Expand": torch.broadcast_to,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Split": lambda x, lengths, axis: x.split(lengths, axis),
    "Slice": _slice,
    "Gather": lambda x, indices, axis: x[(slice(None),) * axis + (indices,)],
    "GatherElements": lambda x, indices, axis: x.gather(axis, indices),
    "Pad": _pad,
    "Resize": _resize,
}
