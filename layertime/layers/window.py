"""A window sliding over a map: its geometry, and im2col and col2im in their plainest form."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from layertime.layers.base import Array, Shape
from layertime.support.units import ceil_div, shape_text

Index = tuple[Any, ...]


@dataclass(frozen=True)
class Window:
    """One value of each field for each spatial axis."""

    kernel: Shape
    stride: Shape
    pad: Shape  # before the map, and after it too unless `pad_end` is given
    dilation: Shape
    round_up: bool = False  # pooling lets its last window overhang; convolution does not
    keeps_last: tuple[int, ...] = ()  # the axes on which it may hold only padding
    pad_end: Shape | None = None  # negative in a deconvolution whose output no window reaches

    def __post_init__(self) -> None:
        if self.pad_end == self.pad:  # so that equal windows compare equal
            object.__setattr__(self, "pad_end", None)

    @property
    def is_even(self) -> bool:
        """Whether each axis has as much padding after the map as before it."""
        return self.pad_end is None

    @property
    def pad_after(self) -> Shape:
        return self.pad if self.pad_end is None else self.pad_end

    @property
    def is_padded(self) -> bool:
        return any(self.pad) or any(self.pad_after)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def span(self) -> Shape:
        """How far the kernel reaches, once dilated."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    def output_size(self, size: Shape) -> Shape:
        sizes = []
        for axis, length in enumerate(size):
            stride, pad = self.stride[axis], self.pad[axis]
            room = pad + length + self.pad_after[axis] - self.span[axis]
            count = (ceil_div(room, stride) if self.round_up else room // stride) + 1
            trims = self.round_up and axis not in self.keeps_last
            if trims and (count - 1) * stride >= length + pad:
                count -= 1  # the last window would start beyond the map
            sizes.append(count)
        return tuple(sizes)

    def on_axes(self, *axes: int | None) -> Window:
        """The window along some of its axes. None stands for a new axis, with a single tap."""

        def pick(values: Shape, otherwise: int) -> Shape:
            return tuple(otherwise if axis is None else values[axis] for axis in axes)

        return Window(
            kernel=pick(self.kernel, 1),
            stride=pick(self.stride, 1),
            pad=pick(self.pad, 0),
            dilation=pick(self.dilation, 1),
            round_up=self.round_up,
            keeps_last=tuple(new for new, axis in enumerate(axes) if axis in self.keeps_last),
            pad_end=pick(self.pad_after, 0),
        )

    def covered(self, size: Shape) -> int:
        """The most pixels of one map that the windows read. A long stride steps over some."""
        axes = zip(
            self.output_size(size), self.kernel, self.span, self.stride, self.pad, strict=True
        )
        reached = [min(out * k, (out - 1) * step + span - pad) for out, k, span, step, pad in axes]
        return math.prod(max(min(pair), 0) for pair in zip(size, reached, strict=True))

    def describe(self) -> str:
        def each(values: Shape) -> str:
            return str(values[0]) if len(set(values)) == 1 else shape_text(values)

        text = (
            f"{shape_text(self.kernel)} windows, stride {each(self.stride)}, pad {each(self.pad)}"
        )
        if not self.is_even:
            text += f" before and {each(self.pad_after)} after"
        if max(self.dilation, default=1) > 1:
            text += f", dilation {each(self.dilation)}"
        return text

    def padded_size(self, size: Shape) -> Shape:
        """The size of a map that holds the input, its leading padding and every window."""
        axes = zip(size, self.output_size(size), self.span, self.stride, self.pad, strict=True)
        return tuple(max(n + pad, (out - 1) * step + span) for n, out, span, step, pad in axes)


def im2col(xp: Any, x: Array, window: Window, fill: float = 0) -> Array:
    """Copy out every window: (N, C, *size) becomes (N, C, taps, *output size)."""
    size = x.shape[2:]
    columns = xp.full((*x.shape[:2], window.taps, *window.output_size(size)), fill, x.dtype)
    for tap, outputs, pixels in _taps_on_the_map(window, size):
        columns[:, :, tap][outputs] = x[pixels]
    return columns


def col2im(xp: Any, columns: Array, window: Window, size: Shape) -> Array:
    """The transpose of `im2col`: add every window back where it came from."""
    x = xp.zeros((*columns.shape[:2], *size), columns.dtype)
    for tap, outputs, pixels in _taps_on_the_map(window, size):
        x[pixels] += columns[:, :, tap][outputs]
    return x


def im2col_elements(window: Window, shape: Shape) -> int:
    """What `im2col` and `col2im` allocate for an input of this shape."""
    size = shape[2:]
    columns = window.taps * math.prod(window.output_size(size))
    return shape[0] * shape[1] * (columns + math.prod(size))


def _taps_on_the_map(window: Window, size: Shape) -> Iterator[tuple[int, Index, Index]]:
    """Each tap's number, the windows in which it lies on the map, and the pixels it meets there.

    So the padding is never made, however far a stride or a dilation reaches into it.
    """
    by_axis = [offsets_along(window, size, axis) for axis in range(len(size))]
    for tap, parts in enumerate(itertools.product(*by_axis)):
        outputs = [outputs for outputs, _ in parts]
        pixels = [pixels for _, pixels in parts]
        yield tap, (..., *outputs), (..., *pixels)


def offsets_along(window: Window, size: Shape, axis: int) -> list[tuple[slice, slice]]:
    """The same along one axis, for each offset in the kernel."""
    stride, count = window.stride[axis], window.output_size(size)[axis]
    parts = []
    for offset in range(window.kernel[axis]):
        shift = offset * window.dilation[axis] - window.pad[axis]  # its pixel in window 0
        first = max(ceil_div(-shift, stride), 0)
        stop = min(ceil_div(size[axis] - shift, stride), count)
        if first < stop:
            pixels = slice(shift + first * stride, shift + (stop - 1) * stride + 1, stride)
            parts.append((slice(first, stop), pixels))
        else:
            parts.append((slice(0, 0), slice(0, 0)))
    return parts
