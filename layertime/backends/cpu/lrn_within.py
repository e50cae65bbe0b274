"""LRN within a channel. A window's sum separates: down the rows, then across the columns."""

from __future__ import annotations

import math

import numpy as np

from layertime.backends.cpu.base import LEAST_SHARED, PIECE, nhwc, reduce_into, take
from layertime.backends.cpu.lrn import LrnBase
from layertime.backends.cpu.slider import Piece, Pieces, Slider
from layertime.backends.cpu.team import Worker
from layertime.graph.plan import Step
from layertime.layers.base import Array, Tensors
from layertime.layers.normalization import LRN

LARGEST_WINDOW = 15  # beyond it, the padding could dwarf the map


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
        self.slider = Slider(self, shape, self.layer.window, self.pieces)
        self.rows = self.per_worker(self.slider.most_elements, pieces=self.pieces.count)
        self.spare = self.per_worker(self.pieces.most_windows * channels, pieces=self.pieces.count)
        backward = self.step.runs_backward
        self.scale = self.scratch(batch, height, width, channels, kept=backward)
        self.ratios = self.scratch(math.prod(shape) if backward else 0)

    def _window_sums(self, worker: Worker, padded: Array, out: Array) -> None:
        (images, height, width, _), offsets = out.shape, range(self.layer.size)
        rows = take(self.rows, worker, images, height, *padded.shape[2:])
        reduce_into([padded[:, down : down + height] for down in offsets], rows)
        reduce_into([rows[:, :, across : across + width] for across in offsets], out)

    def forward(self, t: Tensors) -> None:
        x, y = nhwc(t.x), nhwc(t.y)

        def task(worker: Worker, piece: Piece) -> None:
            part = (piece.images, piece.rows)
            padded, scale = self.slider.load(worker, x, piece), self.scale.array[part]
            self._window_sums(worker, np.square(padded, out=padded), scale)
            scale *= self.layer.alpha
            scale += self.layer.k
            np.divide(x[part], self._power(worker, scale), out=y[part])

        self.team.run(task, self.pieces.all)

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
            sums = take(self.spare, worker, *x[part].shape)
            self._window_sums(worker, self.slider.load(worker, ratios, piece), sums)
            sums *= x[part]
            sums *= 2 * self.layer.alpha * self.layer.beta
            np.subtract(dx[part], sums, out=dx[part])

        self.team.run(direct, self.pieces.all)
        self.team.run(through_scale, self.pieces.all)
