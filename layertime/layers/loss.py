"""Losses. Each gives one number, whose gradient is the layer's loss weight."""

from __future__ import annotations

import math

import numpy as np

from layertime.layers.activation import sigmoid, softplus
from layertime.layers.base import (
    POSITIVE,
    Array,
    Arrays,
    Layer,
    Shape,
    Tensors,
    Values,
    around,
    count_values,
    labels,
)
from layertime.layers.normalization import softmax
from layertime.layers.work import Wanted

SMALLEST_FLOAT = float(np.finfo(np.float32).tiny)
LOG_FLOOR = 1e-20


class Labelled(Layer):
    """Compares class scores in its first bottom with the labels in its second."""

    bottom_count = (2, 2)
    reads_bottoms = True
    ignored: int | None = None

    def read_classes(self, axis: int, axes: int = 1) -> None:
        self.split = around(self.bottoms[0], axis, axes)
        self.require_count(1, self.split[0] * self.split[2])

    def passes_gradient(self, bottom: int) -> bool:
        return bottom == 0

    def accepts(self, bottom: int) -> Values | None:
        return labels(self.split[1]) if bottom == 1 else None

    def truth(self, t: Tensors) -> Array:
        """True at each item's own class, shaped as `split`; all false for an ignored item."""
        label = t.bottoms[1].reshape(self.split[0], 1, self.split[2]).astype(t.xp.int32)
        one_hot = label == t.xp.arange(self.split[1], dtype=t.xp.int32)[:, None]
        return one_hot if self.ignored is None else one_hot & (label != self.ignored)


class Normalized(Labelled):
    """A loss that `loss_param` can tell to ignore a label, and what to divide by."""

    loss_weight = 1.0

    def read_normalization(self, default: str) -> None:
        config = self.spec.fields["loss_param"]
        self.ignored = config["ignore_label"]
        if "normalize" in config:
            default = "VALID" if config["normalize"] else "BATCH_SIZE"
        mode = config.get("normalization", default)
        everything = math.prod(self.bottoms[1])
        fixed = {"FULL": everything, "BATCH_SIZE": self.split[0], "NONE": 1}
        # None stands for the count of labels that are not ignored.
        self.divisor: int | None = fixed.get(mode, everything if self.ignored is None else None)

    def normalizer(self, t: Tensors) -> Array:
        if self.divisor is not None:
            return self.divisor
        valid = (t.bottoms[1].astype(t.xp.int32) != self.ignored).sum()
        return t.xp.maximum(valid, 1).astype(t.x.dtype)


class SoftmaxWithLoss(Normalized):
    types = ("SoftmaxWithLoss",)
    functions = ("exp", "log")
    block = "softmax_param"
    top_count = (1, 2)
    flops_per_element = (5, 2)
    floor = SMALLEST_FLOAT

    def setup(self) -> list[Shape]:
        self.read_classes(self.axis())
        self.read_normalization("VALID")
        self.saved_elements = math.prod(self.bottoms[0])
        return [(), self.bottoms[0]] if len(self.spec.tops) == 2 else [()]

    def values_read_backward(self, wanted: Wanted) -> int:
        """The loss weight, the labels, and the probabilities in place of the scores."""
        return 1 + count_values(self.bottoms)

    def target(self, t: Tensors) -> Array:
        """How much each class's log-probability counts."""
        return self.truth(t).astype(t.x.dtype)

    def forward(self, t: Tensors) -> Arrays:
        xp = t.xp
        t.saved["p"] = p = softmax(xp, t.x.reshape(self.split), 1)
        loss = -(self.target(t) * xp.log(xp.maximum(p, self.floor))).sum()
        return [loss / self.normalizer(t), p]

    def backward(self, t: Tensors) -> Arrays:
        target = self.target(t)
        error = t.saved["p"] * target.sum(1, keepdims=True) - target
        return [error * (t.dy / self.normalizer(t))]


class InfogainLoss(SoftmaxWithLoss):
    """Row `label` of a matrix H weighs the classes. An H in a file is never read: it is I."""

    types = ("InfogainLoss",)
    block = "infogain_loss_param"
    bottom_count = (2, 3)
    floor = LOG_FLOOR

    def setup(self) -> list[Shape]:
        tops = super().setup()
        if len(self.bottoms) == 3:
            self.require_count(2, self.split[1] ** 2)
        return tops

    def accepts(self, bottom: int) -> Values | None:
        return POSITIVE if bottom == 2 else super().accepts(bottom)

    def target(self, t: Tensors) -> Array:
        one_hot, classes = super().target(t), self.split[1]
        if len(t.bottoms) == 2:
            return one_hot
        return (one_hot.swapaxes(1, 2) @ t.bottoms[2].reshape(classes, classes)).swapaxes(1, 2)


