"""A convolution's sizes, and its three matrix products in their plainest form."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from layertime.layers.base import Array, Shape
from layertime.layers.window import Window, col2im, im2col

MOST_COLUMN_VALUES = 2**24  # that the plain version makes at once, unless one image has more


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
    def images_at_once(self) -> int:
        """For the plain version. The columns of a whole batch of clips would take gigabytes."""
        fitting = MOST_COLUMN_VALUES * self.batch // self.column_values
        return min(max(fitting, 1), self.batch)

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


# The three products of a convolution. For each image and group, the weights W are
# filters × depth, the columns X are depth × pixels, and the output Y is filters × pixels.


def convolve(xp: Any, conv: ConvShape, x: Array, w: Array) -> Array:
    """Y = W X"""
    y = xp.empty(conv.output_shape, x.dtype)
    for images in _parts_of_the_batch(conv):
        columns = _columns(xp, conv, x, images)
        _output_matrix(conv, y)[images] = xp.matmul(_weight_matrix(conv, w), columns)
    return y


def weight_gradient(xp: Any, conv: ConvShape, x: Array, dy: Array) -> Array:
    """dW = dY Xᵀ, summed over the images"""
    dw, dy = 0, _output_matrix(conv, dy)
    for images in _parts_of_the_batch(conv):
        for dy_image, columns in zip(dy[images], _columns(xp, conv, x, images), strict=True):
            dw = dw + xp.matmul(dy_image, columns.swapaxes(1, 2))
    return dw


def data_gradient(xp: Any, conv: ConvShape, dy: Array, w: Array) -> Array:
    """dX = Wᵀ dY, then col2im"""
    dx, dy = xp.empty(conv.input_shape, dy.dtype), _output_matrix(conv, dy)
    for images in _parts_of_the_batch(conv):
        columns = xp.matmul(_weight_matrix(conv, w).swapaxes(1, 2), dy[images])
        columns = columns.reshape(-1, conv.channels, conv.window.taps, *conv.output_size)
        dx[images] = col2im(xp, columns, conv.window, conv.size)
    return dx


def _parts_of_the_batch(conv: ConvShape) -> list[slice]:
    step = conv.images_at_once
    return [slice(first, first + step) for first in range(0, conv.batch, step)]


def _columns(xp: Any, conv: ConvShape, x: Array, images: slice) -> Array:
    columns = im2col(xp, x.reshape(conv.input_shape)[images], conv.window)
    return columns.reshape(-1, conv.groups, conv.depth, conv.pixels)


def _weight_matrix(conv: ConvShape, w: Array) -> Array:
    return w.reshape(conv.groups, conv.group_filters, conv.depth)


def _output_matrix(conv: ConvShape, y: Array) -> Array:
    return y.reshape(conv.batch, conv.groups, conv.group_filters, conv.pixels)
