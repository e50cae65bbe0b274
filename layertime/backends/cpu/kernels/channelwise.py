"""BatchNorm, Scale and PReLU, channels-last: a few factors and a few sums for each channel."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from layertime.backends.cpu.base import LEAST_SHARED, PIECE, CpuKernel, flat, lies_channels_last
from layertime.backends.cpu.grid import Box, Boxes
from layertime.backends.cpu.kernels.elementwise import activation_of, sum_of
from layertime.backends.cpu.kernels.formulas import formula_of, has_formula
from layertime.backends.cpu.threads import Worker
from layertime.backends.kernel import LayerT
from layertime.graph.plan import Step
from layertime.layers.activation import PReLU
from layertime.layers.arithmetic import Scale
from layertime.layers.base import Array, Arrays, Tensors, nth
from layertime.layers.batch_norm import Normalizing
from layertime.layers.fused import FusedNormalization, FusedSum

LONGEST_ROW = 2048  # values; the rows of factors then stay in the nearest cache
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
        rows = (self.pixels // self.repeats, self.width)
        self.boxes = Boxes(self.thread_pool, rows, [0], 2 * PIECE, LEAST_SHARED)
        self.spare = self.boxes.spare(self)
        self.row_sums = self.per_worker(2 * self.width)
        self.piece_sums = self.scratch(self.boxes.count, self.sums, self.channels)

    @cached_property
    def ones(self) -> Array:
        return np.ones(max(self.boxes.largest[0], self.repeats), self.dtype)

    def row(self, per_channel: Array) -> Array:
        values = per_channel.astype(self.dtype, copy=False).reshape(1, -1)
        return values.repeat(self.repeats, axis=0).reshape(-1)

    def each_piece(self, task: Callable[..., object], *blobs: Array, reverse: bool = False) -> None:
        rows = [None if blob is None else flat(blob).reshape(-1, self.width) for blob in blobs]
        self.boxes.run(task, *rows, reverse=reverse)

    def sum_piece(self, worker: Worker, box: Box, a: Array, b: Array) -> None:
        """For each channel of a piece, Σ a and Σ a · b."""
        sums = self.row_sums.take(worker, 2, self.width)
        np.matmul(self.ones[: len(a)], a, out=sums[0])
        np.einsum("ij,ij->j", a, b, out=sums[1])
        by_channel = sums.reshape(2, self.repeats, self.channels)
        np.matmul(
            self.ones[: self.repeats], by_channel, out=self.piece_sums.array[box.place[0], :2]
        )

    def sum_for_leak(self, worker: Worker, box: Box, leaked: Array, dy: Array) -> None:
        """A PReLU's Σ leaked · dy, as the last of the sums."""
        row = np.einsum("ij,ij->j", leaked, dy, out=self.row_sums.take(worker, self.width))
        row.reshape(self.repeats, -1).sum(0, out=self.piece_sums.array[box.place[0], -1])

    def summing(self, task: Callable[..., object], *blobs: Array) -> Array:
        """The sums over all pieces, from a task that calls `sum_piece`.

        They add up in the pieces' order, so it does not matter which thread took which.
        """
        self.each_piece(task, *blobs)
        return np.add.reduce(self.piece_sums.array, dtype=np.float64)

    def affine(
        self, x: Array, y: Array, factor: Array, offset: Array, reverse: bool = False
    ) -> None:
        factors, offsets = self.row(factor), None if offset is None else self.row(offset)

        def task(worker: Worker, box: Box, x: Array, y: Array) -> None:
            np.multiply(x, factors, out=y)
            if offsets is not None:
                y += offsets

        self.each_piece(task, x, y, reverse=reverse)


class ScaleKernel(Channelwise[Scale]):
    """Beside `AnyScaleKernel` it has fewer calls, and sums dy · x without writing it down."""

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

        def task(worker: Worker, box: Box, x: Array, dy: Array, dx: Array) -> None:
            self.sum_piece(worker, box, dy, x)
            if dx is not None:
                np.multiply(dy, factors, out=dx)

        dbias, dscale = self.summing(task, t.x, t.dy, t.dx)
        store(t.dw, dscale)
        store(t.db, dbias)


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

        def task(worker: Worker, box: Box, source: Array, dy: Array, dx: Array) -> None:
            explained = np.multiply(source, slopes, out=self.spare.like(worker, dy))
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

        def task(worker: Worker, box: Box, x: Array) -> None:
            centred = np.subtract(x, centres, out=self.spare.like(worker, x))
            self.sum_piece(worker, box, centred, centred)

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


class FusedNormalizationKernel(Normalizer[FusedNormalization]):
    """BatchNorm and Scale together are z = gain · x + offset for each channel.

    The activation follows while a piece of z is in cache, so z never goes to memory. Backward
    computes it again if the activation's slope needs it.
    """

    sums = 3  # the last is for a PReLU's leaks

    @classmethod
    def supports(cls, step: Step) -> bool:
        assert isinstance(step.layer, FusedNormalization)
        return super().supports(step) and has_formula(step.layer.activation)

    def declare(self) -> None:
        super().declare()
        self.formula = formula_of(self.layer.activation, partial(self.boxes.spare, self))
        self.functions = self.formula.functions if self.formula else ()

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

        def task(worker: Worker, box: Box, x: Array, y: Array) -> None:
            np.multiply(x, gains, out=y)
            y += offsets
            if self.formula:
                self.formula.apply(worker, y, y)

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

        def task(worker: Worker, box: Box, x: Array, y: Array, dy: Array, dx: Array) -> None:
            z = self.spare.like(worker, x)
            if needs_z:
                np.multiply(x, gains, out=z)
                z += offsets
            if wants_leak:
                self.sum_for_leak(worker, box, self.formula.leaked(worker, z), dy)
            dz = z if dx is None else dx
            self.formula.gradients(worker, z, y, dy, [dz])
            self.sum_piece(worker, box, dz, x)

        return self.summing(task, t.x, t.y, t.dy, t.dx)


class PReLUKernel(Channelwise[PReLU | FusedSum]):
    """Beside `AnyPReLUKernel` it has half the calls. Its input is the sum of its bottoms."""

    sums = 1
    traits = ("several_passes",)

    @classmethod
    def supports(cls, step: Step) -> bool:
        return super().supports(step) and isinstance(activation_of(step.layer), PReLU)

    def declare(self) -> None:
        super().declare()
        self.formula = formula_of(activation_of(self.layer), partial(self.boxes.spare, self))

    def forward(self, t: Tensors) -> None:
        def task(worker: Worker, box: Box, y: Array, *xs: Array) -> None:
            self.formula.apply(worker, sum_of(xs, y), y)

        self.formula.load(t.params, self.width)
        self.each_piece(task, t.y, *t.bottoms)

    def backward(self, t: Tensors) -> None:
        count = len(t.bottoms)

        def task(worker: Worker, box: Box, dy: Array, *pieces: Array) -> None:
            x, dxs = sum_of(pieces[:count], self.spare.like(worker, dy)), pieces[count:]
            if t.dw is not None:
                self.sum_for_leak(worker, box, self.formula.leaked(worker, x), dy)
            self.formula.gradients(worker, x, None, dy, dxs)

        wanted = [dx for dx in t.bottom_diffs if dx is not None]
        _store_leak(t.dw, self.summing(task, t.dy, *t.bottoms, *wanted))


def _store_leak(gradient: Array, sums: Array) -> None:
    if gradient is not None:
        store(gradient, sums[-1] if gradient.ndim else sums[-1].sum())


def store(gradient: Array, total: Array) -> None:
    if gradient is not None:
        gradient[...] = total.reshape(gradient.shape)