class SigmoidCrossEntropyLoss(Normalized):
    types = ("SigmoidCrossEntropyLoss",)
    functions = ("exp", "log")
    flops_per_element = (8, 6)

    def setup(self) -> list[Shape]:
        self.require_axes(1)
        self.require_count(1, math.prod(self.bottoms[0]))
        self.split = (self.bottoms[0][0], 1, math.prod(self.bottoms[0][1:]))
        self.read_normalization("BATCH_SIZE")
        return [()]

    def accepts(self, bottom: int) -> Values | None:
        return Values(0, 1) if bottom == 1 else None

    def _counted(self, t: Tensors, terms: Array) -> Array:
        if self.ignored is None:
            return terms
        return terms * (t.bottoms[1].reshape(terms.shape).astype(t.xp.int32) != self.ignored)

    def forward(self, t: Tensors) -> Arrays:
        terms = softplus(t.xp, t.x) - t.x * t.bottoms[1].reshape(t.x.shape)
        return [self._counted(t, terms).sum() / self.normalizer(t)]

    def backward(self, t: Tensors) -> Arrays:
        error = sigmoid(t.xp, t.x) - t.bottoms[1].reshape(t.x.shape)
        return [self._counted(t, error) * (t.dy / self.normalizer(t))]


class PerImageLoss(Labelled):
    """One label an image; all the rest of the first bottom is class scores."""

    loss_weight = 1.0
    flops_per_element = (4, 4)

    def setup(self) -> list[Shape]:
        self.require_axes(1)
        self.read_classes(1, len(self.bottoms[0]))
        return [()]


class MultinomialLogisticLoss(PerImageLoss):
    types = ("MultinomialLogisticLoss",)
    functions = ("log",)

    def accepts(self, bottom: int) -> Values | None:
        return super().accepts(bottom) or POSITIVE

    def forward(self, t: Tensors) -> Arrays:
        p = t.xp.maximum(t.x.reshape(self.split), LOG_FLOOR)
        return [-(self.truth(t) * t.xp.log(p)).sum() / len(p)]

    def backward(self, t: Tensors) -> Arrays:
        p = t.xp.maximum(t.x.reshape(self.split), LOG_FLOOR)
        return [self.truth(t) / p * (-t.dy / len(p))]


class HingeLoss(PerImageLoss):
    types = ("HingeLoss",)
    block = "hinge_loss_param"

    def _margins(self, t: Tensors) -> tuple[Array, Array]:
        sign = 1 - 2 * self.truth(t).astype(t.x.dtype)
        return t.xp.maximum(1 + sign * t.x.reshape(self.split), 0), sign

    def forward(self, t: Tensors) -> Arrays:
        margins, _ = self._margins(t)
        return [(margins**2 if self.config["norm"] == "L2" else margins).sum() / len(margins)]

    def backward(self, t: Tensors) -> Arrays:
        margins, sign = self._margins(t)
        slope = 2 * margins if self.config["norm"] == "L2" else margins > 0
        return [sign * slope * (t.dy / len(margins))]


class EuclideanLoss(Layer):
    types = ("EuclideanLoss",)
    bottom_count = (2, 2)
    loss_weight = 1.0
    reads_bottoms = True
    flops_per_element = (3, 2)

    def setup(self) -> list[Shape]:
        self.require_axes(1)
        self.require_count(1, math.prod(self.bottoms[0]))
        return [()]

    def difference(self, t: Tensors) -> Array:
        return (t.x - t.bottoms[1].reshape(t.x.shape)).reshape(len(t.x), -1)

    def forward(self, t: Tensors) -> Arrays:
        return [(self.difference(t) ** 2).sum() / (2 * len(t.x))]

    def backward(self, t: Tensors) -> Arrays:
        dx = self.difference(t) * (t.dy / len(t.x))
        return [dx, -dx]


class ContrastiveLoss(EuclideanLoss):
    """Pulls similar pairs together, and pushes the others a margin apart."""

    types = ("ContrastiveLoss",)
    block = "contrastive_loss_param"
    bottom_count = (3, 3)

    def setup(self) -> list[Shape]:
        tops = super().setup()
        self.require_count(2, self.bottoms[0][0])
        return tops

    def passes_gradient(self, bottom: int) -> bool:
        return bottom < 2

    def accepts(self, bottom: int) -> Values | None:
        return labels(2) if bottom == 2 else None

    def _pairs(self, t: Tensors) -> tuple[Array, Array]:
        """Each pair's loss, and the factor that turns its difference into a gradient."""
        xp, margin = t.xp, self.config["margin"]
        similar = t.bottoms[2].ravel().astype(xp.int32) != 0
        squared = (self.difference(t) ** 2).sum(1)
        if self.config["legacy_version"]:
            loss = xp.maximum(margin - squared, 0)
            push = xp.sign(loss)
        else:
            shortfall = xp.maximum(margin - xp.sqrt(squared), 0)
            loss, push = shortfall**2, shortfall / (xp.sqrt(squared) + 1e-4)
        return xp.where(similar, squared, loss), xp.where(similar, 1, -push)

    def forward(self, t: Tensors) -> Arrays:
        return [self._pairs(t)[0].sum() / (2 * len(t.x))]

    def backward(self, t: Tensors) -> Arrays:
        dx = self._pairs(t)[1][:, None] * self.difference(t) * (t.dy / len(t.x))
        return [dx, -dx]
