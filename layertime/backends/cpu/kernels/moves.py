"""Layers that only move values. Each names matching views, and a `Copier` does the rest."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from layertime.backends.cpu.base import LEAST_SHARED, PIECE, CpuKernel
from layertime.backends.cpu.grid import ALL, Box, Boxes, Index, can_view, placed
from layertime.backends.cpu.threads import ThreadPool, Worker
from layertime.backends.kernel import LayerT, Stages
from layertime.graph.plan import Edge, Step
from layertime.layers.axes import memory_order, restored
from layertime.layers.base import Array, Arrays, Shape, Tensors
from layertime.layers.broadcasting import summed_to
from layertime.layers.routing import ConcatOrSlice, Silence
from layertime.layers.selecting import Gather, Pad
from layertime.layers.shaping import Cutting, Mirroring, Reshaping, Transposing
from layertime.layers.work import WHOLE, Work

Pair = tuple[Array, Array]  # a target, and a source of as many axes, which may broadcast
Calls = list[tuple[Any, Any]]  # the copies of one piece: where in the target and the source
Piece = tuple[Array, Array, Calls]

EVERYTHING: Calls = [(..., ...)]
SHORT_RUN = 4  # NumPy takes longer to start an inner loop than to copy this many values
MOST_CALLS = 16  # in one piece
MOST_BLOCKS = 125  # of a padded blob: five along each of three axes


class Move(CpuKernel[LayerT]):
    @cached_property
    def copy(self) -> Copier:
        return Copier(self.thread_pool)


class TransposeKernel(Move[Transposing | Reshaping]):
    """A reshape is a transpose too where one side lies channels-last."""

    def declare(self) -> None:
        [bottom], [top] = self.step.bottoms, self.step.tops
        if isinstance(self.layer, Transposing):
            grid, self.order = self.layer.grid, list(self.layer.order)
        else:
            grid = top.shape if bottom.is_row_major else bottom.shape
            self.order = list(range(len(grid)))
        self.below = Reshaped(self, bottom, grid)
        self.above = Reshaped(self, top, tuple(grid[axis] for axis in self.order))
        self.detours = Work(values=self.below.extra_values + self.above.extra_values)
        if self.detours.values:
            self.traits = ("several_passes",)

    def forward(self, t: Tensors) -> None:
        self.copy((self.above.space(t.y), self.below.read(t.x).transpose(self.order)))
        self.above.write(t.y)

    def backward(self, t: Tensors) -> None:
        self.copy((self.below.space(t.dx), restored(self.above.read(t.dy), self.order)))
        self.below.write(t.dx)

    def forward_stages(self) -> Stages:
        return {WHOLE: self.forward_work() + self.detours}

    def backward_stages(self) -> Stages:
        return {WHOLE: self.backward_work() + self.detours}


class MirrorKernel(Move[Mirroring]):
    def forward(self, t: Tensors) -> None:
        self.copy((t.y, self.layer.mirrored(t.x)))

    def backward(self, t: Tensors) -> None:
        self.copy((t.dx, self.layer.mirrored(t.dy)))


class PartsKernel(Move[ConcatOrSlice]):
    """Concat and Slice. A piece is some rows of all the parts, so one image is enough to share."""

    def declare(self) -> None:
        along = self.layer.along
        edges = (*self.step.bottoms, *self.step.tops)
        shape, strides = placed(max(edges, key=lambda edge: edge.shape[along]))
        outer = [axis for axis, stride in enumerate(strides) if stride > strides[along]]
        outer.sort(key=lambda axis: -strides[axis])
        self.boxes = Boxes(self.thread_pool, shape, outer, PIECE, LEAST_SHARED)
        self.has_rows = math.prod(shape[axis] for axis in outer) >= 4 * self.thread_pool.size

    def _copy(self, whole: Array, parts: Arrays, into_whole: bool) -> None:
        pairs = []
        for inside, outside in zip(self.layer.parts(whole), parts, strict=True):
            if outside is not None:
                pairs.append((inside, outside) if into_whole else (outside, inside))

        def task(worker: Worker, box: Box) -> None:
            for target, source in pairs:
                target[box.slices] = source[box.slices]

        if self.has_rows:
            self.boxes.run(task)
        else:
            self.copy(*pairs)

    def forward(self, t: Tensors) -> None:
        self._copy(*self.layer.copies(t, backward=False))

    def backward(self, t: Tensors) -> None:
        self._copy(*self.layer.copies(t, backward=True))


class CutKernel(Move[Cutting | Gather]):
    """Crop, StridedSlice, and a Gather of one place."""

    @classmethod
    def supports(cls, step: Step) -> bool:
        if isinstance(step.layer, Gather):
            return len(step.layer.indices) == 1
        return True

    def declare(self) -> None:
        layer, shape = self.layer, self.layer.bottoms[0]
        if isinstance(layer, Gather):
            [place] = layer.indices
            kept = [ALL] * len(shape)
            kept[layer.along] = slice(place, place + 1)
            self.kept = tuple(kept)
        else:
            self.kept = layer.kept
        self.has_gaps = any(part.step not in (None, 1) for part in self.kept)
        self.frame = [] if self.has_gaps else frame(shape, self.kept)

    def forward(self, t: Tensors) -> None:
        kept = t.x[self.kept]
        self.copy((t.y.reshape(kept.shape), kept))

    def backward(self, t: Tensors) -> None:
        if self.has_gaps:
            self.copy(*filled([t.dx]))
        kept, rest = t.dx[self.kept], [t.dx[part] for part in self.frame]
        self.copy((kept, t.dy.reshape(kept.shape)), *filled(rest))


class PadKernel(Move[Pad]):
    """The top is a few blocks: the middle, the edges and the corners. Each copies the bottom."""

    @classmethod
    def supports(cls, step: Step) -> bool:
        layer = step.layer
        assert isinstance(layer, Pad)
        blocks = 1
        for axis in range(len(layer.kept)):
            blocks *= 1 + len(list(itertools.islice(layer.repeats(axis), MOST_BLOCKS)))
        return bool(layer.kept) and blocks <= MOST_BLOCKS

    def declare(self) -> None:
        layer = self.layer
        self.cropped = frame(layer.bottoms[0], layer.kept)
        self.constant = frame(layer.tops[0], layer.inside) if layer.mode == "CONSTANT" else []
        by_axis = [
            [(layer.inside[axis], layer.kept[axis]), *layer.repeats(axis)]
            for axis in range(len(layer.kept))
        ]
        # For each block but the middle: where it is in the top, and what it repeats of the bottom.
        _, *blocks = itertools.product(*by_axis)
        self.borders = [tuple(zip(*block, strict=True)) for block in blocks]

    def forward(self, t: Tensors) -> None:
        layer = self.layer
        self.copy(
            (t.y[layer.inside], t.x[layer.kept]),
            *((t.y[border], t.x[source]) for border, source in self.borders),
            *filled([t.y[part] for part in self.constant], layer.config["value"]),
        )

    def backward(self, t: Tensors) -> None:
        cropped = [t.dx[part] for part in self.cropped]
        self.copy((t.dx[self.layer.kept], t.dy[self.layer.inside]), *filled(cropped))
        for border, source in self.borders:  # these overlap, so one thread adds them
            total = t.dx[source]
            total += summed_to(t.dy[border], total.shape)


class SilenceKernel(Move[Silence]):
    def forward(self, t: Tensors) -> None:
        pass

    def backward(self, t: Tensors) -> None:
        self.copy(*filled(t.gradients))


class Copier:
    def __init__(self, thread_pool: ThreadPool) -> None:
        self.thread_pool = thread_pool
        self._plans: dict[tuple[Shape, ...], list[Calls]] = {}

    def __call__(self, *pairs: Pair, stage: str = "") -> None:
        """The targets must not overlap, since they are written in any order."""
        pieces: list[Piece] = []
        total = 0
        for target, source in pairs:
            if target.size <= LEAST_SHARED // 16:
                pieces.append((target, source, EVERYTHING))
                continue
            key = (target.shape, target.strides, source.shape, source.strides)
            if key not in self._plans:
                self._plans[key] = self._plan(target, source)
            pieces += [(target, source, calls) for calls in self._plans[key]]
            total += target.size

        def task(worker: Worker, some: list[Piece]) -> None:
            _copy_pieces(some)
            if stage:
                worker.lap(stage)

        if total >= 2 * LEAST_SHARED and self.thread_pool.size > 1:
            self.thread_pool.run(task, [[piece] for piece in pieces])
        elif stage:
            self.thread_pool.run(task, [pieces])
        else:
            _copy_pieces(pieces)

    def _plan(self, target: Array, source: Array) -> list[Calls]:
        source_strides = np.broadcast_to(source, target.shape).strides

        def spacing(axis: int) -> tuple[int, int]:
            steps = abs(target.strides[axis]), abs(source_strides[axis])
            return min(step for step in steps if step), target.shape[axis]

        # Cut where values lie far apart on both sides, so that a box uses whole cache lines.
        axes = [axis for axis in range(target.ndim) if target.shape[axis] > 1]
        axes.sort(key=spacing, reverse=True)
        looped = _short_axes(target, source_strides)
        # A transposing copy comes back to each cache line many times, so its boxes are smaller.
        inner = min(axes, key=lambda axis: abs(target.strides[axis]), default=0)
        revisits = looped or abs(source_strides[inner]) > target.itemsize
        ideal = PIECE // 4 if revisits else PIECE
        cut = [axis for axis in axes if axis not in looped]
        boxes, plan = Boxes(self.thread_pool, target.shape, cut, ideal, LEAST_SHARED), []
        if boxes.count == 1 and not looped:
            return [EVERYTHING]
        for box in boxes.all:
            calls, slices = [], list(box.slices)
            for places in np.ndindex(*(target.shape[axis] for axis in looped)):
                for axis, place in zip(looped, places, strict=True):
                    slices[axis] = slice(place, place + 1)
                part = box._replace(slices=tuple(slices))
                calls.append((part.slices, part.within(source.shape)))
            plan.append(calls)
        return plan


def _copy_pieces(pieces: list[Piece]) -> None:
    for target, source, calls in pieces:
        for there, here in calls:
            target[there] = source[here]


def _short_axes(target: Array, source_strides: Shape) -> list[int]:
    """The target's innermost axes, if they are so short that Python's loop beats NumPy's."""
    runs: list[list[int]] = []  # axes that NumPy joins into one loop, innermost first
    for axis in reversed(memory_order(target)):
        if target.shape[axis] == 1:
            continue
        inner = runs[-1][-1] if runs else None
        both = (target.strides, source_strides)
        if inner is not None and all(s[axis] == s[inner] * target.shape[inner] for s in both):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    looped: list[int] = []
    calls = 1
    for run in runs[:-1]:
        length = math.prod(target.shape[axis] for axis in run)
        calls *= length
        if length > SHORT_RUN or calls > MOST_CALLS:
            break
        looped += run
    return looped


