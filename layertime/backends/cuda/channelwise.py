"""InnerProduct and Scale: users of `kernels/channelwise.cu`."""

from __future__ import annotations

import math

from layertime.backends.cuda.base import Channels, GpuKernel
from layertime.backends.cuda.blas import Matrices
from layertime.backends.kernel import Stages, UnsupportedError
from layertime.backends.stages import GEMM_STAGES, bias_stage
from layertime.layers.arithmetic import Scale
from layertime.layers.base import Array, Tensors, around
from layertime.layers.dense import InnerProduct
from layertime.layers.work import (
    Gemm,
    Work,
    multiplying,
)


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


class ScaleKernel(GpuKernel[Scale]):
    def declare(self) -> None:
        self.channels = self._channels()
        wanted = self.step.wanted
        if wanted.bottoms[0] and (any(wanted.params) or self.layer.wants_operand(wanted)):
            self.traits = ("several_passes",)

    def _channels(self) -> Channels:
        """The axes that the operand covers, as the blob is stored."""
        x, *operands = self.step.bottoms
        split, params = self.layer.split, [weight.data for weight in self.step.weights]
        if not self.is_permuted(x) or split[1] == 1:
            self.require_caffe_order(*operands, *params)
            return Channels(self, split)
        if operands and operands[0].shape == x.shape and not params:
            return Channels(self, split)  # value for value, and both lie alike
        self.require_caffe_order(*operands, *params)
        images, channels, rows, columns = x.shape
        pixels = rows * columns
        for axis in range(4):
            if split == around(x.shape, axis):
                return Channels(self, self.around(x, axis))
        if split == around(x.shape, 2, axes=2):
            return Channels(self, (images, pixels, channels))
        if split == around(x.shape, 0, axes=2):  # as in squeeze-and-excitation
            return Channels(self, (pixels, channels, 1), images)
        raise UnsupportedError("channels-last, the operand's axes lie in another order")

    def forward(self, t: Tensors) -> None:
        scale, _ = self.layer.operands(t)
        bias, _ = self.layer.bias(t)
        self.channels.scale_shift(t.x, t.y, scale, bias)

    def backward(self, t: Tensors) -> None:
        scale, dscale = self.layer.operands(t)
        _, dbias = self.layer.bias(t)
        if dscale is not None or dbias is not None:
            self.channels.sum_in_slices(t.dy, t.x)
            self.channels.finish(dbias, dscale)
        if t.dx is not None:
            self.channels.scale_shift(t.dy, t.dx, scale, None)
