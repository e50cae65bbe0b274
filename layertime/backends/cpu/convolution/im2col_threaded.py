"""Convolution as im2col + GEMM, on threads. Read the plain form first: `layers/im2col.py`.

Here maps lie channels-last, so a window is a row of the matrix, and the products are transposed.

    WholeBatchIm2col  Runs if the windows are few beside the filters, as in a net's last layers at
                      a small batch. The batch is one matrix, and the threads share each product.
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

import numpy as np

from layertime.backends.cpu.base import (
    LEAST_SHARED,
    LEAST_SHARED_MACS,
    PIECE,
    PartialSums,
    copy_runs,
    repeated,
)
from layertime.backends.cpu.convolution.base import ConvolutionKernel, add_bias
from layertime.backends.cpu.threads import Worker
from layertime.backends.cpu.windows import PaddedWindows, Piece, Pieces
from layertime.backends.kernel import Stages
from layertime.backends.stages import bias_stage, im2col_stages, merged
from layertime.graph.plan import Step
from layertime.layers.axes import rearranged
from layertime.layers.base import Array, Tensors
from layertime.layers.convolution import Convolution
from layertime.layers.work import Columns, Gemm, Work
from layertime.support.units import ceil_div

IDEAL_ROWS = 1024  # of a piece's matrix: BLAS repacks the weights for every piece
MOST_COLUMN_ELEMENTS = 2**22
MOST_FILTERS = 2048  # in one piece of a whole batch's product
NARROW_GROUP = 32  # channels
BY_TAP = "n h w kh kw group c -> kh kw group c n h w"


class Im2col(ConvolutionKernel):
    traits = ("regroups_gemms",)
    finishes_pieces = True

    def convolve(self, x: Array, w: Array, bias: Array, y: Array) -> None:
        weights, outputs = self.by_group(as_matrix(w)), as_matrix(y)
        bias_row = None if bias is None else repeated(bias, y.shape[2])

        def task(worker: Worker, piece: Piece) -> None:
            columns = self.im2col(worker, x, piece)
            np.matmul(columns, weights, out=self.by_group(outputs[piece.windows]))
            worker.lap(self.y_stage)
            if bias is not None:
                add_bias(worker, outputs[piece.windows], bias_row)
            self.finish(worker, piece.images, piece.rows)

        self.thread_pool.run(task, self.pieces.all)

    def gradients(self, x: Array, w: Array, dy: Array, dx: Array, dw: Array, db: Array) -> None:
        weights, dy = self.by_group(as_matrix(w)), as_matrix(dy)

        def task(worker: Worker, piece: Piece) -> None:
            doutputs = self.by_group(dy[piece.windows])
            if db is not None:
                ones = self.ones.array[: piece.size]
                np.matmul(ones, dy[piece.windows], out=self.bias_sums.term(worker))
                self.bias_sums.add(worker)
                worker.lap("bias")
            if dw is not None:
                term = self.weight_sums.term(worker).reshape(self.conv.depth, self.conv.filters)
                np.matmul(self.im2col(worker, x, piece).mT, doutputs, out=self.by_group(term))
                self.weight_sums.add(worker)
                worker.lap("weight_gemm")
            if dx is not None:
                np.matmul(doutputs, weights.mT, out=self.by_group(self.matrix(worker, dx, piece)))
                worker.lap(self.dx_stage)
                self.col2im(worker, dx, piece)

        self.inputs.start_storing()
        self.weight_sums.start()
        self.bias_sums.start()
        self.thread_pool.run(task, self.pieces.all)
        if dw is not None:
            self.weight_sums.finish(dw.reshape(-1), "weight_gemm")
        if db is not None:
            self.bias_sums.finish(db, "bias")

    def im2col(self, worker: Worker, x: Array, piece: Piece) -> Array:
        matrix = self.matrix(worker, x, piece)
        if not self.conv.is_pointwise:
            target = self._as_windows(matrix, piece)
            windows = self.inputs.windows(self.inputs.load(worker, x, piece), piece)
            windows = windows.reshape(target.shape)  # the channels, split into groups
            if self.lies_by_tap:
                target, windows = (rearranged(view, BY_TAP) for view in (target, windows))
            copy_runs(target, windows)
            worker.lap("im2col")
        return self.by_group(matrix)

    def col2im(self, worker: Worker, dx: Array, piece: Piece) -> None:
        if not self.conv.is_pointwise:
            canvas = self.inputs.canvas(worker, dx, piece)
            values = self._as_windows(self.matrix(worker, dx, piece), piece)
            if self.adds_by_tap:
                values = self._by_tap(worker, values)
            self.inputs.add_windows(canvas, values, piece)
            self.inputs.store(canvas, dx, piece)
            worker.lap("col2im")

    def matrix(self, worker: Worker, maps: Array, piece: Piece) -> Array:
        """Where a piece's windows lie as rows. For a 1×1 kernel, that is the map itself."""
        if self.conv.is_pointwise:
            return as_matrix(maps)[piece.windows]
        if self.lies_by_tap:
            return self.copies.take(worker, self.row_length, piece.size).T
        return self.copies.take(worker, piece.size, self.row_length)

    def by_group(self, matrix: Array) -> Array:
        """A matrix as a stack of one for each group, which all lie side by side in it."""
        split = matrix.reshape(len(matrix), self.conv.groups, -1)
        return rearranged(split, "row group column -> group row column")

    def _as_windows(self, matrix: Array, piece: Piece) -> Array:
        conv = self.conv
        split = matrix.reshape(*piece.shape, conv.groups, *conv.window.kernel, conv.group_channels)
        return rearranged(split, "n h w group kh kw channel -> n h w kh kw group channel")

    def _by_tap(self, worker: Worker, values: Array) -> Array:
        n, h, w, kh, kw, groups, channels = values.shape
        by_tap = self.joined.take(worker, kh, kw, n, h, w, groups, channels)
        copy_runs(by_tap, rearranged(values, "n h w kh kw group c -> kh kw n h w group c"))
        joined = by_tap.reshape(kh, kw, n, h, w, groups * channels)
        return rearranged(joined, "kh kw n h w c -> n h w kh kw c")

    # Set-up, and the work that it declares.

    def declare(self) -> None:
        super().declare()
        conv = self.conv
        self.row_length = conv.groups * conv.depth
        self.columns = (
            Columns(conv.column_values, "none") if conv.is_pointwise else self.layer.columns
        )
        self.lies_by_tap = conv.channels == conv.window.stride[1] == 1
        self.declare_pieces()
        is_narrow = conv.group_channels <= NARROW_GROUP and not self.lies_by_tap
        is_narrow &= not conv.is_pointwise
        self.adds_by_tap = is_narrow and (conv.groups > 1 or conv.window.stride[1] == 1)
        if self.adds_by_tap and (self.step.wanted.data or self.is_deconvolution):
            room = self.pieces.most_windows * self.row_length
            self.joined = self.per_worker(room, pieces=self.pieces.count)

    def declare_pieces(self) -> None:
        conv = self.conv
        ideal = max(IDEAL_ROWS, PIECE // (self.row_length + conv.filters))
        ideal = min(ideal, max(MOST_COLUMN_ELEMENTS // self.row_length, 64))
        self.cut(ideal, least=LEAST_SHARED_MACS // conv.weight_values)
        count, most_windows = self.pieces.count, self.pieces.most_windows
        self.ones = self.scratch(most_windows, kept=True)
        copied = 0 if conv.is_pointwise else most_windows * self.row_length
        self.copies = self.per_worker(copied, pieces=count)
        summed = conv.weight_values if self.step.wanted.weights else 0
        self.weight_sums = PartialSums(self, summed, count)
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
        unit = 1 if conv.groups == 1 else conv.group_filters
        least = conv.filters * LEAST_SHARED_MACS // conv.macs
        parts = self.thread_pool.split(conv.filters // unit, MOST_FILTERS // unit, least // unit)
        self.filter_parts = [slice(part.start * unit, part.stop * unit) for part in parts]

    def convolve(self, x: Array, w: Array, bias: Array, y: Array) -> None:
        columns, weights = self._all_columns(x), self.by_group(as_matrix(w))
        outputs = as_matrix(y)

        def task(worker: Worker, filters: slice) -> None:
            out = outputs[:, filters]
            if self.conv.groups == 1:
                np.matmul(columns[0], weights[0, :, filters], out=out)
            else:
                each = self.conv.group_filters
                groups = slice(filters.start // each, filters.stop // each)
                np.matmul(columns[groups], weights[groups], out=self.by_group(outputs)[groups])
            worker.lap(self.y_stage)
            if bias is not None:
                out += bias[filters]
                worker.lap("bias")
            self.finish_filters(worker, filters)

        self.thread_pool.run(task, self.filter_parts)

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
        return self._whole(maps)[piece.windows]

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
