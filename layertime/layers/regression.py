"""The forks' losses on the size of a difference, and the layers that judge scores."""

from __future__ import annotations

import math

from layertime.layers.base import (
    POSITIVE,
    Array,
    Arrays,
    Disputed,
    Layer,
    Shape,
    Tensors,
    Values,
    around,
    axis_letters,
)
from layertime.layers.loss import Labelled


class Regression(Disputed):
    """Compares its first bottom with its second, or with zero if there is none."""

    loss_weight = 1.0
    reads_bottoms = True

    def setup(self) -> list[Shape]:
        self.require_axes(1)
        for other in range(1, len(self.bottoms)):
            self.require_count(other, math.prod(self.bottoms[0]))
        return [()]

    def passes_gradient(self, bottom: int) -> bool:
        return bottom < 2

    def difference(self, t: Tensors) -> Array:
        return t.x if len(t.bottoms) == 1 else t.x - t.bottoms[1].reshape(t.x.shape)

    def gradients(self, t: Tensors, dx: Array) -> Arrays:
        """The target's gradient is the opposite of the prediction's."""
        target_learns = len(t.bottoms) > 1 and t.bottom_diffs[1] is not None
        return [dx, -dx] if target_learns else [dx]


class L1Loss(Regression):
    """The sum of |difference|, or in FlowNet that of each pixel's length across the channels."""

    types = ("L1Loss",)
    block = "l1_loss_param"
    bottom_count = (1, 2)

    def setup(self) -> list[Shape]:
        tops, config = super().setup(), self.config
        self.split = batch, channels, pixels = around(self.bottoms[0], 1)
        self.divisor = batch * pixels if config["normalize_by_num_entries"] else batch
        self.by_pixel, self.plateau = config["l2_per_location"], config["plateau"]
        self.channel_weight = 1 / channels if config["l2_prescale_by_channels"] else 1
        subtractions = len(self.bottoms) - 1
        # Forward takes a size or a square and adds it; backward takes a sign and scales it.
        forward = backward = subtractions + 2
        if self.by_pixel:
            self.functions = ("sqrt",)
            backward += 1  # it squares and adds again, then scales
        elif self.plateau > 0:
            forward, backward = forward + 3, backward + 3  # a size, a comparison and a product
        self.flops_per_element = (forward, backward)
        return tops

    def _counted(self, t: Tensors) -> Array:
        """The differences, without those so small that they lie on the plateau."""
        difference = self.difference(t)
        return difference * (abs(difference) >= self.plateau) if self.plateau > 0 else difference

    def _lengths(self, t: Tensors, difference: Array) -> tuple[Array, Array]:
        """Each pixel's length, and whether it lies beyond the plateau."""
        squared = (difference**2).sum(1, keepdims=True) * self.channel_weight
        counts = squared >= max(self.plateau, 0) ** 2
        return t.xp.sqrt(squared * counts + self.config["epsilon"]), counts

    def forward(self, t: Tensors) -> Arrays:
        if not self.by_pixel:
            return [abs(self._counted(t)).sum() / self.divisor]
        lengths, _ = self._lengths(t, self.difference(t).reshape(self.split))
        return [lengths.sum() / self.divisor]

    def backward(self, t: Tensors) -> Arrays:
        scale = t.dy / self.divisor
        if not self.by_pixel:
            return self.gradients(t, t.xp.sign(self._counted(t)) * scale)
        difference = self.difference(t).reshape(self.split)
        lengths, counts = self._lengths(t, difference)
        return self.gradients(t, difference * (counts / lengths * self.channel_weight * scale))


