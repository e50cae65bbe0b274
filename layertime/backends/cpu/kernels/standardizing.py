"""Normalisation within an image. `layers/normalization.py` has the plain formulas."""

from __future__ import annotations

import math

import numpy as np

from layertime.backends.cpu.base import CpuKernel
from layertime.backends.cpu.grid import Box, Grid, Totals, combine, placed, row_major
from layertime.backends.cpu.kernels.channelwise import store
from layertime.backends.cpu.threads import Worker
from layertime.backends.kernel import LayerT
from layertime.graph.plan import Step
from layertime.layers.base import Array, Arrays, Shape, Tensors
from layertime.layers.normalization import MVN, GroupNorm, LayerNorm, Normalize, Standardizing


def scale_and_bias(layer: Standardizing, arrays: Arrays) -> list[Array]:
    """Of the parameters or their gradients, shaped to broadcast. None for one that is absent."""
    found = [arrays[0] if layer.has_scale else None, arrays[-1] if layer.has_bias else None]
    return [None if array is None else array.reshape(layer.spread) for array in found]


class LayerNormKernel(CpuKernel[LayerNorm]):
    """A piece holds whole sets, so it is read from memory once for all the steps."""

    traits = ("several_passes",)

    def declare(self) -> None:
        layer, step = self.layer, self.step
        blobs = [placed(step.tops[0]), placed(step.bottoms[0]), row_major(layer.spread)]
        self.grid = grid = Grid(self, blobs, whole=layer.axes)
        self.count = math.prod(layer.spread)
        self.spare, self.units, self.inverses = grid.spare(self), None, None
        if step.runs_backward:
            sets = [1 if axis in grid.whole else n for axis, n in enumerate(grid.shape)]
            self.units = self.scratch(*grid.shape, kept=True)
            self.inverses = self.scratch(*sets, kept=True)
            self.dscale, self.dbias = Totals(grid, layer.spread), Totals(grid, layer.spread)

    def _kept(self) -> list[Array]:
        return [buffer.array if buffer else None for buffer in (self.units, self.inverses)]

    def _mean(self, piece: Array) -> Array:
        return self.grid.summed(piece) / self.count

    def _mean_product(self, worker: Worker, a: Array, b: Array) -> Array:
        if self.grid.whole == (a.ndim - 1,):
            return np.vecdot(a, b)[..., None] / self.count
        return self._mean(np.multiply(a, b, out=self.spare.like(worker, a)))

    def forward(self, t: Tensors) -> None:
        def task(worker: Worker, box: Box, x: Array, y: Array, *others: Array) -> None:
            scale, bias, kept_unit, kept_inverse = others
            unit = np.subtract(x, self._mean(x), out=y if kept_unit is None else kept_unit)
            deviation = np.sqrt(self._mean_product(worker, unit, unit) + self.layer.eps)
            unit *= np.reciprocal(deviation, out=kept_inverse)
            if scale is None:
                np.copyto(y, unit)
            else:
                combine(np.multiply, unit, scale, y)
            if bias is not None:
                combine(np.add, y, bias, y)

        views = self.grid.views(t.x, t.y, *scale_and_bias(self.layer, t.params))
        self.grid.run(task, *views, *self._kept())

    def backward(self, t: Tensors) -> None:
        scale, _ = scale_and_bias(self.layer, t.params)
        dscale, dbias = scale_and_bias(self.layer, t.param_diffs)

        def task(worker: Worker, box: Box, dy: Array, dx: Array, *others: Array) -> None:
            (scale, unit, inverse), spare = others, self.spare.like(worker, dy)
            if dscale is not None:
                self.dscale.add(box, np.multiply(dy, unit, out=spare))
            if dbias is not None:
                self.dbias.add(box, dy)
            if dx is None:
                return
            dunit = dy if scale is None else combine(np.multiply, dy, scale, dx)
            along = self._mean_product(worker, dunit, unit)
            np.subtract(dunit, self._mean(dunit), out=dx)
            dx -= np.multiply(unit, along, out=spare)
            dx *= inverse

        self.grid.run(task, *self.grid.views(t.dy, t.dx, scale), *self._kept())
        if dscale is not None:
            self.dscale.store(dscale)
        if dbias is not None:
            self.dbias.store(dbias)


