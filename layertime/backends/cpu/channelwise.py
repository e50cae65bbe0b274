"""BatchNorm and Scale: one factor, one offset and a few sums for each channel."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from layertime.backends.cpu.base import LEAST_SHARED, PIECE, CpuKernel, PartialSums, flat, take
from layertime.backends.cpu.team import Worker
from layertime.backends.kernel import LayerT, Tensors
from layertime.graph.plan import Step
from layertime.layers.arithmetic import Scale
from layertime.layers.base import Array
from layertime.layers.batch_norm import Normalizing

LONGEST_ROW = 8192
MOST_CANCELLATION = 64


class Channelwise(CpuKernel[LayerT]):
    """Views a blob as long rows of many pixels, against which per-channel values are repeated."""

    @classmethod
    def supports(cls, step: Step) -> bool:
        return len(step.bottoms[0].shape) in (2, 4)  # the ranks that are stored channels-last

    def declare(self) -> None:
        shape = self.step.bottoms[0].shape
        self.channels = shape[1]
        self.pixels = math.prod(shape) // self.channels
        most = max(min(LONGEST_ROW // self.channels, self.pixels // 16), 1)
        self.repeats = next(n for n in range(most, 0, -1) if self.pixels % n == 0)
        self.width = self.repeats * self.channels
        self.piece_rows = max(2 * PIECE // self.width, 1)
        self.spare = self.per_worker(min(self.piece_rows * self.width, math.prod(shape)))
        self.sums = PartialSums(self, 2 * self.width, self.team.size)

    @cached_property
    def parts(self) -> list[slice]:
        return self.team.split(
            self.pixels // self.repeats, self.piece_rows, LEAST_SHARED // self.width
        )

    @cached_property
    def ones(self) -> Array:
        return np.ones(min(self.piece_rows, self.pixels), self.dtype)

    def row(self, per_channel: Array) -> Array:
        repeated = np.empty((self.repeats, self.channels), self.dtype)
        repeated[...] = per_channel.reshape(-1)
        return repeated.reshape(-1)

    def each_piece(self, task: Callable[..., object], *blobs: Array, reverse: bool = False) -> None:
        """`reverse` starts where the previous pass ended, which is still in cache."""
        rows = [flat(blob).reshape(-1, self.width) for blob in blobs]
        parts = self.parts[::-1] if reverse else self.parts
        self.team.run(lambda worker, part: task(worker, *(r[part] for r in rows)), parts)

    def add_sums(self, worker: Worker, a: Array, b: Array) -> None:
        """Add a piece to the sums of a and of a · b."""
        plain, products = self.sums.term(worker).reshape(2, -1)
        np.matmul(self.ones[: len(a)], a, out=plain)
        np.einsum("ij,ij->j", a, b, out=products)
        self.sums.add(worker)

    def summing(self, task: Callable[..., object], *blobs: Array) -> Array:
        """Run a task that calls `add_sums`, and give both sums for each channel."""
        self.sums.start()
        self.each_piece(task, *blobs)
        return self.sums.finish().reshape(2, self.repeats, -1).sum(1, dtype=np.float64)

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
        shape = step.bottoms[0].shape
        per_channel = step.layer.spread == shape[1:2] + (1,) * (len(shape) - 2)
        return super().supports(step) and len(step.bottoms) == 1 and per_channel

    def forward(self, t: Tensors) -> None:
        self.affine(t.x, t.y, t.w, t.b)

    def backward(self, t: Tensors) -> None:
        if t.dw is None and t.db is None:
            self.affine(t.dy, t.dx, t.w, None)
            return
        factors = self.row(t.w)

        def task(worker: Worker, x: Array, dy: Array, *dx: Array) -> None:
            self.add_sums(worker, dy, x)
            if dx:
                np.multiply(dy, factors, out=dx[0])

        sums = self.summing(task, t.x, t.dy, *([] if t.dx is None else [t.dx]))
        for gradient, total in zip((t.db, t.dw), sums, strict=True):
            if gradient is not None:
                gradient[...] = total.reshape(gradient.shape)


class BatchNormKernel(Channelwise[Normalizing]):
    """One pass for the statistics and one for the result, in each direction."""

    def _batch_statistics(self, x: Array) -> tuple[Array, Array]:
        mean, square = self.summing(lambda worker, x: self.add_sums(worker, x, x), x) / self.pixels
        if (square < MOST_CANCELLATION * (square - mean**2)).all():
            return mean, square - mean**2
        # E[x²] − E[x]² has lost too many digits, so sum again about the mean.
        centres = self.row(mean)

        def task(worker: Worker, x: Array) -> None:
            centred = np.subtract(x, centres, out=take(self.spare, worker, *x.shape))
            self.add_sums(worker, centred, centred)

        error, square = self.summing(task, x) / self.pixels
        return centres[: self.channels] + error, np.maximum(square - error**2, 0)

    def forward(self, t: Tensors) -> None:
        layer = self.layer
        if layer.uses_batch:
            self.mean, variance = self._batch_statistics(t.x)
            layer.update_statistics(t.params, self.mean, variance)
        else:
            self.mean, variance = layer.stored_statistics(np, t.params, self.dtype)
        self.gain = self.inverse_std = 1 / np.sqrt(variance + layer.eps)
        shift = 0
        if layer.affine is not None:
            self.gain = self.inverse_std * t.params[layer.affine].ravel()
            shift = t.params[layer.affine + 1].ravel()
        self.affine(t.x, t.y, self.gain, shift - self.mean * self.gain, reverse=layer.uses_batch)

    def backward(self, t: Tensors) -> None:
        layer = self.layer
        # The normalised input is (source − centre) · stretch.
        source, centre, stretch = t.y, 0, 1
        dparams: list[Array] = []
        if layer.affine is not None:
            source, centre, stretch = t.x, self.mean, self.inverse_std
            dparams = list(t.gradients[1 + layer.affine :][:2])
        if layer.uses_batch or any(gradient is not None for gradient in dparams):
            dshift, along = self.summing(self.add_sums, t.dy, source)
            dscale = (along - centre * dshift) * stretch
            for gradient, total in zip(dparams, (dscale, dshift), strict=False):
                if gradient is not None:
                    gradient[...] = total.reshape(gradient.shape)
        if t.dx is None:
            return
        if not layer.uses_batch:
            self.affine(t.dy, t.dx, self.gain, None)
            return
        slope = dscale * stretch / self.pixels
        slopes, gains = self.row(slope), self.row(self.gain)
        offsets = self.row(dshift / self.pixels - centre * slope)

        def task(worker: Worker, source: Array, dy: Array, dx: Array) -> None:
            explained = np.multiply(source, slopes, out=take(self.spare, worker, *dy.shape))
            explained += offsets
            np.subtract(dy, explained, out=dx)
            dx *= gains

        self.each_piece(task, source, t.dy, t.dx, reverse=True)
