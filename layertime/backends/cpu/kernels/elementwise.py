"""Kernels that treat a blob as a flat list, cut into pieces that stay in cache between steps."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from layertime.backends.cpu.base import LEAST_SHARED, PIECE, CpuKernel, flat, reduce_into, take
from layertime.backends.cpu.grid import Box, Grid, Spare, Totals, placed, row_major
from layertime.backends.cpu.kernels.formulas import Temporaries, formula_of, has_formula
from layertime.backends.cpu.threads import Worker
from layertime.backends.kernel import LayerT
from layertime.graph.plan import Step
from layertime.layers.activation import Activation, Dropout, PReLU
from layertime.layers.arithmetic import Eltwise
from layertime.layers.base import Array, Shape, Tensors
from layertime.layers.fused import FusedSum
from layertime.layers.routing import Split
from layertime.support.units import ceil_div


class Flat(CpuKernel[LayerT]):
    @cached_property
    def size(self) -> int:
        return math.prod(self.step.tops[0].shape)

    @cached_property
    def parts(self) -> list[slice]:
        return self.thread_pool.split(self.size, PIECE, 2 * LEAST_SHARED)

    def each_piece(self, task: Callable[..., object], *blobs: Array) -> None:
        """Call `task(worker, *pieces)` on matching pieces of the blobs."""
        lists = [flat(blob) for blob in blobs]
        self.thread_pool.run(
            lambda worker, part: task(worker, *(a[part] for a in lists)), self.parts
        )


class DropoutKernel(Flat[Dropout]):
    """A value's draw is at its own place in one stream, whichever thread takes its piece."""

    def declare(self) -> None:
        self.factors = self.scratch(self.size if self.layer.ratio else 0, kept=True)
        if self.layer.ratio:
            self.traits = ("random", "several_passes")

    def prepare(self, t: Tensors) -> None:
        [seed] = self.device.seeds.spawn(1)
        self.stream = np.random.PCG64(seed)
        self.readers = [np.random.PCG64(seed) for _ in range(self.thread_pool.size)]

    def _draws(self, worker: Worker, part: slice) -> Array:
        """32 random bits for each value. Comparing those is far cheaper than drawing floats."""
        reader = self.readers[worker.index]
        reader.state = self.stream.state
        words_before, skipped = divmod(part.start, 2)  # the stream gives 64 bits at a time
        reader.advance(words_before)
        draws = reader.random_raw(ceil_div(part.stop, 2) - words_before).view(np.uint32)
        return draws[skipped : skipped + part.stop - part.start]

    def forward(self, t: Tensors) -> None:
        ratio = self.layer.ratio
        if not ratio:
            if t.y is not t.x:
                self.each_piece(_copy, t.x, t.y)
            return
        x, y, factors = flat(t.x), flat(t.y), self.factors.array
        threshold, gain = int(ratio * 2**32), self.dtype.type(1 / (1 - ratio))

        def task(worker: Worker, part: slice) -> None:
            np.multiply(self._draws(worker, part) >= threshold, gain, out=factors[part])
            np.multiply(x[part], factors[part], out=y[part])

        self.thread_pool.run(task, self.parts)
        self.stream.advance(self.size)

    def backward(self, t: Tensors) -> None:
        if self.layer.ratio:
            self.each_piece(_multiply, t.dx, t.dy, self.factors.array)
        elif t.dx is not t.dy:
            self.each_piece(_copy, t.dy, t.dx)


