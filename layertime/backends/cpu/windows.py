"""Cuts a sliding-window computation into pieces that fit the cache, and pads each on the fly."""

from __future__ import annotations

import itertools
import math
import threading
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from layertime.backends.cpu.base import LEAST_SHARED, Copy, CpuKernel, as_runs, remembered
from layertime.backends.cpu.threads import Worker, longest
from layertime.layers.base import Array, Shape
from layertime.layers.window import Window
from layertime.support.units import ceil_div


class Piece(NamedTuple):
    """Several whole images, or a band of window rows in one image."""

    images: slice
    rows: slice
    shape: tuple[int, int, int]  # images, window rows, window columns
    windows: slice  # its range among all the windows of the batch
    size: int  # how many those are
    form: tuple[int, int]  # its images and first row; pieces of one form differ only in place


class Pieces:
    """A batch's grid of windows, cut into pieces of about `ideal` windows."""

    def __init__(
        self, kernel: CpuKernel[Any], grid: Shape, ideal: int, least: int, least_rows: int = 1
    ) -> None:
        pool, self.grid = kernel.thread_pool, grid
        batch, rows, columns = grid
        each = rows * columns
        wanted = pool.parts(batch * each, ideal, least)
        if wanted <= batch or (each <= 1.5 * ideal and batch >= pool.size):
            self.groups, self.bands = min(wanted, batch), 1
        else:
            most_bands = max(rows // max(least_rows, 1), 1)
            self.groups, self.bands = batch, min(ceil_div(wanted, batch), most_bands)
        self.count = self.groups * self.bands
        self._images = pool.slices(batch, self.groups, least / each)
        may_be_uneven = batch == least_rows == 1  # a lead needs one image, and no least height
        self._rows = pool.slices(rows, self.bands, least / columns if may_be_uneven else 0)
        self.most_images, self.most_rows = longest(self._images), longest(self._rows)
        self.most_windows = self.most_images * self.most_rows * columns

    @cached_property
    def all(self) -> list[Piece]:
        _, height, width = self.grid
        pieces = []
        for images, rows in itertools.product(self._images, self._rows):
            shape = (images.stop - images.start, rows.stop - rows.start, width)
            start, size = (images.start * height + rows.start) * width, math.prod(shape)
            form = (shape[0], rows.start)
            pieces.append(Piece(images, rows, shape, slice(start, start + size), size, form))
        return pieces


class Overlap(NamedTuple):
    """Where a map and a padded piece of it meet."""

    map_rows: slice
    rows: slice  # these two in the padded piece
    columns: slice
    height: int  # of the padded piece


class Frame(NamedTuple):
    """One worker's padded copy of a piece."""

    padded: Array
    inside: Array
    borders: list[Array]
    map_rows: slice  # what goes inside


class PaddedWindows:
    """Moves one piece between an N×H×W×C map and a padded copy that holds all its windows.

    The padding after the map is whatever the pieces' windows need, so it may differ from `pad`.
    """

    def __init__(
        self, kernel: CpuKernel[Any], shape: Shape, window: Window, pieces: Pieces
    ) -> None:
        _, self.channels, self.height, self.width = shape
        self.window, self.span, self.grid = window, window.span, pieces.grid
        self.padded_height, self.padded_width = (
            max(length + pad, (count - 1) * stride + span)
            for length, pad, count, stride, span in zip(
                shape[2:], window.pad, self.grid[1:], window.stride, self.span, strict=True
            )
        )
        self.unpadded = (self.padded_height, self.padded_width) == shape[2:] and not any(window.pad)
        self.bands_overlap = pieces.bands > 1 and self.span[0] > window.stride[0]
        # The last band also takes the rows that lie beyond every window.
        beyond = self.padded_height - (self.grid[1] - 1) * window.stride[0] - self.span[0]
        band = pieces.most_rows * window.stride[0] + self.span[0] + beyond
        self.most_elements = pieces.most_images * min(band, self.padded_height)
        self.most_elements *= self.padded_width * self.channels
        self._padded = kernel.per_worker(self.most_elements, pieces=pieces.count)
        self._written: dict[int, int] = {}
        self._lock = threading.Lock()
        self._overlaps: dict[tuple[int, int], Overlap] = {}
        self.known_views: dict[Any, Any] = {}

    def overlap(self, piece: Piece) -> Overlap:
        key = (piece.rows.start, piece.rows.stop)
        if key not in self._overlaps:
            self._overlaps[key] = self._find_overlap(piece.rows)
        return self._overlaps[key]

    def _find_overlap(self, window_rows: slice) -> Overlap:
        stride, (top, left) = self.window.stride[0], self.window.pad
        # The rows of the map under the piece; those out of range are padding.
        start = window_rows.start * stride - top
        stop = (window_rows.stop - 1) * stride + max(self.span[0], stride) - top
        if window_rows.stop == self.grid[1]:
            stop = self.padded_height - top
        first = min(max(start, 0), stop)
        last = max(min(stop, self.height), first)
        return Overlap(
            map_rows=slice(max(first, 0), max(last, 0)),
            rows=slice(first - start, last - start),
            columns=slice(left, left + self.width),
            height=stop - start,
        )

    @remembered
    def _frame(self, worker: Worker, piece: Piece) -> Frame:
        map_rows, rows, columns, height = self.overlap(piece)
        padded = self._padded.take(worker, piece.shape[0], height, self.padded_width, self.channels)
        return Frame(padded, padded[:, rows, columns], borders(padded, rows, columns), map_rows)

    def load(self, worker: Worker, x: Array, piece: Piece, fill: float = 0) -> Array:
        """The caller may change the copy, but not its padding."""
        if self.unpadded:
            return x[piece.images, self.overlap(piece).map_rows]
        frame = self._frame(worker, piece)
        if worker.padded.get(self) is not frame:
            worker.padded[self] = frame
            for border in frame.borders:
                border.fill(fill)
        frame.inside[...] = x[piece.images, frame.map_rows]
        return frame.padded

    def windows(self, padded: Array, piece: Piece) -> Array:
        """A view, without copying: images × rows × columns × kernel rows × kernel columns × C."""
        image, row, column, channel = padded.strides
        (down, across), (gap_down, gap_across) = self.window.stride, self.window.dilation
        strides = (image, row * down, column * across, row * gap_down, column * gap_across, channel)
        shape = (*piece.shape, *self.window.kernel, self.channels)
        return np.ndarray(shape, padded.dtype, padded, strides=strides)

    def start_storing(self) -> None:
        self._written = {}

    def canvas(self, worker: Worker, target: Array, piece: Piece) -> Array:
        """Uncleared space in which to assemble a piece of `target`, for `store` to finish."""
        if self.unpadded and not self.bands_overlap:
            return target[piece.images, self.overlap(piece).map_rows]
        worker.padded.pop(self, None)
        return self._frame(worker, piece).padded

    def store(self, canvas: Array, target: Array, piece: Piece) -> None:
        if self.unpadded and not self.bands_overlap:
            return
        inside, rows, columns, _ = self.overlap(piece)
        values = canvas[:, rows, columns]
        if not self.bands_overlap:
            target[piece.images, inside] = values
            return
        # Neighbouring bands share rows. Whichever comes first writes them, and the other adds.
        image = piece.images.start
        with self._lock:
            written = self._written.get(image, 0)
            shared = min(max(written - inside.start, 0), values.shape[1])
            target[image, written : inside.start] = 0
            target[image, inside][:shared] += values[0, :shared]
            target[image, inside][shared:] = values[0, shared:]
            self._written[image] = max(written, inside.stop)

    def add_windows(self, worker: Worker, canvas: Array, values: Array, piece: Piece) -> None:
        """Set a canvas to the sum of overlapping windows: col2im.

        `values` is shaped as `windows`, but may split the channels into groups.
        """
        (target, source), *others = self._blocks(worker, piece, canvas, values)
        canvas.fill(0)
        target[...] = source
        for target, source in others:
            target += source

    @remembered
    def _blocks(self, _: Worker, piece: Piece, canvas: Array, values: Array) -> list[Copy]:
        """Taps less than a stride apart never collide, so one addition serves a block of them."""
        windows = self.windows(canvas, piece).reshape(values.shape)
        down, across = self.window.stride if self.window.dilation == (1, 1) else (1, 1)
        first, *others = (
            np.s_[:, :, :, top : top + down, left : left + across]
            for top in range(0, self.window.kernel[0], down)
            for left in range(0, self.window.kernel[1], across)
        )
        return [as_runs(windows[first], values[first])] + [(windows[b], values[b]) for b in others]


def borders(maps: Array, rows: slice, columns: slice) -> list[Array]:
    """Views that cover all of N×H×W×C maps but these rows and columns, and perhaps those too."""
    if maps.size < LEAST_SHARED:  # one call is then cheaper than four
        return [maps]
    sides = maps[:, rows, : columns.start], maps[:, rows, columns.stop :]
    return [side for side in (maps[:, : rows.start], maps[:, rows.stop :], *sides) if side.size]
