"""Convolution as a matrix product: im2col, col2im and the three products, in their plainest form.

    x   the input     images × channels × rows × columns
    w   the weights   filters × channels × kernel rows × kernel columns
    y   the output    images × filters × output rows × output columns

A "tap" is one place in the kernel, so a 3×3 kernel has nine. Each output pixel has a window on the
input, and is the sum of input · weight over that window's `depth` = channels × taps values.
im2col copies each window into one column of a matrix X, and then, for one image:

    forward           Y = W X      (filters × depth) (depth × pixels)
    weight gradient   dW = dY Xᵀ   (filters × pixels) (pixels × depth)
    data gradient     dX = Wᵀ dY   (depth × filters) (filters × pixels), and col2im makes dx of it

dy is the loss's gradient with respect to y, and so on. `xp` is NumPy or CuPy; `conv` and `window`
only hold sizes. Maps may have more or fewer axes than two. With groups, the channels and filters
are dealt into equal shares with products of their own, so w and `depth` have one share's channels.

`convolution.py` adds the bias. What `-conv im2col` times are the same steps, tuned for a device
(`im2col_threaded.py`, `im2col_cublas.py`) and tested against this file.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from layertime.layers.base import Array, Shape
from layertime.layers.window import ConvShape, Window
from layertime.support.units import ceil_div


def convolve(xp: Any, conv: ConvShape, x: Array, w: Array) -> Array:
    """Y = W X"""
    columns = im2col(xp, x, conv.window).reshape(len(x), conv.groups, conv.depth, conv.pixels)
    weights = w.reshape(conv.groups, -1, conv.depth)  # -1: the filters of one group
    y = weights @ columns  # one product for each image and group
    return y.reshape(len(x), conv.filters, *conv.output_size)


def weight_gradient(xp: Any, conv: ConvShape, x: Array, dy: Array) -> Array:
    """dW = dY Xᵀ, summed over the images, which all used the same weights."""
    columns = im2col(xp, x, conv.window).reshape(len(x), conv.groups, conv.depth, conv.pixels)
    dy = dy.reshape(len(dy), conv.groups, -1, conv.pixels)
    dw: Array = sum(dy[image] @ columns[image].swapaxes(1, 2) for image in range(len(x)))
    return dw.reshape(conv.weight_shape)


def data_gradient(xp: Any, conv: ConvShape, dy: Array, w: Array) -> Array:
    """dX = Wᵀ dY gives a gradient for each copy of a pixel, and col2im adds those up."""
    weights = w.reshape(conv.groups, -1, conv.depth)
    dy = dy.reshape(len(dy), conv.groups, -1, conv.pixels)
    columns = weights.swapaxes(1, 2) @ dy
    columns = columns.reshape(len(dy), conv.channels, conv.window.taps, *conv.output_size)
    return col2im(xp, columns, conv.window, conv.size)


def im2col(xp: Any, x: Array, window: Window, fill: float = 0) -> Array:
    """Copy out every window, as images × channels × taps × output rows × output columns.

    One copy serves a tap in all the windows. Where it lies in the padding, `fill` stays: 0 for
    a convolution, but −∞ for max pooling.
    """
    images, channels, *size = x.shape
    columns = xp.full((images, channels, window.taps, *window.output_size(size)), fill, x.dtype)
    for tap, (outputs, inputs) in enumerate(_taps(window, size)):
        # In 2-D: columns[:, :, tap, output rows, output columns] = x[:, :, rows, columns]
        columns[(..., tap, *outputs)] = x[(..., *inputs)]
    return columns


def col2im(xp: Any, columns: Array, window: Window, size: Shape) -> Array:
    """The transpose of `im2col`: add every window back where it came from."""
    images, channels, *_ = columns.shape
    x = xp.zeros((images, channels, *size), columns.dtype)
    for tap, (outputs, inputs) in enumerate(_taps(window, size)):
        x[(..., *inputs)] += columns[(..., tap, *outputs)]
    return x


def _taps(window: Window, size: Shape) -> Iterator[tuple[Any, Any]]:
    """For each tap: the outputs at which it lies on the map, and the inputs that it meets there."""
    by_axis = [taps_along(window, size, axis) for axis in range(len(size))]
    for tap in itertools.product(*by_axis):
        yield [outputs for outputs, _ in tap], [inputs for _, inputs in tap]  # a slice an axis


def taps_along(window: Window, size: Shape, axis: int) -> list[tuple[slice, slice]]:
    """The same along one axis, where  input = output · stride + tap · dilation − pad.

    Outputs whose input would be off the map are left out, so the padding is never made.
    """
    stride, outputs = window.stride[axis], window.output_size(size)[axis]
    taps = []
    for tap in range(window.kernel[axis]):
        shift = tap * window.dilation[axis] - window.pad[axis]  # the input of output 0
        first = max(ceil_div(-shift, stride), 0)
        stop = min(ceil_div(size[axis] - shift, stride), outputs)
        if first < stop:
            inputs = slice(shift + first * stride, shift + (stop - 1) * stride + 1, stride)
            taps.append((slice(first, stop), inputs))
        else:
            taps.append((slice(0, 0), slice(0, 0)))
    return taps