class EltwiseKernel(Flat[Eltwise]):
    def declare(self) -> None:
        self.term = self.per_worker(min(self.size, PIECE))
        self.masks = self.per_worker(2 * min(self.size, PIECE), bool)
        layer = self.layer
        weighted = any(coefficient != 1 for coefficient in layer.coefficients)
        routes = layer.operation == "MAX" and self.step.runs_backward
        if len(layer.bottoms) > 2 or weighted or routes:
            self.traits = ("several_passes",)

    def forward(self, t: Tensors) -> None:
        combine = {"SUM": np.add, "PROD": np.multiply, "MAX": np.maximum}[self.layer.operation]
        coefficients = self.layer.coefficients

        def task(worker: Worker, y: Array, *xs: Array) -> None:
            if self.layer.operation != "SUM" or all(c == 1 for c in coefficients):
                reduce_into(list(xs), y, combine)
                return
            np.multiply(xs[0], coefficients[0], out=y)
            for x, coefficient in zip(xs[1:], coefficients[1:], strict=True):
                y += np.multiply(x, coefficient, out=take(self.term, worker, len(y)))

        self.each_piece(task, t.y, *t.bottoms)

    def backward(self, t: Tensors) -> None:
        wanted = [index for index, dx in enumerate(t.bottom_diffs) if dx is not None]
        count, operation = len(t.bottoms), self.layer.operation

        def task(worker: Worker, dy: Array, *arrays: Array) -> None:
            xs, dxs = list(arrays[:count]), dict(zip(wanted, arrays[count:], strict=True))
            if operation == "MAX":
                self._route_to_maximum(worker, dy, xs, dxs)
                return
            for index, dx in dxs.items():
                if operation == "PROD":
                    reduce_into([dy, *xs[:index], *xs[index + 1 :]], dx, np.multiply)
                elif self.layer.coefficients[index] == 1:
                    np.copyto(dx, dy)
                else:
                    np.multiply(dy, self.layer.coefficients[index], out=dx)

        self.each_piece(task, t.dy, *t.bottoms, *(t.bottom_diffs[index] for index in wanted))

    def _route_to_maximum(
        self, worker: Worker, dy: Array, xs: list[Array], dxs: dict[int, Array]
    ) -> None:
        largest = take(self.term, worker, len(dy))
        wins, unclaimed = take(self.masks, worker, 2, len(dy))
        reduce_into(xs, largest, np.maximum)
        unclaimed[...] = True
        for index in self.layer.tie_order():
            np.equal(xs[index], largest, out=wins)
            wins &= unclaimed
            unclaimed ^= wins
            if index in dxs:
                np.multiply(dy, wins, out=dxs[index])


class SplitKernel(Flat[Split]):
    def forward(self, t: Tensors) -> None:
        pass  # the tops share the bottom's array

    def backward(self, t: Tensors) -> None:
        self.each_piece(lambda _, dx, *dys: reduce_into(list(dys), dx), t.dx, *t.top_diffs)


def _copy(worker: Worker, source: Array, target: Array) -> None:
    np.copyto(target, source)


def _multiply(worker: Worker, out: Array, a: Array, b: Array) -> None:
    np.multiply(a, b, out=out)


class Spares:
    """Each worker's spare arrays, for pieces of up to `elements` values."""

    def __init__(self, kernel: CpuKernel[Any], elements: int) -> None:
        self._floats = [kernel.per_worker(elements) for _ in range(3)]
        self._masks = kernel.per_worker(elements, bool)
        self._views: dict[tuple[int, Shape], Temporaries] = {}

    def like(self, worker: Worker, piece: Array) -> Temporaries:
        key = (worker.index, piece.shape)
        if key not in self._views:
            a, b, c, mask = (
                take(one, worker, *piece.shape) for one in (*self._floats, self._masks)
            )
            self._views[key] = Temporaries(a, b, c, mask)
        return self._views[key]


class ActivationKernel(Flat[Activation]):
    def declare(self) -> None:
        self.formula = formula_of(self.layer)
        self.spares = Spares(self, min(self.size, PIECE))
        self.functions = self.formula.functions
        if self.step.runs_backward or not self.formula.is_one_pass:
            self.traits = ("several_passes",)

    def forward(self, t: Tensors) -> None:
        def task(worker: Worker, x: Array, y: Array) -> None:
            self.formula.value(x, y, self.spares.like(worker, x))

        self.each_piece(task, t.x, t.y)

    def backward(self, t: Tensors) -> None:
        def task(worker: Worker, x: Array, y: Array, dy: Array, dx: Array) -> None:
            self.formula.gradient(x, y, dy, dx, self.spares.like(worker, x))

        self.each_piece(task, t.x, t.y, t.dy, t.dx)


