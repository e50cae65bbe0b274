"""The three steps of `narrow.py`, for one piece of one convolution.

Between the steps, a piece lies as "lines": planes × groups × all its pixels × channels.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from layertime.backends.cpu.base import LEAST_SHARED, PIECE, CpuKernel, copy_runs, take
from layertime.backends.cpu.slider import Piece, Pieces
from layertime.backends.cpu.team import Worker
from layertime.backends.cpu.tiling import Axis
from layertime.backends.cpu.winograd import LONGEST, one_axis
from layertime.backends.kernel import Buffer
from layertime.layers.axes import rearranged
from layertime.layers.base import Array, Shape
from layertime.layers.convolution import ConvShape
from layertime.layers.work import WEIGHT_GRADIENT, Gemm, Work, multiplying
from layertime.units import ceil_div, round_up


class RowTiles:
    """A convolution cut into tiles of whole rows."""

    def __init__(self, kernel: CpuKernel[Any], conv: ConvShape) -> None:
        self.conv = conv
        (taps, self.across), (height, width) = conv.window.kernel, conv.output_size
        choices = range(2, LONGEST - taps + 2)
        outputs = min(choices, key=lambda m: ceil_div(height, m) * (m + taps - 1))
        self.planes = outputs + taps - 1
        self.axis = Axis(taps, self.planes, self.planes, outputs, ceil_div(height, outputs))
        each = self.planes * max(conv.channels, conv.filters)
        grid = (conv.batch, self.axis.tiles, width + self.across - 1)
        self.pieces = Pieces(kernel, grid, 2 * PIECE // each, LEAST_SHARED // each)
        self.pixels = math.prod(grid)
        room = each * (self.pieces.most_windows + 2 * self.across)
        self.rows, self.v, self.m = (
            kernel.per_worker(room, pieces=self.pieces.count) for _ in range(3)
        )
        self.b, self.g, self.a = (matrix.astype(kernel.dtype) for matrix in one_axis(self.axis))

    def transformed_weights(self, w: Array) -> Array:
        """Planes × groups × 1 × a window's values × filters."""
        u = self.g @ w.reshape(len(w), -1)
        u = u.reshape(self.planes, 1, -1, self.conv.groups, self.conv.group_filters)
        return rearranged(u, "plane phase value group filter -> plane group phase value filter")

    def windows(self, worker: Worker, x: Array, piece: Piece) -> Array:
        """Step 1. Gives planes × groups × phases × every third window × its values."""
        v = self._to_planes(worker, self.b, x, self.conv.window.pad, piece, self.v)
        plane, group, pixel, value = v.strides
        count, channels = ceil_div(piece.size, self.across), self.conv.group_channels
        shape = (self.planes, self.conv.groups, self.across, count, self.across * channels)
        strides = (plane, group, pixel, self.across * pixel, value)
        return np.ndarray(shape, v.dtype, v, strides=strides)

    def products(self, worker: Worker, piece: Piece) -> Array:
        """Where step 2 writes: planes × groups × phases × every third window × filters."""
        return self._by_phase(self._lines(self.m, worker, piece, self.conv.group_filters), piece)

    def store(self, worker: Worker, piece: Piece, bias: Array, y: Array) -> None:
        """Step 3."""
        groups, filters = self.conv.groups, self.conv.group_filters
        m = self._lines(self.m, worker, piece, filters)
        if bias is not None:  # plane 0 adds equally to every row of a tile
            m[0] += bias.reshape(groups, 1, filters)
        rows = self._lines(self.rows, worker, piece, filters)[: self.axis.outputs]
        np.matmul(self.a.T, m.reshape(len(m), -1), out=rows.reshape(len(rows), -1))
        for offset, source in enumerate(self._as_maps(rows, piece)):
            _, target = self._rows_at(y, piece, offset)
            _, tiles, width, _, _ = target.shape
            copy_runs(target, source[:, :tiles, :width])

    def output_planes(self, worker: Worker, dy: Array, piece: Piece) -> Array:
        """The transpose of step 3, in the shape of `products`."""
        return self._by_phase(self._to_planes(worker, self.a, dy, (0, 0), piece, self.m), piece)

    def _to_planes(
        self, worker: Worker, matrix: Array, maps: Array, pad: Shape, piece: Piece, buffer: Buffer
    ) -> Array:
        channels, (top, left) = maps.shape[3] // self.conv.groups, pad
        rows = self._lines(self.rows, worker, piece, channels)[: matrix.shape[1]]
        rows[:, :, piece.size :] = 0
        tiles, columns = self._as_maps(rows, piece), slice(left, left + maps.shape[2])
        tiles[:, :, :, : columns.start] = tiles[:, :, :, columns.stop :] = 0
        for offset, target in enumerate(tiles):
            first, source = self._rows_at(maps, piece, offset - top)
            last = first + source.shape[1]
            copy_runs(target[:, first:last, columns], source)
            if first > 0:
                target[:, :first] = 0
            if last < piece.shape[1]:
                target[:, last:] = 0
        planes = self._lines(buffer, worker, piece, channels)
        np.matmul(matrix, rows.reshape(len(rows), -1), out=planes.reshape(len(planes), -1))
        return planes

    def _rows_at(self, maps: Array, piece: Piece, offset: int) -> tuple[int, Array]:
        """The first tile that has a row of the map at this offset, and those rows of all tiles."""
        step, groups = self.axis.outputs, self.conv.groups
        start, stop = piece.rows.start * step + offset, piece.rows.stop * step + offset
        first = max(ceil_div(-start, step), 0)
        rows = maps[piece.images, start + first * step : max(stop, 0) : step]
        n, tiles, w, c = rows.shape
        return first, rows.reshape(n, tiles, w, groups, c // groups)

    def _lines(self, buffer: Buffer, worker: Worker, piece: Piece, channels: int) -> Array:
        pixels = round_up(piece.size, self.across) + self.across - 1  # the last windows overhang
        return take(buffer, worker, self.planes, self.conv.groups, pixels, channels)

    def _as_maps(self, lines: Array, piece: Piece) -> Array:
        rows, groups, _, channels = lines.shape
        maps = lines[:, :, : piece.size].reshape(rows, groups, *piece.shape, channels)
        return rearranged(maps, "row group n tile w c -> row n tile w group c")

    def _by_phase(self, lines: Array, piece: Piece) -> Array:
        planes, groups, _, channels = lines.shape
        whole = lines[:, :, : round_up(piece.size, self.across)]
        split = whole.reshape(planes, groups, -1, self.across, channels)
        return rearranged(split, "plane group window phase c -> plane group phase window c")

    # The work of each step, for the whole batch.

    def input_work(self) -> Work:
        v = self.planes * self.pixels * self.conv.channels
        return Work(2 * self.planes * v, self.conv.input_values + v)

    def output_work(self) -> Work:
        m = self.planes * self.pixels * self.conv.filters
        return Work(2 * self.axis.outputs * m, self.conv.output_values + m)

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
