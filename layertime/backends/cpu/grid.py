"""Cuts blobs into matching pieces for the threads, and adds up what the pieces give.

`Boxes` cuts any shape. A `Grid` first finds the shape for blobs that broadcast against each other.
It puts their axes in the order in which the largest lies in memory, and joins neighbours wherever
all the blobs allow it. A squeeze-and-excite product of N, C, H, W by N, C, 1, 1 thus becomes
images × pixels × channels by images × 1 × channels.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from layertime.backends.cpu.base import LEAST_SHARED, PIECE, CpuKernel, Spare
from layertime.backends.cpu.threads import ThreadPool, Worker, longest
from layertime.graph.plan import Edge
from layertime.layers.axes import restored
from layertime.layers.base import Array, Shape
from layertime.support.units import ceil_div

Index = tuple[slice, ...]
ALL = slice(None)
LONGEST_ROW = 2048  # values, to which `combine` widens short rows


class Box(NamedTuple):
    slices: Index
    place: Shape  # which of the parts of each axis it is

    def within(self, shape: Shape) -> Index:
        """Its index in an array that may broadcast: an axis of length 1 serves every box."""
        return tuple(ALL if n == 1 else part for n, part in zip(shape, self.slices, strict=True))


class Boxes:
    """Boxes of about `ideal` values. It cuts each of `axes` as far as it can before the next."""

    def __init__(
        self, thread_pool: ThreadPool, shape: Shape, axes: Iterable[int], ideal: int, least: int
    ) -> None:
        self.thread_pool, self.shape, self.counts = thread_pool, shape, [1] * len(shape)
        wanted = thread_pool.parts(math.prod(shape), ideal, least)
        for axis in axes:
            self.counts[axis] = min(wanted, shape[axis])
            wanted = ceil_div(wanted, self.counts[axis])
        self.count = math.prod(self.counts)
        cuts_one_axis = self.count in self.counts  # or several boxes would get the caller's lead
        lead = least / math.prod(shape) if cuts_one_axis else 0
        self._parts = [
            thread_pool.slices(n, parts, lead * n)
            for n, parts in zip(shape, self.counts, strict=True)
        ]
        self.largest = tuple(map(longest, self._parts))
        self._known_indices: dict[Shape, list[Index]] = {}

    @cached_property
    def all(self) -> list[Box]:
        return list(map(Box, itertools.product(*self._parts), np.ndindex(*self.counts)))

    def spare(self, kernel: CpuKernel[Any], dtype: Any = None) -> Spare:
        """For each worker, room for a piece."""
        return kernel.per_worker(math.prod(self.largest), dtype, self.count)

    def run(self, task: Callable[..., object], *views: Array, reverse: bool = False) -> None:
        """Call `task(worker, box, *pieces)` on matching pieces of the views. None stays None.

        `reverse` starts where the previous pass ended, which is still in cache.
        """
        if self.count == 1:
            task(self.thread_pool.caller(), self.all[0], *views)
            return

        pairs = [(view, self._indices(view)) for view in views]

        def on_pieces(worker: Worker, number: int) -> None:
            pieces = [view[index[number]] if index else None for view, index in pairs]
            task(worker, self.all[number], *pieces)

        turns_back = reverse and self.count > self.thread_pool.size
        self.thread_pool.run(on_pieces, range(self.count)[:: -1 if turns_back else 1])

    def _indices(self, view: Array) -> list[Index]:
        if view is None:
            return []
        if view.shape not in self._known_indices:
            self._known_indices[view.shape] = [box.within(view.shape) for box in self.all]
        return self._known_indices[view.shape]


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


class Grid(Boxes):
    """The first blob is the largest. No piece ends partway along one of the `whole` axes."""

    def __init__(
        self, kernel: CpuKernel[Any], blobs: Sequence[Placed], whole: Collection[int] = ()
    ) -> None:
        self.kernel, (listed, strides) = kernel, blobs[0]
        self.rank = len(listed)
        self.order = sorted(range(self.rank), key=lambda axis: -strides[axis])
        every = [padded(blob.strides, self.rank, 0) for blob in blobs]

        def joins(outer: int, inner: int) -> bool:
            follows = all(steps[outer] == steps[inner] * listed[inner] for steps in every)
            return follows and (outer in whole) == (inner in whole)

        self.groups: list[list[int]] = [[]]  # for each axis of the grid, the blobs' axes in it
        for axis in (axis for axis in self.order if listed[axis] > 1):
            if self.groups[-1] and not joins(self.groups[-1][-1], axis):
                self.groups.append([])
            self.groups[-1].append(axis)
        self._shapes: dict[Shape, tuple[Shape, Shape]] = {}
        in_turn = [axis for group in self.groups for axis in group]
        self._is_in_order = in_turn == sorted(in_turn)
        axes = range(len(self.groups))
        self.whole = tuple(i for i in axes if any(axis in whole for axis in self.groups[i]))
        cut = [axis for axis in axes if axis not in self.whole]
        super().__init__(kernel.thread_pool, self.joined(listed), cut, PIECE, LEAST_SHARED)

    def joined(self, shape: Shape) -> Shape:
        """A blob's shape on the grid."""
        shape = padded(shape, self.rank)
        return tuple(math.prod(shape[axis] for axis in group) for group in self.groups)

    def view(self, blob: Array) -> Array:
        """A blob with the grid's axes. None stays None."""
        if blob is None:
            return None
        if blob.shape not in self._shapes:
            self._shapes[blob.shape] = padded(blob.shape, self.rank), self.joined(blob.shape)
        listed, joined = self._shapes[blob.shape]
        if not self._is_in_order:
            blob = blob.reshape(listed).transpose(self.order)
        return blob.reshape(joined)

    def views(self, *blobs: Array) -> list[Array]:
        return [self.view(blob) for blob in blobs]

    def listed(self, view: Array, shape: Shape) -> Array:
        """Undoes `view`."""
        if self._is_in_order:
            return view.reshape(shape)
        sizes = padded(shape, self.rank)
        stored = view.reshape([sizes[axis] for axis in self.order])
        return restored(stored, self.order).reshape(shape)

    @cached_property
    def _ones(self) -> Array:
        return np.ones(max(self.largest), self.kernel.dtype)

    def summed(self, piece: Array, axes: Sequence[int] | None = None) -> Array:
        """Along the whole axes, or these. A product with ones is the fastest sum that NumPy has."""
        for axis in self.whole if axes is None else axes:
            if piece.size < LEAST_SHARED // 32 or not piece.flags.c_contiguous:
                piece = np.add.reduce(piece, axis, keepdims=True)
                continue
            shape, ones = piece.shape, self._ones[: piece.shape[axis]]
            if (after := math.prod(shape[axis + 1 :])) == 1:
                total = piece.reshape(-1, len(ones)) @ ones
            else:
                total = ones @ piece.reshape(-1, len(ones), after)
            piece = total.reshape(*shape[:axis], 1, *shape[axis + 1 :])
        return piece


