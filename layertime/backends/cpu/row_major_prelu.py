"""PReLU, alone or after a sum, on blobs whose channels do not lie last: each row has one leak."""

from __future__ import annotations

import math

import numpy as np

from layertime.backends.cpu.activation import Spares
from layertime.backends.cpu.base import CpuKernel, reduce_into
from layertime.backends.cpu.boxes import Box
from layertime.backends.cpu.formulas import formula_of
from layertime.backends.cpu.grid import Grid, Spare, Totals
from layertime.backends.cpu.placement import placed, row_major
from layertime.backends.cpu.team import Worker
from layertime.graph.plan import Step
from layertime.layers.activation import PReLU
from layertime.layers.base import Array, Tensors
from layertime.layers.fused import FusedSum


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
