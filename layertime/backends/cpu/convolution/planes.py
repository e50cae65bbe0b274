"""Holds the V, M and U of `transformed.py`, each as planes × rows × columns, and makes U."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from layertime.backends.cpu.base import LEAST_SHARED, PIECE, CpuKernel
from layertime.backends.cpu.convolution.tiling import Tiling, pair_taps
from layertime.backends.cpu.gemm import product
from layertime.backends.cpu.threads import Worker
from layertime.backends.cpu.windows import Piece, Pieces
from layertime.backends.kernel import Buffer
from layertime.layers.base import Array
from layertime.layers.window import ConvShape
from layertime.support.units import ceil_div

BLOCK = 2**24  # elements of V and M that pass from one stage to the next
LARGEST_BLOCK = 2**25
SMALL_U = 2**18 + 2**16  # elements; up to here, U stays in cache from one piece to the next
LEAST_TILES = 64  # for a piece's own GEMMs to be worth their calls
TASKS_FOR_A_THREAD = 3
RUN = 64  # weights; a transform of whole runs can be cut into small products
SKEW = 16  # keeps planes from lying a power of two apart, where they would collide in cache

Block = list[Piece]


class TilePlanes:
    """V, M and V's gradient, for as many tiles as go through the three steps together.

    Every GEMM reads all of U. If U is large, a block of many pieces goes through each step in turn,
    and the threads share out the planes. If it is small, each thread takes a piece through all the
    steps, so that V and M stay in cache and no thread waits for another.
    """

    def __init__(
        self, kernel: CpuKernel[Any], conv: ConvShape, tiling: Tiling, pieces: Pieces
    ) -> None:
        self.pieces, self.count = pieces, tiling.planes
        self.channels, self.filters = conv.channels * tiling.subgrids, conv.filters
        depth, widest = self.channels // conv.groups, max(self.channels, self.filters)
        each, threads, per_tile = pieces.most_windows, kernel.thread_pool.size, self.count * widest
        wanted = kernel.step.wanted
        # A piece's backward passes over both U and its gradient, so it needs more tiles.
        least = 4 * LEAST_TILES if wanted.data else LEAST_TILES
        self.by_piece = tiling.transformed_weights(conv) <= SMALL_U and each >= least
        block = min(max(BLOCK // (2 * per_tile), 4 * depth), LARGEST_BLOCK // per_tile)
        rounds = 1 if self.by_piece else max(round(block / each / threads), 1)
        self.block_pieces = min(rounds * threads, pieces.count)
        block = self.block_pieces * each
        self.step = max(PIECE // max(depth * self.filters, block * widest), 1)  # planes in a task
        if self.block_pieces == pieces.count or not wanted.weights:  # no sum has to stay in cache
            self.step = max(self.step, self.count // (TASKS_FOR_A_THREAD * threads))
        self.keeps_inputs = wanted.weights
        held = conv.batch * tiling.tiles if self.keeps_inputs else block
        self._v = kernel.scratch(self.count, held * self.channels + SKEW, kept=self.keeps_inputs)
        self._m = kernel.scratch(self.count, block * self.filters + SKEW)
        self._dv = kernel.scratch(self.count, block * self.channels + SKEW if wanted.data else 0)

    @cached_property
    def blocks(self) -> list[Block]:
        pieces, size = self.pieces.all, self.block_pieces
        return [pieces[start : start + size] for start in range(0, len(pieces), size)]

    # `worker` is for a piece that goes through the steps on its own, in that worker's space.

    def v(self, block: Block, worker: Worker | None = None) -> Array:
        start = block[0].windows.start if self.keeps_inputs else self._start(worker)
        return self._part(self._v, block, self.channels, start)

    def m(self, block: Block, worker: Worker | None = None) -> Array:
        return self._part(self._m, block, self.filters, self._start(worker))

    def dv(self, block: Block, worker: Worker | None = None) -> Array:
        return self._part(self._dv, block, self.channels, self._start(worker))

    def _start(self, worker: Worker | None) -> int:
        return 0 if worker is None else worker.index * self.pieces.most_windows

    def _part(self, buffer: Buffer, block: Block, channels: int, start: int) -> Array:
        tiles = block[-1].windows.stop - block[0].windows.start
        part = buffer.array[:, start * channels : (start + tiles) * channels]
        return part.reshape(self.count, tiles, channels)


def share(planes: Array, block: Block, piece: Piece) -> Array:
    """A piece's tiles within its block's planes."""
    start = piece.windows.start - block[0].windows.start
    return planes[:, start : start + piece.size]


class WeightPlanes:
    """U = G w, and the way back from U's gradient to that of w."""

    def __init__(
        self, kernel: CpuKernel[Any], conv: ConvShape, tiling: Tiling, is_summed: bool
    ) -> None:
        """`is_summed` if several blocks add to the gradient, which then needs its own space."""
        self.thread_pool, self.tiling, step = kernel.thread_pool, tiling, kernel.step
        self.shape = (tiling.planes, conv.group_channels * tiling.subgrids, conv.filters)
        self.matrix = self.shape[1] * conv.filters
        kept = step.wanted.data or step.has_fixed_weights
        # With one block, a plane of U is used up just when its gradient needs a place.
        self._u = self._du = kernel.scratch(tiling.planes, self.matrix + SKEW, kept=kept)
        if is_summed and step.wanted.weights:
            self._du = kernel.scratch(tiling.planes, self.matrix + SKEW)
        self.gradient_replaces_u = self._du is self._u
        taps = tiling.axes[0].taps * tiling.axes[1].taps
        self._unstrided = kernel.scratch(taps, self.matrix if tiling.subgrids > 1 else 0)

    @property
    def u(self) -> Array:
        return self._u.array[:, :-SKEW].reshape(self.shape)

    @property
    def du(self) -> Array:
        return self._du.array[:, :-SKEW].reshape(self.shape)

    def make_u(self, g: Array, w: Array) -> None:
        unstrided = self._unstrided.array
        if self.tiling.subgrids == 1:
            unstrided = w.reshape(len(unstrided), -1)
        else:
            unstrided[...] = 0
            for taps, place in pair_taps(w, unstrided, self.tiling):
                place[...] = taps
        self._transform(g, unstrided, self._u.array)

    def make_dw(self, g: Array, du: Array, dw: Array) -> None:
        unstrided, du = self._unstrided.array, du.reshape(len(du), -1)
        if self.tiling.subgrids == 1:
            self._transform(g.T, du, dw.reshape(len(unstrided), -1))
            return
        self._transform(g.T, du, unstrided)
        for taps, place in pair_taps(dw, unstrided, self.tiling):
            taps[...] = place

    def _transform(self, matrix: Array, source: Array, out: Array) -> None:
        def task(worker: Worker, part: slice) -> None:
            product(matrix, source[:, part], out[:, part])
            worker.lap("weight_transform")

        pool, planes = self.thread_pool, self.tiling.planes
        runs = ceil_div(self.matrix, RUN)
        parts = pool.parts(runs, 4 * PIECE // planes // RUN, 2 * LEAST_SHARED // planes // RUN)
        ends = [min(RUN * part.stop, self.matrix) for part in pool.slices(runs, parts)]
        pool.run(task, list(map(slice, [0, *ends], ends)))
