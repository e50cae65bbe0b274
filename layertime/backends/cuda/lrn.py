"""LRN, across channels or within one."""

from __future__ import annotations

import math

from layertime.backends.cuda.base import GpuKernel
from layertime.layers.base import Tensors
from layertime.layers.normalization import LRN

USUAL_BETA = 0.75


class LrnKernel(GpuKernel[LRN]):
    def declare(self) -> None:
        bottom, backward, reach = (
            self.step.bottoms[0],
            self.step.runs_backward,
            self.layer.size // 2,
        )
        shape = bottom.shape
        if self.layer.across:
            _, channels, inner = self.around(bottom, 1)
            self.neighbours = (1, channels, inner, 0, reach)
        else:
            self.neighbours = (shape[2], shape[3], self.inner(bottom), reach, reach)
        self.power = (self.layer.beta, self.layer.beta == USUAL_BETA)
        self.scale = self.scratch(math.prod(shape), dtype=self.wide, kept=backward)
        self.ratios = self.scratch(math.prod(shape) if backward else 0, dtype=self.wide)
        self.functions = () if self.layer.beta == USUAL_BETA else ("pow",)
        self.traits = ("several_passes",) if backward else ()

    def forward(self, t: Tensors) -> None:
        constants = (self.neighbours, self.layer.k, self.layer.alpha, *self.power)
        self.launch.each("lrn", t.x.size, t.x, t.y, self.scale.array, *constants)

    def backward(self, t: Tensors) -> None:
        layer, arrays = self.layer, (t.x, t.dy, self.scale.array, self.ratios.array)
        self.launch.each("lrn_ratios", t.x.size, *arrays, *self.power)
        self.launch.each(
            "lrn_backward", t.x.size, *arrays, t.dx, self.neighbours, layer.alpha, *self.power
        )