class MapNorm(CpuKernel[LayerT]):
    """Sets of whole maps, which span many pieces. Each pass takes or uses one number a map."""

    traits = ("several_passes",)
    groups: int

    def declare(self) -> None:
        [bottom], [top] = self.step.bottoms, self.step.tops
        self.shape = top.shape
        self.maps: Shape = top.shape[:2] + (1,) * (len(top.shape) - 2)
        blobs = [placed(top), placed(bottom, top.shape), row_major(self.maps)]
        self.grid = grid = Grid(self, blobs)
        self.spare = grid.spare(self)
        self.sums, self.products = Totals(grid, self.maps), Totals(grid, self.maps)
        self.centred = self.scratch(*grid.shape, kept=True) if self.step.runs_backward else None

    def _group_means(self, sums: Array) -> Array:
        """From each map's sum, the mean of the group that it belongs to."""
        by_group = sums.reshape(self.maps[0], self.groups, -1)
        _, _, channels = by_group.shape
        means = by_group.sum(2) / (channels * math.prod(self.shape[2:]))
        return means.repeat(channels, 1).reshape(self.maps)

    def centre(self, t: Tensors, out: Array) -> Array:
        """Subtract the means. Gives the variances, which lose no digits when summed this way."""
        grid, x = self.grid, self.grid.view(t.x.reshape(self.shape))
        grid.run(lambda _, box, x: self.sums.add(box, x), x)

        def task(worker: Worker, box: Box, x: Array, mean: Array, out: Array) -> None:
            combine(np.subtract, x, mean, out)
            self.products.add(box, np.square(out, out=self.spare.like(worker, out)))

        grid.run(task, x, grid.view(self._group_means(self.sums.result())), out)
        return self._group_means(self.products.result())

    def inverse_deviation(self, variance: Array) -> Array:
        raise NotImplementedError

    def normalize(self, t: Tensors, scale: Array, bias: Array) -> None:
        y = self.grid.view(t.y)
        centred = self.centred.array if self.centred else y
        self.inverse = self.inverse_deviation(self.centre(t, centred))
        self.gain = self.inverse if scale is None else self.inverse * scale

        def task(worker: Worker, box: Box, centred: Array, y: Array, *factors: Array) -> None:
            gain, bias = factors
            combine(np.multiply, centred, gain, y)
            if bias is not None:
                combine(np.add, y, bias, y)

        self.grid.run(task, centred, y, *self.grid.views(self.gain, bias))

    def sum_gradients(self, t: Tensors) -> tuple[Array, Array]:
        """For each map, Σ dy and Σ dy · (x − mean)."""

        def task(worker: Worker, box: Box, dy: Array, centred: Array) -> None:
            self.sums.add(box, dy)
            self.products.add(box, np.multiply(dy, centred, out=self.spare.like(worker, dy)))

        assert self.centred
        self.grid.run(task, self.grid.view(t.dy), self.centred.array)
        return self.sums.result(), self.products.result()

    def remove_explained(self, t: Tensors, sums: Array, products: Array) -> None:
        """Every input also moved the statistics: dx = gain · dy − slope · (x − mean) − offset."""
        offset = self._group_means(sums * self.gain)
        slope = self._group_means(products * self.gain) * self.inverse**2

        def task(worker: Worker, box: Box, centred: Array, dy: Array, *others: Array) -> None:
            dx, gain, slope, offset = others
            combine(np.multiply, dy, gain, dx)
            dx -= combine(np.multiply, centred, slope, self.spare.like(worker, dx))
            combine(np.subtract, dx, offset, dx)

        assert self.centred
        views = self.grid.views(t.dy, t.dx.reshape(self.shape), self.gain, slope, offset)
        self.grid.run(task, self.centred.array, *views)


