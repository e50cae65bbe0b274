"""Softmax, its logarithm and its loss. A piece holds all the classes of its items."""

from __future__ import annotations

import numpy as np

from layertime.backends.cpu.base import CpuKernel, flat
from layertime.backends.cpu.grid import Box, Grid, placed, row_major
from layertime.backends.cpu.threads import Worker
from layertime.graph.plan import Step
from layertime.layers.base import Array, Tensors, around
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
        self.spare = self.grid.spare(self)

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
        return classes > 1 and len(step.tops) == 1 and step.bottoms[1].is_row_major

    def declare(self) -> None:
        self.functions = self.layer.functions
        shape, axis = self.layer.bottoms[0], self.layer.axis()
        self.items = (*shape[:axis], 1, *shape[axis + 1 :])
        self.grid = Grid(self, [placed(self.step.bottoms[0]), row_major(self.items)], whole=[axis])
        kept, items = self.step.runs_backward, self.grid.joined(self.items)
        self.probabilities = self.scratch(*self.grid.shape, kept=kept)
        # For each item, as places among all the probabilities: its first class and its own.
        self.firsts = self.scratch(*items, dtype=np.intp, kept=True)
        self.owns = self.scratch(*items, dtype=np.intp, kept=kept)
        self.counts = self.scratch(*items, dtype=bool, kept=kept)
        self.losses = self.scratch(*self.grid.counts)

    def prepare(self, t: Tensors) -> None:
        [axis] = self.grid.whole
        _, classes, self.class_step = around(self.grid.shape, axis)
        before, after = np.divmod(np.arange(self.firsts.array.size), self.class_step)
        self.firsts.array.flat = before * classes * self.class_step + after

    def forward(self, t: Tensors) -> None:
        layer, every = self.layer, self.probabilities.array
        _, classes, _ = layer.split

        def task(worker: Worker, box: Box, x: Array, p: Array, *by_item: Array) -> None:
            labels, firsts, owns, counts = by_item
            softmax(self.grid, x, p)
            owns[...] = labels
            np.less(owns.view(np.uintp), classes, out=counts)  # which a negative label is not
            if layer.ignored is not None:
                counts &= owns != layer.ignored
            owns *= counts * self.class_step
            owns += firsts
            logs = np.log(np.maximum(every.take(owns), layer.floor))
            self.losses.array[box.place] = np.vdot(logs, counts)

        x, labels = self.grid.views(t.x, t.bottoms[1].reshape(self.items))
        self.grid.run(task, x, every, labels, self.firsts.array, self.owns.array, self.counts.array)
        t.y[...] = -self.losses.array.sum() / layer.normalizer(t)

    def backward(self, t: Tensors) -> None:
        weight, every = t.dy / self.layer.normalizer(t), flat(t.dx)

        def task(worker: Worker, box: Box, dx: Array, p: Array, owns: Array, counts: Array) -> None:
            weights = weight if counts.all() else weight * counts
            np.multiply(p, weights, out=dx)
            every[owns] -= weights

        kept = (self.probabilities, self.owns, self.counts)
        self.grid.run(task, self.grid.view(t.dx), *(buffer.array for buffer in kept))