class Totals:
    """Reduces pieces to a smaller shape: the transpose of broadcasting.

    Each piece has its own place for its total, so it does not matter which thread took which.
    """

    def __init__(self, grid: Grid, shape: Shape, combine: Any = np.add) -> None:
        self.grid, self.shape, self.combine = grid, shape, combine
        sizes = list(grid.joined(shape))
        self.axes = tuple(axis for axis, n in enumerate(sizes) if n < grid.shape[axis])
        for axis in self.axes:
            sizes[axis] = grid.counts[axis]
        self._cut_axes = tuple(axis for axis in self.axes if sizes[axis] > 1)
        self._by_piece = grid.kernel.scratch(*sizes)

    def add(self, box: Box, piece: Array) -> None:
        if self.combine is np.add:
            total = self.grid.summed(piece, self.axes)
        else:
            total = self.combine.reduce(piece, self.axes, keepdims=True)
        if self.grid.count == 1:
            self._by_piece.array[...] = total
            return
        index = list(box.slices)
        for axis in self.axes:
            index[axis] = slice(box.place[axis], box.place[axis] + 1)
        self._by_piece.array[tuple(index)] = total

    def result(self) -> Array:
        """It may lie in scratch, which the next `add` or the next layer overwrites."""
        total = self._by_piece.array
        if self._cut_axes:
            total = self.combine.reduce(total, self._cut_axes)
        return self.grid.listed(total, self.shape)

    def store(self, target: Array) -> None:
        target[...] = self.result().reshape(target.shape)


def combine(operation: Any, a: Array, b: Array, out: Array) -> Array:
    """`operation(a, b, out=out)`, faster where one of them is the same for every row of `out`."""
    if out.ndim < 2 or out.size < LEAST_SHARED // 2 or a.shape == b.shape:
        return operation(a, b, out=out)
    *_, rows, length = out.shape
    repeats = min(LONGEST_ROW // length, rows // 8)
    full, row = (a, b) if a.shape == out.shape else (b, a)
    fits = full.shape == out.shape and row.shape[-2:] == (1, length)
    if repeats < 4 or not (fits and full.flags.c_contiguous and out.flags.c_contiguous):
        return operation(a, b, out=out)
    even = rows - rows % repeats

    def widened(array: Array) -> Array:
        values = array.repeat(repeats, -2) if array is row else array[..., :even, :]
        return values.reshape(*array.shape[:-2], -1, repeats * length)

    def rest(array: Array) -> Array:
        return array if array is row else array[..., even:, :]

    operation(widened(a), widened(b), out=widened(out))
    if even < rows:
        operation(rest(a), rest(b), out=rest(out))
    return out
