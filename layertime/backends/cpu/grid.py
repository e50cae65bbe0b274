"""Blobs that broadcast against each other, cut into matching pieces; and sums over such pieces.

The axes are put in the order in which the largest blob lies in memory, and neighbours are joined
wherever all the blobs allow it. A squeeze-and-excite product of N, C, H, W by N, C, 1, 1 thus
becomes images × pixels × channels by images × 1 × channels.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from layertime.backends.cpu.base import LEAST_SHARED, PIECE, CpuKernel, take
from layertime.backends.cpu.boxes import Box, Boxes, Index
from layertime.backends.cpu.placement import Placed, padded
from layertime.backends.cpu.team import Worker
from layertime.layers.axes import restored
from layertime.layers.base import Array, Shape


class Grid:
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
        self._known_indices: dict[Shape, list[Index]] = {}
        self.shape = self.joined(listed)
        in_turn = [axis for group in self.groups for axis in group]
        self._is_in_order = in_turn == sorted(in_turn)
        axes = range(len(self.shape))
        self.whole = tuple(i for i in axes if any(axis in whole for axis in self.groups[i]))
        cut = [axis for axis in axes if axis not in self.whole]
        self.boxes = Boxes(kernel.team, self.shape, cut, PIECE, LEAST_SHARED)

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

    def run(self, task: Callable[..., object], *views: Array) -> None:
        """Call `task(worker, box, *pieces)` on matching pieces of the views."""
        if self.boxes.count == 1:
            task(Worker(0), self.boxes.all[0], *views)
            return

        boxes, indices = self.boxes.all, [self._indices(view) for view in views]

        def on_pieces(worker: Worker, number: int) -> None:
            pairs = zip(views, indices, strict=True)
            task(
                worker, boxes[number], *[a[index[number]] if index else None for a, index in pairs]
            )

        self.kernel.team.run(on_pieces, range(len(boxes)))

    def _indices(self, view: Array) -> list[Index]:
        if view is None:
            return []
        if view.shape not in self._known_indices:
            self._known_indices[view.shape] = [box.within(view.shape) for box in self.boxes.all]
        return self._known_indices[view.shape]

    @cached_property
    def _ones(self) -> Array:
        return np.ones(max(self.boxes.largest), self.kernel.dtype)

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


class Spare:
    """For each worker, room for a piece."""

    def __init__(self, grid: Grid) -> None:
        boxes = grid.boxes
        self._buffer = grid.kernel.per_worker(math.prod(boxes.largest), pieces=boxes.count)

    def like(self, worker: Worker, piece: Array) -> Array:
        return take(self._buffer, worker, *piece.shape)


class Totals:
    """Reduces pieces to a smaller shape: the transpose of broadcasting.

    Each piece has its own place for its total, so it does not matter which thread took which.
    """

    def __init__(self, grid: Grid, shape: Shape, combine: Any = np.add) -> None:
        self.grid, self.shape, self.combine = grid, shape, combine
        sizes = list(grid.joined(shape))
        self.axes = tuple(axis for axis, n in enumerate(sizes) if n < grid.shape[axis])
        for axis in self.axes:
            sizes[axis] = grid.boxes.counts[axis]
        self._cut_axes = tuple(axis for axis in self.axes if sizes[axis] > 1)
        self._by_piece = grid.kernel.scratch(*sizes)

    def add(self, box: Box, piece: Array) -> None:
        if self.combine is np.add:
            total = self.grid.summed(piece, self.axes)
        else:
            total = self.combine.reduce(piece, self.axes, keepdims=True)
        if self.grid.boxes.count == 1:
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
