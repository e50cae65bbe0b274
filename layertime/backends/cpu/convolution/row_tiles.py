"""The three steps of `winograd_rows.py`, for a piece that is cut into tiles of whole rows.

A transform is a small matrix times whole rows of the map, which BLAS reads and writes where they
lie. Two tiles, a "band", make one such product, so that the calls are not too small. Between the
steps, a piece lies as "lines": for each plane and each tile of a band, all its pixels × channels.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from layertime.backends.cpu.base import (
    LEAST_SHARED,
    PIECE,
    Copy,
    CpuKernel,
    Spare,
    as_runs,
    remembered,
    strided,
)
from layertime.backends.cpu.convolution.tiling import Axis
from layertime.backends.cpu.convolution.winograd import LONGEST, one_axis
from layertime.backends.cpu.gemm import product
from layertime.backends.cpu.threads import Worker
from layertime.backends.cpu.windows import Piece, Pieces
from layertime.layers.axes import rearranged
from layertime.layers.base import Array, Shape
from layertime.layers.window import ConvShape
from layertime.layers.work import WEIGHT_GRADIENT, Gemm, Work, multiplying
from layertime.support.units import ceil_div, round_up

BAND = 2  # tiles
ROUND_WINDOWS = 8  # so that a product's rows can be cut evenly


class Stretch(NamedTuple):
    """Adjacent bands in which the same rows lie on the map, and not in its padding."""

    matrix: Array  # the transform's columns for those rows
    lines: Array  # images × bands × lines × a row's values
    shape: Shape  # these three place the rows in the piece's images
    offset: int
    strides: Shape

    def rows(self, images: Array) -> Array:
        return np.ndarray(self.shape, images.dtype, images, self.offset, self.strides)


class Side(NamedTuple):
    """A worker's views of a piece's planes, on the input's or the output's side of the product."""

    stretches: list[Stretch]
    gaps: list[Array]  # in the lines, where no row of the map goes
    first_plane: Array  # rows × a padded row's values
    grouping: list[Copy]  # from the lines to the matrices, where those are a copy
    matrices: Array  # groups × planes × phases × every third window × its values


class RowTiles:
    def __init__(self, kernel: CpuKernel[Any], conv: ConvShape) -> None:
        self.conv = conv
        (taps, self.across), (height, width) = conv.window.kernel, conv.output_size
        choices = range(2, LONGEST - taps + 2)
        outputs = min(choices, key=lambda m: ceil_div(height, BAND * m) * (m + taps - 1))
        self.planes, self.band_height = outputs + taps - 1, BAND * outputs
        self.axis = Axis(taps, self.planes, self.planes, outputs, ceil_div(height, outputs))
        each = BAND * self.planes * max(conv.channels, conv.filters)
        grid = (conv.batch, ceil_div(height, self.band_height), width + self.across - 1)
        least = LEAST_SHARED // each
        ideal = kernel.thread_pool.lengthened(math.prod(grid), PIECE // each, least)
        self.pieces = Pieces(kernel, grid, ideal, least)
        self.pixels = BAND * math.prod(grid)
        room = each * (self.pixels_in(self.pieces.most_windows) // BAND + self.across)
        count = self.pieces.count
        self.v, self.m = (kernel.per_worker(room, pieces=count) for _ in range(2))
        self.joined = kernel.per_worker(room if conv.groups > 1 else 0, pieces=count)
        b, self.g, a = (matrix.astype(kernel.dtype) for matrix in one_axis(self.axis))
        self.b, self.a = _for_a_band(b, outputs), _for_a_band(a, outputs)
        self.known_views: dict[Any, Any] = {}

    def transformed_weights(self, w: Array) -> Array:
        """Groups × planes × 1 × a window's values × filters."""
        u = self.g @ w.reshape(len(w), -1)
        u = u.reshape(self.planes, 1, -1, self.conv.groups, self.conv.group_filters)
        return rearranged(u, "plane phase value group filter -> group plane phase value filter")

    def windows(self, worker: Worker, x: Array, piece: Piece) -> Array:
        """Step 1."""
        return _to_planes(self._inputs(worker, piece), x[piece.images])

    def multiply(self, worker: Worker, piece: Piece, windows: Array, u: Array) -> None:
        """Step 2."""
        product(windows, u, self._outputs(worker, piece).matrices)

    def store(self, worker: Worker, piece: Piece, bias_row: Array, y: Array) -> None:
        """Step 3."""
        side, images = self._outputs(worker, piece), y[piece.images]
        for by_group, lines in side.grouping:
            lines[...] = by_group
        if bias_row is not None:  # plane 0 adds equally to every row of a tile
            np.add(side.first_plane, bias_row, out=side.first_plane)
        for stretch in side.stretches:
            np.matmul(stretch.matrix.T, stretch.lines, out=stretch.rows(images))

    def output_planes(self, worker: Worker, dy: Array, piece: Piece) -> Array:
        """The transpose of step 3."""
        return _to_planes(self._outputs(worker, piece), dy[piece.images])

    # Views, which copy nothing.

    @remembered
    def _inputs(self, worker: Worker, piece: Piece) -> Side:
        conv = self.conv
        side = self._side(worker, piece, self.v, self.b, conv.input_shape, conv.window.pad)
        groups, planes, phases, rows, channels = side.matrices.shape
        size, plane = side.matrices.size, phases * rows * channels
        memory = self.v.take(worker, size + phases * channels)  # the last windows overhang
        steps = (planes * plane, plane, channels, phases * channels, 1)
        windows = strided(memory, (groups, planes, phases, rows, phases * channels), steps)
        return side._replace(matrices=windows, gaps=[*side.gaps, memory[size:]])

    @remembered
    def _outputs(self, worker: Worker, piece: Piece) -> Side:
        return self._side(worker, piece, self.m, self.a, self.conv.output_shape, (0, 0))

    def _side(
        self, worker: Worker, piece: Piece, spare: Spare, matrix: Array, maps: Shape, pad: Shape
    ) -> Side:
        (_, channels, height, width), (top, left), groups = maps, pad, self.conv.groups
        shape = (self.planes, self.pixels_in(piece.size) // self.across, self.across)
        by_group = spare.take(worker, groups, *shape, channels // groups)
        lines, grouping = by_group, []
        if groups > 1:
            lines = self.joined.take(worker, *shape, groups, channels // groups)
            grouping = [as_runs(by_group, rearranged(lines, "p w phase g c -> g p w phase c"))]
        lines = lines.reshape(len(matrix), -1, channels)
        by_band = lines[:, : piece.size].reshape(len(matrix), *piece.shape[:2], -1)
        bands = rearranged(by_band, "line n band x -> n band line x")
        start, stop = left * channels, (left + width) * channels
        gaps = [lines[:, piece.size :], bands[..., :start], bands[..., stop:]]

        def rows_on_the_map(band: int) -> tuple[int, int]:
            first = (piece.rows.start + band) * self.band_height - top
            return max(-first, 0), min(height - first, matrix.shape[1])

        row, stretches = width * channels * lines.itemsize, []
        for (first, last), alike in itertools.groupby(range(piece.shape[1]), rows_on_the_map):
            members = list(alike)
            part = bands[:, members[0] : members[-1] + 1, :, start:stop]
            first_row = (piece.rows.start + members[0]) * self.band_height - top + first
            strides = (height * row, self.band_height * row, row, lines.itemsize)
            rows = (*part.shape[:2], last - first, stop - start)
            stretches.append(Stretch(matrix[:, first:last], part, rows, first_row * row, strides))
        matrices = rearranged(by_group, "g p window phase c -> g p phase window c")
        return Side(stretches, [g for g in gaps if g.size], by_band[:BAND], grouping, matrices)

    def pixels_in(self, windows: int) -> int:
        """On each plane of a piece."""
        return BAND * round_up(windows, self.across * ROUND_WINDOWS)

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


def _to_planes(side: Side, images: Array) -> Array:
    for gap in side.gaps:
        gap.fill(0)
    for stretch in side.stretches:
        np.matmul(stretch.matrix, stretch.rows(images), out=stretch.lines)
    for by_group, lines in side.grouping:
        by_group[...] = lines
    return side.matrices
