"""Depthwise convolution, directly: with one channel for each filter, there is no matrix.

It is the sum of examples/engines/1_direct.py, with the loops left to NumPy.

Each output is Σ over the taps of input · weight, which is one `einsum` over a view of the windows.
NumPy wants long inner loops, so a whole row of the output, width × channels, is one axis, and the
weights are repeated along it. `depthwise_rows.py` makes such views of strided maps.

Axis names: i and j are the tap's row and column, n the image, h the row, r a run of adjacent
values in it, and x a place in the run.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from layertime.backends.cpu.base import LEAST_SHARED, PIECE, PartialSums, repeated
from layertime.backends.cpu.convolution import ConvolutionKernel, add_bias
from layertime.backends.cpu.depthwise_rows import GradientRows, InputRows
from layertime.backends.cpu.slider import Piece, Pieces
from layertime.backends.cpu.team import Worker
from layertime.backends.kernel import Stages
from layertime.backends.stages import bias_stage, merged, unlowered_work
from layertime.graph.plan import Step
from layertime.layers.base import Array, Shape
from layertime.layers.convolution import Convolution
from layertime.layers.work import Work


class Depthwise(ConvolutionKernel):
    engine = "depthwise"
    traits = ("outside_blas",)
    finishes_pieces = True

    @classmethod
    def supports(cls, step: Step) -> bool:
        assert isinstance(step.layer, Convolution)
        conv = step.layer.conv
        return super().supports(step) and conv.is_depthwise and conv.filters == conv.channels

    def convolve(self, x: Array, w: Array, bias: Array, y: Array) -> None:
        _, _, width, _ = y.shape
        weights = repeated(w[:, :, 0], self.inputs.run_pixels)
        bias_row = None if bias is None else repeated(bias, width)

        def task(worker: Worker, piece: Piece) -> None:
            windows, out = self.inputs.windows(worker, x, piece), y[piece.images, piece.rows]
            np.einsum("ijnhrx,ijx->nhrx", windows, weights, out=out.reshape(windows.shape[2:]))
            worker.lap("direct")
            if bias is not None:
                add_bias(worker, out, bias_row)
            self.finish(worker, piece.images, piece.rows)

        self.team.run(task, self.pieces.all)

    def gradients(self, x: Array, w: Array, dy: Array, dx: Array, dw: Array, db: Array) -> None:
        if dw is not None or db is not None:
            self._parameter_gradients(x, dy, dw, db)
        if dx is not None:
            self._data_gradient(dy, w, dx)

    def _parameter_gradients(self, x: Array, dy: Array, dw: Array, db: Array) -> None:
        """One sum holds both: a run of db, then a run for each tap of dw."""
        conv = self.conv

        def task(worker: Worker, piece: Piece) -> None:
            windows = self.inputs.windows(worker, x, piece)
            part = dy[piece.images, piece.rows].reshape(windows.shape[2:])
            term = self.sums.term(worker).reshape(1 + conv.window.taps, -1)
            by_tap = term[1:].reshape(*conv.window.kernel, -1)
            np.einsum("ijnhrx,nhrx->ijx", windows, part, out=by_tap)
            term[0] = 0 if db is None else part.sum((0, 1, 2))
            self.sums.add(worker)
            worker.lap("direct")

        self.sums.start()
        self.team.run(task, self.pieces.all)
        total = (
            self.sums.finish(stage="direct").reshape(1 + conv.window.taps, -1, conv.channels).sum(1)
        )
        if db is not None:
            db[...] = total[0]
        if dw is not None:
            dw[...] = total[1:].reshape(dw.shape)

    def _data_gradient(self, dy: Array, w: Array, dx: Array) -> None:
        """Each row h of dy gives as many rows of dx as the stride, which `a` counts."""
        rows = self.gradient_rows
        weights = rows.weights(w[:, :, 0])

        def task(worker: Worker, piece: Piece) -> None:
            windows, canvas = rows.windows(worker, dy, piece), rows.dx.canvas(worker, dx, piece)
            out = canvas.reshape(*piece.shape[:2], len(weights), -1)
            np.einsum("ijnhx,aijx->nhax", windows, weights, out=out)
            rows.dx.store(canvas, dx, piece)
            worker.lap("direct")

        self.team.run(task, rows.pieces.all)

    # Set-up, and the work that it declares.

    def declare(self) -> None:
        super().declare()
        conv, wanted = self.conv, self.step.wanted
        self.pieces = self.cut(conv.output_size)
        self.inputs = InputRows(self, conv, self.pieces)
        summed = (1 + conv.window.taps) * self.inputs.run_pixels * conv.channels
        self.sums = PartialSums(self, summed if any(wanted.params) else 0, self.pieces.count)
        if wanted.data or self.is_deconvolution:
            self.gradient_rows = GradientRows(self, conv, self.cut(GradientRows.grid(conv)))

    def cut(self, size: Shape) -> Pieces:
        """A piece's larger side, the convolution's input, should fit the cache."""
        down, across = self.conv.window.stride
        each = self.conv.channels * down * across
        return Pieces(self, (self.conv.batch, *size), 2 * PIECE // each, LEAST_SHARED // 4 // each)

    def forward_stages(self) -> Stages:
        direct = self._spreading() if self.is_deconvolution else self._gathering()
        return direct | bias_stage(self.step, backward=False)

    def backward_stages(self) -> Stages:
        wanted, parts = self.step.wanted, []
        if self.is_deconvolution:
            parts.append(bias_stage(self.step, backward=True))
        if wanted.weights or (wanted.bias and not self.is_deconvolution):
            parts.append(self._gathering())
        if wanted.data:
            parts.append(self._gathering() if self.is_deconvolution else self._spreading())
        return merged(*parts)

    def _gathering(self) -> Stages:
        return _padding(self.inputs.copied_values) | {"direct": unlowered_work(self.layer)}

    def _spreading(self) -> Stages:
        direct = replace(unlowered_work(self.layer), flops=2 * self.gradient_rows.macs)
        return _padding(self.gradient_rows.copied_values) | {"direct": direct}


def _padding(values: int) -> Stages:
    return {"pad": Work(values=values)} if values else {}
