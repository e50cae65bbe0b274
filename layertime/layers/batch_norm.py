"""Batch normalisation: Caffe's layer, NVIDIA's extension of it, and the two dialects of `BN`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from layertime.layers.base import (
    NEAR_ONE,
    Array,
    Arrays,
    Layer,
    Param,
    Shape,
    Tensors,
    Values,
    around,
)
from layertime.layers.work import Wanted


@dataclass(frozen=True)
class RunningStatistics:
    """Which parameters hold them, and how they move: stored = decay · stored + gain · batch's."""

    mean: int
    variance: int
    counter: int | None  # Caffe stores sums, and in this parameter what to divide them by
    decay: float
    gain: float
    variance_gain: float


class Normalizing(Layer):
    """y = (x − mean) / √(variance + eps) for each channel, then perhaps · scale + shift."""

    in_place = keeps_layout = on_images = True
    uses_batch: bool  # or else the stored statistics
    eps: float
    running: RunningStatistics | None = None
    affine: int | None = None  # the scale's place among the parameters; the shift follows it

    def setup(self) -> list[Shape]:
        self.require_axes(1)
        shape = self.bottoms[0]
        self.split = around(shape, 1)
        self.channels, self.count = self.split[1], self.split[0] * self.split[2]
        self.spread = (-1,) + (1,) * (len(shape) - 2)
        self.read_dialect()
        self.reads_bottoms = self.affine is not None
        self.reads_tops = self.uses_batch and not self.reads_bottoms
        self.flops_per_element = (5, 7) if self.uses_batch else (2, 1)
        return [shape]

    def read_dialect(self) -> None:
        raise NotImplementedError

    def values_read_backward(self, wanted: Wanted) -> int:
        """dy, and x or y wherever the normalised input is needed."""
        needs_input = self.uses_batch or any(wanted.params)
        return 2 * self.elements() if needs_input else self.elements()

    def scale_and_shift(self, arrays: Arrays) -> tuple[Array, Array]:
        """Of the parameters or their gradients, these two; or None for both."""
        if self.affine is None:
            return None, None
        return arrays[self.affine], arrays[self.affine + 1]

    def stored_statistics(self, xp: Any, params: Arrays, dtype: Any) -> tuple[Array, Array]:
        if self.running is None:
            return xp.zeros(self.channels, dtype), xp.ones(self.channels, dtype)
        mean, variance = params[self.running.mean], params[self.running.variance]
        if self.running.counter is None:
            return mean.ravel(), variance.ravel()
        counter = params[self.running.counter]
        factor = 1 / xp.where(counter == 0, math.inf, counter)  # nothing counted yet gives zeros
        return mean * factor, variance * factor

    def update_statistics(self, params: Arrays, mean: Array, variance: Array) -> None:
        if running := self.running:
            news = {running.mean: running.gain * mean}
            news[running.variance] = running.variance_gain * variance
            for index, new in news.items():
                stored = params[index]
                stored[...] = running.decay * stored + new.reshape(stored.shape)
            if running.counter is not None:
                params[running.counter][...] = running.decay * params[running.counter] + 1

    def _sum(self, values: Array) -> Array:
        return values.reshape(self.split).sum((0, 2)).reshape(self.spread)

    def forward(self, t: Tensors) -> Arrays:
        if self.uses_batch:
            mean = self._sum(t.x) / self.count
            variance = self._sum((t.x - mean) ** 2) / self.count
            self.update_statistics(t.params, mean, variance)
        else:
            stored = self.stored_statistics(t.xp, t.params, t.x.dtype)
            mean, variance = (values.reshape(self.spread) for values in stored)
        t.saved.update(mean=mean, inverse_std=1 / t.xp.sqrt(variance + self.eps))
        y = (t.x - mean) * t.saved["inverse_std"]
        if self.affine is None:
            return [y]
        scale, shift = self.scale_and_shift(t.params)
        return [y * scale.reshape(self.spread) + shift.reshape(self.spread)]

    def backward(self, t: Tensors) -> Arrays:
        dy, normal, gain = t.dy, t.y, t.saved["inverse_std"]
        dparams: list[Array] = []
        if self.affine is not None:
            normal = (t.x - t.saved["mean"]) * gain
            gain = gain * t.params[self.affine].reshape(self.spread)
            dparams = [None] * self.affine + [self._sum(dy * normal), self._sum(dy)]
        if self.uses_batch:  # every input also moved the mean and the variance
            dy = dy - (self._sum(dy) + normal * self._sum(dy * normal)) / self.count
        return [dy * gain, *dparams]


class BatchNorm(Normalizing):
    types = ("BatchNorm",)
    block = "batch_norm_param"
    ignores_propagate_down = True

    def read_dialect(self) -> None:
        config, shape = self.config, (self.channels,)
        self.uses_batch = not config.get("use_global_stats", self.spec.phase == "TEST")
        self.eps = config["eps"]
        unbiased = self.count / max(self.count - 1, 1)
        self.running = RunningStatistics(0, 1, 2, config["moving_average_fraction"], 1, unbiased)
        self.params = [
            Param(shape, learned=False),
            Param(shape, NEAR_ONE, learned=False),
            Param((1,), Values(1, 1), learned=False),
        ]
        if config["scale_bias"] or "scale_filler" in config or "bias_filler" in config:
            self.affine = 3
            self.params += [Param(shape, NEAR_ONE), Param(shape)]


class BN(Normalizing):
    """SegNet's has a scale and a shift. That of PSPNet and TSN adds running statistics."""

    types = ("BN",)
    block = "bn_param"

    def read_dialect(self) -> None:
        config, shape = self.config, (1, self.channels, 1, 1)
        learned = not config["frozen"]
        self.affine = 0
        self.params = [Param(shape, NEAR_ONE, learned), Param(shape, learned=learned)]
        if any(name in config for name in ("scale_filler", "shift_filler", "bn_mode")):
            self.uses_batch = config["bn_mode"] == "LEARN"
            self.eps = 1e-9
            return
        self.uses_batch = learned and self.spec.phase == "TRAIN"
        self.eps = config["eps"]
        gain = 1 - config["momentum"]
        self.running = RunningStatistics(2, 3, None, config["momentum"], gain, gain)
        self.params += [Param(shape, learned=False), Param(shape, NEAR_ONE, learned=False)]
