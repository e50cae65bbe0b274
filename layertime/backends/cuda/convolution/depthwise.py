"""Depthwise convolution, directly: with one channel for each filter, there is no matrix."""

from __future__ import annotations

from layertime.backends.cuda.base import maps_across
from layertime.backends.cuda.convolution.base import ConvolutionKernel
from layertime.backends.kernel import Stages
from layertime.backends.stages import bias_stage, unlowered_work
from layertime.graph.plan import Step
from layertime.layers.base import Array
from layertime.layers.convolution import Convolution
from layertime.support.units import ceil_div


class Depthwise(ConvolutionKernel):
    engine = "depthwise"
    traits = ("outside_blas",)

    @classmethod
    def supports(cls, step: Step) -> bool:
        assert isinstance(step.layer, Convolution)
        return super().supports(step) and step.layer.conv.is_depthwise

    def declare(self) -> None:
        super().declare()
        conv = self.conv
        x_inner, y_inner = (conv.channels, conv.filters) if self.channels_last else (1, 1)
        self.filters = (conv.filters, conv.group_filters, x_inner, y_inner)
        self.across = maps_across(y_inner)
        self.blocks = ceil_div(conv.filters, self.across)
        slices = self.slices(self.blocks, conv.batch * conv.pixels * self.across)
        self.parts = self.scratch(slices, conv.weight_values, dtype=self.wide)

    def forward_stages(self) -> Stages:
        return {"direct": unlowered_work(self.layer)} | bias_stage(self.step, backward=False)

    def backward_stages(self) -> Stages:
        stages = bias_stage(self.step, backward=True)
        if products := self.layer.backward_gemms(self.step.wanted):
            stages["direct"] = unlowered_work(self.layer, len(products))
        return stages

    def convolve(self, x: Array, w: Array, y: Array) -> None:
        self.launch.each("depthwise_forward", y.size, x, w, y, self.filters, self.window)
        self.lap("direct")

    def gradients(self, x: Array, w: Array, dy: Array, dx: Array, dw: Array) -> None:
        if dw is not None:
            parts = self.parts.array
            blocks = len(parts) * self.blocks
            sizes = (len(x), len(parts), self.across, self.filters, self.window)
            self.launch.blocks("depthwise_weight_gradient", blocks, x, dy, parts, *sizes)
            self.launch.each("sum_slices", dw.size, parts, dw, len(parts))
        if dx is not None:
            self.launch.each(
                "depthwise_data_gradient", dx.size, dy, w, dx, self.filters, self.window
            )
        self.lap("direct")
