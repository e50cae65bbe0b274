"""Where a blob's values will lie in memory, worked out before it has any."""

from __future__ import annotations

import math
from typing import NamedTuple

from layertime.graph.plan import Edge
from layertime.layers.base import Shape


class Placed(NamedTuple):
    shape: Shape
    strides: Shape  # in values; 0 along an axis of length 1


def row_major(shape: Shape) -> Placed:
    strides = (math.prod(shape[axis + 1 :]) if n > 1 else 0 for axis, n in enumerate(shape))
    return Placed(shape, tuple(strides))


def can_view(edge: Edge, shape: Shape) -> bool:
    """Whether `reshape` needs no copy: no new axis may mix channels with pixels or images."""
    if edge.is_row_major:
        return True
    tails = {math.prod(shape[axis:]) for axis in range(len(shape))}
    return {math.prod(edge.shape[1:]), math.prod(edge.shape[2:])} <= tails


def placed(edge: Edge, shape: Shape | None = None) -> Placed:
    """A blob, or its view of another shape."""
    listed = row_major(edge.shape if shape is None else shape)
    if edge.is_row_major:
        return listed
    channels, pixels = edge.shape[1], math.prod(edge.shape[2:])

    def stored(stride: int) -> int:
        if stride < pixels:  # from pixel to pixel
            return stride * channels
        if stride < pixels * channels:  # from channel to channel
            return stride // pixels
        return stride

    return Placed(listed.shape, tuple(map(stored, listed.strides)))


def padded(values: Shape, rank: int, filler: int = 1) -> Shape:
    """With leading axes added, as in broadcasting."""
    return (filler,) * (rank - len(values)) + values
