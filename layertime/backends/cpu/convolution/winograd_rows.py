"""Winograd's method down the rows only, for convolutions with few channels.

Read examples/engines/4_winograd.py first.

With few channels a GEMM does little for each value that it is given, so the copies decide the time.
This method makes fewer than im2col or the transform in both directions. For a 3×3 kernel:

1. B mixes the rows of each tile, as in `winograd.py`, and leaves the columns alone.
2. On each of the planes that result, the kernel has one row. Channels-last, such a window is a run
   of adjacent values, and every third window starts where the one before ends. So those windows
   are a matrix just as they lie, and three GEMMs, one for each "phase", need no im2col.
3. A mixes the planes into rows of the output.

All the rows of a piece are laid end to end. The windows that straddle two rows are computed too,
and thrown away. `row_tiles.py` has the steps.
"""

from __future__ import annotations

import math
from dataclasses import replace

from layertime.backends.cpu.base import PartialSums, repeated
from layertime.backends.cpu.convolution.base import ConvolutionKernel, flipped, taps_first
from layertime.backends.cpu.convolution.row_tiles import RowTiles
from layertime.backends.cpu.gemm import SumOverRows
from layertime.backends.cpu.threads import Worker
from layertime.backends.cpu.windows import Piece
from layertime.backends.kernel import Stages
from layertime.backends.stages import bias_stage, merged
from layertime.graph.plan import Step
from layertime.layers.axes import rearranged
from layertime.layers.base import Array, Tensors
from layertime.layers.convolution import Convolution
from layertime.layers.window import ConvShape
from layertime.layers.work import DATA_GRADIENT, FORWARD, WEIGHT_GRADIENT

MOST_CHANNELS = 32  # in a group; beyond, the fewer products of a transform in both directions win
MOST_TAPS = 5  # down the rows
SHORTEST_ROW = 256  # values; a transform of shorter ones is mostly the cost of its call


