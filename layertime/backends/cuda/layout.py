"""Channels-last storage. Arrays keep Caffe's shapes, and only their strides change.

Images lie as N, H, W, C, and filters likewise as filter, row, column, channel, which is the order
that cuDNN expects beside such images.
"""

from __future__ import annotations

import math

from layertime.graph.plan import Layout
from layertime.layers.axes import rearranged
from layertime.layers.base import Array, Shape

STORED_AXES = (0, 2, 3, 1)
IMAGE_LAYOUTS = (Layout.IMAGES, Layout.FILTERS)  # maps of one or three axes stay row-major


def stored_shape(shape: Shape) -> Shape:
    return tuple(shape[axis] for axis in STORED_AXES)


def orders_differ(shape: Shape) -> bool:
    """With one channel or one pixel, both layouts are the same bytes."""
    return shape[1] > 1 and math.prod(shape[2:]) > 1


def as_stored(array: Array) -> Array:
    return rearranged(array, "n c h w -> n h w c")


def as_listed(stored: Array) -> Array:
    return rearranged(stored, "n h w c -> n c h w")


def lies_channels_last(array: Array) -> bool:
    """And not also in the order of its shape."""
    return array.ndim == 4 and not array.flags.c_contiguous and as_stored(array).flags.c_contiguous


def is_dense(array: Array) -> bool:
    return array.flags.c_contiguous or lies_channels_last(array)
