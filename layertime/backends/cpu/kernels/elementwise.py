"""Layers that work value by value, on pieces that stay in cache between NumPy's calls."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from layertime.backends.cpu.base import LEAST_SHARED, PIECE, CpuKernel, flat, reduce_into
from layertime.backends.cpu.grid import Box, Boxes, Grid, Totals, placed, row_major
from layertime.backends.cpu.kernels.formulas import formula_of, has_formula
from layertime.backends.cpu.threads import Worker
from layertime.backends.kernel import LayerT
from layertime.graph.plan import Step
from layertime.layers.activation import Activation, Dropout, PReLU
from layertime.layers.arithmetic import Eltwise
from layertime.layers.base import Array, Arrays, Layer, Tensors
from layertime.layers.fused import FusedSum
from layertime.layers.routing import Split
from layertime.support.units import ceil_div


class Flat(CpuKernel[LayerT]):
    @cached_property
    def boxes(self) -> Boxes:
        size = math.prod(self.step.tops[0].shape)
        return Boxes(self.thread_pool, (size,), [0], PIECE, 2 * LEAST_SHARED)

    def each_piece(self, task: Callable[..., object], *blobs: Array) -> None:
        self.boxes.run(task, *map(flat, blobs))


class DropoutKernel(Flat[Dropout]):
    """A value's draw is at its own place in one stream, whichever thread takes its piece."""

    def declare(self) -> None:
        [self.size] = self.boxes.shape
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
        threshold, gain = int(ratio * 2**32), self.dtype.type(1 / (1 - ratio))

        def task(worker: Worker, box: Box, x: Array, factors: Array, y: Array) -> None:
            np.multiply(self._draws(worker, *box.slices) >= threshold, gain, out=factors)
            np.multiply(x, factors, out=y)

        self.each_piece(task, t.x, self.factors.array, t.y)
        self.stream.advance(self.size)

    def backward(self, t: Tensors) -> None:
        if self.layer.ratio:
            self.each_piece(_multiply, t.dx, t.dy, self.factors.array)
        elif t.dx is not t.dy:
            self.each_piece(_copy, t.dy, t.dx)


class EltwiseKernel(Flat[Eltwise]):
    def declare(self) -> None:
        self.term = self.boxes.spare(self)
        self.masks = [self.boxes.spare(self, bool) for _ in range(2)]
        layer = self.layer
        weighted = any(coefficient != 1 for coefficient in layer.coefficients)
        routes = layer.operation == "MAX" and self.step.runs_backward
        if len(layer.bottoms) > 2 or weighted or routes:
            self.traits = ("several_passes",)

    def forward(self, t: Tensors) -> None:
        combine = {"SUM": np.add, "PROD": np.multiply, "MAX": np.maximum}[self.layer.operation]
        coefficients = self.layer.coefficients

        def task(worker: Worker, box: Box, y: Array, *xs: Array) -> None:
            if self.layer.operation != "SUM" or all(c == 1 for c in coefficients):
                reduce_into(list(xs), y, combine)
                return
            np.multiply(xs[0], coefficients[0], out=y)
            for x, coefficient in zip(xs[1:], coefficients[1:], strict=True):
                y += np.multiply(x, coefficient, out=self.term.like(worker, y))

        self.each_piece(task, t.y, *t.bottoms)

    def backward(self, t: Tensors) -> None:
        wanted = [index for index, dx in enumerate(t.bottom_diffs) if dx is not None]
        count, operation = len(t.bottoms), self.layer.operation

        def task(worker: Worker, box: Box, dy: Array, *arrays: Array) -> None:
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
        largest = self.term.like(worker, dy)
        wins, unclaimed = (mask.like(worker, dy) for mask in self.masks)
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
        self.each_piece(lambda _, box, dx, *dys: reduce_into(list(dys), dx), t.dx, *t.top_diffs)


