"""Max and average pooling. Both separate: reduce down the rows, then across the columns."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from layertime.backends.cpu.base import (
    LEAST_SHARED,
    PIECE,
    CpuKernel,
    as_images,
    copy_runs,
    inner_step,
    inner_tensors,
    nhwc,
    reduce_into,
)
from layertime.backends.cpu.threads import Worker
from layertime.backends.cpu.windows import PaddedWindows, Piece, Pieces
from layertime.backends.kernel import Stages
from layertime.graph.plan import Layout, Step
from layertime.layers.axes import rearranged
from layertime.layers.base import Array, Tensors
from layertime.layers.pooling import Pool, Pooling
from layertime.layers.work import WHOLE, Trait, Work


class SeparablePooling(CpuKernel[Pooling]):
    traits: tuple[Trait, ...] = ("several_passes",)

    def declare(self) -> None:
        shape, self.window = self.layer.bottoms[0], self.layer.pool.window
        each = shape[1] * math.prod(self.window.stride)
        grid = (shape[0], *self.layer.pool.output_size)
        self.pieces = Pieces(self, grid, 2 * PIECE // each, 2 * LEAST_SHARED // each)
        self.inputs = PaddedWindows(self, shape, self.window, self.pieces)
        self.rows = self.per_worker(self.inputs.most_elements, pieces=self.pieces.count)
        self.most_outputs = self.pieces.most_windows * shape[1]

    def taps(self, array: Array, axis: int, count: int) -> list[Array]:
        """For each kernel offset along rows (1) or columns (2), what `count` windows see."""
        stride, before = self.window.stride[axis - 1], (slice(None),) * axis
        return [
            array[(*before, slice(offset, offset + (count - 1) * stride + 1, stride))]
            for offset in range(self.window.kernel[axis - 1])
        ]

    def reduce(self, worker: Worker, padded: Array, piece: Piece, out: Array, combine: Any) -> None:
        rows = self.rows.take(worker, *piece.shape[:2], *padded.shape[2:])
        reduce_into(self.taps(padded, 1, piece.shape[1]), rows, combine)
        reduce_into(self.taps(rows, 2, piece.shape[2]), out, combine)


class MaxPooling(SeparablePooling):
    @classmethod
    def supports(cls, step: Step) -> bool:
        pool = _pool_of(step, "MAX")
        return pool is not None and pool.window.taps <= 256  # a tap's number must fit a byte

    def declare(self) -> None:
        super().declare()
        if self.step.runs_backward:
            self.declare_backward()

    def declare_backward(self) -> None:
        self.traits += ("indexing",)
        self.counters = self.per_worker(3 * self.most_outputs, np.uint8)
        self.places = self.per_worker(self.most_outputs, np.intp)
        self.corners = self.scratch(self.most_outputs, dtype=np.intp, kept=True)

    def backward_work(self) -> Work:
        """It finds each winner again from x and y, which is cheaper here than noting it down."""
        work = super().backward_work()
        return replace(work, values=work.values + self.layer.values_read())

    def prepare(self, t: Tensors) -> None:
        """Flat offsets in a padded piece: of each window's corner, and of each tap from there."""
        if not self.step.runs_backward:
            return
        pieces, channels = self.pieces, self.inputs.channels
        row = self.inputs.padded_width * channels
        grid = (pieces.most_images, pieces.most_rows, pieces.grid[2], channels)
        down, across = self.window.stride
        steps = (self.inputs.padded_height * row, down * row, across * channels, 1)
        offsets = np.ix_(*(np.arange(n) * step for n, step in zip(grid, steps, strict=True)))
        self.corners.array[...] = np.ravel(sum(offsets))
        self.tap_offsets = np.array(
            [i * row + j * channels for i, j in np.ndindex(self.window.kernel)]
        )

    def forward(self, t: Tensors) -> None:
        x, y = nhwc(t.x), nhwc(t.y)

        def task(worker: Worker, piece: Piece) -> None:
            padded = self.inputs.load(worker, x, piece, -math.inf)
            self.reduce(worker, padded, piece, y[piece.images, piece.rows], np.maximum)

        self.thread_pool.run(task, self.pieces.all)

    def _winners(self, worker: Worker, windows: Array, y: Array) -> Array:
        """The first tap that equals the maximum: count the leading taps that differ from it."""
        winner, searching, differs = self.counters.take(worker, 3, *y.shape)
        winner[...], searching[...] = 0, 1
        for i, j in list(np.ndindex(self.window.kernel))[:-1]:
            np.not_equal(windows[:, :, :, i, j], y, out=differs.view(bool))
            searching &= differs
            winner += searching
        return winner.reshape(-1)

    def backward(self, t: Tensors) -> None:
        x, y, dy, dx = nhwc(t.x), nhwc(t.y), nhwc(t.dy), nhwc(t.dx)

        def task(worker: Worker, piece: Piece) -> None:
            windows = self.inputs.windows(self.inputs.load(worker, x, piece, -math.inf), piece)
            winners = self._winners(worker, windows, y[piece.images, piece.rows])
            places = self.places.take(worker, len(winners))
            np.take(self.tap_offsets, winners, out=places, mode="clip")
            places += self.corners.array[: len(places)]
            canvas = self.inputs.canvas(worker, dx, piece)
            canvas[...] = 0
            np.add.at(canvas.reshape(-1), places, dy[piece.images, piece.rows].reshape(-1))
            self.inputs.store(canvas, dx, piece)

        self.inputs.start_storing()
        self.thread_pool.run(task, self.pieces.all)


