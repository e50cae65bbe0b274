"""Convolution as im2col + GEMM, on threads. Read the plain form first: `layers/im2col.py`.

Here maps lie channels-last, so a window is a row of the matrix, and the products are transposed.

    WholeBatchIm2col  Runs if the windows are few beside the filters, as in a net's last layers at
                      a small batch. The batch is one matrix, and the threads share each product.
    MirroredIm2col    Runs in training if the channels are few and the output has the input's shape.
                      Its backward copies the windows of dy, and needs no col2im.
    Im2col            Runs otherwise. Each thread copies a piece of the matrix, and multiplies it
                      while it is still in cache.

The copies have three special cases:

    is_pointwise      A 1×1 kernel with no stride or padding. The map is the matrix: no copy.
    lies_by_tap       One channel, and no stride across. The matrix is stored transposed, because
                      what a tap meets along a row is a longer run than a row of the window.
    adds_by_tap       Few channels in a group. col2im first sorts the matrix by tap, so that its
                      additions are long.

Axis names: image n, output row h and column w, kernel row kh and column kw, channel c of a group.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from layertime.backends.cpu.base import (
    LEAST_SHARED,
    LEAST_SHARED_MACS,
    PIECE,
    Copy,
    PartialSums,
    as_runs,
    remembered,
    repeated,
)
from layertime.backends.cpu.convolution.base import ConvolutionKernel, flipped
from layertime.backends.cpu.gemm import SumOverRows, multiplier, product
from layertime.backends.cpu.threads import Worker
from layertime.backends.cpu.windows import PaddedWindows, Piece, Pieces
from layertime.backends.kernel import Stages
from layertime.backends.stages import bias_stage, im2col_stages, merged
from layertime.graph.plan import Step
from layertime.layers.axes import rearranged
from layertime.layers.base import Array, Tensors
from layertime.layers.convolution import Convolution
from layertime.layers.window import ConvShape
from layertime.layers.work import DATA_GRADIENT, Columns, Gemm, Work
from layertime.support.units import ceil_div

IDEAL_ROWS = 1024  # of a piece's matrix: BLAS repacks the weights for every piece
MOST_COLUMN_ELEMENTS = 2**22
MOST_FILTERS = 2048  # in one piece of a whole batch's product
VECTOR = 16  # values; BLAS is slow on the rest of a row
NARROW_GROUP = 32  # channels
BY_TAP = "n h w kh kw group c -> kh kw group c n h w"

Task = Callable[[Worker, Piece], None]


class Im2col(ConvolutionKernel):
    traits = ("regroups_gemms",)
    finishes_pieces = has_col2im = True

    def convolve(self, x: Array, w: Array, bias: Array, y: Array) -> None:
        weights, outputs = self.by_group(as_matrix(w)), self.by_group(as_matrix(y))
        bias_row = None if bias is None else repeated(bias, y.shape[2])

        def task(worker: Worker, piece: Piece) -> None:
            product(self.im2col(worker, x, piece), weights, outputs[:, piece.windows])
            worker.lap(self.y_stage)
            self.add_bias_and_finish(worker, piece, bias_row, y)

        self.thread_pool.run(task, self.pieces.all)

    def gradients(self, x: Array, w: Array, dy: Array, dx: Array, dw: Array, db: Array) -> None:
        doutputs = self.by_group(as_matrix(dy))
        weights = None if dx is None else multiplier(self.by_group(as_matrix(w)).mT)

        def task(worker: Worker, piece: Piece) -> None:
            part = doutputs[:, piece.windows]
            if dw is not None:
                self.add_to_dw(worker, self.im2col(worker, x, piece), part)
            if dx is not None:
                product(part, weights, self.matrix(worker, dx, piece))
                worker.lap(self.dx_stage)
                self.col2im(worker, dx, piece)

        self.inputs.start_storing()
        self.run_backward(task, dy, dw, db)

    def run_backward(self, task: Task, dy: Array, dw: Array, db: Array) -> None:
        def with_bias(worker: Worker, piece: Piece) -> None:
            ones, part = self.ones.array[: piece.size], as_matrix(dy)[piece.windows]
            np.matmul(ones, part, out=self.bias_sums.term(worker))
            self.bias_sums.add(worker)
            worker.lap("bias")
            task(worker, piece)

        self.weight_sums.start()
        self.bias_sums.start()
        self.thread_pool.run(task if db is None else with_bias, self.pieces.all)
        if dw is not None:
            self.weight_sums.finish(dw.reshape(-1), "weight_gemm")
        if db is not None:
            self.bias_sums.finish(db, "bias")

    def add_to_dw(self, worker: Worker, columns: Array, doutputs: Array) -> None:
        term = self.weight_sums.term(worker).reshape(self.conv.depth, -1)
        self.sum_over_rows(worker, columns, doutputs, self.by_group(term))
        self.weight_sums.add(worker)
        worker.lap("weight_gemm")

    def im2col(self, worker: Worker, x: Array, piece: Piece) -> Array:
        matrix = self.matrix(worker, x, piece)
        if not self.is_pointwise:
            padded = self.inputs.load(worker, x, piece)
            target, windows = self._copy_of_windows(worker, piece, matrix, padded)
            target[...] = windows
            worker.lap("im2col")
        return matrix

    def col2im(self, worker: Worker, dx: Array, piece: Piece) -> None:
        if not self.is_pointwise:
            canvas = self.inputs.canvas(worker, dx, piece)
            values, sorting = self._values_to_add(worker, piece, self.matrix(worker, dx, piece))
            for target, source in sorting:
                target[...] = source
            self.inputs.add_windows(worker, canvas, values, piece)
            self.inputs.store(canvas, dx, piece)
            worker.lap("col2im")

    # Views, which copy nothing.

    def matrix(self, worker: Worker, maps: Array, piece: Piece) -> Array:
        """Where a piece's windows lie as rows, by group. For a 1×1 kernel, that is the map."""
        if self.is_pointwise:
            return self.by_group(as_matrix(maps)[piece.windows])
        return self._own_matrix(worker, piece)

    @remembered
    def _own_matrix(self, worker: Worker, piece: Piece) -> Array:
        if self.lies_by_tap:
            return self.by_group(self.copies.take(worker, self.row_length, piece.size).T)
        return self.by_group(self.copies.take(worker, piece.size, self.row_length))

    def by_group(self, matrix: Array) -> Array:
        """A matrix as a stack of one for each group, which all lie side by side in it."""
        split = matrix.reshape(len(matrix), self.conv.groups, -1)
        return rearranged(split, "row group column -> group row column")

    def _as_windows(self, matrix: Array, piece: Piece) -> Array:
        split = matrix.reshape(len(matrix), *piece.shape, *self.conv.window.kernel, -1)
        return rearranged(split, "group n h w kh kw channel -> n h w kh kw group channel")

    @remembered
    def _copy_of_windows(self, _: Worker, piece: Piece, matrix: Array, padded: Array) -> Copy:
        target = self._as_windows(matrix, piece)
        windows = self.inputs.windows(padded, piece).reshape(target.shape)
        if self.lies_by_tap:
            target, windows = (rearranged(view, BY_TAP) for view in (target, windows))
        return as_runs(target, windows)

    @remembered
    def _values_to_add(
        self, worker: Worker, piece: Piece, matrix: Array
    ) -> tuple[Array, list[Copy]]:
        """And any copy that must come first, to sort them by tap."""
        values = self._as_windows(matrix, piece)
        if not self.adds_by_tap:
            return values, []
        source = rearranged(values, "n h w kh kw group c -> kh kw n h w group c")
        by_tap = self.joined.like(worker, source)
        joined = by_tap.reshape(*source.shape[:5], -1)
        return rearranged(joined, "kh kw n h w c -> n h w kh kw c"), [as_runs(by_tap, source)]

    # Set-up, and the work that it declares.

    def declare(self) -> None:
        super().declare()
        conv = self.conv
        self.row_length, self.is_pointwise = conv.groups * conv.depth, conv.is_pointwise
        self.known_views: dict[Any, Any] = {}
        self.columns = (
            Columns(conv.column_values, "none") if conv.is_pointwise else self.layer.columns
        )
        self.lies_by_tap = conv.channels == conv.window.stride[1] == 1
        self.declare_pieces()
        is_narrow = conv.group_channels <= NARROW_GROUP and not self.lies_by_tap
        is_narrow &= self.has_col2im and not conv.is_pointwise
        self.adds_by_tap = is_narrow and (conv.groups > 1 or conv.window.stride[1] == 1)
        if self.adds_by_tap and (self.step.wanted.data or self.is_deconvolution):
            room = self.pieces.most_windows * self.row_length
            self.joined = self.per_worker(room, pieces=self.pieces.count)

    def declare_pieces(self) -> None:
        conv = self.conv
        ideal = max(IDEAL_ROWS, PIECE // (self.row_length + conv.filters))
        least = LEAST_SHARED_MACS // conv.weight_values
        ideal = self.thread_pool.lengthened(conv.batch * conv.pixels, ideal, least)
        self.cut(min(ideal, max(MOST_COLUMN_ELEMENTS // self.row_length, 64)), least)
        count, most_windows = self.pieces.count, self.pieces.most_windows
        self.ones = self.scratch(most_windows, kept=True)
        copied = 0 if conv.is_pointwise else most_windows * self.row_length
        self.copies = self.per_worker(copied, pieces=count)
        summed = conv.weight_values if self.step.wanted.weights else 0
        self.weight_sums = PartialSums(self, summed, count)
        shape = (conv.groups, conv.depth, conv.group_filters)
        self.sum_over_rows = SumOverRows(self, shape, most_windows if summed else 0, count)
        self.bias_sums = PartialSums(self, conv.filters, count)

    def cut(self, ideal: int, least: int) -> None:
        conv, window = self.conv, self.conv.window
        # Overlapping bands add up in any order. Two terms give one sum, but three may not, so
        # where the sum is an output, a band must be tall enough to keep its neighbours apart.
        least_rows = ceil_div(window.span[0], window.stride[0]) - 1 if self.is_deconvolution else 1
        self.pieces = Pieces(self, (conv.batch, *conv.output_size), ideal, least, least_rows)
        self.inputs = PaddedWindows(self, conv.input_shape, window, self.pieces)

    def prepare(self, t: Tensors) -> None:
        self.ones.array[...] = 1

    def forward_stages(self) -> Stages:
        return self._stages(self.layer.forward_gemms()) | bias_stage(self.step, backward=False)

    def backward_stages(self) -> Stages:
        products = self._stages(self.layer.backward_gemms(self.step.wanted))
        return bias_stage(self.step, backward=True) | products

    def _stages(self, gemms: list[Gemm]) -> Stages:
        copies = not self.conv.is_pointwise
        stages = merged(*(im2col_stages(self.layer, gemm, copies) for gemm in gemms))
        if self.adds_by_tap and "col2im" in stages:
            stages["col2im"] += Work(values=2 * self.conv.column_values)
        return stages


class MirroredIm2col(Im2col):
    """With few channels col2im takes longer than a product, and this backward does without it.

    dx is the convolution of dy with the kernel flipped. Σ x · dx equals Σ y · dy, so dw is that
    convolution's weight gradient, with x in the place of its dy. One im2col of dy serves both.
    """

    has_col2im = False

    @classmethod
    def supports(cls, step: Step) -> bool:
        assert isinstance(step.layer, Convolution)
        conv = step.layer.conv
        is_thin = conv.window.taps > 1 and conv.group_channels <= 2 * NARROW_GROUP
        trains = type(step.layer) is Convolution and step.wanted.data
        return super().supports(step) and trains and is_thin and _is_its_own_mirror(conv)

    def gradients(self, x: Array, w: Array, dy: Array, dx: Array, dw: Array, db: Array) -> None:
        inputs, dinputs = self.by_group(as_matrix(x)), self.by_group(as_matrix(dx))
        with self.thread_pool.alone("data_gemm"):
            weights = self.by_group(as_matrix(np.ascontiguousarray(flipped(w, self.conv.groups))))

        def task(worker: Worker, piece: Piece) -> None:
            columns = self.im2col(worker, dy, piece)
            if dw is not None:
                self.add_to_dw(worker, columns, inputs[:, piece.windows])
            product(columns, weights, dinputs[:, piece.windows])
            worker.lap("data_gemm")

        self.run_backward(task, dy, dw, db)
        if dw is not None:
            with self.thread_pool.alone("weight_gemm"):
                dw[...] = flipped(dw, self.conv.groups)

    def backward_stages(self) -> Stages:
        [forward], gemms = self.layer.forward_gemms(), self.layer.backward_gemms(self.step.wanted)
        stages = bias_stage(self.step, backward=True)
        stages["im2col"] = im2col_stages(self.layer, forward, copies=True)["im2col"]
        for gemm in gemms:
            done = (
                replace(forward, purpose=DATA_GRADIENT) if gemm.purpose == DATA_GRADIENT else gemm
            )
            stages |= im2col_stages(self.layer, done, copies=False)
        return stages


def _is_its_own_mirror(conv: ConvShape) -> bool:
    window = conv.window
    is_centred = all(2 * pad + 1 == span for pad, span in zip(window.pad, window.span, strict=True))
    return is_centred and window.stride == (1, 1) and conv.input_shape == conv.output_shape


class WholeBatchIm2col(Im2col):
    """Here the weights are the large operand, and in `Im2col` every thread would read them all."""

    @classmethod
    def supports(cls, step: Step) -> bool:
        assert isinstance(step.layer, Convolution)
        conv = step.layer.conv
        passes = 2 if step.wanted.weights else 1  # each thread would also sum a gradient of them
        few_windows = conv.batch * conv.pixels < passes * conv.group_filters
        return super().supports(step) and few_windows and conv.macs > 2 * LEAST_SHARED_MACS

    def declare_pieces(self) -> None:
        windows = self.conv.batch * self.conv.pixels
        self.cut(ideal=PIECE // self.row_length, least=LEAST_SHARED // self.row_length)
        self.ones = self.scratch(windows, kept=True)
        self.all_copies = self.scratch(windows, self.row_length)
        conv = self.conv
        ideal, least = 2 * PIECE // conv.filters, 2 * LEAST_SHARED // conv.filters
        self.output_pieces = Pieces(self, self.pieces.grid, ideal, least)
        unit = math.gcd(conv.filters, VECTOR) if conv.groups == 1 else conv.group_filters
        least = conv.filters * LEAST_SHARED_MACS // conv.macs
        parts = self.thread_pool.split(conv.filters // unit, MOST_FILTERS // unit, least // unit)
        self.filter_parts = [slice(part.start * unit, part.stop * unit) for part in parts]

    def convolve(self, x: Array, w: Array, bias: Array, y: Array) -> None:
        columns, weights = self._all_columns(x), self.by_group(as_matrix(w))
        outputs = as_matrix(y)

        def task(worker: Worker, filters: slice) -> None:
            if self.conv.groups == 1:
                product(columns[0], weights[0, :, filters], outputs[:, filters])
            else:
                each = self.conv.group_filters
                groups = slice(filters.start // each, filters.stop // each)
                np.matmul(columns[groups], weights[groups], out=self.by_group(outputs)[groups])
            worker.lap(self.y_stage)

        self.thread_pool.run(task, self.filter_parts)
        if bias is None and not self._epilogue:
            return
        # By rows, and not in each task: short calls that end together would queue for the lock.
        bias_row = None if bias is None else repeated(bias, y.shape[2])
        self.thread_pool.run(
            lambda worker, piece: self.add_bias_and_finish(worker, piece, bias_row, y),
            self.output_pieces.all,
        )

    def gradients(self, x: Array, w: Array, dy: Array, dx: Array, dw: Array, db: Array) -> None:
        weights, doutputs = self.by_group(as_matrix(w)), self.by_group(as_matrix(dy))
        if db is not None:
            self.multiply(self.ones.array[None], as_matrix(dy), db[None], "bias")
        if dw is not None:
            dweights = self.by_group(as_matrix(dw))
            self.multiply(self._all_columns(x).mT, doutputs, dweights, "weight_gemm")
        if dx is not None:
            self.multiply(doutputs, weights.mT, self.by_group(self._whole(dx)), self.dx_stage)
            self.inputs.start_storing()
            self.thread_pool.run(
                lambda worker, piece: self.col2im(worker, dx, piece), self.pieces.all
            )

    def matrix(self, worker: Worker, maps: Array, piece: Piece) -> Array:
        return self.by_group(self._whole(maps)[piece.windows])

    def _whole(self, maps: Array) -> Array:
        return as_matrix(maps) if self.conv.is_pointwise else self.all_copies.array

    def _all_columns(self, x: Array) -> Array:
        if not self.conv.is_pointwise:
            self.thread_pool.run(
                lambda worker, piece: self.im2col(worker, x, piece), self.pieces.all
            )
        return self.by_group(self._whole(x))


def as_matrix(array: Array) -> Array:
    """Maps as pixels × channels, or weights as (taps and channels) × filters."""
    return array.reshape(-1, array.shape[-1])
