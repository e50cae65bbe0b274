"""InnerProduct and Scale: users of `kernels/channelwise.cu`."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from layertime.backends.cuda.base import Channels, GpuKernel
from layertime.backends.cuda.blas import Matrices
from layertime.backends.cuda.kernels.activation import Chain
from layertime.backends.kernel import Stages, UnsupportedError
from layertime.backends.stages import GEMM_STAGES, bias_stage
from layertime.layers.arithmetic import Scale
from layertime.layers.base import Array, Arrays, Tensors, around, count_values, nth
from layertime.layers.batch_norm import Normalizing
from layertime.layers.dense import InnerProduct
from layertime.layers.fused import FusedNormalization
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


class Statistics:
    """Each channel's mean and inverse deviation: the batch's, or else the stored ones."""

    def __init__(self, kernel: GpuKernel[Any], norm: Normalizing) -> None:
        self.kernel, self.norm = kernel, norm
        self.channels = Channels(kernel, kernel.around(kernel.step.bottoms[0], 1))
        self.mean = kernel.scratch(norm.channels, dtype=kernel.wide, kept=True)
        self.inverse_std = kernel.scratch(norm.channels, dtype=kernel.wide, kept=True)

    def find(self, x: Array, params: Arrays) -> None:
        norm, channels, launch = self.norm, self.channels, self.kernel.launch
        results, running = (self.mean.array, self.inverse_std.array), norm.running
        if not norm.uses_batch:
            launch.each(
                "stored_statistics", norm.channels, *self._stored(params), *results, norm.eps
            )
            return
        channels.sum_in_slices(x, x, centred=True)
        arrays = (x, *channels.parts(), *results, *self._stored(params))
        sizes = (channels.shares, channels.inner, norm.count)
        rates = (running.decay, running.gain, running.variance_gain) if running else (0, 0, 0)
        launch.each("batch_statistics", norm.channels, *arrays, *sizes, norm.eps, *rates)

    def _stored(self, params: Arrays) -> tuple[Array, Array, Array]:
        """The running mean, variance and counter; None for what this dialect lacks."""
        running = self.norm.running
        if running is None:
            return None, None, None
        counter = None if running.counter is None else params[running.counter]
        return params[running.mean], params[running.variance], counter


class BatchNormKernel(GpuKernel[Normalizing]):
    def declare(self) -> None:
        self.statistics = Statistics(self, self.layer)
        self.channels = self.statistics.channels
        self.moments = self.scratch(2, self.layer.channels, dtype=self.wide)
        if self.layer.uses_batch:
            self.traits = ("several_passes",)

    def forward(self, t: Tensors) -> None:
        layer, found = self.layer, self.statistics
        found.find(t.x, t.params)
        arrays = (found.mean.array, found.inverse_std.array, *layer.scale_and_shift(t.params))
        sizes = (layer.channels, self.channels.inner)
        self.launch.each("normalize", t.x.size, t.x, t.y, *arrays, *sizes)

    def backward(self, t: Tensors) -> None:
        layer, channels = self.layer, self.channels
        source, mean = (t.y, None) if layer.affine is None else (t.x, self.statistics.mean.array)
        statistics = (mean, self.statistics.inverse_std.array)
        if layer.uses_batch or any(self.step.wanted.params):
            channels.sum_in_slices(t.dy, source)
            results = (self.moments.array, *layer.scale_and_shift(t.param_diffs))
            arrays: Arrays = (*channels.parts(), *statistics, *results)
            sizes = (channels.shares, layer.count)
            self.launch.each("normalize_moments", layer.channels, *arrays, *sizes)
        if t.dx is not None:
            moments = self.moments.array if layer.uses_batch else None
            scale, _ = layer.scale_and_shift(t.params)
            arrays = (t.dy, source, t.dx, *statistics, moments, scale)
            sizes = (layer.channels, channels.inner)
            self.launch.each("normalize_backward", t.dx.size, *arrays, *sizes)


class FusedNormalizationKernel(GpuKernel[FusedNormalization]):
    """A sweep for the batch's statistics, and one for y. Backward, one for its sums and one for dx.

    The members' means, scales and shifts come to one mean, gain and offset for each channel.
    """

    def declare(self) -> None:
        layer, wanted = self.layer, self.step.wanted
        self.require_caffe_order(*(weight.data for weight in self.step.weights))
        self.chain = Chain(self, layer.activation)
        self.functions = self.chain.formula.functions
        self.statistics = Statistics(self, layer.norm) if layer.norm else None
        outer, self.count, inner = self.chain.split
        self.values_in_a_channel = outer * inner
        self.gain = self.scratch(self.count, dtype=self.wide, kept=True)
        self.offset = self.scratch(self.count, dtype=self.wide, kept=True)
        self.moments = self.scratch(2, self.count, dtype=self.wide)
        self.uses_batch = layer.norm is not None and layer.norm.uses_batch
        if self.uses_batch or (wanted.data and any(wanted.params)):
            self.traits = ("several_passes",)

    def backward_work(self) -> Work:
        """Where the activation's slope uses y, the kernels compute it again from x."""
        work = super().backward_work()
        unread = count_values(self.layer.tops) if self.layer.reads_tops else 0
        return replace(work, values=work.values - unread)

    def _leak(self, arrays: Arrays) -> Array:
        return nth(self.layer.share_of(self.layer.activation, arrays), 0)

    def _inverse_std(self) -> Array:
        return self.statistics.inverse_std.array if self.statistics else None

    def _chain(self, t: Tensors) -> tuple[Any, ...]:
        mean = self.statistics.mean.array if self.statistics else None
        affine = (mean, self.gain.array, self.offset.array)
        return self.chain.arguments(t.x, leak=self._leak(t.params), affine=affine)

    def forward(self, t: Tensors) -> None:
        if self.statistics:
            self.statistics.find(t.x, self.layer.share_of(self.layer.norm, t.params))
        factors = (self._inverse_std(), *self.layer.scales_and_shifts(t.params))
        self.launch.each("join_affines", self.count, *factors, self.gain.array, self.offset.array)
        self.chain.forward(self._chain(t), t.y)

    def backward(self, t: Tensors) -> None:
        chain, channels = self._chain(t), self.chain.channels
        if self.uses_batch or any(self.step.wanted.params):
            self.chain.sum_in_slices(chain, t.dy, self._leak(t.param_diffs), of_z=True)
            own_scale, own_shift, scale, _ = self.layer.scales_and_shifts(t.params)
            sums = (*channels.parts(), channels.shares, self.values_in_a_channel)
            factors = (self._inverse_std(), own_scale, own_shift, scale)
            results = (*self.layer.scales_and_shifts(t.param_diffs), self.moments.array)
            self.launch.each("affine_gradients", self.count, *sums, *factors, *results)
        if t.dx is not None:
            moments = self.moments.array if self.uses_batch else None
            self.chain.backward(chain, t.dy, t.dx, None, moments)
