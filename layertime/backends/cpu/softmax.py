"""Softmax, its logarithm and its loss. A piece holds all the classes of its items."""

from __future__ import annotations

from typing import Any

import numpy as np

from layertime.backends.cpu.base import CpuKernel
from layertime.backends.cpu.boxes import Box
from layertime.backends.cpu.grid import Grid, Spare, Totals
from layertime.backends.cpu.placement import is_row_major, placed, row_major
from layertime.backends.cpu.team import Worker
from layertime.graph.plan import Step
from layertime.layers.base import Array, Tensors
from layertime.layers.loss import SoftmaxWithLoss
from layertime.layers.normalization import LogSoftmax, Softmax

SAFE_SCORE = 40  # within ± this, exp and the sums of its values are far from fp32's limits
FEW_CLASSES = 24


def largest(grid: Grid, x: Array) -> Array:
    """Each item's largest score."""
    if grid.whole != (x.ndim - 1,) or x.shape[-1] > FEW_CLASSES or x.ndim == 1:
        return x.max(grid.whole, keepdims=True)
    most = x[..., :1].copy()  # NumPy is slow along a short last axis, so go class by class
    for index in range(1, x.shape[-1]):
        np.maximum(most, x[..., index : index + 1], out=most)
    return most


def softmax(grid: Grid, x: Array, y: Array) -> None:
    # Two flat searches cost less than subtracting each item's largest score, so ask first.
    if not (x.min() > -SAFE_SCORE and x.max() < SAFE_SCORE):
        x = np.subtract(x, largest(grid, x), out=y)
    np.exp(x, out=y)
    y /= grid.summed(y)


class SoftmaxKernel(CpuKernel[Softmax | LogSoftmax]):
    traits = ("several_passes",)

    def declare(self) -> None:
        self.functions = self.layer.functions
        blobs = [placed(self.step.tops[0]), placed(self.step.bottoms[0])]
        self.grid = Grid(self, blobs, whole=[self.layer.axis()])
        self.spare = Spare(self.grid)

    def forward(self, t: Tensors) -> None:
        self.grid.run(self.value, *self.grid.views(t.x, t.y))

    def backward(self, t: Tensors) -> None:
        self.grid.run(self.gradient, *self.grid.views(t.y, t.dy, t.dx))

    def value(self, worker: Worker, box: Box, x: Array, y: Array) -> None:
        softmax(self.grid, x, y)

    def gradient(self, worker: Worker, box: Box, y: Array, dy: Array, dx: Array) -> None:
        along = self.grid.summed(np.multiply(dy, y, out=self.spare.like(worker, y)))
        np.subtract(dy, along, out=dx)
        dx *= y


class LogSoftmaxKernel(SoftmaxKernel):
    def value(self, worker: Worker, box: Box, x: Array, y: Array) -> None:
        np.subtract(x, largest(self.grid, x), out=y)
        y -= np.log(self.grid.summed(np.exp(y, out=self.spare.like(worker, y))))

    def gradient(self, worker: Worker, box: Box, y: Array, dy: Array, dx: Array) -> None:
        explained = np.exp(y, out=self.spare.like(worker, y))
        explained *= self.grid.summed(dy)
        np.subtract(dy, explained, out=dx)


class SoftmaxLossKernel(CpuKernel[SoftmaxWithLoss]):
    """It looks up each item's own class, where the plain version makes a mask of all of them."""

    traits = ("several_passes", "indexing")

    @classmethod
    def supports(cls, step: Step) -> bool:
        assert isinstance(step.layer, SoftmaxWithLoss)
        _, classes, _ = step.layer.split
        return classes > 1 and len(step.tops) == 1 and is_row_major(step.bottoms[1])

    def declare(self) -> None:
        self.functions = self.layer.functions
        shape, axis = self.layer.bottoms[0], self.layer.axis()
        self.items = (*shape[:axis], 1, *shape[axis + 1 :])
        self.grid = Grid(self, [placed(self.step.bottoms[0]), row_major(self.items)], whole=[axis])
        self.probabilities = self.scratch(*self.grid.shape, kept=self.step.runs_backward)
        self.loss = Totals(self.grid, ())

    def _own_classes(self, labels: Array) -> tuple[tuple[Any, ...], Array]:
        """The index of each item's own class in a piece, and whether the item counts."""
        labels, [axis] = labels.astype(np.intp), self.grid.whole
        counts = (labels >= 0) & (labels < self.grid.shape[axis])
        if self.layer.ignored is not None:
            counts &= labels != self.layer.ignored
        index = list(np.indices(labels.shape, sparse=True))
        index[axis] = labels * counts
        return tuple(index), counts

    def forward(self, t: Tensors) -> None:
        def task(worker: Worker, box: Box, x: Array, labels: Array, p: Array) -> None:
            softmax(self.grid, x, p)
            own, counts = self._own_classes(labels)
            self.loss.add(box, np.log(np.maximum(p[own], self.layer.floor)) * counts)

        views = self.grid.views(t.x, t.bottoms[1].reshape(self.items))
        self.grid.run(task, *views, self.probabilities.array)
        t.y[...] = -self.loss.result() / self.layer.normalizer(t)

    def backward(self, t: Tensors) -> None:
        weight = t.dy / self.layer.normalizer(t)

        def task(worker: Worker, box: Box, dx: Array, labels: Array, p: Array) -> None:
            own, counts = self._own_classes(labels)
            weights = weight * counts
            np.multiply(p, weight if counts.all() else weights, out=dx)
            dx[own] -= weights

        views = self.grid.views(t.dx, t.bottoms[1].reshape(self.items))
        self.grid.run(task, *views, self.probabilities.array)
