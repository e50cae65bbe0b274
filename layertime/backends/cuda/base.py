"""The base class of the GPU's kernels, and the sums for each channel that many of them need."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from layertime.backends.cuda.blas import Blas
from layertime.backends.cuda.launcher import BLOCK, PACK_BYTES, WARP, Launcher
from layertime.backends.cuda.timeline import Timeline
from layertime.backends.cuda.views import (
    IMAGE_LAYOUTS,
    STORED_AXES,
    View,
    orders_differ,
    stored_shape,
)
from layertime.backends.kernel import Kernel, LayerT, UnsupportedError
from layertime.graph.plan import Edge, Slot
from layertime.layers.base import Array, Shape, around
from layertime.layers.window import ConvShape
from layertime.support.units import ceil_div

BLOCKS_TO_FILL_A_MULTIPROCESSOR = 8
MOST_SLICES = 256
FEW_SLICES = 16  # that one thread adds up about as soon as another launch would
JOINED_ACROSS = 8  # the columns in a block of `join_slices`
PACKS_ACROSS = 8  # that a block of `column_sums` takes from each row: one line of the cache


class Card(Protocol):
    dtype: np.dtype[Any]
    blas: Blas
    int8_blas: Blas
    timeline: Timeline
    multiprocessors: int
    memory_bytes: int  # the card's, or what -memory allows
    scratch_budget: int
    is_under_test: bool

    @property
    def channels_last(self) -> bool: ...

    def running(self) -> AbstractContextManager[None]: ...

    def draw_seed(self, seed: Array) -> None: ...

    def upload(self, target: Array, values: Array) -> None: ...

    def download(self, array: Array) -> Array: ...

    def descriptors(self, conv: ConvShape, precision: str) -> Any: ...

    def workspace_limit(self) -> int: ...


class GpuKernel(Kernel[Card, LayerT]):
    @cached_property
    def launch(self) -> Launcher:
        shapes = [edge.shape for edge in (*self.step.bottoms, *self.step.tops)]
        shapes += [buffer.shape for buffer in self.buffers]
        return Launcher(self.dtype, max(map(math.prod, shapes)))

    @property
    def wide(self) -> np.dtype[Any]:
        return np.promote_types(self.dtype, np.float32)

    @property
    def lanes(self) -> int:
        """The values in a pack of 16 bytes."""
        return PACK_BYTES // int(self.dtype.itemsize)

    def is_channels_last(self, blob: Edge | Slot) -> bool:
        return self.device.channels_last and blob.layout in IMAGE_LAYOUTS

    def is_permuted(self, blob: Edge | Slot) -> bool:
        """Whether its values lie in another order than Caffe's."""
        return self.is_channels_last(blob) and orders_differ(blob.shape)

    def require_caffe_order(self, *blobs: Edge | Slot) -> None:
        if any(map(self.is_permuted, blobs)):
            raise UnsupportedError("the kernel cannot take these operands channels-last")

    def inner(self, edge: Edge) -> int:
        """How far apart a map's pixels lie; see `kernels/windows.cu`."""
        return edge.shape[1] if self.is_channels_last(edge) else 1

    def around(self, edge: Edge, axis: int) -> tuple[int, int, int]:
        """The element counts before, in and after an axis, as the blob is stored."""
        if self.is_channels_last(edge):
            return around(stored_shape(edge.shape), STORED_AXES.index(axis))
        return around(edge.shape, axis)

    def stored_axes(self, edge: Edge) -> Shape:
        """Outermost first."""
        return STORED_AXES if self.is_channels_last(edge) else tuple(range(len(edge.shape)))

    def view(self, edge: Edge) -> View:
        order = self.stored_axes(edge)
        stored = View.dense(tuple(edge.shape[axis] for axis in order))
        return stored.transpose([order.index(axis) for axis in range(len(order))])

    def as_values(self, count: int, dtype: Any) -> int:
        """So many items of another type, counted in this kernel's values, as `Work` does."""
        return ceil_div(count * np.dtype(dtype).itemsize, self.dtype.itemsize)

    def lap(self, stage: str) -> None:
        self.device.timeline.lap(stage)

    def slices(self, sums: int, terms: int, most: int = MOST_SLICES) -> int:
        """Into how many slices to cut each of many sums, so that their blocks fill the card."""
        wanted = ceil_div(self.device.multiprocessors * BLOCKS_TO_FILL_A_MULTIPROCESSOR, sums)
        return max(min(wanted, terms // BLOCK, most), 1)


def maps_across(inner: int) -> int:
    """How many maps a block should sum side by side, so that its reads coalesce."""
    return min(1 << (inner - 1).bit_length(), WARP)


class Channels:
    """Per-channel work on a blob seen as outer × channels × inner."""

    def __init__(self, kernel: GpuKernel[Any], split: tuple[int, int, int]) -> None:
        self.kernel = kernel
        self.outer, self.channels, self.inner = split
        self.run = self.channels if self.inner == 1 else self.inner  # which packs must divide
        if self.inner == 1:
            lanes = 1 if self.channels % kernel.lanes else kernel.lanes
            self.across = maps_across(self.channels // lanes)
            if lanes > 1:
                self.across = min(self.across, PACKS_ACROSS)
            self.blocks = ceil_div(self.channels, self.across * lanes)
            packs = self.outer * self.across
        else:
            self.across, self.blocks = 1, self.channels
            packs = self.outer * self.inner // kernel.lanes
        # A few channels are a few blocks, so it takes many slices of their rows to fill a card.
        self.slices = kernel.slices(self.blocks, packs, packs)
        self.shares = self.slices if self.slices <= FEW_SLICES else 1  # what `join` leaves
        self.sums, self.products = (
            kernel.scratch(self.slices, self.channels, dtype=kernel.wide) for _ in range(2)
        )

    def scale_shift(self, x: Array, y: Array, scale: Array, shift: Array) -> None:
        sizes = (self.channels, self.inner)
        self.kernel.launch.each("scale_shift", x.size, x, y, scale, shift, *sizes)

    def parts(self) -> tuple[Array, Array]:
        return self.sums.array, self.products.array

    def sum_in_slices(self, a: Array, b: Array = None, centred: bool = False) -> None:
        """Fill `sums` with the shares of Σ a, and `products` with those of Σ a · b."""
        launch, blocks = self.kernel.launch, self.slices * self.blocks
        arrays = (a, b, *self.parts())
        if self.inner == 1:
            sizes = (self.outer, self.channels, self.slices, self.across)
            launch.blocks("column_sums", blocks, *arrays, *sizes, centred, run=self.run)
        else:
            split = (self.outer, self.channels, self.inner, self.slices)
            launch.blocks("channel_sums", blocks, *arrays, *split, centred, run=self.run)
        self.join(has_products=b is not None)

    def join(self, has_products: bool = True) -> None:
        if self.shares < self.slices:
            arrays = (self.sums.array, self.products.array if has_products else None)
            sizes = (self.channels, self.slices, JOINED_ACROSS)
            blocks = len(arrays) * ceil_div(self.channels, JOINED_ACROSS)
            self.kernel.launch.blocks("join_slices", blocks, *arrays, *sizes)

    def finish(self, sums: Array, products: Array = None) -> None:
        for parts, out in ((self.sums, sums), (self.products, products)):
            if out is not None:
                self.kernel.launch.each("sum_slices", self.channels, parts.array, out, self.shares)

    def add_bias(self, y: Array, bias: Array) -> None:
        if bias is not None:
            self.scale_shift(y, y, None, bias)
            self.kernel.lap("bias")

    def bias_gradient(self, dy: Array, db: Array) -> None:
        if db is not None:
            self.sum_in_slices(dy)
            self.finish(db)
            self.kernel.lap("bias")
