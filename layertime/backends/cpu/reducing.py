"""Reduce and Reduction: a total for each piece, and then the total of those."""

from __future__ import annotations

from typing import Any

import numpy as np

from layertime.backends.cpu.base import CpuKernel
from layertime.backends.cpu.boxes import Box
from layertime.backends.cpu.grid import Grid, Spare, Totals
from layertime.backends.cpu.placement import placed, row_major
from layertime.backends.cpu.team import Worker
from layertime.layers.arithmetic import Reduction
from layertime.layers.base import Array, Tensors
from layertime.layers.reducing import Reduce

TERMS: dict[str, Any] = {"ASUM": np.abs, "SUMSQ": np.square, "L2": np.square}
EXTREMES: dict[str, Any] = {"MAX": np.maximum, "MIN": np.minimum}


class ReduceKernel(CpuKernel[Reduce | Reduction]):
    def declare(self) -> None:
        layer, [bottom], [top] = self.layer, self.step.bottoms, self.step.tops
        self.operation = layer.operation
        if isinstance(layer, Reduce):
            self.kept = layer.kept
            self.factor = 1 / layer.terms if self.operation == "MEAN" else 1
        else:
            self.kept = top.shape + (1,) * (len(bottom.shape) - len(top.shape))
            self.factor = layer.factor
        self.grid = Grid(self, [placed(bottom), row_major(self.kept)])
        self.totals = Totals(self.grid, self.kept, EXTREMES.get(self.operation, np.add))
        if self.operation in TERMS:
            self.spare = Spare(self.grid)
        if self.operation in EXTREMES:
            self.winners = Totals(self.grid, self.kept)
        if self.operation not in ("SUM", "MEAN"):
            self.traits = ("several_passes",)

    def forward(self, t: Tensors) -> None:
        def task(worker: Worker, box: Box, x: Array) -> None:
            if self.operation in TERMS:
                x = TERMS[self.operation](x, out=self.spare.like(worker, x))
            self.totals.add(box, x)

        self.grid.run(task, self.grid.view(t.x))
        total = self.totals.result().reshape(t.y.shape)
        if self.operation == "L2":
            np.sqrt(total, out=t.y)
        else:
            np.multiply(total, self.factor, out=t.y)

    def backward(self, t: Tensors) -> None:
        """dx is a share of dy, times something of x's unless this is a plain sum."""
        share = t.dy.reshape(self.kept) * self.factor
        if self.operation == "SUMSQ":
            share = 2 * share
        elif self.operation == "L2":
            share = share / np.where(t.y > 0, t.y, 1).reshape(self.kept)
        elif self.operation in EXTREMES:
            share = share / self._mark_winners(t)

        def task(worker: Worker, box: Box, x: Array, share: Array, dx: Array) -> None:
            if self.operation in ("SUM", "MEAN"):
                np.copyto(dx, share)
            elif self.operation in EXTREMES:
                dx *= share
            else:
                np.multiply(np.sign(x, out=dx) if self.operation == "ASUM" else x, share, out=dx)

        self.grid.run(task, *self.grid.views(t.x, np.asarray(share), t.dx))

    def _mark_winners(self, t: Tensors) -> Array:
        """Set dx to 1 at each extreme and to 0 elsewhere. Gives how many tie for each."""

        def task(worker: Worker, box: Box, x: Array, y: Array, dx: Array) -> None:
            self.winners.add(box, np.equal(x, y, out=dx))

        self.grid.run(task, *self.grid.views(t.x, t.y.reshape(self.kept), t.dx))
        return self.winners.result()