class Reshaped:
    """A blob in another shape: a view if there is one, or else a row-major copy in scratch."""

    def __init__(
        self, kernel: CpuKernel[Any], edge: Edge, shape: Shape, copied: bool = False
    ) -> None:
        self.shape, self.copy = shape, Copier(kernel.thread_pool)
        self.is_copy = copied or not can_view(edge, shape)
        self.buffer = kernel.scratch(*edge.shape) if self.is_copy else None
        # What the detour adds to a pass that takes it: one more write and one more read.
        self.extra_values = 2 * math.prod(shape) if self.is_copy else 0

    def read(self, blob: Array) -> Array:
        if self.buffer:
            self.copy((self.buffer.array, blob))
        return self.space(blob)

    def space(self, blob: Array) -> Array:
        """Fill it, then call `write`."""
        return (self.buffer.array if self.buffer else blob).reshape(self.shape)

    def write(self, blob: Array) -> None:
        if self.buffer:
            self.copy((blob, self.buffer.array))


def filled(targets: Sequence[Array], value: float = 0) -> list[Pair]:
    """The copies that set these arrays to one value."""
    return [(target, np.full((1,) * target.ndim, value, target.dtype)) for target in targets]


def frame(shape: Shape, inside: Index) -> list[Index]:
    """All that lies outside a box, as boxes that do not overlap."""
    parts = []
    for axis, length in enumerate(shape):
        start, stop, _ = inside[axis].indices(length)
        for side in (slice(0, start), slice(stop, length)):
            if side.start < side.stop:
                parts.append((*inside[:axis], side))
    return parts
