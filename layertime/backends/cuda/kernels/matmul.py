"""InnerProduct and MatMul, with one cuBLAS call for each product."""

from __future__ import annotations

import math
from typing import Any

from layertime.backends.cuda.base import Channels, GpuKernel
from layertime.backends.cuda.blas import Matrices
from layertime.backends.cuda.kernels.strided import Strided
from layertime.backends.cuda.views import View
from layertime.backends.kernel import Stages
from layertime.backends.stages import GEMM_STAGES, bias_stage, merged
from layertime.graph.plan import Edge
from layertime.layers.base import Array, Shape, Tensors
from layertime.layers.dense import InnerProduct, MatMul
from layertime.layers.work import Gemm, Work, multiplying


class InnerProductKernel(GpuKernel[InnerProduct]):
    """Its weights follow Caffe's order, so it reorders a channels-last bottom, which is smaller."""

    def declare(self) -> None:
        self.bias = Channels(self, (self.layer.rows, self.layer.outputs, 1))
        self.require_caffe_order(*self.step.tops)
        bottom, wanted = self.step.bottoms[0], self.step.wanted
        self.reorders = self.is_permuted(bottom)
        if self.reorders:
            size = math.prod(bottom.shape)
            self.channels, self.pixels = bottom.shape[1], math.prod(bottom.shape[2:])
            self.flat_x = self.scratch(size, kept=wanted.weights)
            self.flat_dx = self.scratch(size if wanted.data else 0)

    def _by_output(self, weights: Array) -> Matrices:
        layer = self.layer
        if layer.transposed:
            return Matrices(weights, layer.outputs).T
        return Matrices(weights, layer.depth)

    def forward_stages(self) -> Stages:
        product = self._stages(self.layer.forward_gemms())
        return self._reorder_stage() | product | bias_stage(self.step, backward=False)

    def backward_stages(self) -> Stages:
        products = self._stages(self.layer.backward_gemms(self.step.wanted))
        if self.step.wanted.data:
            products |= self._reorder_stage()
        return bias_stage(self.step, backward=True) | products

    def _reorder_stage(self) -> Stages:
        values = self.layer.rows * self.layer.depth
        return {"reorder": Work(values=2 * values)} if self.reorders else {}

    def _transpose(self, source: Array, target: Array, rows: int, columns: int) -> None:
        self.launch.each("transpose", source.size, source, target, columns, rows)
        self.lap("reorder")

    def _input(self, t: Tensors) -> Matrices:
        return Matrices(self.flat_x.array if self.reorders else t.x, self.layer.depth)

    def _stages(self, gemms: list[Gemm]) -> Stages:
        return {
            GEMM_STAGES[g.purpose]: multiplying([g], g.m * g.k + g.k * g.n + g.m * g.n)
            for g in gemms
        }

    def forward(self, t: Tensors) -> None:
        rows, depth, outputs = self.layer.rows, self.layer.depth, self.layer.outputs
        if self.reorders:
            self._transpose(t.x, self.flat_x.array, self.pixels, self.channels)
        x, y = self._input(t), Matrices(t.y, outputs)
        self.device.blas.gemm(x, self._by_output(t.w).T, y, (rows, outputs, depth))
        self.lap("gemm")
        self.bias.add_bias(t.y, t.b)

    def backward(self, t: Tensors) -> None:
        rows, depth, outputs = self.layer.rows, self.layer.depth, self.layer.outputs
        x, dy, gemm = self._input(t), Matrices(t.dy, outputs), self.device.blas.gemm
        self.bias.bias_gradient(t.dy, t.db)
        if t.dw is not None:
            if self.layer.transposed:
                gemm(x.T, dy, Matrices(t.dw, outputs), (depth, outputs, rows))
            else:
                gemm(dy.T, x, Matrices(t.dw, depth), (outputs, depth, rows))
            self.lap("weight_gemm")
        if t.dx is not None:
            dx = self.flat_dx.array if self.reorders else t.dx
            gemm(dy, self._by_output(t.w), Matrices(dx, depth), (rows, depth, outputs))
            self.lap("data_gemm")
            if self.reorders:
                self._transpose(dx, t.dx, self.channels, self.pixels)


