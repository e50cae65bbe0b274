"""The convolution layers and their transposes. `im2col.py` has the arithmetic."""

from __future__ import annotations

import copy
import math
from dataclasses import replace
from typing import Any, ClassVar

from layertime.layers.base import (
    MANY,
    Array,
    Arrays,
    Disputed,
    Param,
    Shape,
    Tensors,
    count_values,
    weights,
)
from layertime.layers.im2col import convolve, data_gradient, weight_gradient
from layertime.layers.sliding import OUTPUT_PADDING, Sliding
from layertime.layers.window import ConvShape, Window, im2col_elements
from layertime.layers.work import DATA_GRADIENT, FORWARD, WEIGHT_GRADIENT, Columns, Gemm, Wanted
from layertime.support.units import shape_text

MOST_COLUMN_VALUES = 2**24  # that the plain version makes at once, unless one image has more


class Convolution(Sliding):
    types: ClassVar[tuple[str, ...]] = (
        "Convolution",
        "DepthwiseConvolution",
        "ConvolutionDepthwise",
        "NdConvolution",
    )
    bottom_count = top_count = (1, MANY)
    linear = reads_bottoms = True

    def setup(self) -> list[Shape]:
        self._check_count("top", len(self.spec.tops), len(self.bottoms), len(self.bottoms))
        for other in range(1, len(self.bottoms)):
            self.require_shape(other, self.bottoms[0])
        leading, channels, size, window = self.read_input()
        implied = "Depthwise" in self.spec.type and "group" not in self.config
        groups = channels if implied else self.positive("group")
        if self.c3d_block:
            groups = 1  # C3D has the field, but never reads it
        unstated = "Depthwise" in self.spec.type and "num_output" not in self.config
        outputs = channels if unstated else self.positive("num_output")
        for count, what in ((channels, "input channels"), (outputs, "outputs")):
            if count % groups:
                cause = f"{count} {what} do not divide into {groups} groups."
                raise self.error(f"{cause} Choose a group count that divides them.", "group")
        self.conv, top_size = self.shapes_for(
            ConvShape(math.prod(leading), channels, size, outputs, groups, window)
        )
        self.on_images = self.is_planar or self.is_on_series
        columns = self.conv.column_values * len(self.bottoms)
        self.columns = Columns(columns, "col2im" if self.scatters(FORWARD) else "im2col")
        self.params = [weights(self.conv.weight_shape, channels // groups * window.taps)]
        if self.config["bias_term"]:
            self.params.append(Param((outputs,)))
        self.preferred_engine: str = self.config["engine"].lower()  # counts if -conv is not given
        self._by_channel = (self.conv.batch, outputs, -1)
        return [(*leading, outputs, *top_size)] * len(self.bottoms)

    @property
    def is_planar(self) -> bool:
        """One N×C×H×W bottom: the case that the tuned engines are written for."""
        return len(self.bottoms) == 1 and len(self.bottoms[0]) == 4 and len(self.conv.size) == 2

    @property
    def is_on_series(self) -> bool:
        """One bottom of N × C × frames, where a frame is one value or an H × W map."""
        axes = len(self.conv.size)
        return len(self.bottoms) == 1 and axes in (1, 3) and len(self.bottoms[0]) == 2 + axes

    def as_planar(self, clips: int, biased: bool, frames_apart: bool = False) -> Convolution:
        """The 2-D layer that does the products of a few clips, given their frames as channels.

        With `frames_apart`, each frame under the window gives outputs of its own, to be added up.
        """
        conv, window = self.conv, self.conv.window
        if len(conv.size) == 1:
            conv = replace(conv, batch=clips, size=(*conv.size, 1), window=window.on_axes(0, None))
        else:
            conv = replace(
                conv,
                batch=clips * conv.output_size[0],
                channels=window.kernel[0] * conv.channels,
                size=conv.size[1:],
                window=window.on_axes(1, 2),
            )
        if frames_apart:
            taps = window.kernel[0]
            conv = replace(conv, filters=taps * conv.filters, groups=taps * conv.groups)
        planar = copy.copy(self)
        vars(planar).pop("macs", None)  # cached
        planar.conv, planar.bottoms, planar.tops = conv, [conv.input_shape], [conv.output_shape]
        if self.scatters(FORWARD):
            planar.bottoms, planar.tops = planar.tops, planar.bottoms
        planar.params = [replace(self.params[0], shape=conv.weight_shape)]
        if biased:
            planar.params += self.params[1:]
        assert self.columns
        planar.columns = replace(self.columns, values=conv.column_values)
        planar._by_channel = (conv.batch, planar.tops[0][1], -1)
        return planar

    def shapes_for(self, written: ConvShape) -> tuple[ConvShape, Shape]:
        """The convolution to compute, and the top's spatial size."""
        if any(self.config["output_padding"]):
            cause = "only a Deconvolution has output_padding."
            raise self.bad_setting(cause, "output_padding", remedy="Remove it, or use pad_end.")
        self.check_fit(written.window, written.size)
        return written, written.output_size

    def describe_window(self) -> str:
        return self.conv.window.describe()

    def geometry(self) -> str:
        window, groups = self.describe_window(), self.conv.groups
        return f"{window}, {groups} groups" if groups > 1 else window

    def scatters(self, purpose: str) -> bool:
        """Whether this product gives columns for col2im, rather than taking im2col's."""
        return purpose == DATA_GRADIENT

    def gemm(self, purpose: str, bottoms: int = 1) -> Gemm:
        """One product for each image and group, as in Caffe."""
        conv = self.conv
        filters, pixels, depth = conv.group_filters, conv.pixels, conv.depth
        count = bottoms * conv.batch * conv.groups
        if purpose == WEIGHT_GRADIENT:
            return Gemm(purpose, filters, depth, pixels, count)
        if self.scatters(purpose):
            return Gemm(purpose, depth, pixels, filters, count)
        return Gemm(purpose, filters, pixels, depth, count)

    def forward_gemms(self) -> list[Gemm]:
        return [self.gemm(FORWARD, len(self.bottoms))]

    def backward_gemms(self, wanted: Wanted) -> list[Gemm]:
        gemms = []
        if wanted.weights:
            gemms.append(self.gemm(WEIGHT_GRADIENT, len(self.bottoms)))
        if wanted.data:
            gemms.append(self.gemm(DATA_GRADIENT, sum(wanted.bottoms)))
        return gemms

    def weight_uses(self) -> list[int]:
        return [self.macs // self.conv.weight_values]

    def _bottom_values_read(self) -> int:
        each = self.conv.output_values if self.scatters(FORWARD) else self.conv.covered_values
        return each * len(self.bottoms)

    def values_read(self) -> int:
        return self._bottom_values_read() + count_values(param.shape for param in self.params)

    def values_read_backward(self, wanted: Wanted) -> int:
        read = count_values(self.tops)
        if wanted.weights:
            read += self._bottom_values_read()
        if wanted.data:
            read += self.conv.weight_values
        return read

    def product(self, xp: Any, x: Array, w: Array) -> Array:
        conv, x = self.conv, x.reshape(self.conv.input_shape)
        y = xp.empty(conv.output_shape, x.dtype)
        for images in self._parts_of_the_batch():
            y[images] = convolve(xp, conv, x[images], w)
        return y

    def bottom_gradient(self, xp: Any, dy: Array, w: Array) -> Array:
        conv, dy = self.conv, dy.reshape(self.conv.output_shape)
        dx = xp.empty(conv.input_shape, dy.dtype)
        for images in self._parts_of_the_batch():
            dx[images] = data_gradient(xp, conv, dy[images], w)
        return dx

    def filter_gradient(self, xp: Any, x: Array, dy: Array) -> Array:
        conv, parts = self.conv, self._parts_of_the_batch()
        x, dy = x.reshape(conv.input_shape), dy.reshape(conv.output_shape)
        return sum(weight_gradient(xp, conv, x[images], dy[images]) for images in parts)

    def _images_at_once(self) -> int:
        """The columns of a whole batch of clips would take gigabytes."""
        fitting = MOST_COLUMN_VALUES * self.conv.batch // self.conv.column_values
        return min(max(fitting, 1), self.conv.batch)

    def _parts_of_the_batch(self) -> list[slice]:
        step = self._images_at_once()
        return [slice(first, first + step) for first in range(0, self.conv.batch, step)]

    def forward(self, t: Tensors) -> Arrays:
        tops = [self.product(t.xp, x, t.w).reshape(self._by_channel) for x in t.bottoms]
        return tops if t.b is None else [y + t.b[:, None] for y in tops]

    def backward(self, t: Tensors) -> Arrays:
        dxs = [
            None if dx is None else self.bottom_gradient(t.xp, dy, t.w)
            for dx, dy in zip(t.bottom_diffs, t.top_diffs, strict=True)
        ]
        dw = db = None
        if t.dw is not None:
            pairs = zip(t.bottoms, t.top_diffs, strict=True)
            dw = sum(self.filter_gradient(t.xp, x, dy) for x, dy in pairs)
        if t.db is not None:
            db = sum(dy.reshape(self._by_channel).sum((0, 2)) for dy in t.top_diffs)
        return [*dxs, dw, db]

    def temporary_elements(self) -> int:
        conv = self.conv
        columns = im2col_elements(conv.window, (self._images_at_once(), *conv.input_shape[1:]))
        sums = 3 if self._images_at_once() == conv.batch else 4  # that make the weight gradient
        return super().temporary_elements() + columns + sums * conv.weight_values


class Deconvolution(Convolution):
    """The transpose of a convolution: forward and the data gradient change places."""

    types: ClassVar[tuple[str, ...]] = ("Deconvolution",)

    def shapes_for(self, written: ConvShape) -> tuple[ConvShape, Shape]:
        window = written.window
        self.output_padding = extra = self._read_output_padding(window)
        # What is cropped from the end: output_padding gives some of it back, or adds more.
        end = tuple(pad - more for pad, more in zip(window.pad_after, extra, strict=True))
        axes = zip(written.size, window.stride, window.span, window.pad, end, strict=True)
        size = tuple(
            (n - 1) * step + span - before - after for n, step, span, before, after in axes
        )
        self.written_window = window
        if window.output_size(size) != written.size:  # a whole stride more would be another window
            window = replace(window, pad_end=end)
        if min(size, default=1) < 1:
            raise self.error(
                "the pad crops away the whole output.", "pad", remedy="Use a smaller one."
            )
        reverse = ConvShape(
            written.batch, written.filters, size, written.channels, written.groups, window
        )
        return reverse, size

    def _read_output_padding(self, window: Window) -> Shape:
        extra = self.per_axis(OUTPUT_PADDING, len(window.kernel))
        for more, stride, dilation in zip(extra, window.stride, window.dilation, strict=True):
            if more >= max(stride, dilation):
                remedy = "It must be smaller than the stride or the dilation."
                raise self.bad_setting(
                    f"output_padding is {more}.", "output_padding", remedy=remedy
                )
        return extra

    def describe_window(self) -> str:
        text, extra = self.written_window.describe(), self.output_padding
        return f"{text}, output padding {shape_text(extra)}" if any(extra) else text

    def scatters(self, purpose: str) -> bool:
        return purpose == FORWARD

    def product(self, xp: Any, x: Array, w: Array) -> Array:
        return super().bottom_gradient(xp, x, w)

    def bottom_gradient(self, xp: Any, dy: Array, w: Array) -> Array:
        return super().product(xp, dy, w)

    def filter_gradient(self, xp: Any, x: Array, dy: Array) -> Array:
        return super().filter_gradient(xp, dy, x)


class Convolution3D(Convolution, Disputed):
    types = ("Convolution3D",)
    c3d_block = "convolution3d_param"


class Deconvolution3D(Deconvolution, Disputed):
    types = ("Deconvolution3D",)
    c3d_block = "convolution3d_param"
