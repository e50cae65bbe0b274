"""Layers that combine neighbours without weights: pooling, on up to three axes, and LRN."""

from __future__ import annotations

import math

import numpy as np

from layertime.backends.cuda.base import GpuKernel, maps_across
from layertime.backends.cuda.launcher import BLOCK, MAP_AXES, window_argument
from layertime.graph.plan import Step
from layertime.layers.base import Tensors
from layertime.layers.normalization import LRN
from layertime.layers.pooling import Pooling
from layertime.support.units import ceil_div

USUAL_BETA = 0.75


class PoolingKernel(GpuKernel[Pooling]):
    @classmethod
    def supports(cls, step: Step) -> bool:
        assert isinstance(step.layer, Pooling)
        pool = step.layer.pool
        if len(pool.size) > MAP_AXES or max(pool.window.dilation) > 1 or pool.has_empty_windows:
            return False
        return pool.method != "STOCHASTIC" and len(step.tops) == 1

    def declare(self) -> None:
        pool = self.layer.pool
        self.maps_inner = self.inner(self.step.bottoms[0])
        self.geometry = (window_argument(pool.window, pool.size), self.maps_inner)
        ranges = [(0, 1)] * (MAP_AXES - len(pool.size))
        ranges += map(pool.counted, range(len(pool.size)))
        self.counted = (*(first for first, _ in ranges), *(stop for _, stop in ranges))
        self.takes_maximum = pool.method == "MAX"
        whole_map = pool.window.kernel == pool.size and not pool.window.is_padded
        self.blocks_sum_maps = whole_map and pool.window.taps >= BLOCK // 2
        remembers = self.takes_maximum and self.step.runs_backward
        outputs = math.prod(self.layer.tops[0])
        self.winners = self.scratch(outputs if remembers else 0, dtype=np.int32, kept=True)

    def forward(self, t: Tensors) -> None:
        launch, count, inner = self.launch, t.y.size, self.maps_inner
        if self.takes_maximum:
            winners = self.winners.array if self.step.runs_backward else None
            launch.each("max_pool", count, t.x, t.y, winners, *self.geometry, run=inner)
        elif self.blocks_sum_maps:
            across = maps_across(inner)
            sizes = (count, self.layer.pool.window.taps, inner, across)
            launch.blocks("average_map", ceil_div(count, across), t.x, t.y, *sizes)
        else:
            launch.each("average_pool", count, t.x, t.y, *self.geometry, self.counted, run=inner)

    def backward(self, t: Tensors) -> None:
        if self.takes_maximum:
            arrays = (t.dy, self.winners.array, t.dx)
            self.launch.each("max_pool_backward", t.dx.size, *arrays, *self.geometry)
        else:
            sizes = (*self.geometry, self.counted)
            self.launch.each("average_pool_backward", t.dx.size, t.dy, t.dx, *sizes)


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
