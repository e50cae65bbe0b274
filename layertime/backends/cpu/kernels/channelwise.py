"""BatchNorm and Scale: one factor, one offset and a few sums for each channel."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from layertime.backends.cpu.base import (
    LEAST_SHARED,
    PIECE,
    CpuKernel,
    flat,
    lies_channels_last,
    reduce_into,
    take,
)
from layertime.backends.cpu.kernels.elementwise import Spares
from layertime.backends.cpu.kernels.formulas import formula_of, has_formula
from layertime.backends.cpu.threads import Worker
from layertime.backends.kernel import LayerT
from layertime.graph.plan import Step
from layertime.layers.activation import PReLU
from layertime.layers.arithmetic import Scale
from layertime.layers.base import Array, Arrays, Tensors, nth
from layertime.layers.batch_norm import Normalizing
from layertime.layers.fused import FusedNormalization, FusedSum

LONGEST_ROW = 8192
MOST_CANCELLATION = 64


class Channelwise(CpuKernel[LayerT]):
    """Views a blob as long rows of many pixels, against which per-channel values are repeated."""

    sums = 2  # that a pass takes for each channel

    @classmethod
    def supports(cls, step: Step) -> bool:
        return lies_channels_last(step.bottoms[0])

    def declare(self) -> None:
        shape = self.step.bottoms[0].shape
        self.channels = shape[1]
        self.pixels = math.prod(shape) // self.channels
        most = max(min(LONGEST_ROW // self.channels, self.pixels // 16), 1)
        self.repeats = next(n for n in range(most, 0, -1) if self.pixels % n == 0)
        self.width = self.repeats * self.channels
        self.piece_rows = max(2 * PIECE // self.width, 1)
        self.spare = self.per_worker(min(self.piece_rows * self.width, math.prod(shape)))
        self.row_sums = self.per_worker(2 * self.width)
        self.piece_sums = self.scratch(
            self.thread_pool.parts(*self._cut()), self.sums, self.channels
        )

    def _cut(self) -> tuple[int, int, int]:
        return self.pixels // self.repeats, self.piece_rows, LEAST_SHARED // self.width

    @cached_property
    def parts(self) -> list[slice]:
        return self.thread_pool.split(*self._cut())

    @cached_property
    def ones(self) -> Array:
        return np.ones(max(min(self.piece_rows, self.pixels), self.repeats), self.dtype)

    def row(self, per_channel: Array) -> Array:
        values = per_channel.astype(self.dtype, copy=False).reshape(1, -1)
        return values.repeat(self.repeats, axis=0).reshape(-1)

    def each_piece(self, task: Callable[..., object], *blobs: Array, reverse: bool = False) -> None:
        """`reverse` starts where the previous pass ended, which is still in cache."""
        rows = [flat(blob).reshape(-1, self.width) for blob in blobs]
        parts = self.parts[::-1] if reverse else self.parts
        self.thread_pool.run(lambda worker, part: task(worker, *(r[part] for r in rows)), parts)

    def sum_piece(self, worker: Worker, out: Array, a: Array, b: Array) -> None:
        """For each channel of a piece, Σ a and Σ a · b."""
        sums = take(self.row_sums, worker, 2, self.width)
        np.matmul(self.ones[: len(a)], a, out=sums[0])
        np.einsum("ij,ij->j", a, b, out=sums[1])
        np.matmul(
            self.ones[: self.repeats], sums.reshape(2, self.repeats, self.channels), out=out[:2]
        )

    def summing(self, task: Callable[..., object], *blobs: Array) -> Array:
        """The sums over all pieces, from a task that calls `sum_piece`.

        They add up in the pieces' order, so it does not matter which thread took which.
        """
        rows, sums = [flat(blob).reshape(-1, self.width) for blob in blobs], self.piece_sums.array

        def numbered(worker: Worker, index: int) -> None:
            task(worker, sums[index], *(r[self.parts[index]] for r in rows))

        self.thread_pool.run(numbered, range(len(self.parts)))
        return np.add.reduce(sums, dtype=np.float64)

    def affine(
        self, x: Array, y: Array, factor: Array, offset: Array, reverse: bool = False
    ) -> None:
        factors, offsets = self.row(factor), None if offset is None else self.row(offset)

        def task(worker: Worker, x: Array, y: Array) -> None:
            np.multiply(x, factors, out=y)
            if offsets is not None:
                y += offsets

        self.each_piece(task, x, y, reverse=reverse)


class ScaleKernel(Channelwise[Scale]):
    @classmethod
    def supports(cls, step: Step) -> bool:
        assert isinstance(step.layer, Scale)
        return super().supports(step) and step.layer.is_per_channel

    def declare(self) -> None:
        super().declare()
        if self.layer.has_bias or any(self.step.wanted.params):
            self.traits = ("several_passes",)

    def forward(self, t: Tensors) -> None:
        self.affine(t.x, t.y, t.w, t.b)

    def backward(self, t: Tensors) -> None:
        if t.dw is None and t.db is None:
            self.affine(t.dy, t.dx, t.w, None)
            return
        factors = self.row(t.w)

        def task(worker: Worker, out: Array, x: Array, dy: Array, dx: Array = None) -> None:
            self.sum_piece(worker, out, dy, x)
            if dx is not None:
                np.multiply(dy, factors, out=dx)

        blobs = (t.x, t.dy) if t.dx is None else (t.x, t.dy, t.dx)
        dbias, dscale = self.summing(task, *blobs)
        store(t.dw, dscale)
        store(t.db, dbias)


def store(gradient: Array, total: Array) -> None:
    if gradient is not None:
        gradient[...] = total.reshape(gradient.shape)


class Normalizer(Channelwise[LayerT]):
    """One pass for the statistics and one for the result, in each direction."""

    traits = ("several_passes",)

    def find_statistics(self, norm: Normalizing, params: Arrays, x: Array) -> None:
        if norm.uses_batch:
            self.mean, variance = self._batch_statistics(x)
            norm.update_statistics(params, self.mean, variance)
        else:
            self.mean, variance = norm.stored_statistics(np, params, self.dtype)
        self.inverse_std = 1 / np.sqrt(variance + norm.eps)

    def remove_explained(
        self, source: Array, dy: Array, dx: Array, slope: Array, offset: Array, gain: Array
    ) -> None:
        """Every input also moved the statistics: dx = (dy − slope · source − offset) · gain."""
        slopes, offsets, gains = self.row(slope), self.row(offset), self.row(gain)

        def task(worker: Worker, source: Array, dy: Array, dx: Array) -> None:
            explained = np.multiply(source, slopes, out=take(self.spare, worker, *dy.shape))
            explained += offsets
            np.subtract(dy, explained, out=dx)
            dx *= gains

        self.each_piece(task, source, dy, dx, reverse=True)

    def _batch_statistics(self, x: Array) -> tuple[Array, Array]:
        mean, square = self.summing(self.sum_piece, x, x)[:2] / self.pixels
        variance = square - mean * mean
        if (square < MOST_CANCELLATION * variance).all():
            return mean, variance
        # E[x²] − E[x]² has lost too many digits, so sum again about the mean.
        centres = self.row(mean)

        def task(worker: Worker, out: Array, x: Array) -> None:
            centred = np.subtract(x, centres, out=take(self.spare, worker, *x.shape))
            self.sum_piece(worker, out, centred, centred)

        error, square = self.summing(task, x)[:2] / self.pixels
        return centres[: self.channels] + error, np.maximum(square - error**2, 0)


class BatchNormKernel(Normalizer[Normalizing]):
    def forward(self, t: Tensors) -> None:
        layer = self.layer
        self.find_statistics(layer, t.params, t.x)
        self.gain = self.inverse_std
        offset = -self.mean * self.gain
        if layer.affine is not None:
            scale, shift = layer.scale_and_shift(t.params)
            self.gain = self.inverse_std * scale.ravel()
            offset = shift.ravel() - self.mean * self.gain
        self.affine(t.x, t.y, self.gain, offset, reverse=layer.uses_batch)

    def backward(self, t: Tensors) -> None:
        layer = self.layer
        # The normalised input is (source − centre) · stretch.
        source, centre, stretch = t.y, 0, 1
        if layer.affine is not None:
            source, centre, stretch = t.x, self.mean, self.inverse_std
        if layer.uses_batch or any(self.step.wanted.params):
            dshift, along = self.summing(self.sum_piece, t.dy, source)
            dscale = (along - centre * dshift) * stretch
            scale_diff, shift_diff = layer.scale_and_shift(t.param_diffs)
            store(scale_diff, dscale)
            store(shift_diff, dshift)
        if t.dx is None:
            return
        if not layer.uses_batch:
            self.affine(t.dy, t.dx, self.gain, None)
            return
        slope = dscale * stretch / self.pixels
        offset = dshift / self.pixels - centre * slope
        self.remove_explained(source, t.dy, t.dx, slope, offset, self.gain)


# BatchNorm, Scale and an activation in one step, and PReLU alone or after a sum.
#
# BatchNorm and Scale together are z = gain · x + offset for each channel, and the activation
# follows while a piece of z is in cache. So z never goes to memory. Backward computes it again if
# the activation's slope needs it.


class Activating(Channelwise[LayerT]):
    """A kernel that ends in an activation, which may have a leak for each channel."""

    sums = 3
    traits = ("several_passes",)

    def declare(self) -> None:
        super().declare()
        self.formula = formula_of(getattr(self.layer, "activation", self.layer))
        self.functions = self.formula.functions if self.formula else ()
        self.spares = Spares(self, self.spare.shape[1])

    def sum_for_leak(self, worker: Worker, out: Array, z: Array, dy: Array) -> None:
        row = take(self.row_sums, worker, self.width)
        self.formula.leak_gradient(z, dy, row, self.spares.like(worker, z))
        row.reshape(self.repeats, self.channels).sum(0, out=out[2])


def _store_leak(gradient: Array, sums: Array) -> None:
    if gradient is not None:
        store(gradient, sums[2] if gradient.ndim else sums[2].sum())


class FusedNormalizationKernel(Activating[FusedNormalization], Normalizer[FusedNormalization]):
    @classmethod
    def supports(cls, step: Step) -> bool:
        assert isinstance(step.layer, FusedNormalization)
        return super().supports(step) and has_formula(step.layer.activation)

    def forward(self, t: Tensors) -> None:
        layer, norm = self.layer, self.layer.norm
        if norm is None:
            self.mean, self.inverse_std = np.zeros(self.channels), np.ones(self.channels)
        else:
            self.find_statistics(norm, layer.share_of(norm, t.params), t.x)
        found = zip(self.layer.scales_and_shifts(t.params), (1, 0, 1, 0), strict=True)
        self.affines = [absent if array is None else array.ravel() for array, absent in found]
        inner_scale, inner_shift, scale, shift = self.affines
        self.gain = self.inverse_std * inner_scale * scale
        self.offset = inner_shift * scale + shift - self.mean * self.gain
        gains, offsets = self.rows = self.row(self.gain), self.row(self.offset)
        if self.formula:
            self.formula.load(layer.share_of(layer.activation, t.params), self.width)

        def task(worker: Worker, x: Array, y: Array) -> None:
            np.multiply(x, gains, out=y)
            y += offsets
            if self.formula:
                self.formula.value(y, y, self.spares.like(worker, y))

        self.each_piece(task, t.x, t.y, reverse=True)

    def backward(self, t: Tensors) -> None:
        layer = self.layer
        dleak = nth(layer.share_of(layer.activation, t.param_diffs), 0)
        sums = self._through_the_activation(t, wants_leak=dleak is not None)
        _store_leak(dleak, sums)
        plain_sum, along_x = sums[:2]
        along_normal = (along_x - self.mean * plain_sum) * self.inverse_std
        inner_scale, inner_shift, scale, _ = self.affines
        totals = (
            scale * along_normal,
            scale * plain_sum,
            inner_scale * along_normal + inner_shift * plain_sum,
            plain_sum,
        )
        for gradient, total in zip(
            self.layer.scales_and_shifts(t.param_diffs), totals, strict=True
        ):
            store(gradient, total)
        if t.dx is None:
            return
        dz = t.dx if self.formula else t.dy
        if layer.norm is None or not layer.norm.uses_batch:
            self.affine(dz, t.dx, self.gain, None, reverse=True)
            return
        slope = along_normal * self.inverse_std / self.pixels
        offset = plain_sum / self.pixels - self.mean * slope
        self.remove_explained(t.x, dz, t.dx, slope, offset, self.gain)

    def _through_the_activation(self, t: Tensors, wants_leak: bool) -> Array:
        """Leaves z's gradient in dx, and gives Σ dz, Σ dz · x and the leak's gradient."""
        if not self.formula:
            return self.summing(self.sum_piece, t.dy, t.x)
        needs_z = self.formula.layer.reads_bottoms
        gains, offsets = self.rows

        def task(
            worker: Worker, out: Array, x: Array, y: Array, dy: Array, dx: Array = None
        ) -> None:
            z = take(self.spare, worker, *x.shape)
            if needs_z:
                np.multiply(x, gains, out=z)
                z += offsets
            if wants_leak:
                self.sum_for_leak(worker, out, z, dy)
            dz = z if dx is None else dx
            self.formula.gradient(z, y, dy, dz, self.spares.like(worker, x))
            self.sum_piece(worker, out, dz, x)

        return self.summing(task, t.x, t.y, t.dy, *([] if t.dx is None else [t.dx]))


class PReLUKernel(Activating[PReLU | FusedSum]):
    """Its input is the sum of its bottoms, of which a PReLU alone has one."""

    @classmethod
    def supports(cls, step: Step) -> bool:
        activation = getattr(step.layer, "activation", step.layer)
        return super().supports(step) and isinstance(activation, PReLU)

    def forward(self, t: Tensors) -> None:
        self.formula.load(t.params, self.width)

        def task(worker: Worker, y: Array, *xs: Array) -> None:
            self.formula.value(self._sum(worker, xs), y, self.spares.like(worker, y))

        self.each_piece(task, t.y, *t.bottoms)

    def backward(self, t: Tensors) -> None:
        count = len(t.bottoms)

        def task(worker: Worker, out: Array, dy: Array, *arrays: Array) -> None:
            z, dxs = self._sum(worker, arrays[:count]), arrays[count:]
            if t.dw is not None:
                self.sum_for_leak(worker, out, z, dy)
            if dxs:
                self.formula.gradient(z, None, dy, dxs[0], self.spares.like(worker, z))
            for dx in dxs[1:]:
                np.copyto(dx, dxs[0])

        wanted = [dx for dx in t.bottom_diffs if dx is not None]
        _store_leak(t.dw, self.summing(task, t.dy, *t.bottoms, *wanted))

    def _sum(self, worker: Worker, xs: Arrays) -> Array:
        if len(xs) == 1:
            return xs[0]
        total = take(self.spare, worker, *xs[0].shape)
        reduce_into(list(xs), total)
        return total
