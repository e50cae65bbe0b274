"""B and A of `transformed.py`: from the tiles of a map to planes, and back.

A transform has two steps, down the rows and then across. They run in one of two ways:

    On a copy   With a tile's own rows and columns as the outermost axes, each step is one wide
                GEMM over all the tiles and channels of a piece.
    On the rows Down takes whole rows of the map where they lie, and across is a small GEMM for each
                row of each tile. That saves the copy, but cannot add up tiles that overlap.

Axis names: a tile has rows `th` and columns `tw`; tiles are counted by image `n`, row `h` and
column `w`; a stride's subgrid is named by its offsets `dy` and `dx`; planes lie in a grid i × j.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from layertime.backends.cpu.base import Copy, CpuKernel, Spare, as_runs, remembered, strided
from layertime.backends.cpu.convolution.tiling import Tiling, Transform
from layertime.backends.cpu.gemm import product, tiled
from layertime.backends.cpu.threads import Worker
from layertime.backends.cpu.windows import PaddedWindows, Piece, Pieces
from layertime.layers.axes import rearranged
from layertime.layers.base import Array, Shape
from layertime.layers.window import ConvShape, Window

WORTH_A_CALL = 2**11  # multiply-adds in a GEMM

Operands = tuple[Array, Array, Array]  # of a product


def transformers(
    kernel: CpuKernel[Any], conv: ConvShape, tiling: Tiling, pieces: Pieces
) -> tuple[Transformer, Transformer]:
    """For the inputs and for the outputs. They take turns in the same scratch."""
    room = pieces.most_windows * tiling.room * max(conv.channels * tiling.subgrids, conv.filters)
    spares = [kernel.per_worker(room, pieces=pieces.count) for _ in range(2)]
    size = tuple(axis.outputs for axis in tiling.axes)
    side_by_side = Window(kernel=size, stride=size, pad=(0, 0), dilation=(1, 1))
    inputs = PaddedWindows(kernel, conv.input_shape, tiling.input_window(), pieces)
    outputs = PaddedWindows(kernel, conv.output_shape, side_by_side, pieces)
    return (
        Transformer(inputs, tiling, spares, conv.window.stride, conv.groups),
        Transformer(outputs, tiling, spares, (1, 1), conv.groups),
    )


class Transformer:
    transform: Transform  # once the kernel is prepared

    def __init__(
        self, maps: PaddedWindows, tiling: Tiling, spares: list[Spare], stride: Shape, groups: int
    ) -> None:
        self.maps, self.stride, self.groups = maps, stride, groups
        self._tiles, self._halfway = spares
        self.known_views: dict[Any, Any] = {}
        self.plane_grid, self.parts = tiling.method.plane_grid(*tiling.axes), tiling.method.parts
        (height, width), (_, rows, columns) = maps.window.kernel, maps.grid
        macs = self.plane_grid[1] * self.parts * width * maps.channels
        # Across reads a complex value's two rows as one, so they must follow each other.
        is_even = self.parts == 1 or width == maps.padded_width
        self.reads_rows = macs >= WORTH_A_CALL and is_even and stride == (1, 1)
        side_by_side = (maps.padded_height, maps.padded_width) == (rows * height, columns * width)
        self.writes_rows = self.reads_rows and side_by_side and not maps.bands_overlap

    def to_planes(self, worker: Worker, piece: Piece, maps: Array, planes: Array) -> None:
        """`planes` is planes × tiles × channels."""
        padded = self.maps.load(worker, maps, piece)
        if self.reads_rows:
            np.matmul(*self._down_the_rows(worker, piece, padded))
            across = self.transform.across[:, None, None]
            np.matmul(across, self._rows_of_tiles(worker, piece), out=self._by_tile(planes, piece))
            return
        (tiles, windows), down, halfway = self._from_a_copy(worker, piece, padded)
        tiles[...] = windows
        np.matmul(*down)
        product(self.transform.across, halfway, planes.reshape(*self.plane_grid, -1))

    def to_maps(self, worker: Worker, piece: Piece, planes: Array, maps: Array) -> None:
        """The transpose of `to_planes`."""
        canvas, across = self.maps.canvas(worker, maps, piece), self.transform.across.mT
        if self.writes_rows:
            halfway = self._rows_of_tiles(worker, piece)
            np.matmul(across[:, None, None], self._by_tile(planes, piece), out=halfway)
            np.matmul(*self._up_the_rows(worker, piece, canvas))
        else:
            halfway, up, interleaving, windows = self._into_a_copy(worker, piece)
            product(across, planes.reshape(*self.plane_grid, -1), halfway)
            np.matmul(*up)
            for target, source in interleaving:
                target[...] = source
            self.maps.add_windows(worker, canvas, windows, piece)
        self.maps.store(canvas, maps, piece)

    def flops_saved(self) -> int:
        """On the rows, down takes the columns that two tiles share only once."""
        (images, rows, columns), (height, width) = self.maps.grid, self.maps.window.kernel
        shared = columns * width - self.maps.padded_width if self.reads_rows else 0
        halfway_rows = images * rows * self.plane_grid[0] * self.parts
        return 2 * height * halfway_rows * shared * self.maps.channels

    # Views for the way on the rows.

    def _halfway_rows(self, worker: Worker, piece: Piece) -> Array:
        row = self.maps.padded_width * self.maps.channels
        return self._halfway.take(worker, *piece.shape[:2], len(self.transform.down), row)

    def _map_rows(self, padded: Array, piece: Piece) -> Array:
        """n × h × th × a row's values."""
        height, width, channels = padded.shape[1:]
        row, (tile_height, _) = width * channels, self.maps.window.kernel
        steps = (height * row, self.maps.window.stride[0] * row, row, 1)
        return strided(padded, (*piece.shape[:2], tile_height, row), steps)

    @remembered
    def _down_the_rows(self, worker: Worker, piece: Piece, padded: Array) -> Operands:
        rows = self._map_rows(padded, piece)
        return tiled(self.transform.down, rows, self._halfway_rows(worker, piece))

    @remembered
    def _up_the_rows(self, worker: Worker, piece: Piece, canvas: Array) -> Operands:
        rows = self._map_rows(canvas, piece)
        return tiled(self.transform.down.T, self._halfway_rows(worker, piece), rows)

    @remembered
    def _rows_of_tiles(self, worker: Worker, piece: Piece) -> Array:
        """Halfway, as i × (n and h) × w × tw × channels."""
        halfway, channels = self._halfway_rows(worker, piece), self.maps.channels
        images, rows, height, row = halfway.shape
        depth, step = self.transform.across.shape[2], self.maps.window.stride[1] * channels
        shape = (self.plane_grid[0], images * rows, piece.shape[2], depth, channels)
        return strided(halfway, shape, (self.parts * row, height * row, step, channels, 1))

    def _by_tile(self, planes: Array, piece: Piece) -> Array:
        split = planes.reshape(*self.plane_grid, -1, piece.shape[2], self.maps.channels)
        return rearranged(split, "i j nh w c -> i nh w j c")

    # Views for the way on a copy, in which the subgrids stand among each group's channels.

    def _copy(self, worker: Worker, piece: Piece) -> tuple[Array, Array]:
        """Room for the tiles, and for them halfway."""
        height, width = np.floor_divide(self.maps.window.kernel, self.stride).tolist()
        shape = (width, *piece.shape, self.groups, *self.stride, self.maps.channels // self.groups)
        halfway = self._halfway.take(worker, len(self.transform.down), math.prod(shape))
        return self._tiles.take(worker, height, *shape), halfway

    def _as_windows(self, tiles: Array) -> Array:
        return rearranged(tiles, "th tw n h w group dy dx c -> n h w th dy tw dx group c")

    def _by_plane_row(self, halfway: Array) -> Array:
        return halfway.reshape(self.plane_grid[0], self.transform.across.shape[2], -1)

    @remembered
    def _from_a_copy(
        self, worker: Worker, piece: Piece, padded: Array
    ) -> tuple[Copy, Operands, Array]:
        tiles, halfway = self._copy(worker, piece)
        split = self.maps.windows(padded, piece).reshape(self._as_windows(tiles).shape)
        windows = rearranged(split, "n h w th dy tw dx group c -> th tw n h w group dy dx c")
        down = tiled(self.transform.down, tiles.reshape(len(tiles), -1), halfway)
        return as_runs(tiles, windows), down, self._by_plane_row(halfway)

    @remembered
    def _into_a_copy(
        self, worker: Worker, piece: Piece
    ) -> tuple[Array, Operands, list[Copy], Array]:
        tiles, halfway = self._copy(worker, piece)
        up = tiled(self.transform.down.T, halfway, tiles.reshape(len(tiles), -1))
        windows, interleaving = self._as_windows(tiles), []
        if self.stride != (1, 1):  # the subgrids join again, where halfway is no longer needed
            subgrids, windows = windows, self._halfway.like(worker, windows)
            interleaving = [as_runs(windows, subgrids)]
        windows = windows.reshape(*piece.shape, *self.maps.window.kernel, -1)
        return self._by_plane_row(halfway), up, interleaving, windows