class DisjointMaxPooling(MaxPooling):
    """Where windows do not overlap, no pixel gets two gradients, and masks replace the indices."""

    @classmethod
    def supports(cls, step: Step) -> bool:
        pool = _pool_of(step, "MAX")
        return (
            pool is not None and pool.window.kernel == pool.window.stride and pool.window.taps <= 16
        )

    def declare_backward(self) -> None:
        self.by_tap = self.per_worker(self.window.taps * self.most_outputs)
        self.masks = self.per_worker((self.window.taps + 1) * self.most_outputs, bool)

    def prepare(self, t: Tensors) -> None:
        pass

    def backward(self, t: Tensors) -> None:
        x, y, dy, dx = nhwc(t.x), nhwc(t.y), nhwc(t.dy), nhwc(t.dx)

        def taps_of(padded: Array, piece: Piece) -> Array:
            return rearranged(self.inputs.windows(padded, piece), "n h w i j c -> i j n h w c")

        def task(worker: Worker, piece: Piece) -> None:
            part = np.s_[piece.images, piece.rows]
            values = self.by_tap.take(worker, *self.window.kernel, *y[part].shape)
            copy_runs(values, taps_of(self.inputs.load(worker, x, piece, -math.inf), piece))
            np.multiply(self._first_maxima(worker, values, y[part]), dy[part], out=values)
            canvas = self.inputs.canvas(worker, dx, piece)
            if canvas.size > values.size:  # some pixels lie in no window
                canvas[...] = 0
            copy_runs(taps_of(canvas, piece), values)
            self.inputs.store(canvas, dx, piece)

        self.thread_pool.run(task, self.pieces.all)

    def _first_maxima(self, worker: Worker, values: Array, y: Array) -> Array:
        masks = self.masks.take(worker, self.window.taps + 1, *y.shape)
        found, wins = masks[0], masks[1:]
        np.equal(values.reshape(wins.shape), y, out=wins)
        found[...] = wins[0]
        for later in wins[1:]:
            np.greater(later, found, out=later)  # and not found
            found |= later
        return wins.reshape(values.shape)


class AveragePooling(SeparablePooling):
    @classmethod
    def supports(cls, step: Step) -> bool:
        return _pool_of(step, "AVE") is not None

    def declare(self) -> None:
        super().declare()
        self.shares = self.per_worker(self.most_outputs)

    def prepare(self, t: Tensors) -> None:
        self.areas = self.layer.pool.areas(np).astype(self.dtype)[..., None]

    def forward(self, t: Tensors) -> None:
        x, y = nhwc(t.x), nhwc(t.y)

        def task(worker: Worker, piece: Piece) -> None:
            out = y[piece.images, piece.rows]
            self.reduce(worker, self.inputs.load(worker, x, piece), piece, out, np.add)
            out /= self.areas[piece.rows]  # 41 × (1 / 41) would be just below 1

        self.thread_pool.run(task, self.pieces.all)

    def backward(self, t: Tensors) -> None:
        dy, dx = nhwc(t.dy), nhwc(t.dx)

        def task(worker: Worker, piece: Piece) -> None:
            part, canvas = dy[piece.images, piece.rows], self.inputs.canvas(worker, dx, piece)
            shares = self.shares.like(worker, part)
            np.divide(part, self.areas[piece.rows], out=shares)
            rows = self.rows.take(worker, *piece.shape[:2], *canvas.shape[2:])
            for source, target, axis in ((shares, rows, 2), (rows, canvas, 1)):
                target[...] = 0
                for pixels in self.taps(target, axis, piece.shape[axis]):
                    pixels += source
            self.inputs.store(canvas, dx, piece)

        self.inputs.start_storing()
        self.thread_pool.run(task, self.pieces.all)


