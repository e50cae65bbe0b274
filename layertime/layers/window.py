"""The geometry of a window that slides over a map, and the sizes of a convolution."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from layertime.layers.base import Shape
from layertime.support.units import ceil_div, shape_text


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


@dataclass(frozen=True)
class ConvShape:
    """Everything that a convolution's cost depends on."""

    batch: int
    channels: int
    size: Shape
    filters: int
    groups: int
    window: Window

    @cached_property
    def output_size(self) -> Shape:
        return self.window.output_size(self.size)

    @property
    def pixels(self) -> int:
        """Output positions in one image."""
        return math.prod(self.output_size)

    @property
    def group_channels(self) -> int:
        return self.channels // self.groups

    @property
    def group_filters(self) -> int:
        return self.filters // self.groups

    @property
    def depth(self) -> int:
        """The inputs that one output depends on: the length of a column."""
        return self.group_channels * self.window.taps

    @property
    def macs(self) -> int:
        return self.batch * self.pixels * self.filters * self.depth

    @property
    def input_values(self) -> int:
        return math.prod(self.input_shape)

    @property
    def covered_values(self) -> int:
        """The inputs that some window reads."""
        return self.batch * self.channels * self.window.covered(self.size)

    @property
    def column_values(self) -> int:
        return self.batch * self.groups * self.depth * self.pixels

    @property
    def weight_values(self) -> int:
        return self.filters * self.depth

    @property
    def output_values(self) -> int:
        return math.prod(self.output_shape)

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.channels > 1

    @property
    def is_pointwise(self) -> bool:
        """Whether the input is its own im2col matrix."""
        window = self.window
        return window.taps == 1 and max(window.stride, default=1) == 1 and not window.is_padded

    @property
    def input_shape(self) -> Shape:
        return (self.batch, self.channels, *self.size)

    @property
    def output_shape(self) -> Shape:
        return (self.batch, self.filters, *self.output_size)

    @property
    def weight_shape(self) -> Shape:
        return (self.filters, self.group_channels, *self.window.kernel)


def im2col_elements(window: Window, shape: Shape) -> int:
    """What `im2col` and `col2im` allocate for an input of this shape."""
    size = shape[2:]
    columns = window.taps * math.prod(window.output_size(size))
    return shape[0] * shape[1] * (columns + math.prod(size))
