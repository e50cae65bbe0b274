"""LRN, across channels or within one."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from layertime.backends.cpu.base import LEAST_SHARED, PIECE, CpuKernel, Spare, nhwc, reduce_into
from layertime.backends.cpu.threads import Worker
from layertime.backends.cpu.windows import PaddedWindows, Piece, Pieces
from layertime.graph.plan import Step
from layertime.layers.base import Array, Tensors
from layertime.layers.normalization import LRN

LARGEST_WINDOW = 15  # beyond it, the padding could dwarf the map


class LrnBase(CpuKernel[LRN]):
    """What LRN across channels and LRN within one share."""

    traits = ("several_passes",)
    spare: Spare

    def _power(self, worker: Worker, scale: Array) -> Array:
        """scale ^ beta. For the usual 0.75, two square roots are much faster than `power`."""
        out = self.spare.like(worker, scale)
        if self.layer.beta != 0.75:
            return np.power(scale, self.layer.beta, out=out)
        np.sqrt(np.sqrt(scale, out=out), out=out)
        return np.divide(scale, out, out=out)


class LrnKernel(LrnBase):
    """Across channels. Channels-last, a value's neighbours lie right beside it in memory."""

    @classmethod
    def supports(cls, step: Step) -> bool:
        return isinstance(step.layer, LRN) and step.layer.across

    def declare(self) -> None:
        shape = self.layer.bottoms[0]
        self.channels, self.pixels = shape[1], math.prod(shape) // shape[1]
        self.functions = () if self.layer.beta == 0.75 else ("pow",)
        self.half = min(self.layer.size // 2, self.channels)
        self.piece_pixels = min(max(PIECE // self.channels, 1), self.pixels)
        room = self.piece_pixels * (self.channels + self.half) + 2 * self.half
        self.padded, self.totals, self.spare = (self.per_worker(room) for _ in range(3))
        self.scale = self.scratch(self.pixels, self.channels, kept=self.step.runs_backward)

    @cached_property
    def parts(self) -> list[slice]:
        return self.thread_pool.split(
            self.pixels, self.piece_pixels, LEAST_SHARED // 4 // self.channels
        )

    def _neighbour_sum(self, worker: Worker, a: Array, b: Array) -> Array:
        """Σ a · b over each channel's window. Zeros between pixels let one flat shift serve all."""
        half, stride = self.half, self.channels + self.half
        length = len(a) * stride
        padded = self.padded.take(worker, length + 2 * half)
        rows = padded[:length].reshape(-1, stride)
        rows[:, :half] = padded[length:] = 0
        np.multiply(a, b, out=rows[:, half:])
        totals = self.totals.take(worker, length)
        reduce_into([padded[shift : shift + length] for shift in range(2 * half + 1)], totals)
        return totals.reshape(-1, stride)[:, : self.channels]

    def forward(self, t: Tensors) -> None:
        x, y = (nhwc(blob).reshape(-1, self.channels) for blob in (t.x, t.y))

        def task(worker: Worker, part: slice) -> None:
            scale = self.scale.array[part]
            np.multiply(self._neighbour_sum(worker, x[part], x[part]), self.layer.alpha, out=scale)
            scale += self.layer.k
            np.divide(x[part], self._power(worker, scale), out=y[part])

        self.thread_pool.run(task, self.parts)

    def backward(self, t: Tensors) -> None:
        x, dy, dx = (nhwc(blob).reshape(-1, self.channels) for blob in (t.x, t.dy, t.dx))

        def task(worker: Worker, part: slice) -> None:
            scale, out = self.scale.array[part], dx[part]
            spare = self._power(worker, scale)
            np.divide(dy[part], spare, out=out)
            np.divide(out, scale, out=spare)
            np.multiply(self._neighbour_sum(worker, spare, x[part]), x[part], out=spare)
            spare *= 2 * self.layer.alpha * self.layer.beta
            out -= spare

        self.thread_pool.run(task, self.parts)


class LrnWithinKernel(LrnBase):
    @classmethod
    def supports(cls, step: Step) -> bool:
        assert isinstance(step.layer, LRN)
        return not step.layer.across and 1 < step.layer.size <= LARGEST_WINDOW

    def declare(self) -> None:
        batch, channels, height, width = shape = self.layer.bottoms[0]
        self.functions = () if self.layer.beta == 0.75 else ("pow",)
        ideal, least = PIECE // 2 // channels, LEAST_SHARED // 4 // channels
        self.pieces = Pieces(self, (batch, height, width), ideal, least)
        self.inputs = PaddedWindows(self, shape, self.layer.window, self.pieces)
        self.rows = self.per_worker(self.inputs.most_elements, pieces=self.pieces.count)
        self.spare = self.per_worker(self.pieces.most_windows * channels, pieces=self.pieces.count)
        backward = self.step.runs_backward
        self.scale = self.scratch(batch, height, width, channels, kept=backward)
        self.ratios = self.scratch(math.prod(shape) if backward else 0)

    def _window_sums(self, worker: Worker, padded: Array, out: Array) -> None:
        (images, height, width, _), offsets = out.shape, range(self.layer.size)
        rows = self.rows.take(worker, images, height, *padded.shape[2:])
        reduce_into([padded[:, down : down + height] for down in offsets], rows)
        reduce_into([rows[:, :, across : across + width] for across in offsets], out)

    def forward(self, t: Tensors) -> None:
        x, y = nhwc(t.x), nhwc(t.y)

        def task(worker: Worker, piece: Piece) -> None:
            part = (piece.images, piece.rows)
            padded, scale = self.inputs.load(worker, x, piece), self.scale.array[part]
            self._window_sums(worker, np.square(padded, out=padded), scale)
            scale *= self.layer.alpha
            scale += self.layer.k
            np.divide(x[part], self._power(worker, scale), out=y[part])

        self.thread_pool.run(task, self.pieces.all)

    def backward(self, t: Tensors) -> None:
        """In two rounds, because a piece needs its neighbours' ratios."""
        x, dy, dx = nhwc(t.x), nhwc(t.dy), nhwc(t.dx)
        scale, ratios = self.scale.array, self.ratios.array.reshape(x.shape)

        def direct(worker: Worker, piece: Piece) -> None:
            part = (piece.images, piece.rows)
            np.divide(dy[part], self._power(worker, scale[part]), out=dx[part])
            ratio = np.multiply(dx[part], x[part], out=ratios[part])
            ratio /= scale[part]

        def through_scale(worker: Worker, piece: Piece) -> None:
            part = (piece.images, piece.rows)
            sums = self.spare.like(worker, x[part])
            self._window_sums(worker, self.inputs.load(worker, ratios, piece), sums)
            sums *= x[part]
            sums *= 2 * self.layer.alpha * self.layer.beta
            np.subtract(dx[part], sums, out=dx[part])

        self.thread_pool.run(direct, self.pieces.all)
        self.thread_pool.run(through_scale, self.pieces.all)
