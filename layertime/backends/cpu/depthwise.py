"""Depthwise convolution, directly: with one channel for each filter, there is no matrix.

Each output is Σ over the taps of input · weight, which is one `einsum` over a view of the windows.
NumPy wants long inner loops, so at stride 1 a whole row, width × channels, is one "run".
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from layertime.backends.cpu.base import LEAST_SHARED, PIECE, PartialSums, take
from layertime.backends.cpu.convolution import ConvolutionKernel, add_bias
from layertime.backends.cpu.slider import Piece, Pieces, Slider
from layertime.backends.cpu.team import Worker
from layertime.backends.kernel import Stages
from layertime.backends.stages import bias_stage, merged, unlowered_work
from layertime.graph.plan import Step
from layertime.layers.axes import rearranged
from layertime.layers.base import Array, Shape
from layertime.layers.convolution import Convolution
from layertime.layers.work import Work


class Depthwise(ConvolutionKernel):
    engine = "depthwise"
    traits = ("outside_blas",)
    finishes_rows = True

    @classmethod
    def supports(cls, step: Step) -> bool:
        assert isinstance(step.layer, Convolution)
        conv = step.layer.conv
        return super().supports(step) and conv.is_depthwise and conv.filters == conv.channels

    def convolve(self, x: Array, w: Array, bias: Array, y: Array) -> None:
        self._correlate(self.slider, self.pieces, x, w, bias, y)

    def gradients(self, x: Array, w: Array, dy: Array, dx: Array, dw: Array, db: Array) -> None:
        if dw is not None or db is not None:
            self._parameter_gradients(x, dy, dw, db)
        if dx is not None and self.flips:
            self._correlate(self.dy_slider, self.input_pieces, dy, w[::-1, ::-1], None, dx)
        elif dx is not None:
            self._scatter(dy, w, dx)

    def _correlate(
        self, slider: Slider, pieces: Pieces, x: Array, w: Array, bias: Array, y: Array
    ) -> None:
        _, _, width, _ = y.shape
        run_pixels = width if slider.window.stride[1] == 1 else 1
        weights = np.tile(w[:, :, 0], run_pixels)
        bias_row = None if bias is None else np.tile(bias, width)

        def task(worker: Worker, piece: Piece) -> None:
            windows = _runs(worker, slider, x, piece, run_pixels)
            out = y[piece.images, piece.rows]
            # i, j: the tap. n: the image. h: the row. r: the run. x: along the run.
            np.einsum("ijnhrx,ijx->nhrx", windows, weights, out=out.reshape(windows.shape[2:]))
            worker.lap("direct")
            if bias is not None:
                add_bias(worker, out, bias_row)
            self.finish(worker, piece.images, piece.rows)

        self.team.run(task, pieces.all)

    def _parameter_gradients(self, x: Array, dy: Array, dw: Array, db: Array) -> None:
        """One sum holds both: a run's length of db, then as much for each tap of dw."""
        conv = self.conv
        run = self.run_pixels * conv.channels

        def task(worker: Worker, piece: Piece) -> None:
            windows = _runs(worker, self.slider, x, piece, self.run_pixels)
            part = dy[piece.images, piece.rows].reshape(windows.shape[2:])
            term = self.sums.term(worker)
            by_tap = term[run:].reshape(*conv.window.kernel, run)
            np.einsum("ijnhrx,nhrx->ijx", windows, part, out=by_tap)
            term[:run] = 0 if db is None else part.reshape(-1, run).sum(0)
            self.sums.add(worker)
            worker.lap("direct")

        self.sums.start()
        self.team.run(task, self.pieces.all)
        sums = self.sums.finish(stage="direct")
        total = sums.reshape(1 + conv.window.taps, self.run_pixels, conv.channels).sum(1)
        if db is not None:
            db[...] = total[0]
        if dw is not None:
            dw[...] = total[1:].reshape(dw.shape)

    def _scatter(self, dy: Array, w: Array, dx: Array) -> None:
        _, _, width, _ = dy.shape
        weights = np.tile(w, (width, 1))

        def task(worker: Worker, piece: Piece) -> None:
            part = dy[piece.images, piece.rows]
            product = take(self.product, worker, *part.shape)
            canvas = self.slider.canvas(worker, dx, piece)
            canvas[...] = 0
            windows = self.slider.windows(canvas, piece)
            for i, j in np.ndindex(self.conv.window.kernel):
                pixels = windows[:, :, :, i, j]
                pixels += np.multiply(part, weights[i, j], out=product)
            self.slider.store(canvas, dx, piece)
            worker.lap("direct")

        self.slider.start_storing()
        self.team.run(task, self.pieces.all)

    # Set-up, and the work that it declares.

    def declare(self) -> None:
        super().declare()
        conv, window = self.conv, self.conv.window
        self.pieces = self._pieces(conv.output_size)
        self.slider = Slider(self, conv.input_shape, window, self.pieces)
        self.run_pixels = conv.output_size[1] if window.stride[1] == 1 else 1
        summed = (1 + window.taps) * self.run_pixels * conv.channels
        self.sums = PartialSums(self, summed, self.pieces.count)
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

    def forward_stages(self) -> Stages:
        direct = {"direct": unlowered_work(self.layer)}
        return self._pad(self.slider) | direct | bias_stage(self.step, backward=False)

    def backward_stages(self) -> Stages:
        direct, parts = unlowered_work(self.layer), []
        if any(self.step.wanted.params):
            parts += [self._pad(self.slider), {"direct": direct}]
        if self.step.wanted.data and self.flips:
            flops = 2 * self.conv.input_values * self.conv.window.taps
            parts += [self._pad(self.dy_slider), {"direct": replace(direct, flops=flops)}]
        elif self.step.wanted.data:
            parts.append({"direct": direct})
        return merged(*parts)

    def _pad(self, slider: Slider) -> Stages:
        if slider.unpadded:
            return {}
        pixels = slider.height * slider.width + slider.padded_height * slider.padded_width
        return {"pad": Work(values=self.conv.batch * self.conv.channels * pixels)}


def _runs(worker: Worker, slider: Slider, x: Array, piece: Piece, run_pixels: int) -> Array:
    """A piece's windows as kernel rows × kernel columns × images × rows × runs × run length."""
    windows = slider.windows(slider.load(worker, x, piece), piece)
    if not slider.unpadded:
        worker.lap("pad")
    windows = rearranged(windows, "n h w kh kw c -> kh kw n h w c")
    kh, kw, n, h, w, c = windows.shape
    return windows.reshape(kh, kw, n, h, w // run_pixels, run_pixels * c)
