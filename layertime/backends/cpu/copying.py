"""One threaded copy between strided views, which does the work of every layer that moves values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from layertime.backends.cpu.base import LEAST_SHARED, PIECE, CpuKernel
from layertime.backends.cpu.boxes import Boxes
from layertime.backends.cpu.placement import can_view
from layertime.backends.cpu.team import Team, Worker
from layertime.graph.plan import Edge
from layertime.layers.axes import memory_order
from layertime.layers.base import Array, Shape

Pair = tuple[Array, Array]  # a target, and a source of as many axes, which may broadcast
Calls = list[tuple[Any, Any]]  # the copies of one piece: where in the target and the source
Piece = tuple[Array, Array, Calls]

EVERYTHING: Calls = [(..., ...)]
SHORT_RUN = 4  # NumPy takes longer to start an inner loop than to copy this many values
MOST_CALLS = 16  # in one piece


class Copier:
    def __init__(self, team: Team) -> None:
        self.team = team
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

        if total >= 2 * LEAST_SHARED and self.team.size > 1:
            self.team.run(task, [[piece] for piece in pieces])
        elif stage:
            self.team.run(task, [pieces])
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
        boxes, plan = Boxes(self.team, target.shape, cut, ideal, LEAST_SHARED), []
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
        self.shape, self.copy = shape, Copier(kernel.team)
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