class Stack:
    """A blob as cuBLAS takes it: row-major matrices, the same distance apart.

    A blob that lies channels-last, or that broadcasts along only some of the stack's axes, goes
    through a copy. So does the gradient of any that broadcasts, on its way to being summed.
    """

    def __init__(
        self, kernel: GpuKernel[Any], edge: Edge, shape: Shape, stack: Shape, is_written: bool
    ) -> None:
        self.kernel, (rows, self.columns) = kernel, shape[-2:]
        own, matrices = kernel.view(edge), math.prod(shape[:-2])
        whole = View.dense(edge.shape)
        broadcasts = matrices < math.prod(stack)
        if broadcasts:
            own, whole = own.reshape(shape), View.dense((*stack, rows, self.columns))
        is_permuted = kernel.is_permuted(edge)
        self.copies_in = is_permuted or (broadcasts and matrices > 1)
        self.copies_out = is_written and (is_permuted or broadcasts)
        self.size, self.distance = own.size, rows * self.columns
        self.read_distance = 0 if broadcasts and not self.copies_in else self.distance
        self.copy = kernel.scratch(whole.size if self.copies_in or self.copies_out else 0)
        self.copying = Work(values=own.size + whole.size)
        if self.copies_in:
            self.copy_in = Strided(kernel, "COPY", whole, own)
        if self.copies_out:
            self.copy_out = Strided(kernel, "COPY", own, whole)

    def to_read(self, blob: Array) -> Matrices:
        if self.copies_in:
            self.copy_in(self.copy.array, blob)
            self.kernel.lap("reorder")
        return Matrices(
            self.copy.array if self.copies_in else blob, self.columns, self.read_distance
        )

    def to_write(self, blob: Array) -> Matrices:
        return Matrices(self.copy.array if self.copies_out else blob, self.columns, self.distance)

    def finish(self, blob: Array) -> None:
        if self.copies_out:
            self.copy_out(blob, self.copy.array)
            self.kernel.lap("reorder")

    def reading(self) -> Stages:
        return {"reorder": self.copying} if self.copies_in else {}

    def writing(self) -> Stages:
        return {"reorder": self.copying} if self.copies_out else {}

    def values_multiplied(self, is_written: bool = False) -> int:
        is_copy = self.copies_out if is_written else self.copies_in
        return self.copy.shape[0] if is_copy else self.size


class MatMulKernel(GpuKernel[MatMul]):
    def declare(self) -> None:
        layer, (first, second), wanted = self.layer, self.step.bottoms, self.step.wanted.bottoms
        stack = layer.y_shape[:-2]
        self.a = Stack(self, first, layer.a_shape, stack, is_written=wanted[0])
        self.b = Stack(self, second, layer.b_shape, stack, is_written=wanted[1])
        self.y = Stack(self, self.step.tops[0], layer.y_shape, stack, is_written=True)

    def _multiply(
        self, left: Matrices, right: Matrices, out: Stack, blob: Array, mnk: tuple[int, int, int]
    ) -> None:
        self.device.blas.gemm(left, right, out.to_write(blob), mnk, self.layer.count)
        self.lap("gemm" if out is self.y else "data_gemm")
        out.finish(blob)

    def forward(self, t: Tensors) -> None:
        sizes = (self.layer.rows, self.layer.columns_of_b, self.layer.depth)
        self._multiply(self.a.to_read(t.x), self.b.to_read(t.bottoms[1]), self.y, t.y, sizes)

    def backward(self, t: Tensors) -> None:
        rows, columns, depth = self.layer.rows, self.layer.columns_of_b, self.layer.depth
        (a, b), (da, db), dy = t.bottoms, t.bottom_diffs, self.y.to_read(t.dy)
        if da is not None:
            self._multiply(dy, self.b.to_read(b).T, self.a, da, (rows, depth, columns))
        if db is not None:
            self._multiply(self.a.to_read(a).T, dy, self.b, db, (depth, columns, rows))

    def _product(self, gemm: Gemm, left: Stack, right: Stack, out: Stack) -> Stages:
        values = left.values_multiplied() + right.values_multiplied()
        work = multiplying([gemm], values + out.values_multiplied(is_written=True))
        return {"gemm" if out is self.y else "data_gemm": work}

    def forward_stages(self) -> Stages:
        [gemm] = self.layer.forward_gemms()
        product = self._product(gemm, self.a, self.b, self.y)
        return merged(self.a.reading(), self.b.reading(), product, self.y.writing())

    def backward_stages(self) -> Stages:
        gemms, parts = self.layer.backward_gemms(self.step.wanted), [self.y.reading()]
        pairs = [(self.a, self.b), (self.b, self.a)]
        for is_wanted, (own, other) in zip(self.step.wanted.bottoms, pairs, strict=True):
            if is_wanted:
                product = self._product(gemms.pop(0), self.y, other, own)
                parts += [other.reading(), product, own.writing()]
        return merged(*parts)
