"""The three steps of `narrow.py`, for one piece of one convolution.

A transform is a small matrix times whole rows of the map, which BLAS reads and writes where they
lie. Two tiles, a "band", make one such product, so that the calls are not too small. Between the
steps, a piece lies as "lines": for each plane and each tile of a band, all its pixels × channels.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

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

BAND = 2  # tiles


class Stretch(NamedTuple):
    """Adjacent bands in which the same rows lie on the map, and not in its padding."""

    bands: slice  # of a piece
    rows: slice  # of a band
    first_row: int  # of the map


class RowTiles:
    """A convolution cut into tiles of whole rows."""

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
        memory = take(self.v, worker, v.size + self.across * channels)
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
        self, worker: Worker, matrix: Array, maps: Array, pad: Shape, piece: Piece, buffer: Buffer
    ) -> Array:
        """Gives groups × planes × pixels × channels."""
        (top, left), (_, _, width, channels) = pad, maps.shape
        lines = self._lines(buffer, worker, piece, channels)
        lines.reshape(len(matrix), -1, channels)[:, piece.size :] = 0
        bands = self._as_bands(lines, piece)
        inside = slice(left * channels, (left + width) * channels)
        bands[..., : inside.start] = bands[..., inside.stop :] = 0
        for stretch, rows in self._rows_of(maps, piece, matrix.shape[1], top):
            np.matmul(matrix[:, stretch.rows], rows, out=bands[:, stretch.bands, :, inside])
        planes = self._by_group(buffer, worker, piece, channels)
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

    def _lines(self, buffer: Buffer, worker: Worker, piece: Piece, channels: int) -> Array:
        """Planes × pixels × channels. With one group, that is `_by_group` already."""
        buffer = self.joined if self.conv.groups > 1 else buffer
        return take(buffer, worker, self.planes, self._pixels_in(piece), channels)

    def _by_group(self, buffer: Buffer, worker: Worker, piece: Piece, channels: int) -> Array:
        groups = self.conv.groups
        return take(buffer, worker, groups, self.planes, self._pixels_in(piece), channels // groups)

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
