"""Depthwise convolution, directly: with one channel for each filter, there is no matrix.

It is the sum of examples/engines/1_direct.py, with the loops left to NumPy.

Each output is Σ over the taps of input · weight, which is one `einsum` over a view of the windows.
NumPy wants long inner loops, so a whole row of the output, width × channels, is one axis, and the
weights are repeated along it. `InputRows` makes such views of x, and `GradientRows` of dy.

Axis names: i and j are the tap's row and column, n the image, h the row, r a run of adjacent
values in it, and x a place in the run.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from layertime.backends.cpu.base import (
    LEAST_SHARED,
    PIECE,
    CpuKernel,
    PartialSums,
    copy_runs,
    repeated,
)
from layertime.backends.cpu.convolution.base import ConvolutionKernel
from layertime.backends.cpu.threads import Worker
from layertime.backends.cpu.windows import PaddedWindows, Piece, Pieces, borders
from layertime.backends.kernel import Stages
from layertime.backends.stages import bias_stage, merged, unlowered_work
from layertime.graph.plan import Step
from layertime.layers.axes import rearranged
from layertime.layers.base import Array, Shape
from layertime.layers.convolution import Convolution
from layertime.layers.im2col import taps_along
from layertime.layers.window import ConvShape, Window
from layertime.layers.work import Work
from layertime.support.units import ceil_div

LONG_PIXEL = 128  # channels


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
            self.add_bias_and_finish(worker, piece, bias_row, y)

        self.thread_pool.run(task, self.pieces.all)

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
        self.thread_pool.run(task, self.pieces.all)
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

        self.thread_pool.run(task, rows.pieces.all)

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
        """A piece's input and output together should fit the cache."""
        conv = self.conv
        each = conv.channels * (math.prod(conv.window.stride) + 1)
        return Pieces(self, (conv.batch, *size), 2 * PIECE // each, LEAST_SHARED // each)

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


class InputRows:
    """A row is one "run" of adjacent values, or with a stride across, one run for each pixel.

    If pixels are too short for that, each column of the kernel gets a copy of those that it meets.
    """

    def __init__(self, kernel: CpuKernel[Any], conv: ConvShape, pieces: Pieces) -> None:
        self.window = window = conv.window
        self.x = PaddedWindows(kernel, conv.input_shape, window, pieces)
        self.copies_taps = window.stride[1] > 1 and conv.channels < LONG_PIXEL
        self.run_pixels = conv.output_size[1] if window.stride[1] == 1 or self.copies_taps else 1
        width = window.kernel[1] * conv.output_size[1] if self.copies_taps else self.x.padded_width
        self.copied_values = 0
        if self.copies_taps or not self.x.unpadded:
            written = conv.batch * conv.channels * self.x.padded_height * width
            self.copied_values = conv.input_values + written
        if self.copies_taps:
            self.columns = taps_along(window, conv.size, axis=1)
            room = self.x.most_elements // self.x.padded_width * width
            self.copies = kernel.per_worker(room, pieces=pieces.count)

    def windows(self, worker: Worker, x: Array, piece: Piece) -> Array:
        (images, rows, width), channels = piece.shape, x.shape[3]
        if self.copies_taps:
            source = self._copy_for_each_tap(worker, x, piece)
            tap_across, image, row, pixel, _ = source.strides
        else:
            source = self.x.load(worker, x, piece)
            image, row, pixel, _ = source.strides
            tap_across = pixel * self.window.dilation[1]
        if self.copied_values:
            worker.lap("pad")
        tap_down, row_of_windows = row * self.window.dilation[0], row * self.window.stride[0]
        runs, run = width // self.run_pixels, pixel * self.window.stride[1]
        shape = (*self.window.kernel, images, rows, runs, self.run_pixels * channels)
        return _view(source, shape, (tap_down, tap_across, image, row_of_windows, run, x.itemsize))

    def _copy_for_each_tap(self, worker: Worker, x: Array, piece: Piece) -> Array:
        overlap, (images, _, width) = self.x.overlap(piece), piece.shape
        shape = (len(self.columns), images, overlap.height, width, x.shape[3])
        copies = self.copies.take(worker, *shape)
        for copy, (outputs, pixels) in zip(copies, self.columns, strict=True):
            for border in borders(copy, overlap.rows, outputs):
                border.fill(0)
            copy_runs(copy[:, overlap.rows, outputs], x[piece.images, overlap.map_rows, pixels])
        return copies


class GradientRows:
    """The data gradient as a convolution of dy, which gathers and so needs no sums of overlaps.

    At stride 1 it is the convolution with the kernel flipped. At stride s, dx falls into cells of
    s × s pixels, and each place in a cell has a small kernel of its own: every s-th tap. Repeating
    each pixel of dy s times lets one row of weights serve all the places across.
    """

    def __init__(self, kernel: CpuKernel[Any], conv: ConvShape, pieces: Pieces) -> None:
        self.conv, self.pieces = conv, pieces
        self.window, crop = _over_dy(conv.window)
        stride = conv.window.stride
        self.dy = PaddedWindows(kernel, conv.output_shape, self.window, pieces)
        self.dx = PaddedWindows(
            kernel, conv.input_shape, Window(stride, stride, crop, (1, 1)), pieces
        )
        self.repeats = repeats = stride[1]
        if repeats > 1:
            self.copies = kernel.per_worker(self.dy.most_elements * repeats, pieces=pieces.count)
        cells = math.prod(pieces.grid) * conv.channels
        self.macs = cells * math.prod(stride) * self.window.taps
        padded = conv.batch * conv.channels * self.dy.padded_height * self.dy.padded_width
        self.copied_values = 0 if self.dy.unpadded else conv.output_values + padded
        if repeats > 1:
            self.copied_values += padded * (1 + repeats)

    @staticmethod
    def grid(conv: ConvShape) -> Shape:
        """The cells that cover dx."""
        _, crop = _over_dy(conv.window)
        axes = zip(conv.size, crop, conv.window.stride, strict=True)
        return tuple(ceil_div(size + before, stride) for size, before, stride in axes)

    def weights(self, w: Array) -> Array:
        """From rows × columns × channels, to a cell's rows × taps down × taps across × a row."""
        window, channels = self.conv.window, self.conv.channels
        (taps_down, taps_across), (down, across) = self.window.kernel, window.stride
        dense = np.zeros((taps_down * down, taps_across * across, channels), w.dtype)
        gap_down, gap_across = np.floor_divide(window.dilation, self.window.dilation)
        dense[::gap_down, ::gap_across][: w.shape[0], : w.shape[1]] = w
        split = dense.reshape(taps_down, down, taps_across, across * channels)
        flipped = rearranged(split, "i a j x -> a i j x")[:, ::-1, ::-1]
        return repeated(flipped, self.pieces.grid[2])

    def windows(self, worker: Worker, dy: Array, piece: Piece) -> Array:
        source = self.dy.load(worker, dy, piece)
        n, h, w, c = source.shape
        if self.repeats > 1:
            copies = self.copies.take(worker, n, h, w, self.repeats, c)
            copy_runs(copies, np.broadcast_to(source[:, :, :, None], copies.shape))
            source = copies
        if self.copied_values:
            worker.lap("pad")
        image, row, pixel, *_ = source.strides
        (gap_down, gap_across), (images, rows, cells) = self.window.dilation, piece.shape
        shape = (*self.window.kernel, images, rows, cells * self.repeats * c)
        return _view(source, shape, (row * gap_down, pixel * gap_across, image, row, dy.itemsize))


def _view(buffer: Array, shape: Shape, strides: Shape) -> Array:
    return np.ndarray(shape, buffer.dtype, buffer, strides=strides)


def _over_dy(window: Window) -> tuple[Window, Shape]:
    """The window that slides over dy, and how much of the first cells is padding of dx."""
    axes = []
    for axis, (stride, pad) in enumerate(zip(window.stride, window.pad, strict=True)):
        taps, dilation = window.kernel[axis], window.dilation[axis]
        if stride > 1:  # a dilated kernel then becomes a dense one with zeros in it
            taps, dilation = ceil_div(window.span[axis], stride), 1
        reach = (taps - 1) * dilation
        skipped = min(pad // stride, reach)  # cells that hold only padding
        axes.append((taps, dilation, reach - skipped, pad - skipped * stride))
    kernel, dilations, pads, crop = zip(*axes, strict=True)
    return Window(kernel, (1, 1), pads, dilations), crop


def _padding(values: int) -> Stages:
    return {"pad": Work(values=values)} if values else {}
