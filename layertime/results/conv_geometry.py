"""A convolution's sizes as a result keeps them, so that a saved explanation can be drawn."""

from __future__ import annotations

import math
from dataclasses import dataclass

from layertime.layers.conv_products import ConvShape
from layertime.layers.window import Window


@dataclass(kw_only=True)
class ConvGeometry:
    """The lists have one value for each spatial axis."""

    images: int  # in all of the layer's inputs
    channels: int
    filters: int
    groups: int
    size: list[int]
    kernel: list[int]
    stride: list[int]
    dilation: list[int]
    pad: list[int]
    pad_end: list[int]

    @staticmethod
    def of(conv: ConvShape, inputs: int) -> ConvGeometry:
        window = conv.window
        return ConvGeometry(
            images=conv.batch * inputs,
            channels=conv.channels,
            filters=conv.filters,
            groups=conv.groups,
            size=list(conv.size),
            kernel=list(window.kernel),
            stride=list(window.stride),
            dilation=list(window.dilation),
            pad=list(window.pad),
            pad_end=list(window.pad_after),
        )

    @property
    def conv(self) -> ConvShape:
        window = Window(
            kernel=tuple(self.kernel),
            stride=tuple(self.stride),
            pad=tuple(self.pad),
            dilation=tuple(self.dilation),
            pad_end=tuple(self.pad_end),
        )
        size = tuple(self.size)
        return ConvShape(self.images, self.channels, size, self.filters, self.groups, window)

    def is_possible(self) -> bool:
        per_axis = [self.size, self.kernel, self.stride, self.dilation, self.pad, self.pad_end]
        if len({len(values) for values in per_axis}) > 1:
            return False
        counts = [self.images, self.channels, self.filters, self.groups]
        if 0 in counts + self.size + self.kernel + self.stride + self.dilation:
            return False
        if self.channels % self.groups or self.filters % self.groups:
            return False
        return all(length > 0 for length in self.conv.output_size)

    def matches(
        self, inputs: list[list[int]], outputs: list[list[int]], params: list[list[int]]
    ) -> bool:
        """Whether a layer of these shapes can be this convolution."""
        if not (inputs and outputs and params):
            return False
        conv, image_axes = self.conv, 1 + len(self.size)
        return (
            inputs[0][-image_axes:] == [self.channels, *self.size]
            and outputs[0][-image_axes:] == [self.filters, *conv.output_size]
            and sum(map(math.prod, outputs)) == conv.output_values
            and tuple(params[0]) == conv.weight_shape
        )