class GroupNormKernel(MapNorm[GroupNorm]):
    def declare(self) -> None:
        super().declare()
        self.groups = self.layer.groups

    def inverse_deviation(self, variance: Array) -> Array:
        return 1 / np.sqrt(variance + self.layer.eps)

    def forward(self, t: Tensors) -> None:
        scale, bias = scale_and_bias(self.layer, t.params)
        if bias is not None:  # the grid may have joined images and channels
            bias = np.broadcast_to(bias, self.maps)
        self.normalize(t, scale, bias)

    def backward(self, t: Tensors) -> None:
        sums, products = self.sum_gradients(t)
        dscale, dbias = scale_and_bias(self.layer, t.param_diffs)
        store(dscale, (products * self.inverse).sum(0))
        store(dbias, sums.sum(0))
        if t.dx is not None:
            self.remove_explained(t, sums, products)


class MvnKernel(MapNorm[MVN]):
    @classmethod
    def supports(cls, step: Step) -> bool:
        return bool(step.layer.config["normalize_variance"])

    def declare(self) -> None:
        super().declare()
        self.groups = 1 if self.layer.config["across_channels"] else self.maps[1]

    def inverse_deviation(self, variance: Array) -> Array:
        return 1 / (np.sqrt(variance) + self.layer.config["eps"])

    def forward(self, t: Tensors) -> None:
        self.normalize(t, None, None)

    def backward(self, t: Tensors) -> None:
        self.remove_explained(t, *self.sum_gradients(t))


class NormalizeKernel(CpuKernel[Normalize]):
    """Like LayerNorm's, its pieces hold whole vectors."""

    traits = ("several_passes",)

    def declare(self) -> None:
        layer, step, shape = self.layer, self.step, self.layer.bottoms[0]
        channels = math.prod(layer.params[0].shape) if layer.params else 1
        self.spread = (channels,) + (1,) * (len(shape) - 2)
        blobs = [placed(step.tops[0]), placed(step.bottoms[0]), row_major(self.spread)]
        whole = [1] if layer.axes == (1,) else range(1, len(shape))
        self.grid = grid = Grid(self, blobs, whole)
        vectors = [1 if axis in grid.whole else n for axis, n in enumerate(grid.shape)]
        self.inverses = self.scratch(*vectors, kept=step.runs_backward)
        self.spare, self.units, self.dscale = (
            grid.spare(self),
            grid.spare(self),
            Totals(grid, self.spread),
        )

    def _scale(self, t: Tensors) -> Array:
        return t.w.reshape(self.spread) if t.params else None

    def forward(self, t: Tensors) -> None:
        squares, eps = self.layer.squares, self.layer.config["eps"]

        def task(worker: Worker, box: Box, x: Array, y: Array, *factors: Array) -> None:
            (scale, inverse), spare = factors, self.spare.like(worker, x)
            total = self.grid.summed(np.square(x, out=spare) if squares else np.abs(x, out=spare))
            np.reciprocal(np.sqrt(total + eps) if squares else total + eps, out=inverse)
            np.multiply(x, inverse, out=y)
            if scale is not None:
                y *= scale

        self.grid.run(task, *self.grid.views(t.x, t.y, self._scale(t)), self.inverses.array)

    def backward(self, t: Tensors) -> None:
        def task(worker: Worker, box: Box, x: Array, dy: Array, *others: Array) -> None:
            dx, scale, inverse = others
            unit = np.multiply(x, inverse, out=self.units.like(worker, x))
            products = np.multiply(dy, unit, out=self.spare.like(worker, x))
            if t.dw is not None:
                self.dscale.add(box, products)
            if dx is None:
                return
            if scale is not None:
                products *= scale
                dy = combine(np.multiply, dy, scale, dx)
            direction = unit if self.layer.squares else np.sign(unit, out=unit)
            direction *= self.grid.summed(products)
            np.subtract(dy, direction, out=dx)
            dx *= inverse

        views = self.grid.views(t.x, t.dy, t.dx, self._scale(t))
        self.grid.run(task, *views, self.inverses.array)
        if t.dw is not None:
            self.dscale.store(t.dw)