class ActivationKernel(Flat[Activation | FusedSum]):
    """Its input is the sum of its bottoms, of which an activation alone has one."""

    @classmethod
    def supports(cls, step: Step) -> bool:
        activation = activation_of(step.layer)
        return has_formula(activation) and not isinstance(activation, PReLU)

    def declare(self) -> None:
        self.formula = formula_of(activation_of(self.layer), partial(self.boxes.spare, self))
        self.functions = self.formula.functions
        if self.step.runs_backward or len(self.step.bottoms) > 1 or not self.formula.is_one_pass:
            self.traits = ("several_passes",)

    def forward(self, t: Tensors) -> None:
        def task(worker: Worker, box: Box, y: Array, *xs: Array) -> None:
            self.formula.apply(worker, sum_of(xs, y), y)

        self.each_piece(task, t.y, *t.bottoms)

    def backward(self, t: Tensors) -> None:
        count = len(t.gradients)

        def task(worker: Worker, box: Box, y: Array, dy: Array, *pieces: Array) -> None:
            dxs, xs = pieces[:count], pieces[count:]
            # Any sum is taken again, where its gradient is about to go.
            self.formula.gradients(worker, sum_of(xs, dxs[0]) if xs else None, y, dy, dxs)

        bottoms = t.bottoms if self.layer.reads_bottoms else []
        self.each_piece(task, t.y, t.dy, *t.gradients, *bottoms)


class AnyPReLUKernel(CpuKernel[PReLU | FusedSum]):
    """The same with a leak for each channel, in the layouts that `channelwise.py` does not take."""

    traits = ("several_passes",)

    @classmethod
    def supports(cls, step: Step) -> bool:
        return isinstance(activation_of(step.layer), PReLU)

    def declare(self) -> None:
        top = self.step.tops[0]
        self.spread = (1, math.prod(self.layer.params[0].shape), *[1] * (len(top.shape) - 2))
        self.grid = grid = Grid(self, [placed(top), row_major(self.spread)])
        self.formula = formula_of(activation_of(self.layer), partial(grid.spare, self))
        self.spare = grid.spare(self)
        self.totals = Totals(grid, self.spread) if any(self.step.wanted.params) else None

    def forward(self, t: Tensors) -> None:
        def task(worker: Worker, box: Box, leaks: Array, y: Array, *xs: Array) -> None:
            self.formula.with_leaks(leaks).apply(worker, sum_of(xs, y), y)

        self.grid.run(task, *self.grid.views(t.w.reshape(self.spread), t.y, *t.bottoms))

    def backward(self, t: Tensors) -> None:
        count = len(t.bottoms)

        def task(worker: Worker, box: Box, leaks: Array, dy: Array, *pieces: Array) -> None:
            x, dxs = sum_of(pieces[:count], self.spare.like(worker, dy)), pieces[count:]
            if self.totals:  # first, because in place dx overwrites dy
                leaked = self.formula.leaked(worker, x)
                self.totals.add(box, np.multiply(leaked, dy, out=leaked))
            self.formula.with_leaks(leaks).gradients(worker, x, None, dy, dxs)

        wanted = [dx for dx in t.bottom_diffs if dx is not None]
        self.grid.run(task, *self.grid.views(t.w.reshape(self.spread), t.dy, *t.bottoms, *wanted))
        if self.totals:
            self.totals.store(t.dw)


def activation_of(layer: Layer) -> Layer | None:
    return layer.activation if isinstance(layer, FusedSum) else layer


def sum_of(terms: Arrays, out: Array) -> Array:
    """In `out`, unless there is only one."""
    if len(terms) == 1:
        return terms[0]
    reduce_into(list(terms), out)
    return out


def _copy(worker: Worker, box: Box, source: Array, target: Array) -> None:
    np.copyto(target, source)


def _multiply(worker: Worker, box: Box, out: Array, a: Array, b: Array) -> None:
    np.multiply(a, b, out=out)
