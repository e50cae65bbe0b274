"""Matrix products, and the operators that slide a window: convolutions and pooling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from layertime.readers.onnx.drafts import (
    IDENTITY,
    InvalidNodeError,
    Node,
    UnsupportedNodeError,
    Value,
)
from layertime.readers.onnx.operators.direct import take_computed_filters
from layertime.readers.onnx.operators.elementwise import combine, power
from layertime.support.units import ceil_div


def _inner_product(node: Node, x: Value, w: Value, top: Value, outputs_first: bool) -> Value:
    if w.transpose_of:  # each use has a Transpose of its own, and they must share the matrix
        w, outputs_first = w.transpose_of, not outputs_first
    outputs, depth = w.shape if outputs_first else w.shape[::-1]
    if depth != x.shape[-1]:
        raise InvalidNodeError(f"its weights take rows of {depth:,} values, not {x.shape[-1]:,}")
    settings = {"num_output": outputs, "axis": x.rank - 1, "transpose": not outputs_first}
    return node.add("InnerProduct", [x], top, [w], bias_term=False, **settings)


def _matmul(node: Node) -> None:
    a, b = node.inputs
    if b.is_constant and b.rank == 2:
        _inner_product(node, a, b, node.y, outputs_first=False)
    else:
        node.add("MatMul", [a, b])


def _transposed(node: Node, matrix: Value, attribute: str) -> Value:
    if not node.get(attribute) or matrix.rank < 2:
        return matrix
    order = [*range(matrix.rank - 2), matrix.rank - 1, matrix.rank - 2]
    shape = tuple(matrix.shape[axis] for axis in order)
    return node.add("Permute", [matrix], node.between(shape), order=order)


def _gemm(node: Node) -> None:
    """alpha · A B + beta · C. In its usual form, a pattern makes C the product's bias."""
    a, b, c = _transposed(node, node.x, "transA"), node.inputs[1], node.input(2)
    if b.is_constant:
        y = _inner_product(node, a, b, node.between(node.y.shape), bool(node.get("transB")))
    else:
        b = _transposed(node, b, "transB")
        y = node.add("MatMul", [a, b], node.between(node.y.shape))
    y = power(node, y, node.between(y.shape), scale=node.get("alpha", 1.0))
    if c is None or not (beta := node.get("beta", 1.0)):
        node.add(IDENTITY, [y])
        return
    if beta != 1:
        c = power(node, c, node.between(c.shape), scale=beta)
    combine(node, "Add", y, c)


class Axis(NamedTuple):
    length: int
    kernel: int
    stride: int
    dilation: int
    pad: int
    pad_end: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def padded(self, total: int, more_at_end: bool) -> Axis:
        half = total // 2 if more_at_end else total - total // 2
        return self._replace(pad=half, pad_end=total - half)

    def windows(self, round_up: bool = False) -> int:
        room = self.length + self.pad + self.pad_end - self.span
        if not round_up:
            return room // self.stride + 1
        count = ceil_div(room, self.stride) + 1
        starts_in_padding = (count - 1) * self.stride >= self.length + self.pad
        return count - 1 if starts_in_padding else count


def _axes(node: Node, kernel: Sequence[int]) -> list[Axis]:
    size = node.x.shape[2:]
    count = len(size)
    pads = node.get("pads") or [0] * 2 * count
    if node.get("auto_pad", "NOTSET") not in ("NOTSET", ""):
        pads = [0] * 2 * count
    steps = [node.get(name) or [1] * count for name in ("strides", "dilations")]
    lists = [size, kernel, *steps, pads[:count], pads[count:]]
    if not count or any(len(values) != count for values in lists):
        raise InvalidNodeError(f"its window does not have the input's {count} spatial axes")
    if min(*kernel, *steps[0], *steps[1]) < 1 or min(pads) < 0:
        raise InvalidNodeError("a kernel size, stride or dilation is below 1, or a pad below 0")
    return [Axis(*values) for values in zip(*lists, strict=True)]


