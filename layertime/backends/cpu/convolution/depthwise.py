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
    Copy,
    CpuKernel,
    PartialSums,
    as_runs,
    copy_runs,
    remembered,
    repeated,
    strided,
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
        weights = repeated(w[:, :, 0], self.inputs.run_pixels)
        bias_row = None if bias is None else repeated(bias, y.shape[2])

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
            for a, taps in enumerate(rows.taps_down):
                np.einsum("ijnhx,ijx->nhx", windows[taps], weights[a, taps], out=out[:, :, a])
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
        self.known_views: dict[Any, Any] = {}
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
        if self.copies_taps:
            source, gaps, copies = self._copies(worker, piece)
            for gap in gaps:
                gap.fill(0)
            rows = x[piece.images, self.x.overlap(piece).map_rows]
            for target, pixels in copies:
                copy_runs(target, rows[:, :, pixels])
        else:
            source = self.x.load(worker, x, piece)
        if self.copied_values:
            worker.lap("pad")
        return self._windows(worker, piece, source)

    @remembered
    def _windows(self, _: Worker, piece: Piece, source: Array) -> Array:
        (images, rows, width), (height, pixels, channels) = piece.shape, source.shape[-3:]
        row, run = pixels * channels, channels * self.window.stride[1]
        tap_across = source[0].size if self.copies_taps else channels * self.window.dilation[1]
        tap_down, row_of_windows = row * self.window.dilation[0], row * self.window.stride[0]
        runs, length = width // self.run_pixels, self.run_pixels * channels
        steps = (tap_down, tap_across, height * row, row_of_windows, run, 1)
        return strided(source, (*self.window.kernel, images, rows, runs, length), steps)

    @remembered
    def _copies(
        self, worker: Worker, piece: Piece
    ) -> tuple[Array, list[Array], list[tuple[Array, slice]]]:
        """One for each tap across; their padding; and the rest of each, with the pixels for it."""
        (_, rows, _, height), (images, _, width) = self.x.overlap(piece), piece.shape
        copies = self.copies.take(worker, len(self.columns), images, height, width, self.x.channels)
        taps = list(zip(copies, self.columns, strict=True))
        gaps = [gap for copy, (outputs, _) in taps for gap in borders(copy, rows, outputs)]
        return copies, gaps, [(copy[:, rows, outputs], pixels) for copy, (outputs, pixels) in taps]


class GradientRows:
    """The data gradient as a convolution of dy, which gathers and so needs no sums of overlaps.

    At stride 1 it is the convolution with the kernel flipped. At stride s, dx falls into cells of
    s × s pixels, and each place in a cell has a small kernel of its own: every s-th tap. Repeating
    each pixel of dy s times lets one row of weights serve all the places across.
    """

    def __init__(self, kernel: CpuKernel[Any], conv: ConvShape, pieces: Pieces) -> None:
        self.conv, self.pieces = conv, pieces
        self.known_views: dict[Any, Any] = {}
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
        # For each row of a cell, the taps down but for a first that would lie beyond the kernel.
        taps, span = self.window.kernel[0], conv.window.span[0]
        skips = [taps > 1 and a + (taps - 1) * stride[0] >= span for a in range(stride[0])]
        self.taps_down = [slice(int(skip), None) for skip in skips]
        self.macs = cells * stride[1] * self.window.kernel[1] * (stride[0] * taps - sum(skips))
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
        repeating, windows = self._windows(worker, piece, self.dy.load(worker, dy, piece))
        for target, source in repeating:
            target[...] = source
        if self.copied_values:
            worker.lap("pad")
        return windows

    @remembered
    def _windows(self, worker: Worker, piece: Piece, source: Array) -> tuple[list[Copy], Array]:
        """And the copies that must come first, which repeat each pixel."""
        (n, h, w, c), repeating = source.shape, []
        if self.repeats > 1:
            copies = self.copies.take(worker, n, h, w, self.repeats, c)
            repeating = [as_runs(copies[:, :, :, place], source) for place in range(self.repeats)]
            source = copies
        pixel, (gap_down, gap_across) = self.repeats * c, self.window.dilation
        shape = (*self.window.kernel, *piece.shape[:2], piece.shape[2] * pixel)
        steps = (w * pixel * gap_down, pixel * gap_across, h * w * pixel, w * pixel, 1)
        return repeating, strided(source, shape, steps)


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
