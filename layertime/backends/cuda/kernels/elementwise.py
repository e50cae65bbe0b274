"""Dropout, Eltwise, Split, Concat and Slice, by `elementwise.cu`."""

from __future__ import annotations

import math
from itertools import pairwise

import numpy as np

from layertime.backends.cuda.base import GpuKernel
from layertime.backends.cuda.launcher import Launcher
from layertime.layers.activation import Dropout
from layertime.layers.arithmetic import Eltwise
from layertime.layers.base import Array, Arrays, Tensors
from layertime.layers.routing import ConcatOrSlice, Split
from layertime.layers.work import Work


def weighted_sum(
    launch: Launcher, out: Array, terms: Arrays, weights: list[float] | None = None
) -> None:
    """The kernel adds two terms, so any others go onto the sum one by one."""
    weights = weights or [1] * len(terms)
    if len(terms) == 1:
        launch.each("weighted_sum", out.size, out, terms[0], None, weights[0], 0)
        return
    launch.each("weighted_sum", out.size, out, terms[0], terms[1], weights[0], weights[1])
    for term, weight in zip(terms[2:], weights[2:], strict=True):
        launch.each("weighted_sum", out.size, out, out, term, 1, weight)


class DropoutKernel(GpuKernel[Dropout]):
    def declare(self) -> None:
        self.traits = self.layer.traits
        self.seed = self.scratch(1, dtype=np.uint64, kept=True)
        bottom = self.step.bottoms[0]
        self.order = (1, 1)
        if self.is_permuted(bottom):
            self.order = (math.prod(bottom.shape[2:]), self.inner(bottom))

    def _apply(self, source: Array, target: Array) -> None:
        ratio = self.layer.ratio
        if ratio or source is not target:
            mask = (self.seed.array, ratio, 1 / (1 - ratio), *self.order)
            self.launch.each("dropout", source.size, source, target, *mask)

    def forward(self, t: Tensors) -> None:
        if self.layer.ratio:
            self.device.draw_seed(self.seed.array)
        self._apply(t.x, t.y)

    def backward(self, t: Tensors) -> None:
        self._apply(t.dy, t.dx)


class SplitKernel(GpuKernel[Split]):
    def forward(self, t: Tensors) -> None:
        pass  # the tops share the bottom's array

    def backward(self, t: Tensors) -> None:
        weighted_sum(self.launch, t.dx, t.top_diffs)


class EltwiseKernel(GpuKernel[Eltwise]):
    def declare(self) -> None:
        self.size = math.prod(self.layer.tops[0])
        if self.layer.operation == "MAX":
            self.winners = self.scratch(self.size, dtype=np.int32, kept=True)
        if len(self.layer.bottoms) > 2:
            self.traits = ("several_passes",)

    def backward_work(self) -> Work:
        """A maximum's backward reads which bottom won, and none of the bottoms."""
        work = super().backward_work()
        if self.layer.operation != "MAX":
            return work
        blobs = 1 + sum(self.step.wanted.bottoms)
        return Work(work.flops, blobs * self.size + self.as_values(self.size, np.int32))

    def _product(self, out: Array, factors: Arrays) -> None:
        for index, factor in enumerate(factors[1:]):
            self.launch.each("product", out.size, out, out if index else factors[0], factor)

    def forward(self, t: Tensors) -> None:
        if self.layer.operation == "SUM":
            weighted_sum(self.launch, t.y, t.bottoms, self.layer.coefficients)
        elif self.layer.operation == "PROD":
            self._product(t.y, t.bottoms)
        else:
            first, *others = self.layer.tie_order()
            best = t.bottoms[first]
            for index in others:
                arrays = (t.y, self.winners.array, best, t.bottoms[index])
                self.launch.each("maximum", t.y.size, *arrays, first, index)
                best, first = t.y, -1

    def backward(self, t: Tensors) -> None:
        for index, dx in enumerate(t.bottom_diffs):
            if dx is None:
                continue
            if self.layer.operation == "SUM":
                weighted_sum(self.launch, dx, [t.dy], [self.layer.coefficients[index]])
            elif self.layer.operation == "PROD":
                self._product(dx, [t.dy, *t.bottoms[:index], *t.bottoms[index + 1 :]])
            else:
                self.launch.each("maximum_backward", dx.size, t.dy, self.winners.array, dx, index)


class ConcatOrSliceKernel(GpuKernel[ConcatOrSlice]):
    """Concat and Slice."""

    def declare(self) -> None:
        _, _, self.after_axis = self.around(self.step.tops[0], self.layer.along)

    def _copy(self, whole: Array, parts: Arrays, into_whole: bool) -> None:
        length, inner = self.layer.edges[-1], self.after_axis
        for part, (start, stop) in zip(parts, pairwise(self.layer.edges), strict=True):
            if part is not None:
                rows = ((stop - start) * inner, length * inner, start * inner)
                run = math.gcd(*rows)
                self.launch.each("copy_part", part.size, whole, part, *rows, into_whole, run=run)

    def forward(self, t: Tensors) -> None:
        self._copy(*self.layer.copies(t, backward=False))

    def backward(self, t: Tensors) -> None:
        self._copy(*self.layer.copies(t, backward=True))
