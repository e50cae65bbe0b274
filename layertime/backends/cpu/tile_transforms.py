"""Tiles of a map to planes and back, for `transformed.py`.

With a tile's own rows and columns as the outermost axes, each step of a transform is one wide
GEMM over all the tiles and channels of a piece.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from layertime.backends.cpu.base import CpuKernel, copy_runs, take
from layertime.backends.cpu.slider import Piece, Pieces
from layertime.backends.cpu.team import Worker
from layertime.backends.cpu.tiling import Tiling, Transform
from layertime.layers.base import Array


class TileTransformer:
    def __init__(self, kernel: CpuKernel[Any], tiling: Tiling, pieces: Pieces, widest: int) -> None:
        """`widest` is the most channels that a tile may have."""
        room = pieces.most_windows * tiling.room * widest
        self._tiles = kernel.per_worker(room, pieces=pieces.count)
        self._halfway = kernel.per_worker(room, pieces=pieces.count)

    def to_planes(self, worker: Worker, transform: Transform, source: Array, planes: Array) -> None:
        """From tile rows × tile columns × the rest, to planes × tiles × channels."""
        height, width, *others = source.shape
        rest = math.prod(others)
        tiles = take(self._tiles, worker, *source.shape)
        copy_runs(tiles, source)
        halfway = take(self._halfway, worker, len(transform.down), width * rest)
        np.matmul(transform.down, tiles.reshape(height, width * rest), out=halfway)
        _, plane_columns, depth = transform.across.shape
        out = planes.reshape(-1, plane_columns, rest)
        np.matmul(transform.across, halfway.reshape(len(out), depth, rest), out=out)

    def to_tiles(self, worker: Worker, transform: Transform, planes: Array, piece: Piece) -> Array:
        """The transpose of `to_planes`. Gives tile rows × tile columns × n × h × w × channels."""
        _, count, channels = planes.shape
        _, plane_columns, depth = transform.across.shape
        halfway_rows, height = transform.down.shape
        source = planes.reshape(-1, plane_columns, count * channels)
        halfway = take(self._halfway, worker, len(source), depth, count * channels)
        np.matmul(transform.across.mT, source, out=halfway)
        halfway = halfway.reshape(halfway_rows, -1)
        tiles = take(self._tiles, worker, height, halfway.shape[1])
        np.matmul(transform.down.T, halfway, out=tiles)
        return tiles.reshape(height, -1, *piece.shape, channels)
