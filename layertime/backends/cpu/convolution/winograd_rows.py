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
and thrown away. `RowTiles` has the steps.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from layertime.backends.cpu.base import (
    LEAST_SHARED,
    PIECE,
    CpuKernel,
    PartialSums,
    Spare,
    copy_runs,
)
from layertime.backends.cpu.convolution.base import ConvolutionKernel, taps_first
from layertime.backends.cpu.convolution.tiling import Axis
from layertime.backends.cpu.convolution.winograd import LONGEST, one_axis
from layertime.backends.cpu.threads import Worker
from layertime.backends.cpu.windows import Piece, Pieces
from layertime.backends.kernel import Stages
from layertime.backends.stages import bias_stage, merged
from layertime.graph.plan import Step
from layertime.layers.axes import rearranged
from layertime.layers.base import Array, Shape, Tensors
from layertime.layers.convolution import Convolution
from layertime.layers.window import ConvShape
from layertime.layers.work import DATA_GRADIENT, FORWARD, WEIGHT_GRADIENT, Gemm, Work, multiplying
from layertime.support.units import ceil_div, round_up

BAND = 2  # tiles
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
        if not self.step.has_fixed_weights:
            with self.thread_pool.alone("weight_transform"):
                self.u = tiles.transformed_weights(w)

        def task(worker: Worker, piece: Piece) -> None:
            windows = tiles.windows(worker, x, piece)
            worker.lap("input_transform")
            np.matmul(windows, self.u, out=tiles.products(worker, piece))
            worker.lap("gemm")
            tiles.store(worker, piece, bias, y)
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
                u = tiles.transformed_weights(self._flipped(w))

        def task(worker: Worker, piece: Piece) -> None:
            windows = tiles.windows(worker, dy, piece)
            worker.lap("output_transform")
            if dw is not None:
                planes = tiles.output_planes(worker, x, piece)
                worker.lap("input_transform")
                np.matmul(windows.mT, planes, out=self.du.term(worker).reshape(self.du_shape))
                self.du.add(worker)
                worker.lap("weight_gemm")
            if dx is not None:
                np.matmul(windows, u, out=tiles.products(worker, piece))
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
        flipped = self.flipped_tiles.g.T @ du.reshape(len(du), -1)
        dw[...] = self._flipped(flipped.reshape(*dw.shape[:2], -1, self.conv.channels))

    def _flipped(self, w: Array) -> Array:
        """Rotated by half a turn, and with each group's channels and filters exchanged."""
        rows, columns, channels, _ = w.shape
        split = w[::-1, ::-1].reshape(rows, columns, channels, self.conv.groups, -1)
        exchanged = rearranged(split, "i j channel group filter -> i j filter group channel")
        return exchanged.reshape(rows, columns, -1, self.conv.groups * channels)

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


class Stretch(NamedTuple):
    """Adjacent bands in which the same rows lie on the map, and not in its padding."""

    bands: slice  # of a piece
    rows: slice  # of a band
    first_row: int  # of the map


