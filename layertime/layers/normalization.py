"""Normalisation within one image: softmax, LRN, MVN, L2, and layer and group normalisation."""

from __future__ import annotations

import math
from typing import Any, ClassVar

from layertime.layers.base import (
    NEAR_ONE,
    Array,
    Arrays,
    Layer,
    Param,
    Shape,
    Strict,
    Tensors,
    around,
)
from layertime.layers.broadcasting import summed_to
from layertime.layers.im2col import im2col
from layertime.layers.window import Window, im2col_elements
from layertime.layers.work import Wanted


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


NORM_SETTINGS = "eps:float=1e-5 scale_term:bool=true bias_term:bool=true"


class Standardizing(Strict):
    """y = scale · (x - mean) / √(variance + eps) + bias"""

    in_place = keeps_layout = True

    def declare_params(self, first_axis: int, stop_axis: int) -> None:
        """The scale and the bias have one value for each place along these axes."""
        shape = self.bottoms[0]
        self.eps: float = self.config["eps"]
        if not 0 <= self.eps < math.inf:
            remedy = "Use a small positive number, such as 1e-5."
            raise self.bad_setting(f"eps is {self.eps:g}.", "eps", remedy=remedy)
        self.has_scale: bool = self.config["scale_term"]
        self.has_bias: bool = self.config["bias_term"]
        own = shape[first_axis:stop_axis]
        self.spread = own + (1,) * (len(shape) - stop_axis)
        if self.has_scale:
            self.params.append(Param(own, NEAR_ONE))
        if self.has_bias:
            self.params.append(Param(own))
        self.flops_per_element = (5 + len(self.params), 0)
        self.saved_elements = 2 * math.prod(shape)  # at most, with the inverse deviations

    def mean(self, values: Array) -> Array:
        """Of each set that is normalised together, shaped to broadcast against the values."""
        raise NotImplementedError

    def forward(self, t: Tensors) -> Arrays:
        unit = t.x - self.mean(t.x)
        inverse = 1 / t.xp.sqrt(self.mean(unit * unit) + self.eps)
        unit *= inverse
        t.saved["unit"], t.saved["inverse"] = unit, inverse
        y = unit * t.params[0].reshape(self.spread) if self.has_scale else unit
        return [y + t.params[-1].reshape(self.spread) if self.has_bias else y]

    def backward(self, t: Tensors) -> Arrays:
        unit = t.saved["unit"]
        gradients = [None if t.dx is None else self._bottom_gradient(t, unit)]
        if self.has_scale:
            wanted = t.param_diffs[0] is not None
            gradients.append(summed_to(t.dy * unit, self.spread) if wanted else None)
        if self.has_bias:
            wanted = t.param_diffs[-1] is not None
            gradients.append(summed_to(t.dy, self.spread) if wanted else None)
        return gradients

    def _bottom_gradient(self, t: Tensors, unit: Array) -> Array:
        """Take away the parts that would only move the mean or stretch the variance."""
        dunit = t.dy * t.params[0].reshape(self.spread) if self.has_scale else t.dy
        dx = dunit - self.mean(dunit)
        dx -= unit * self.mean(dunit * unit)
        dx *= t.saved["inverse"]
        return dx

    def backward_flops(self, wanted: Wanted) -> int:
        each = 0
        if wanted.data:
            each += 8 if self.has_scale else 7
        if self.has_scale and wanted.params[0]:
            each += 2
        if self.has_bias and wanted.params[-1]:
            each += 1
        return each * self.elements()

    def values_read_backward(self, wanted: Wanted) -> int:
        read = self.elements()
        if wanted.data or (self.has_scale and wanted.params[0]):
            read += self.elements()  # the normalised values
        if wanted.data and self.has_scale:
            read += math.prod(self.spread)
        return read


class LayerNorm(Standardizing):
    types = ("LayerNorm",)
    block = "layer_norm_param"
    settings = f"axis:int=-1 num_axes:int=-1 {NORM_SETTINGS}"

    def setup(self) -> list[Shape]:
        rank, first, count = len(self.bottoms[0]), self.axis(), self.config["num_axes"]
        if count != -1 and not 1 <= count <= rank - first:
            remedy = f"Use 1 to {rank - first}, or -1 for all axes from axis {first} on."
            cause = f"num_axes {count} does not fit {self.describe(0)}."
            raise self.error(cause, "num_axes", remedy=remedy)
        stop = rank if count == -1 else first + count
        self.axes = tuple(range(first, stop))
        self.declare_params(first, stop)
        return super().setup()

    def mean(self, values: Array) -> Array:
        return values.mean(self.axes, keepdims=True)


class GroupNorm(Standardizing):
    types: ClassVar[tuple[str, ...]] = ("GroupNorm",)
    block = "group_norm_param"
    settings = f"group:uint {NORM_SETTINGS}"

    def setup(self) -> list[Shape]:
        self.groups = self.read_groups()
        self.declare_params(1, 2)
        return super().setup()

    def read_groups(self) -> int:
        self.require_axes(2)
        channels, groups = self.bottoms[0][1], self.positive("group")
        if channels % groups:
            cause = f"{channels} channels do not divide into {groups} groups."
            raise self.error(cause, "group", remedy="Choose a group count that divides them.")
        return groups

    def mean(self, values: Array) -> Array:
        # One axis at a time keeps the inner loops long in either layout, and the sums short.
        for axis in range(2, values.ndim):
            values = values.mean(axis, keepdims=True)
        batch, channels = values.shape[:2]
        by_group = values.reshape(batch, self.groups, -1).mean(2)
        return by_group.repeat(channels // self.groups, 1).reshape(values.shape)


class InstanceNorm(GroupNorm):
    types = ("InstanceNorm",)
    block = "instance_norm_param"
    settings = NORM_SETTINGS

    def read_groups(self) -> int:
        self.require_axes(3)
        return self.bottoms[0][1]