class MaskedMaxPooling(MaxPooling):
    @classmethod
    def supports(cls, step: Step) -> bool:
        assert isinstance(step.layer, Pooling)
        alone = replace(step, layer=step.layer.without_mask())
        return len(step.tops) == 2 and super().supports(alone)

    def declare(self) -> None:
        super().declare()
        self.counters = self.per_worker(3 * self.most_outputs, np.uint8)
        self.tap_rows = self.per_worker(self.most_outputs, np.uint8)

    def prepare(self, t: Tensors) -> None:
        super().prepare(t)
        first_taps = np.zeros(self.layer.pool.output_size, np.intp)
        self.first_places = self.layer.pool.places(np, first_taps).astype(self.dtype)[..., None]

    def forward(self, t: Tensors) -> None:
        x, y, mask = nhwc(t.x), nhwc(t.y), nhwc(t.tops[1])
        _, kernel_width = self.window.kernel
        # From the end of a row of taps to the start of the next.
        skipped = self.dtype.type(self.inputs.width - kernel_width)

        def task(worker: Worker, piece: Piece) -> None:
            padded = self.inputs.load(worker, x, piece, -math.inf)
            maxima, places = y[piece.images, piece.rows], mask[piece.images, piece.rows]
            self.reduce(worker, padded, piece, maxima, np.maximum)
            taps = self._winners(worker, self.inputs.windows(padded, piece), maxima)
            rows = self.tap_rows.take(worker, len(taps))
            if self.window.kernel[0] > 1:
                np.floor_divide(taps, kernel_width, out=rows)
            else:
                rows[...] = 0
            np.multiply(rows.reshape(places.shape), skipped, out=places)
            places += taps.reshape(places.shape)
            places += self.first_places[piece.rows]

        self.thread_pool.run(task, self.pieces.all)


class MaskedDisjointMaxPooling(MaskedMaxPooling, DisjointMaxPooling):
    """With the faster backward for windows that do not overlap."""


class FramePooling(CpuKernel[Pooling]):
    """1-D and 3-D pooling, by the 2-D kernels: first within each frame, and then along time.

    In that order the first of equal maxima still wins, and the averages' divisors multiply.
    """

    @classmethod
    def supports(cls, step: Step) -> bool:
        if step.bottoms[0].layout is not Layout.SERIES or len(step.tops) > 1:
            return False
        return all(map(_kinds_for, _inner_steps(step)))

    def declare(self) -> None:
        self.parts = [_kinds_for(inner)[0](inner, self.device) for inner in _inner_steps(self.step)]
        for part in self.parts:
            self.buffers += part.buffers
        self.traits = self.parts[0].traits
        self.between = math.prod(self.parts[0].layer.tops[0]) if len(self.parts) == 2 else 0
        backward = self.step.runs_backward
        self.values = self.scratch(self.between, kept=backward and self.layer.reads_bottoms)
        self.diffs = self.scratch(self.between if backward else 0)

    def _tensors(self, t: Tensors) -> list[tuple[SeparablePooling, Tensors]]:
        values, diffs = [t.x, t.y], [t.dx, t.dy]
        if self.between:
            values.insert(1, self.values.array)
            diffs.insert(1, self.diffs.array if self.step.runs_backward else None)
        pairs = []
        for index, part in enumerate(self.parts):
            [below], [above] = part.layer.bottoms, part.layer.tops
            x, dx = as_images(values[index], below), as_images(diffs[index], below)
            y, dy = as_images(values[index + 1], above), as_images(diffs[index + 1], above)
            pairs.append((part, inner_tensors(t, x, y, dx, dy)))
        return pairs

    def prepare(self, t: Tensors) -> None:
        for part, inner in self._tensors(t):
            part.prepare(inner)

    def forward(self, t: Tensors) -> None:
        for part, inner in self._tensors(t):
            part.forward(inner)

    def backward(self, t: Tensors) -> None:
        for part, inner in reversed(self._tensors(t)):
            part.backward(inner)

    def forward_stages(self) -> Stages:
        return {WHOLE: sum((part.forward_work() for part in self.parts), Work())}

    def backward_stages(self) -> Stages:
        return {WHOLE: sum((part.backward_work() for part in self.parts), Work())}


def _inner_steps(step: Step) -> list[Step]:
    assert isinstance(step.layer, Pooling)
    return [inner_step(step, layer, step.wanted) for layer in step.layer.as_planar()]


def _kinds_for(step: Step) -> list[type[SeparablePooling]]:
    kinds: list[type[SeparablePooling]] = [DisjointMaxPooling, MaxPooling, AveragePooling]
    return [kind for kind in kinds if kind.supports(step)]


def _pool_of(step: Step, method: str) -> Pool | None:
    assert isinstance(step.layer, Pooling)
    return step.layer.pool if step.layer.is_ordinary and step.layer.pool.method == method else None
