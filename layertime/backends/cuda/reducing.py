"""Reduce, and Caffe's Reduction: more users of `kernels/strided.cu`."""

from __future__ import annotations

from layertime.backends.cuda.base import GpuKernel
from layertime.backends.cuda.strided import Strided
from layertime.backends.cuda.teams import Teams
from layertime.layers.arithmetic import Reduction
from layertime.layers.base import Tensors
from layertime.layers.reducing import Reduce

# What each term is, and how the terms are combined.
REDUCTIONS = {
    "SUM": ("COPY", "SUM"),
    "MEAN": ("COPY", "SUM"),
    "ASUM": ("MAGNITUDE", "SUM"),
    "SUMSQ": ("SQUARED", "SUM"),
    "L2": ("SQUARED", "ROOT_OF_SUM"),
    "MAX": ("COPY", "MAXIMUM"),
    "MIN": ("NEGATE", "MAXIMUM"),  # with a factor of -1
}


class ReduceKernel(GpuKernel[Reduce]):
    def declare(self) -> None:
        layer = self.layer
        x, y = self.view(self.step.bottoms[0]), self.view(self.step.tops[0]).reshape(layer.kept)
        term, reduction = REDUCTIONS[layer.operation]
        factor = {"MEAN": 1 / layer.terms, "MIN": -1}.get(layer.operation, 1)
        self.value = Strided(self, term, y, x, factor=factor, reduction=reduction)
        self.extremes = Teams(self, x, layer.axes) if reduction == "MAXIMUM" else None
        if self.extremes:
            self.views = (self.extremes.by_value(x), self.extremes.by_value(y))
            self.traits = ("several_passes",) if self.step.runs_backward else ()
        elif layer.operation == "L2":
            self.gradient = Strided(self, "TIMES_DIRECTION", x, y, x, y)
        else:
            self.gradient = Strided(self, "COPY", x, y, factor=factor)

    def forward(self, t: Tensors) -> None:
        self.value(t.y, t.x)

    def backward(self, t: Tensors) -> None:
        if self.extremes:
            self.extremes.launch("share_among_extremes", 1, t.x, t.y, t.dy, t.dx, *self.views)
        elif self.layer.operation == "L2":
            self.gradient(t.dx, t.dy, t.x, t.y)
        else:
            self.gradient(t.dx, t.dy)


class ReductionKernel(GpuKernel[Reduction]):
    def declare(self) -> None:
        layer, x, y = self.layer, self.view(self.step.bottoms[0]), self.view(self.step.tops[0])
        y = y.reshape(y.shape + (1,) * (len(x.shape) - len(y.shape)))
        term, _ = REDUCTIONS[layer.operation]
        self.value = Strided(self, term, y, x, factor=layer.factor)
        if layer.operation == "ASUM":
            self.gradient = Strided(self, "TIMES_SIGN", x, y, x, factor=layer.factor)
        elif layer.operation == "SUMSQ":
            self.gradient = Strided(self, "MULTIPLY", x, y, x, factor=2 * layer.factor)
        else:
            self.gradient = Strided(self, "COPY", x, y, factor=layer.factor)

    def forward(self, t: Tensors) -> None:
        self.value(t.y, t.x)

    def backward(self, t: Tensors) -> None:
        self.gradient(t.dx, t.dy, t.x if self.layer.reads_bottoms else None)
