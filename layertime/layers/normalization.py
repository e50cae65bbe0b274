"""Normalisation within one image: LRN, MVN, L2 and softmax."""

from __future__ import annotations

import math
from typing import Any

from layertime.layers.base import (
    NEAR_ONE,
    Array,
    Arrays,
    Layer,
    Param,
    Shape,
    Tensors,
    around,
)
from layertime.layers.forks import Strict
from layertime.layers.window import Window, im2col, im2col_elements


def softmax(xp: Any, x: Array, axis: int) -> Array:
    powers = xp.exp(x - x.max(axis, keepdims=True))  # the shift prevents overflow
    return powers / powers.sum(axis, keepdims=True)


class Softmax(Layer):
    types = ("Softmax",)
    block = "softmax_param"
    ignores_propagate_down = keeps_layout = reads_tops = True
    flops_per_element = (5, 4)
    functions = ("exp",)

    def setup(self) -> list[Shape]:
        self.split = around(self.bottoms[0], self.axis())
        return super().setup()

    def forward(self, t: Tensors) -> Arrays:
        return [softmax(t.xp, t.x, self.axis())]

    def backward(self, t: Tensors) -> Arrays:
        return [t.y * (t.dy - (t.dy * t.y).sum(self.axis(), keepdims=True))]


class LogSoftmax(Strict):
    types = ("LogSoftmax",)
    block = "softmax_param"
    keeps_layout = reads_tops = True
    flops_per_element = (5, 4)
    functions = ("exp", "log")

    def setup(self) -> list[Shape]:
        self.along = self.axis()
        return super().setup()

    def forward(self, t: Tensors) -> Arrays:
        shifted = t.x - t.x.max(self.along, keepdims=True)
        return [shifted - t.xp.log(t.xp.exp(shifted).sum(self.along, keepdims=True))]

    def backward(self, t: Tensors) -> Arrays:
        return [t.dy - t.xp.exp(t.y) * t.dy.sum(self.along, keepdims=True)]


class LRN(Layer):
    """y = x / (k + alpha · the mean square of its neighbours) ^ beta"""

    types = ("LRN",)
    block = "lrn_param"
    on_images = reads_bottoms = True
    functions = ("pow",)

    def setup(self) -> list[Shape]:
        shape, self.size = self.image(), self.positive("local_size")
        if self.size % 2 == 0:
            raise self.error(f"local_size is {self.size}.", "local_size", remedy="It must be odd.")
        self.across = self.config["norm_region"] == "ACROSS_CHANNELS"
        self.ignores_propagate_down = self.across
        kernel = (self.size, 1) if self.across else (self.size, self.size)
        self.window = Window(kernel, (1, 1), (kernel[0] // 2, kernel[1] // 2), (1, 1))
        self.maps = (shape[0], 1, shape[1], shape[2] * shape[3]) if self.across else shape
        self.k: float = self.config["k"] if self.across else 1.0  # Caffe ignores it there
        self.alpha: float = self.config["alpha"] / self.window.taps
        self.beta: float = self.config["beta"]
        self.saved_elements = math.prod(shape)
        self.flops_per_element = (self.window.taps + 4, self.window.taps + 7)
        return [shape]

    def geometry(self) -> str:
        return f"{self.size} channels" if self.across else f"{self.size}×{self.size} pixels"

    def _neighbour_sum(self, xp: Any, values: Array) -> Array:
        return im2col(xp, values.reshape(self.maps), self.window).sum(2).reshape(values.shape)

    def forward(self, t: Tensors) -> Arrays:
        t.saved["scale"] = self.k + self.alpha * self._neighbour_sum(t.xp, t.x * t.x)
        return [t.x * t.saved["scale"] ** -self.beta]

    def backward(self, t: Tensors) -> Arrays:
        scale = t.saved["scale"]
        direct = t.dy * scale**-self.beta
        through_scale = self._neighbour_sum(t.xp, direct * t.x / scale)
        return [direct - 2 * self.alpha * self.beta * t.x * through_scale]

    def temporary_elements(self) -> int:
        return super().temporary_elements() + im2col_elements(self.window, self.maps)


class MVN(Layer):
    types = ("MVN",)
    block = "mvn_param"
    keeps_layout = ignores_propagate_down = True

    def setup(self) -> list[Shape]:
        self.reads_tops = self.config["normalize_variance"]
        self.flops_per_element = (5, 7) if self.config["normalize_variance"] else (2, 2)
        shape = self.bottoms[0] + (1,) * (4 - len(self.bottoms[0]))
        self.rows = (math.prod(shape[: 1 if self.config["across_channels"] else 2]), -1)
        return [shape]

    def forward(self, t: Tensors) -> Arrays:
        x = t.x.reshape(self.rows)
        y = x - x.mean(1, keepdims=True)
        if not self.config["normalize_variance"]:
            return [y]
        t.saved["std"] = t.xp.sqrt((y * y).mean(1, keepdims=True)) + self.config["eps"]
        return [y / t.saved["std"]]

    def backward(self, t: Tensors) -> Arrays:
        y, dy = t.y.reshape(self.rows), t.dy.reshape(self.rows)
        dx = dy - dy.mean(1, keepdims=True)
        if not self.config["normalize_variance"]:
            return [dx]
        return [(dx - y * (y * dy).mean(1, keepdims=True)) / t.saved["std"]]


class Normalize(Layer):
    """Scales to unit length. SSD's learns a scale; the face-recognition forks' does not."""

    types = ("Normalize",)
    block = "norm_param"
    keeps_layout = reads_bottoms = True
    flops_per_element = (4, 8)

    def setup(self) -> list[Shape]:
        self.require_axes(2)
        self.split = around(self.bottoms[0], 1)
        bare = "normalize_param" in self.spec.fields
        norm = self.spec.fields["normalize_param"]["normalize_type"]
        if norm not in ("L1", "L2"):
            raise self.error(f'normalize_type is "{norm}".', remedy='It must be "L1" or "L2".')
        self.squares = norm == "L2"
        self.axes = (1, 2) if self.config["across_spatial"] and not bare else (1,)
        if not bare:
            shared = self.config["channel_shared"]
            self.params = [Param(() if shared else (self.split[1],), NEAR_ONE)]
        return super().setup()

    def forward(self, t: Tensors) -> Arrays:
        x = t.x.reshape(self.split)
        total = (x * x if self.squares else abs(x)).sum(self.axes, keepdims=True)
        t.saved["length"] = (total + self.config["eps"]) ** (0.5 if self.squares else 1)
        unit = x / t.saved["length"]
        return [unit * t.params[0].reshape(-1, 1) if t.params else unit]

    def backward(self, t: Tensors) -> Arrays:
        unit, dy = t.x.reshape(self.split) / t.saved["length"], t.dy.reshape(self.split)
        dscale = None
        if t.params:
            dscale = (dy * unit).sum(None if self.config["channel_shared"] else (0, 2))
            dy = dy * t.params[0].reshape(-1, 1)
        direction = unit if self.squares else t.xp.sign(unit)
        along = (dy * unit).sum(self.axes, keepdims=True)
        return [(dy - direction * along) / t.saved["length"], dscale]