class FusedSumKernel(Flat[FusedSum]):
    traits = ("several_passes",)

    @classmethod
    def supports(cls, step: Step) -> bool:
        assert isinstance(step.layer, FusedSum)
        activation = step.layer.activation
        return has_formula(activation) and not isinstance(activation, PReLU)

    def declare(self) -> None:
        self.formula = formula_of(self.layer.activation)
        self.functions = self.formula.functions
        self.spares = Spares(self, min(self.size, PIECE))

    def forward(self, t: Tensors) -> None:
        def task(worker: Worker, y: Array, *xs: Array) -> None:
            reduce_into(list(xs), y)
            self.formula.value(y, y, self.spares.like(worker, y))

        self.each_piece(task, t.y, *t.bottoms)

    def backward(self, t: Tensors) -> None:
        dxs = [dx for dx in t.bottom_diffs if dx is not None]

        def task(worker: Worker, y: Array, dy: Array, *arrays: Array) -> None:
            (first, *others), xs = arrays[: len(dxs)], list(arrays[len(dxs) :])
            if self.layer.reads_bottoms:  # the sum again, where its gradient is about to go
                reduce_into(xs, first)
            self.formula.gradient(first, y, dy, first, self.spares.like(worker, y))
            for dx in others:
                np.copyto(dx, first)

        self.each_piece(task, t.y, t.dy, *dxs, *t.bottoms)


class RowMajorPReLUKernel(CpuKernel[PReLU | FusedSum]):
    traits = ("several_passes",)

    @classmethod
    def supports(cls, step: Step) -> bool:
        return isinstance(getattr(step.layer, "activation", step.layer), PReLU)

    def declare(self) -> None:
        top = self.step.tops[0]
        self.formula = formula_of(getattr(self.layer, "activation", self.layer))
        self.spread = (1, math.prod(self.layer.params[0].shape), *[1] * (len(top.shape) - 2))
        self.grid = Grid(self, [placed(top, top.shape), row_major(self.spread)])
        self.spares = Spares(self, math.prod(self.grid.boxes.largest))
        self.sums = Spare(self.grid) if len(self.step.bottoms) > 1 else None
        self.totals = Totals(self.grid, self.spread) if any(self.step.wanted.params) else None

    def forward(self, t: Tensors) -> None:
        def task(worker: Worker, box: Box, leaks: Array, y: Array, *xs: Array) -> None:
            spare = self.spares.like(worker, y)
            self.formula.with_leaks(leaks).value(self._input(worker, xs), y, spare)

        self.grid.run(task, *self.grid.views(t.w.reshape(self.spread), t.y, *t.bottoms))

    def backward(self, t: Tensors) -> None:
        count = len(t.bottoms)

        def task(worker: Worker, box: Box, leaks: Array, dy: Array, *pieces: Array) -> None:
            z, dxs = self._input(worker, pieces[:count]), pieces[count:]
            spare = self.spares.like(worker, dy)
            if self.totals:  # first, because in place dx overwrites dy
                below_zero = z.clip(-math.inf, 0, out=spare.a)
                self.totals.add(box, np.multiply(below_zero, dy, out=spare.a))
            if dxs:
                self.formula.with_leaks(leaks).gradient(z, None, dy, dxs[0], spare)
            for dx in dxs[1:]:
                np.copyto(dx, dxs[0])

        wanted = [dx for dx in t.bottom_diffs if dx is not None]
        self.grid.run(task, *self.grid.views(t.w.reshape(self.spread), t.dy, *t.bottoms, *wanted))
        if self.totals:
            self.totals.store(t.dw)

    def _input(self, worker: Worker, xs: tuple[Array, ...]) -> Array:
        if self.sums is None:
            return xs[0]
        total = self.sums.like(worker, xs[0])
        reduce_into(list(xs), total)
        return total
