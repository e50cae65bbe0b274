"""Convolution in a transformed domain, where it needs fewer multiplications.

Read the short forms first: 4_winograd.py and 5_fft.py in examples/engines.

Winograd's method and the DFT both have the form  y = A [(G w) ⊙ (B x)]  for one tile of the
map. B turns the tile into P "planes", G does the same to the kernel, and A turns the P products
back into outputs. Summed over channels, the product on each plane is a GEMM:

    M[p] (tiles × filters) = V[p] (tiles × channels) · U[p] (channels × filters)

Backward applies the transposes in the opposite order. The result is that of `convolve` in
`layers/im2col.py`. `winograd.py` and `dft.py` make the matrices, `tiling.py` chooses the tiles and
removes a stride, `transformers.py` applies B and A, and `planes.py` holds V, M and U.
"""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from layertime.backends.cpu.base import LEAST_SHARED, LEAST_SHARED_MACS, PIECE, PartialSums
from layertime.backends.cpu.convolution.base import ConvolutionKernel, taps_first
from layertime.backends.cpu.convolution.depthwise import Depthwise
from layertime.backends.cpu.convolution.planes import Block, TilePlanes, WeightPlanes, share
from layertime.backends.cpu.convolution.tiling import Method, best_tiling
from layertime.backends.cpu.convolution.transformers import transformers
from layertime.backends.cpu.gemm import product
from layertime.backends.cpu.threads import Worker
from layertime.backends.cpu.windows import Piece, Pieces
from layertime.backends.kernel import Stages
from layertime.graph.plan import Step
from layertime.layers.axes import rearranged
from layertime.layers.base import Array, Tensors
from layertime.layers.convolution import Convolution
from layertime.layers.work import (
    DATA_GRADIENT,
    FORWARD,
    WEIGHT_GRADIENT,
    Gemm,
    Trait,
    Work,
    multiplying,
)