class NarrowWinograd(ConvolutionKernel):
    traits = ("gemms_by_plane",)
    finishes_pieces = True

    @classmethod
    def supports(cls, step: Step) -> bool:
        layer = step.layer
        if type(layer) is not Convolution or not super().supports(step) or layer.conv.is_depthwise:
            return False
        conv, window = layer.conv, layer.conv.window
        pads = zip(window.kernel, window.pad, window.pad_after, strict=True)
        return (
            window.stride == window.dilation == (1, 1)
            and 2 <= window.kernel[0] <= MOST_TAPS
            and all(max(before, after) < taps for taps, before, after in pads)
            and max(conv.group_channels, conv.group_filters) <= MOST_CHANNELS
            and conv.size[1] * max(conv.channels, conv.filters) >= SHORTEST_ROW
        )

    def convolve(self, x: Array, w: Array, bias: Array, y: Array) -> None:
        tiles = self.tiles
        bias_row = None if bias is None else repeated(bias, tiles.pieces.grid[2])
        if not self.step.has_fixed_weights:
            with self.thread_pool.alone("weight_transform"):
                self.u = tiles.transformed_weights(w)

        def task(worker: Worker, piece: Piece) -> None:
            windows = tiles.windows(worker, x, piece)
            worker.lap("input_transform")
            tiles.multiply(worker, piece, windows, self.u)
            worker.lap("gemm")
            tiles.store(worker, piece, bias_row, y)
            worker.lap("output_transform")
            height = tiles.band_height
            rows = slice(piece.rows.start * height, piece.rows.stop * height)
            self.finish(worker, piece.images, rows)

        self.thread_pool.run(task, tiles.pieces.all)

    def gradients(self, x: Array, w: Array, dy: Array, dx: Array, dw: Array, db: Array) -> None:
        """dx is the convolution of dy with the kernel flipped.

        Σ x · dx equals Σ y · dy, so dw is also that convolution's weight gradient, with x in the
        place of its dy. One transform of dy then serves both.
        """
        tiles = self.flipped_tiles
        if dx is not None:
            with self.thread_pool.alone("weight_transform"):
                u = tiles.transformed_weights(flipped(w, self.conv.groups))

        def task(worker: Worker, piece: Piece) -> None:
            windows = tiles.windows(worker, dy, piece)
            worker.lap("output_transform")
            if dw is not None:
                planes = tiles.output_planes(worker, x, piece)
                worker.lap("input_transform")
                term = self.du.term(worker).reshape(self.du_shape)
                self.sum_over_rows(worker, windows, planes, term)
                self.du.add(worker)
                worker.lap("weight_gemm")
            if dx is not None:
                tiles.multiply(worker, piece, windows, u)
                worker.lap("data_gemm")
                tiles.store(worker, piece, None, dx)
                worker.lap("input_transform")

        if db is not None:
            self.multiply(self.ones.array[None], dy.reshape(-1, len(db)), db[None], "bias")
        self.du.start()
        if dx is not None or dw is not None:
            self.thread_pool.run(task, tiles.pieces.all)
        if dw is not None:
            with self.thread_pool.alone("weight_transform"):
                self._finish_dw(dw)

    def _finish_dw(self, dw: Array) -> None:
        du = self.du.finish().reshape(self.du_shape).sum(2)  # over the phases
        du = rearranged(du, "group plane value channel -> plane value group channel")
        taps = self.flipped_tiles.g.T @ du.reshape(len(du), -1)
        dw[...] = flipped(taps.reshape(*dw.shape[:2], -1, self.conv.channels), self.conv.groups)

    def load_weights(self, t: Tensors) -> None:
        if self.step.has_fixed_weights:
            self.u = self.tiles.transformed_weights(taps_first(t.w))

    # Set-up, and the work that it declares.

    def declare(self) -> None:
        super().declare()
        conv = self.conv
        self.tiles = RowTiles(self, conv)
        self.details["tiles"] = (
            f"F({self.tiles.axis.outputs}, {self.tiles.axis.taps}) down the rows"
        )
        self.ones = self.scratch(
            conv.batch * conv.pixels if self.step.wanted.bias else 0, kept=True
        )
        if self.step.runs_backward:
            self.flipped_tiles = tiles = RowTiles(self, _reversed(conv))
            values = tiles.across * conv.group_filters
            self.du_shape = (conv.groups, tiles.planes, tiles.across, values, conv.group_channels)
            self.du = PartialSums(self, math.prod(self.du_shape), tiles.pieces.count)
            rows = tiles.pixels_in(tiles.pieces.most_windows) // tiles.across
            self.sum_over_rows = SumOverRows(self, self.du_shape, rows, tiles.pieces.count)

    def prepare(self, t: Tensors) -> None:
        self.ones.array[...] = 1

    def forward_stages(self) -> Stages:
        tiles = self.tiles
        stages = {
            "input_transform": tiles.input_work(),
            "gemm": tiles.product_work(FORWARD),
            "output_transform": tiles.output_work(),
        }
        if self.step.has_fixed_weights:
            return stages
        return {"weight_transform": tiles.weight_work()} | stages

    def backward_stages(self) -> Stages:
        tiles, wanted = self.flipped_tiles, self.step.wanted
        parts = [bias_stage(self.step, backward=True)]
        if wanted.weights or wanted.data:
            parts.append({"output_transform": tiles.input_work()})
        each = {"input_transform": tiles.output_work(), "weight_transform": tiles.weight_work()}
        if wanted.weights:
            parts += [{"weight_gemm": tiles.product_work(WEIGHT_GRADIENT)}, each]
        if wanted.data:
            parts += [{"data_gemm": tiles.product_work(DATA_GRADIENT)}, each]
        return merged(*parts)


def _reversed(conv: ConvShape) -> ConvShape:
    """The convolution that takes dy to dx."""
    window = conv.window
    pad, pad_end = (
        tuple(taps - 1 - pad for taps, pad in zip(window.kernel, pads, strict=True))
        for pads in (window.pad, window.pad_after)
    )
    window = replace(window, pad=pad, pad_end=pad_end)
    return ConvShape(conv.batch, conv.filters, conv.output_size, conv.channels, conv.groups, window)