class RowTiles:
    """The three steps, for one piece of a convolution that is cut into tiles of whole rows.

    A transform is a small matrix times whole rows of the map, which BLAS reads and writes where
    they lie. Two tiles, a "band", make one such product, so that the calls are not too small.
    Between the steps, a piece lies as "lines": for each plane and each tile of a band, all its
    pixels × channels.
    """

    def __init__(self, kernel: CpuKernel[Any], conv: ConvShape) -> None:
        self.conv = conv
        (taps, self.across), (height, width) = conv.window.kernel, conv.output_size
        choices = range(2, LONGEST - taps + 2)
        outputs = min(choices, key=lambda m: ceil_div(height, BAND * m) * (m + taps - 1))
        self.planes, self.band_height = outputs + taps - 1, BAND * outputs
        self.axis = Axis(taps, self.planes, self.planes, outputs, ceil_div(height, outputs))
        each = BAND * self.planes * max(conv.channels, conv.filters)
        grid = (conv.batch, ceil_div(height, self.band_height), width + self.across - 1)
        self.pieces = Pieces(kernel, grid, 2 * PIECE // each, LEAST_SHARED // each)
        self.pixels = BAND * math.prod(grid)
        room, count = each * (self.pieces.most_windows + 2 * self.across), self.pieces.count
        self.v, self.m = (kernel.per_worker(room, pieces=count) for _ in range(2))
        self.joined = kernel.per_worker(room if conv.groups > 1 else 0, pieces=count)
        b, self.g, a = (matrix.astype(kernel.dtype) for matrix in one_axis(self.axis))
        self.b, self.a = _for_a_band(b, outputs), _for_a_band(a, outputs)

    def transformed_weights(self, w: Array) -> Array:
        """Groups × planes × 1 × a window's values × filters."""
        u = self.g @ w.reshape(len(w), -1)
        u = u.reshape(self.planes, 1, -1, self.conv.groups, self.conv.group_filters)
        return rearranged(u, "plane phase value group filter -> group plane phase value filter")

    def windows(self, worker: Worker, x: Array, piece: Piece) -> Array:
        """Step 1. Gives groups × planes × phases × every third window × its values."""
        v = self._to_planes(worker, self.b, x, self.conv.window.pad, piece, self.v)
        groups, planes, pixels, channels = v.shape
        memory = self.v.take(worker, v.size + self.across * channels)
        memory[v.size :] = 0  # the last windows overhang
        group, plane, pixel, value = v.strides
        shape = (groups, planes, self.across, pixels // self.across, self.across * channels)
        strides = (group, plane, pixel, self.across * pixel, value)
        return np.ndarray(shape, v.dtype, memory, strides=strides)

    def products(self, worker: Worker, piece: Piece) -> Array:
        """Where step 2 writes: groups × planes × phases × every third window × filters."""
        return self._by_phase(self._by_group(self.m, worker, piece, self.conv.filters))

    def store(self, worker: Worker, piece: Piece, bias: Array, y: Array) -> None:
        """Step 3."""
        m = self._by_group(self.m, worker, piece, self.conv.filters)
        lines = self._lines(self.m, worker, piece, self.conv.filters)
        if self.conv.groups > 1:
            copy_runs(_groups_first(lines, len(m)), m)
        if bias is not None:  # plane 0 adds equally to every row of a tile
            lines[0] += bias
        bands = self._as_bands(lines, piece)[..., : y[0, 0].size]
        for stretch, rows in self._rows_of(y, piece, self.band_height, top=0):
            np.matmul(self.a.T[stretch.rows], bands[:, stretch.bands], out=rows)

    def output_planes(self, worker: Worker, dy: Array, piece: Piece) -> Array:
        """The transpose of step 3, in the shape of `products`."""
        return self._by_phase(self._to_planes(worker, self.a, dy, (0, 0), piece, self.m))

    def _to_planes(
        self, worker: Worker, matrix: Array, maps: Array, pad: Shape, piece: Piece, spare: Spare
    ) -> Array:
        """Gives groups × planes × pixels × channels."""
        (top, left), (_, _, width, channels) = pad, maps.shape
        lines = self._lines(spare, worker, piece, channels)
        lines.reshape(len(matrix), -1, channels)[:, piece.size :] = 0
        bands = self._as_bands(lines, piece)
        inside = slice(left * channels, (left + width) * channels)
        bands[..., : inside.start] = bands[..., inside.stop :] = 0
        for stretch, rows in self._rows_of(maps, piece, matrix.shape[1], top):
            np.matmul(matrix[:, stretch.rows], rows, out=bands[:, stretch.bands, :, inside])
        planes = self._by_group(spare, worker, piece, channels)
        if self.conv.groups > 1:
            copy_runs(planes, _groups_first(lines, len(planes)))
        return planes

    def _rows_of(
        self, maps: Array, piece: Piece, span: int, top: int
    ) -> Iterator[tuple[Stretch, Array]]:
        """Each stretch, and its part of the maps as images × bands × rows × a row's values."""
        part = maps[piece.images]
        (images, height, width, channels), (image, row, _, value) = part.shape, part.strides
        bands = range(piece.rows.start, piece.rows.stop)
        for stretch in _stretches(bands, self.band_height, span, top, height):
            count, rows = (each.stop - each.start for each in (stretch.bands, stretch.rows))
            shape = (images, count, rows, width * channels)
            strides = (image, self.band_height * row, row, value)
            yield stretch, np.ndarray(shape, part.dtype, part, stretch.first_row * row, strides)

    def _lines(self, spare: Spare, worker: Worker, piece: Piece, channels: int) -> Array:
        """Planes × pixels × channels. With one group, that is `_by_group` already."""
        spare = self.joined if self.conv.groups > 1 else spare
        return spare.take(worker, self.planes, self._pixels_in(piece), channels)

    def _by_group(self, spare: Spare, worker: Worker, piece: Piece, channels: int) -> Array:
        groups = self.conv.groups
        return spare.take(worker, groups, self.planes, self._pixels_in(piece), channels // groups)

    def _pixels_in(self, piece: Piece) -> int:
        return BAND * round_up(piece.size, self.across)

    def _as_bands(self, lines: Array, piece: Piece) -> Array:
        images, bands, _ = piece.shape
        used = lines.reshape(self.planes * BAND, -1, lines.shape[2])[:, : piece.size]
        return rearranged(
            used.reshape(len(used), images, bands, -1), "line n band x -> n band line x"
        )

    def _by_phase(self, planes: Array) -> Array:
        split = planes.reshape(*planes.shape[:2], -1, self.across, planes.shape[3])
        return rearranged(split, "group plane window phase c -> group plane phase window c")

    # The work of each step, for the whole batch.

    def input_work(self) -> Work:
        v = self.planes * self.pixels * self.conv.channels
        return Work(2 * self.b.shape[1] * v, self.conv.input_values + v)

    def output_work(self) -> Work:
        m = self.planes * self.pixels * self.conv.filters
        return Work(2 * self.band_height * m, self.conv.output_values + m)

    def weight_work(self) -> Work:
        u = self.planes * self.conv.weight_values // self.axis.taps
        return Work(2 * self.axis.taps * u, self.conv.weight_values + u)

    def product_work(self, purpose: str) -> Work:
        conv = self.conv
        filters, pixels, depth = conv.group_filters, self.pixels, self.across * conv.group_channels
        sizes = (filters, depth, pixels) if purpose == WEIGHT_GRADIENT else (filters, pixels, depth)
        values = pixels * (conv.channels + conv.filters) + depth * conv.filters
        gemm = Gemm(purpose, *sizes, count=self.planes * conv.groups)
        return multiplying([gemm], self.planes * values)


def _for_a_band(matrix: Array, step: int) -> Array:
    """A tile's matrix for each tile of a band, each `step` rows of the map below the last."""
    planes, rows = matrix.shape
    banded = np.zeros((planes, BAND, rows + (BAND - 1) * step), matrix.dtype)
    for tile in range(BAND):
        banded[:, tile, tile * step : tile * step + rows] = matrix
    return banded.reshape(planes * BAND, -1)


def _groups_first(lines: Array, groups: int) -> Array:
    split = lines.reshape(*lines.shape[:2], groups, -1)
    return rearranged(split, "plane pixel group c -> group plane pixel c")


@lru_cache(maxsize=4096)
def _stretches(bands: range, step: int, span: int, top: int, height: int) -> list[Stretch]:
    def rows_on_the_map(band: int) -> tuple[int, int]:
        start = band * step - top
        return max(-start, 0), min(height - start, span)

    stretches = []
    for (first, stop), alike in itertools.groupby(bands, rows_on_the_map):
        members = list(alike)
        in_the_piece = slice(members[0] - bands.start, members[-1] + 1 - bands.start)
        stretches.append(Stretch(in_the_piece, slice(first, stop), members[0] * step - top + first))
    return stretches


def _reversed(conv: ConvShape) -> ConvShape:
    """The convolution that takes dy to dx."""
    window = conv.window
    pad, pad_end = (
        tuple(taps - 1 - pad for taps, pad in zip(window.kernel, pads, strict=True))
        for pads in (window.pad, window.pad_after)
    )
    window = replace(window, pad=pad, pad_end=pad_end)
    return ConvShape(conv.batch, conv.filters, conv.output_size, conv.channels, conv.groups, window)