class TransformedConvolution(ConvolutionKernel):
    method: ClassVar[Method]
    traits: tuple[Trait, ...] = ("gemms_by_plane",)
    finishes_pieces = True
    is_depthwise = False
    u_is_spent = False  # its gradient has taken its place

    @classmethod
    def supports(cls, step: Step) -> bool:
        layer = step.layer
        if type(layer) is not Convolution or not super().supports(step):
            return False
        if Depthwise.supports(step) != cls.is_depthwise:
            return False
        return best_tiling(cls.method, layer.conv, step.has_fixed_weights) is not None

    def convolve(self, x: Array, w: Array, bias: Array, y: Array) -> None:
        if not self.step.has_fixed_weights:
            self._make_u(w)
        if not self.planes.by_piece:
            for block in self.planes.blocks:
                self._forward_block(block, x, bias, y)
            return

        def task(worker: Worker, piece: Piece) -> None:
            v, m = self.planes.v([piece], worker), self.planes.m([piece], worker)
            self._x_to_planes(worker, piece, x, v)
            self.times_weights(v, self.weights.u, m)
            worker.lap(self.stage_name("gemm"))
            self._planes_to_y(worker, piece, m, bias, y)

        self.thread_pool.run(task, self.pieces.all)

    def _forward_block(self, block: Block, x: Array, bias: Array, y: Array) -> None:
        v, m, u = self.planes.v(block), self.planes.m(block), self.weights.u

        def into_planes(worker: Worker, piece: Piece) -> None:
            self._x_to_planes(worker, piece, x, share(v, block, piece))

        def multiply(worker: Worker, planes: slice) -> None:
            self.times_weights(v[planes], u[planes], m[planes])
            worker.lap(self.stage_name("gemm"))

        def out_of_planes(worker: Worker, piece: Piece) -> None:
            self._planes_to_y(worker, piece, share(m, block, piece), bias, y)

        self.thread_pool.run(into_planes, block)
        self.thread_pool.run(multiply, self.plane_groups)
        self.thread_pool.run(out_of_planes, block)

    def gradients(self, x: Array, w: Array, dy: Array, dx: Array, dw: Array, db: Array) -> None:
        if self.u_is_spent and dx is not None:  # a second backward for the same forward
            self._make_u(w)
        self.inputs.maps.start_storing()
        self.bias_sums.start()
        if self.planes.by_piece:
            du = self._backward_by_piece(dy, dx)
        else:
            self.u_is_spent = self.weights.gradient_replaces_u and dw is not None
            for block in self.planes.blocks:
                self._backward_block(block, dy, dx)
            du = self.weights.du
        if db is not None:
            self.bias_sums.finish(db)
        if dw is not None:
            self.weights.make_dw(self.g, du, dw)

    def _backward_by_piece(self, dy: Array, dx: Array) -> Array:
        """Gives U's gradient, if it is wanted."""
        wants_du, stage = self.step.wanted.weights, self.stage_name("weight_gemm")

        def task(worker: Worker, piece: Piece) -> None:
            dm = self.planes.m([piece], worker)
            self._dy_to_planes(worker, piece, dy, dm)
            if wants_du:
                term = self.du_sums.term(worker).reshape(self.weights.shape)
                self.summed_over_tiles(self.planes.v([piece], worker), dm, term)
                self.du_sums.add(worker)
                worker.lap(stage)
            if dx is not None:
                dv = self.planes.dv([piece], worker)
                self.times_weights_transposed(dm, self.weights.u, dv)
                worker.lap(self.stage_name("data_gemm"))
                self._planes_to_dx(worker, piece, dv, dx)

        self.du_sums.start()
        self.thread_pool.run(task, self.pieces.all)
        return self.du_sums.finish(stage=stage).reshape(self.weights.shape) if wants_du else None

    def _backward_block(self, block: Block, dy: Array, dx: Array) -> None:
        dm, dv = self.planes.m(block), None if dx is None else self.planes.dv(block)

        def into_planes(worker: Worker, piece: Piece) -> None:
            self._dy_to_planes(worker, piece, dy, share(dm, block, piece))

        def multiply(worker: Worker, planes: slice) -> None:
            if dv is not None:
                self.times_weights_transposed(dm[planes], self.weights.u[planes], dv[planes])
                worker.lap(self.stage_name("data_gemm"))
            if self.step.wanted.weights:
                self._add_to_du(worker, block, planes, dm[planes])
                worker.lap(self.stage_name("weight_gemm"))

        def out_of_planes(worker: Worker, piece: Piece) -> None:
            self._planes_to_dx(worker, piece, share(dv, block, piece), dx)

        self.thread_pool.run(into_planes, block)
        self.thread_pool.run(multiply, self.plane_groups)
        if dv is not None:
            self.thread_pool.run(out_of_planes, block)

    def _add_to_du(self, worker: Worker, block: Block, planes: slice, dm: Array) -> None:
        v, du = self.planes.v(block)[planes], self.weights.du[planes]
        if block is self.planes.blocks[0]:
            self.summed_over_tiles(v, dm, du)
        else:
            term = self.du_term.like(worker, du)
            self.summed_over_tiles(v, dm, term)
            du += term

    # The four transforms of a piece.

    def _x_to_planes(self, worker: Worker, piece: Piece, x: Array, v: Array) -> None:
        self.inputs.to_planes(worker, piece, x, v)
        worker.lap("input_transform")

    def _planes_to_y(self, worker: Worker, piece: Piece, m: Array, bias: Array, y: Array) -> None:
        if bias is not None:
            m[0] += bias  # plane 0 adds equally to every output of a tile
        self.outputs.to_maps(worker, piece, m, y)
        worker.lap("output_transform")
        height = self.tiling.axes[0].outputs
        self.finish(
            worker, piece.images, slice(piece.rows.start * height, piece.rows.stop * height)
        )

    def _dy_to_planes(self, worker: Worker, piece: Piece, dy: Array, dm: Array) -> None:
        self.outputs.to_planes(worker, piece, dy, dm)
        if self.step.wanted.bias:
            dm[0].sum(0, out=self.bias_sums.term(worker))
            self.bias_sums.add(worker)
        worker.lap("output_transform")

    def _planes_to_dx(self, worker: Worker, piece: Piece, dv: Array, dx: Array) -> None:
        self.inputs.to_maps(worker, piece, dv, dx)
        worker.lap("input_transform")

    # The three products. Each array is planes × rows × columns, with the groups side by side.

    def times_weights(self, v: Array, u: Array, m: Array) -> None:
        product(self._by_group(v), self._by_group(u), self._by_group(m))

    def times_weights_transposed(self, dm: Array, u: Array, dv: Array) -> None:
        np.matmul(self._by_group(dm), self._by_group(u).mT, out=self._by_group(dv))

    def summed_over_tiles(self, v: Array, dm: Array, du: Array) -> None:
        product(self._by_group(v).mT, self._by_group(dm), self._by_group(du))

    def _by_group(self, matrices: Array) -> Array:
        planes, rows, _ = matrices.shape
        split = matrices.reshape(planes, rows, self.conv.groups, -1)
        return rearranged(split, "plane row group column -> plane group row column")

    def load_weights(self, t: Tensors) -> None:
        if self.step.has_fixed_weights:
            self._make_u(taps_first(t.w))

    def _make_u(self, w: Array) -> None:
        self.weights.make_u(self.g, w)
        self.u_is_spent = False

    # Set-up, and the work that it declares.

    def declare(self) -> None:
        super().declare()
        conv = self.conv
        tiling = best_tiling(self.method, conv, self.step.has_fixed_weights)
        assert tiling is not None
        self.tiling = tiling
        self.details["tiles"] = tiling.describe()
        widest = max(conv.channels * tiling.subgrids, conv.filters)
        per_tile = tiling.planes * widest
        grid = (conv.batch, *(axis.tiles for axis in tiling.axes))
        self.pieces = Pieces(self, grid, 2 * PIECE // per_tile, LEAST_SHARED // per_tile)
        self.inputs, self.outputs = transformers(self, conv, tiling, self.pieces)
        self.planes = planes = TilePlanes(self, conv, tiling, self.pieces)
        has_blocks = not planes.by_piece and planes.block_pieces < self.pieces.count
        self.weights = WeightPlanes(self, conv, tiling, is_summed=has_blocks)
        self.bias_sums = PartialSums(self, conv.filters, self.pieces.count)
        summed = self.weights.matrix if self.step.wanted.weights else 0
        if planes.by_piece:
            self.du_sums = PartialSums(self, tiling.planes * summed, self.pieces.count)
        elif has_blocks:
            self.du_term = self.per_worker(min(planes.step, tiling.planes) * summed)

    def prepare(self, t: Tensors) -> None:
        self.inputs.transform, self.g, self.outputs.transform = self.tiling.transforms(self.dtype)
        macs = self.planes.block_pieces * self.pieces.most_windows * self.weights.matrix
        least = LEAST_SHARED_MACS // macs
        self.plane_groups = self.thread_pool.split(self.tiling.planes, self.planes.step, least)

    def forward_stages(self) -> Stages:
        stages = self.stages("input_transform", "gemm", "output_transform")
        stages["input_transform"] += Work(flops=-self.inputs.flops_saved())
        return stages if self.step.has_fixed_weights else self.stages("weight_transform") | stages

    def backward_stages(self) -> Stages:
        names = ["output_transform"]
        if self.step.wanted.weights:
            names += ["weight_gemm", "weight_transform"]
        if self.step.wanted.data:
            names += ["data_gemm", "input_transform"]
        return self.stages(*names)

    def stage_name(self, name: str) -> str:
        return name

    def stages(self, *names: str) -> Stages:
        conv, tiling = self.conv, self.tiling
        tiles, filters = conv.batch * tiling.tiles, conv.group_filters
        planes, depth, _ = self.weights.shape
        u = tiling.transformed_weights(conv)
        v, m = planes * tiles * self.planes.channels, planes * tiles * conv.filters

        def gemms(purpose: str, rows: int, columns: int, terms: int) -> Work:
            gemm = Gemm(purpose, rows, columns, terms, count=planes * conv.groups)
            return multiplying([gemm], u + v + m)

        stages = {
            "input_transform": Work(tiling.input_flops(conv), conv.input_values + v),
            "weight_transform": Work(tiling.weight_flops(conv), conv.weight_values + u),
            "output_transform": Work(tiling.output_flops(conv), conv.output_values + m),
            "gemm": gemms(FORWARD, filters, tiles, depth),
            "weight_gemm": gemms(WEIGHT_GRADIENT, filters, depth, tiles),
            "data_gemm": gemms(DATA_GRADIENT, depth, tiles, filters),
        }
        return {name: stages[name] for name in names}
