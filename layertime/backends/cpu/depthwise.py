"""Depthwise convolution, directly: with one channel for each filter, there is no matrix."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from layertime.backends.cpu.base import LEAST_SHARED, PIECE, CpuKernel, PartialSums, nhwc, take
from layertime.backends.cpu.im2col import add_bias, taps_first
from layertime.backends.cpu.slider import Piece, Pieces, Slider
from layertime.backends.cpu.team import Worker
from layertime.backends.kernel import Tensors
from layertime.graph.plan import Step
from layertime.layers.base import Array, Shape
from layertime.layers.convolution import Convolution


class Depthwise(CpuKernel[Convolution]):
    """NumPy wants long inner loops. At stride 1 a whole row is one: width × channels."""

    engine = "depthwise"

    @classmethod
    def supports(cls, step: Step) -> bool:
        assert isinstance(step.layer, Convolution)
        conv = step.layer.conv
        return step.layer.is_planar and conv.is_depthwise and conv.filters == conv.channels

    def declare(self) -> None:
        self.conv = conv = self.layer.conv
        window = conv.window
        self.pieces = self._pieces(conv.output_size)
        self.slider = Slider(self, conv.input_shape, window, self.pieces)
        self.repeats = conv.output_size[1] if window.stride[1] == 1 else 1
        self.sums = PartialSums(
            self, (window.taps + 1) * self.repeats * conv.channels, self.pieces.count
        )
        # Unstrided, the data gradient is the same convolution of dy with the kernel flipped.
        pad = tuple(span - 1 - pad for span, pad in zip(window.span, window.pad, strict=True))
        self.flips = window.stride == (1, 1) and min(pad) >= 0
        if self.flips:
            self.input_pieces = self._pieces(conv.size)
            self.dy_slider = Slider(
                self, conv.output_shape, replace(window, pad=pad), self.input_pieces
            )
        else:
            self.product = self.per_worker(self.pieces.most_windows * conv.channels)

    def _pieces(self, size: Shape) -> Pieces:
        channels = self.conv.channels
        return Pieces(
            self, (self.conv.batch, *size), PIECE // channels, LEAST_SHARED // 8 // channels
        )

    def _correlate(
        self, slider: Slider, pieces: Pieces, x: Array, w: Array, b: Array, y: Array
    ) -> None:
        repeats = y.shape[2] if slider.window.stride[1] == 1 else 1
        weights = np.tile(w[:, :, 0], repeats)
        bias_row = None if b is None else np.tile(b, y.shape[2])

        def task(worker: Worker, piece: Piece) -> None:
            windows = _runs(worker, slider, x, piece, repeats)
            out = y[piece.images, piece.rows]
            np.einsum("ijnrcx,ijx->nrcx", windows, weights, out=out.reshape(windows.shape[2:]))
            worker.lap("direct")
            if b is not None:
                add_bias(worker, out, bias_row)

        self.team.run(task, pieces.all)

    def forward(self, t: Tensors) -> None:
        self._correlate(self.slider, self.pieces, nhwc(t.x), taps_first(t.w), t.b, nhwc(t.y))

    def backward(self, t: Tensors) -> None:
        dy, w = nhwc(t.dy), taps_first(t.w)
        if t.dw is not None or t.db is not None:
            self._parameter_gradients(nhwc(t.x), dy, taps_first(t.dw), t.db)
        if t.dx is not None and self.flips:
            self._correlate(self.dy_slider, self.input_pieces, dy, w[::-1, ::-1], None, nhwc(t.dx))
        elif t.dx is not None:
            self._scatter(dy, w, nhwc(t.dx))

    def _parameter_gradients(self, x: Array, dy: Array, dw: Array, db: Array) -> None:
        kernel, run = self.conv.window.kernel, self.repeats * self.conv.channels

        def task(worker: Worker, piece: Piece) -> None:
            windows = _runs(worker, self.slider, x, piece, self.repeats)
            part, term = (
                dy[piece.images, piece.rows].reshape(windows.shape[2:]),
                self.sums.term(worker),
            )
            np.einsum("ijnrcx,nrcx->ijx", windows, part, out=term[run:].reshape(*kernel, run))
            term[:run] = 0 if db is None else part.reshape(-1, run).sum(0)
            self.sums.add(worker)
            worker.lap("direct")

        self.sums.start()
        self.team.run(task, self.pieces.all)
        total = (
            self.sums.finish(stage="direct").reshape(-1, self.repeats, self.conv.channels).sum(1)
        )
        if db is not None:
            db[...] = total[0]
        if dw is not None:
            dw[...] = total[1:].reshape(dw.shape)

    def _scatter(self, dy: Array, w: Array, dx: Array) -> None:
        weights = np.tile(w[:, :, :1], (dy.shape[2], 1))

        def task(worker: Worker, piece: Piece) -> None:
            canvas, part = self.slider.canvas(worker, dx, piece), dy[piece.images, piece.rows]
            canvas[...] = 0
            windows, product = (
                self.slider.windows(canvas, piece),
                take(self.product, worker, *part.shape),
            )
            for i, j in np.ndindex(w.shape[:2]):
                pixels = windows[:, :, :, i, j]
                pixels += np.multiply(part, weights[i, j], out=product)
            self.slider.store(canvas, dx, piece)
            worker.lap("direct")

        self.slider.start_storing()
        self.team.run(task, self.pieces.all)


def _runs(worker: Worker, slider: Slider, x: Array, piece: Piece, repeats: int) -> Array:
    """Kernel rows × kernel columns × images × rows × runs × (repeats × channels)."""
    windows = slider.windows(slider.load(worker, x, piece), piece).transpose(3, 4, 0, 1, 2, 5)
    worker.lap("pad")
    return windows.reshape(*windows.shape[:4], -1, repeats * x.shape[3])
