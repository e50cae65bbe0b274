"""How arrays lie on the card: channels-last or not, and their strides for `kernels/views.cu`.

A `View` is worked out at set-up, before any array exists.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from layertime.backends.kernel import UnsupportedError
from layertime.graph.plan import Layout
from layertime.layers.axes import rearranged
from layertime.layers.base import Array, Shape

MOST_AXES = 6
ABSENT = (0,) * (2 + 2 * MOST_AXES)


class Axis(NamedTuple):
    size: int
    stride: int  # in values


class View(NamedTuple):
    """Its methods do what NumPy's of the same names do."""

    shape: Shape
    strides: Shape

    @staticmethod
    def dense(shape: Shape) -> View:
        return View(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def transpose(self, order: Sequence[int]) -> View:
        """Axes that `order` leaves out are dropped."""
        return View(tuple(self.shape[a] for a in order), tuple(self.strides[a] for a in order))

    def broadcast_to(self, shape: Shape) -> View:
        own = [0 if n == 1 else step for n, step in zip(self.shape, self.strides, strict=True)]
        return View(shape, (0,) * (len(shape) - len(own)) + tuple(own))

    def reshape(self, shape: Shape) -> View:
        unused, strides = self.merged(), []
        for size in reversed(shape):
            if size == 1:
                strides.append(0)
                continue
            if unused[0].size % size:
                raise UnsupportedError("channels-last, no strides give the blob this shape")
            length, stride = unused.pop(0)
            strides.append(stride)
            if length > size:
                unused.insert(0, Axis(length // size, stride * size))
        return View(shape, tuple(reversed(strides)))

    def memory_order(self) -> list[int]:
        """Its axes, outermost first, without those of size 1."""
        axes = [axis for axis, size in enumerate(self.shape) if size > 1]
        return sorted(axes, key=lambda axis: -self.strides[axis])

    def merged(self) -> list[Axis]:
        """The fewest axes that give the same places in the same order, innermost first."""
        axes: list[Axis] = []
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if axes and stride == axes[-1].size * axes[-1].stride:
                axes[-1] = Axis(axes[-1].size * size, axes[-1].stride)
            elif size > 1:
                axes.append(Axis(size, stride))
        return axes or [Axis(1, 0)]

    def argument(self) -> Shape:
        """The fields of a `struct View`."""
        innermost, *others = axes = self.merged()
        if len(axes) > MOST_AXES:
            raise UnsupportedError(f"the kernel takes at most {MOST_AXES} axes")
        run = innermost.size if others else 0  # every pack divides 0
        if innermost.stride == 1:
            run = math.gcd(run, *(axis.stride for axis in others))
        elif innermost.stride:
            run = 1
        # The outermost size is never used, so leaving it out lets more layers share their code.
        sizes = [axis.size for axis in axes[:-1]] + [0] * (MOST_AXES - len(others))
        strides = [axis.stride for axis in axes] + [0] * (MOST_AXES - len(axes))
        return (len(axes), run, *sizes, *strides)


def of_axes(axes: Sequence[Axis]) -> View:
    """Undoes `merged`."""
    return View(tuple(axis.size for axis in axes[::-1]), tuple(axis.stride for axis in axes[::-1]))


# Channels-last storage. Arrays keep Caffe's shapes, and only their strides change.
#
# Images lie as N, H, W, C, and filters likewise as filter, row, column, channel, which is the order
# that cuDNN expects beside such images.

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
