"""Convolution in a transformed domain, where it needs fewer multiplications.

Winograd's method and the DFT both have the form  y = A [(G w) ⊙ (B x)]  for one tile of the
map. B turns the tile into P "planes", G does the same to the kernel, and A turns the P products
back into outputs. Summed over channels, the product on each plane is a GEMM:

    M[p] (tiles × filters) = V[p] (tiles × channels) · U[p] (channels × filters)

Backward applies the transposes in the opposite order. The result is that of `convolve` in
`layers/conv_products.py`. `winograd.py` and `dft.py` make the matrices, `tile_transforms.py`
applies B and A, and `subgrids.py` removes a stride.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import ClassVar

import numpy as np

from layertime.backends.cpu.base import LEAST_SHARED, PIECE, copy_runs, take
from layertime.backends.cpu.convolution import ConvolutionKernel, taps_first
from layertime.backends.cpu.depthwise import Depthwise
from layertime.backends.cpu.slider import Piece, Pieces, Slider
from layertime.backends.cpu.subgrids import join_windows, pair_taps, split_windows
from layertime.backends.cpu.team import Worker
from layertime.backends.cpu.tile_transforms import TileTransformer
from layertime.backends.cpu.tiling import Method, best_tiling
from layertime.backends.kernel import Buffer, Stages
from layertime.graph.plan import Step
from layertime.layers.axes import rearranged
from layertime.layers.base import Array, Tensors
from layertime.layers.convolution import Convolution
from layertime.layers.window import Window
from layertime.layers.work import DATA_GRADIENT, FORWARD, WEIGHT_GRADIENT, Gemm, Work, multiplying

BLOCK = 2**24  # elements of V and M that pass from one stage to the next
LARGEST_BLOCK = 2**25
SKEW = 16  # keeps planes from lying a power of two apart, where they would collide in cache

Block = list[Piece]


class TransformedConvolution(ConvolutionKernel):
    method: ClassVar[Method]
    traits = ("gemms_by_plane",)
    finishes_rows = True
    u_is_spent = False  # its gradient has taken its place

    @classmethod
    def supports(cls, step: Step) -> bool:
        layer = step.layer
        if type(layer) is not Convolution or not super().supports(step) or Depthwise.supports(step):
            return False
        return best_tiling(cls.method, layer.conv) is not None

    def convolve(self, x: Array, w: Array, bias: Array, y: Array) -> None:
        if not self.step.has_fixed_weights:
            self._make_u(w)
        for block in self.blocks:
            self._forward_block(block, x, bias, y)

    def _forward_block(self, block: Block, x: Array, bias: Array, y: Array) -> None:
        v, m = self._v_of(block), self._planes(self.m, block, self.conv.filters)
        u = self._weight_planes(self.u)

        def into_planes(worker: Worker, piece: Piece) -> None:
            windows = self.inputs.windows(self.inputs.load(worker, x, piece), piece)
            tiles = split_windows(windows, self.tiling, self.conv.groups)
            self.transformer.to_planes(worker, self.b, tiles, _share(v, block, piece))
            worker.lap("input_transform")

        def multiply(worker: Worker, planes: slice) -> None:
            np.matmul(self._by_group(v[planes]), u[planes], out=self._by_group(m[planes]))
            worker.lap("gemm")

        def out_of_planes(worker: Worker, piece: Piece) -> None:
            products = _share(m, block, piece)
            if bias is not None:
                products[0] += bias  # plane 0 adds equally to every output of a tile
            tiles = self.transformer.to_tiles(worker, self.a, products, piece)
            canvas = self.outputs.canvas(worker, y, piece)
            windows = self.outputs.windows(canvas, piece)
            copy_runs(windows, rearranged(tiles, "th tw n h w c -> n h w th tw c"))
            self.outputs.store(canvas, y, piece)
            worker.lap("output_transform")
            height = self.tiling.axes[0].outputs
            rows = slice(piece.rows.start * height, piece.rows.stop * height)
            self.finish(worker, piece.images, rows)

        self.team.run(into_planes, block)
        self.team.run(multiply, self.plane_groups)
        self.team.run(out_of_planes, block)

    def gradients(self, x: Array, w: Array, dy: Array, dx: Array, dw: Array, db: Array) -> None:
        if self.u_is_spent and dx is not None:  # a second backward for the same forward
            self._make_u(w)
        self.u_is_spent = self.du is self.u and dw is not None
        self.inputs.start_storing()
        if db is not None:
            db[...] = 0
        for block in self.blocks:
            self._backward_block(block, dy, dx, db)
        if dw is not None:
            self._finish_dw(dw)

    def _backward_block(self, block: Block, dy: Array, dx: Array, db: Array) -> None:
        dm = self._planes(self.m, block, self.conv.filters)
        dv = None if dx is None else self._planes(self.dv, block, self.channels)

        def into_planes(worker: Worker, piece: Piece) -> None:
            windows = self.outputs.windows(self.outputs.load(worker, dy, piece), piece)
            tiles = rearranged(windows, "n h w th tw c -> th tw n h w c")
            self.transformer.to_planes(worker, self.a, tiles, _share(dm, block, piece))
            worker.lap("output_transform")

        def multiply(worker: Worker, planes: slice) -> None:
            products = self._by_group(dm[planes])
            if db is not None and planes.start == 0:
                db[...] += np.ones(len(dm[0]), self.dtype) @ dm[0]
            if dv is not None:
                u = self._weight_planes(self.u)[planes]
                np.matmul(products, u.mT, out=self._by_group(dv[planes]))
                worker.lap("data_gemm")
            if self.step.wanted.weights:
                self._add_to_du(worker, block, planes, products)
                worker.lap("weight_gemm")

        def out_of_planes(worker: Worker, piece: Piece) -> None:
            tiles = self.transformer.to_tiles(worker, self.b, _share(dv, block, piece), piece)
            canvas = self.inputs.canvas(worker, dx, piece)
            self.inputs.add_windows(
                canvas, join_windows(tiles, self.tiling, self.conv.groups), piece
            )
            self.inputs.store(canvas, dx, piece)
            worker.lap("input_transform")

        self.team.run(into_planes, block)
        self.team.run(multiply, self.plane_groups)
        if dv is not None:
            self.team.run(out_of_planes, block)

    # The weights.

    def load_weights(self, t: Tensors) -> None:
        if self.step.has_fixed_weights:
            self._make_u(taps_first(t.w))

    def _make_u(self, w: Array) -> None:
        unstrided = self.unstrided_w.array
        if self.tiling.subgrids == 1:
            unstrided = w.reshape(unstrided.shape)
        else:
            unstrided[...] = 0
            for taps, place in pair_taps(w, unstrided, self.tiling):
                place[...] = taps
        self._transform_weights(self.g, unstrided, self.u.array)
        self.u_is_spent = False

    def _add_to_du(self, worker: Worker, block: Block, planes: slice, dm: Array) -> None:
        v, du = self._by_group(self._v_of(block)[planes]), self._weight_planes(self.du)[planes]
        if block is self.blocks[0]:
            np.matmul(v.mT, dm, out=du)
        else:
            term = take(self.du_term, worker, len(du), self.depth, self.conv.filters)
            du += np.matmul(v.mT, dm, out=self._by_group(term))

    def _finish_dw(self, dw: Array) -> None:
        unstrided = self.unstrided_w.array
        if self.tiling.subgrids == 1:
            self._transform_weights(self.g.T, self.du.array, dw.reshape(unstrided.shape))
            return
        self._transform_weights(self.g.T, self.du.array, unstrided)
        for taps, place in pair_taps(dw, unstrided, self.tiling):
            taps[...] = place

    def _transform_weights(self, matrix: Array, source: Array, out: Array) -> None:
        def task(worker: Worker, part: slice) -> None:
            np.matmul(matrix, source[:, part], out=out[:, part])
            worker.lap("weight_transform")

        size, planes = self.depth * self.conv.filters, self.planes
        self.team.run(task, self.team.split(size, PIECE // planes, LEAST_SHARED // planes))

    # Views of the buffers.

    def _planes(self, buffer: Buffer, block: Block, channels: int, start: int = 0) -> Array:
        """Planes × a block's tiles × channels."""
        tiles = block[-1].windows.stop - block[0].windows.start
        part = buffer.array[:, start * channels : (start + tiles) * channels]
        return part.reshape(self.planes, tiles, channels)

    def _v_of(self, block: Block) -> Array:
        start = block[0].windows.start if self.keeps_inputs else 0
        return self._planes(self.v, block, self.channels, start)

    def _weight_planes(self, buffer: Buffer) -> Array:
        planes = buffer.array[:, :-SKEW].reshape(self.planes, self.depth, self.conv.filters)
        return self._by_group(planes)

    def _by_group(self, matrices: Array) -> Array:
        planes, rows, _ = matrices.shape
        split = matrices.reshape(planes, rows, self.conv.groups, -1)
        return rearranged(split, "plane row group column -> plane group row column")

    # Set-up, and the work that it declares.

    def declare(self) -> None:
        super().declare()
        conv = self.conv
        tiling = best_tiling(self.method, conv)
        assert tiling is not None
        self.tiling, self.planes = tiling, tiling.planes
        self.details["tiles"] = tiling.describe()
        self.channels = conv.channels * tiling.subgrids
        self.depth = self.channels // conv.groups
        widest = max(self.channels, conv.filters)
        per_tile = self.planes * widest
        grid = (conv.batch, *(axis.tiles for axis in tiling.axes))
        self.pieces = Pieces(self, grid, 2 * PIECE // per_tile, 2 * LEAST_SHARED // per_tile)
        self.inputs = Slider(self, conv.input_shape, tiling.input_window(), self.pieces)
        outputs = tuple(axis.outputs for axis in tiling.axes)
        side_by_side = Window(kernel=outputs, stride=outputs, pad=(0, 0), dilation=(1, 1))
        self.outputs = Slider(self, conv.output_shape, side_by_side, self.pieces)
        self.transformer = TileTransformer(self, tiling, self.pieces, widest)
        self._declare_planes(math.prod(grid), widest)

    def _declare_planes(self, tiles: int, widest: int) -> None:
        conv, wanted, each = self.conv, self.step.wanted, self.pieces.most_windows
        per_tile, matrix = self.planes * widest, self.depth * conv.filters
        # Every block reads all of U, so a block needs enough tiles to be worth that.
        block = min(max(BLOCK // (2 * per_tile), 4 * self.depth), LARGEST_BLOCK // per_tile)
        rounds = max(round(block / each / self.team.size), 1)
        self.block_pieces = min(rounds * self.team.size, self.pieces.count)
        block = min(self.block_pieces * each, tiles)
        self.plane_step = max(PIECE // max(matrix, block * widest), 1)
        self.keeps_inputs = wanted.weights
        held = tiles if self.keeps_inputs else block
        self.v = self.scratch(self.planes, held * self.channels + SKEW, kept=self.keeps_inputs)
        self.m = self.scratch(self.planes, block * conv.filters + SKEW)
        keeps_u = wanted.data or self.step.has_fixed_weights
        self.u = self.scratch(self.planes, matrix + SKEW, kept=keeps_u)
        if wanted.data:
            self.dv = self.scratch(self.planes, block * self.channels + SKEW)
        # With one block, a plane of U is used up just when its gradient needs a place.
        self.du = self.u
        if wanted.weights and self.block_pieces < self.pieces.count:
            self.du = self.scratch(self.planes, matrix + SKEW)
            self.du_term = self.per_worker(min(self.plane_step, self.planes) * matrix)
        self.unstrided_w = self.scratch(math.prod(axis.taps for axis in self.tiling.axes), matrix)

    @cached_property
    def blocks(self) -> list[Block]:
        pieces, size = self.pieces.all, self.block_pieces
        return [pieces[start : start + size] for start in range(0, len(pieces), size)]

    def prepare(self, t: Tensors) -> None:
        self.b, self.g, self.a = self.tiling.transforms(self.dtype)
        self.plane_groups = self.team.split(self.planes, self.plane_step)

    def forward_stages(self) -> Stages:
        stages = self._stages("input_transform", "gemm", "output_transform")
        return stages if self.step.has_fixed_weights else self._stages("weight_transform") | stages

    def backward_stages(self) -> Stages:
        stages = self._stages("output_transform")
        if self.step.wanted.weights:
            stages |= self._stages("weight_gemm", "weight_transform")
        if self.step.wanted.data:
            stages |= self._stages("data_gemm", "input_transform")
        return stages

    def _stages(self, *names: str) -> Stages:
        conv, tiling = self.conv, self.tiling
        tiles, filters, depth = conv.batch * tiling.tiles, conv.group_filters, self.depth
        u = tiling.transformed_weights(conv)
        v, m = self.planes * tiles * self.channels, self.planes * tiles * conv.filters

        def product(purpose: str, rows: int, columns: int, terms: int) -> Work:
            gemm = Gemm(purpose, rows, columns, terms, count=self.planes * conv.groups)
            return multiplying([gemm], u + v + m)

        stages = {
            "input_transform": Work(tiling.input_flops(conv), conv.input_values + v),
            "weight_transform": Work(tiling.weight_flops(conv), conv.weight_values + u),
            "output_transform": Work(tiling.output_flops(conv), conv.output_values + m),
            "gemm": product(FORWARD, filters, tiles, depth),
            "weight_gemm": product(WEIGHT_GRADIENT, filters, depth, tiles),
            "data_gemm": product(DATA_GRADIENT, depth, tiles, filters),
        }
        return {name: stages[name] for name in names}


def _share(planes: Array, block: Block, piece: Piece) -> Array:
    """A piece's tiles within its block's planes."""
    start = piece.windows.start - block[0].windows.start
    return planes[:, start : start + piece.size]
