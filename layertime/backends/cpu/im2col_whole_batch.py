"""im2col + GEMM for few windows and many filters, as in a net's last layers at a small batch.

There the weights are the large operand, and in `im2col.py` every thread would read all of them.
So the whole batch becomes one matrix, and the threads share out each product instead.
"""

from __future__ import annotations

import numpy as np

from layertime.backends.cpu.base import LEAST_SHARED, LEAST_SHARED_MACS, PIECE
from layertime.backends.cpu.im2col import Im2col, as_matrix
from layertime.backends.cpu.slider import Piece
from layertime.backends.cpu.team import Worker
from layertime.graph.plan import Step
from layertime.layers.base import Array
from layertime.layers.convolution import Convolution

MOST_FILTERS = 2048  # in one piece


class WholeBatchIm2col(Im2col):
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
        self.copies = self.scratch(windows, self.row_length)
        conv = self.conv
        unit = 1 if conv.groups == 1 else conv.group_filters
        least = conv.filters * LEAST_SHARED_MACS // conv.macs
        parts = self.team.split(conv.filters // unit, MOST_FILTERS // unit, least // unit)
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

        self.team.run(task, self.filter_parts)

    def gradients(self, x: Array, w: Array, dy: Array, dx: Array, dw: Array, db: Array) -> None:
        weights, doutputs = self.by_group(as_matrix(w)), self.by_group(as_matrix(dy))
        if db is not None:
            self.multiply(self.ones.array[None], as_matrix(dy), db[None], "bias")
        if dw is not None:
            dweights = self.by_group(as_matrix(dw))
            self.multiply(self._all_columns(x).mT, doutputs, dweights, "weight_gemm")
        if dx is not None:
            self.multiply(doutputs, weights.mT, self.by_group(self._whole(dx)), self.dx_stage)
            self.slider.start_storing()
            self.team.run(lambda worker, piece: self.col2im(worker, dx, piece), self.pieces.all)

    def matrix(self, worker: Worker, maps: Array, piece: Piece) -> Array:
        return self._whole(maps)[piece.windows]

    def _whole(self, maps: Array) -> Array:
        return as_matrix(maps) if self.conv.is_pointwise else self.copies.array

    def _all_columns(self, x: Array) -> Array:
        if not self.conv.is_pointwise:
            self.team.run(lambda worker, piece: self.im2col(worker, x, piece), self.pieces.all)
        return self.by_group(self._whole(x))