def _sliding_axes(node: Node, kernel: Sequence[int], round_up: bool = False) -> list[Axis]:
    axes, mode = _axes(node, kernel), node.get("auto_pad", "")
    if mode.startswith("SAME"):
        for index, axis in enumerate(axes):
            reach = (ceil_div(axis.length, axis.stride) - 1) * axis.stride + axis.span
            axes[index] = axis.padded(max(reach - axis.length, 0), mode == "SAME_UPPER")
    # Before opset 22, ONNX's own rule kept a last window that runtimes drop.
    node.y.shape = (*node.y.shape[:2], *(axis.windows(round_up) for axis in axes))
    if min(node.y.shape) < 1:
        raise InvalidNodeError("its window is larger than its input")
    return axes


def _settings(axes: list[Axis]) -> dict[str, Any]:
    names = {"kernel_size": "kernel"} | {name: name for name in Axis._fields[2:]}
    return {field: [getattr(axis, name) for axis in axes] for field, name in names.items()}


def _filters(node: Node, channels_taken: int) -> list[Value]:
    if channels_taken != node.x.shape[1]:
        cause = f"its weights take {channels_taken:,} channels, not {node.x.shape[1]:,}"
        raise InvalidNodeError(cause)
    params = [node.inputs[1]]
    if bias := node.input(2):
        params.append(bias)
        if params[1].shape != node.y.shape[1:2]:
            raise InvalidNodeError("its bias does not have one value for each filter")
    return params


def _convolution(node: Node) -> None:
    w, groups = node.inputs[1], node.get("group", 1)
    axes = _sliding_axes(node, w.shape[2:])
    params = _filters(node, w.shape[1] * groups)
    settings = {"num_output": w.shape[0], "bias_term": len(params) > 1, "group": groups}
    node.add("Convolution", params=params, **settings, **_settings(axes))
    take_computed_filters(node)


def _deconvolution(node: Node) -> None:
    w, groups, mode = node.inputs[1], node.get("group", 1), node.get("auto_pad", "")
    axes = _axes(node, w.shape[2:])
    extra = list(node.get("output_padding") or [0] * len(axes))
    wanted = node.get("output_shape", [])[-len(axes) :]
    if not wanted and mode.startswith("SAME"):
        wanted = [axis.length * axis.stride for axis in axes]
    size = []
    for index, axis in enumerate(axes):
        whole = (axis.length - 1) * axis.stride + axis.span + extra[index]
        if wanted and wanted[index] > whole:
            if not node.get("output_shape"):
                raise UnsupportedNodeError("with SAME padding and a stride beyond its kernel")
            axis = axis._replace(pad=0, pad_end=0)
            extra[index], whole = extra[index] + wanted[index] - whole, wanted[index]
        elif wanted:
            axis = axis.padded(whole - wanted[index], mode == "SAME_UPPER")
        axes[index] = axis
        size.append(whole - axis.pad - axis.pad_end)
    node.y.shape = (node.x.shape[0], w.shape[1] * groups, *size)
    params = _filters(node, w.shape[0])
    settings = {"num_output": node.y.shape[1], "bias_term": len(params) > 1, "group": groups}
    node.add("Deconvolution", params=params, **settings, **_settings(axes), output_padding=extra)
    take_computed_filters(node)


def _pooling(node: Node) -> None:
    round_up = bool(node.get("ceil_mode")) and not node.get("auto_pad", "").startswith("SAME")
    axes = _sliding_axes(node, node.get("kernel_shape"), round_up)
    if any(max(axis.pad, axis.pad_end) >= axis.span for axis in axes):
        raise UnsupportedNodeError("with pads as wide as its window")
    round_up = any(axis.windows(round_up) != axis.windows() for axis in axes)
    is_average, is_padded = node.op == "AveragePool", any(axis.pad or axis.pad_end for axis in axes)
    counts_pad = node.get("count_include_pad")
    if is_average and counts_pad and round_up and any(axis.dilation > 1 for axis in axes):
        # ONNX's own test of this and ONNX Runtime divide the last window by different counts.
        raise UnsupportedNodeError("with all of dilations, ceil_mode and count_include_pad")
    node.add(
        "Pooling",
        pool="AVE" if is_average else "MAX",
        **_settings(axes),
        round_mode="CEIL" if round_up else "FLOOR",
        exclude_pad=is_average and is_padded and not counts_pad,
    )


TRANSLATIONS: dict[str, Callable[[Node], object]] = {
    "AveragePool": _pooling,
    "Conv": _convolution,
    "ConvTranspose": _deconvolution,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "MaxPool": _pooling,
}
