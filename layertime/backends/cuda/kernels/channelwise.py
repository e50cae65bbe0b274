"""Scale and BatchNorm, alone or fused, by `channelwise.cu` and `fused.cu`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from layertime.backends.cuda.base import Channels, GpuKernel
from layertime.backends.cuda.kernels.activation import Chain
from layertime.graph.plan import Step
from layertime.layers.arithmetic import Scale
from layertime.layers.base import Array, Arrays, Tensors, count_values, nth
from layertime.layers.batch_norm import Normalizing
from layertime.layers.fused import FusedNormalization
from layertime.layers.work import Work


class ScaleKernel(GpuKernel[Scale]):
    """Both parameters' gradients come from one sweep, where `BiasOrScaleKernel` takes two."""

    @classmethod
    def supports(cls, step: Step) -> bool:
        assert isinstance(step.layer, Scale)
        return step.layer.is_per_channel

    def declare(self) -> None:
        self.require_caffe_order(*(weight.data for weight in self.step.weights))
        self.channels = Channels(self, self.around(self.step.bottoms[0], 1))
        if self.step.wanted.data and any(self.step.wanted.params):
            self.traits = ("several_passes",)

    def forward(self, t: Tensors) -> None:
        self.channels.scale_shift(t.x, t.y, t.w, t.b)

    def backward(self, t: Tensors) -> None:
        if t.dw is not None or t.db is not None:
            self.channels.sum_in_slices(t.dy, t.x)
            self.channels.finish(t.db, t.dw)
        if t.dx is not None:
            self.channels.scale_shift(t.dy, t.dx, t.w, None)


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