class SmoothL1Loss(Regression):
    """Fast R-CNN's. With k = sigma², it is k d² / 2 where |d| < 1 / k, and else |d| − 1 / 2k.

    A third bottom weighs each difference d, and a fourth each term of the sum.
    """

    types = ("SmoothL1Loss",)
    block = "smooth_l1_loss_param"
    bottom_count = (2, 4)

    def setup(self) -> list[Shape]:
        self.steepness = self.config["sigma"] ** 2
        if not 0 < self.steepness < math.inf:
            cause = f"sigma is {self.config['sigma']:g}."
            raise self.error(cause, "sigma", remedy="Use a positive number, such as 1.")
        weights = len(self.bottoms) - 2
        # Both passes find d and its slope: a subtraction, a product and two comparisons.
        backward = 5 + weights
        if weights:
            backward += 1  # the inner weight counts once in d and once in the chain rule
        self.flops_per_element = (8 + weights, backward)
        return super().setup()

    def accepts(self, bottom: int) -> Values | None:
        return POSITIVE if bottom >= 2 else None

    def _weighted(self, t: Tensors, values: Array, bottom: int) -> Array:
        if bottom >= len(t.bottoms):
            return values
        return values * t.bottoms[bottom].reshape(values.shape)

    def _difference_and_slope(self, t: Tensors) -> tuple[Array, Array]:
        d = self._weighted(t, self.difference(t), bottom=2)
        return d, t.xp.clip(self.steepness * d, -1, 1)

    def forward(self, t: Tensors) -> Arrays:
        d, slope = self._difference_and_slope(t)
        terms = slope * (d - slope / (2 * self.steepness))  # both pieces at once
        return [self._weighted(t, terms, bottom=3).sum() / len(t.x)]

    def backward(self, t: Tensors) -> Arrays:
        _, slope = self._difference_and_slope(t)
        slope = self._weighted(t, self._weighted(t, slope, bottom=2), bottom=3)
        return self.gradients(t, slope * (t.dy / len(t.x)))


class Accuracy(Labelled):
    types = ("Accuracy",)
    block = "accuracy_param"
    top_count = (1, 2)
    flops_per_element = (1, 0)

    def setup(self) -> list[Shape]:
        self.read_classes(self.axis())
        self.ignored = self.config["ignore_label"]
        if self.positive("top_k") > self.split[1]:
            raise self.error(f"top_k must be at most the {self.split[1]} classes.", "top_k")
        return [(), (self.split[1],)] if len(self.spec.tops) == 2 else [()]

    def passes_gradient(self, bottom: int) -> bool:
        return False

    def forward(self, t: Tensors) -> Arrays:
        xp, scores, truth = t.xp, t.x.reshape(self.split), self.truth(t)
        own = (scores * truth).sum(1, keepdims=True)
        rank = (scores >= own).sum(1, keepdims=True)  # a tie counts against the true class
        hits, counts = (truth & (rank <= self.config["top_k"])).sum((0, 2)), truth.sum((0, 2))
        return [hits.sum() / xp.maximum(counts.sum(), 1), hits / xp.maximum(counts, 1)]


class ArgMax(Layer):
    types = ("ArgMax",)
    block = "argmax_param"
    finds_smallest = False
    flops_per_element = (1, 0)

    def setup(self) -> list[Shape]:
        self.require_axes(1)
        shape, self.top_k = self.bottoms[0], self.positive("top_k")
        if "axis" in self.config:
            axis = self.axis()
            self.split, top = around(shape, axis), (*shape[:axis], self.top_k, *shape[axis + 1 :])
            self.axis_names = [names := axis_letters(len(shape), without=[axis]), names]
            if self.top_k == 1 and not self.config["keep_dims"]:
                top, self.axis_names = top[:axis] + top[axis + 1 :], [names, names.replace(".", "")]
        else:
            self.split = around(shape, 1, len(shape))
            rows = 2 if self.config["out_max_val"] else 1  # the places, then the values
            top = (shape[0], rows, self.top_k) + (1,) * (len(shape) - 3)
        self.places_named = 0 if self.config["out_max_val"] and self.axis_names else self.split[1]
        if self.top_k > 1:
            self.traits = ("sorting",)
        if self.top_k > self.split[1]:
            raise self.error(f"top_k must be at most the {self.split[1]} candidates.", "top_k")
        return [top]

    def passes_gradient(self, bottom: int) -> bool:
        return False

    def forward(self, t: Tensors) -> Arrays:
        xp, x = t.xp, t.x.reshape(self.split)
        scores = -x if self.finds_smallest else x
        if self.top_k > 1:
            best = xp.argsort(scores, 1, kind="stable")[:, ::-1][:, : self.top_k]
        elif self.config["prefer_first"]:
            best = scores.argmax(1)[:, None]
        else:  # of equal values Caffe takes the last
            best = self.split[1] - 1 - scores[:, ::-1].argmax(1)[:, None]
        if not self.config["out_max_val"]:
            return [best]
        values = xp.take_along_axis(x, best, 1)
        return [values if "axis" in self.config else xp.stack([best.astype(x.dtype), values], 1)]
