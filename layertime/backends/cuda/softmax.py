"""The users of `kernels/softmax.cu`."""

from __future__ import annotations

from layertime.backends.cuda.base import GpuKernel
from layertime.backends.cuda.launcher import BLOCK
from layertime.backends.cuda.teams import Teams
from layertime.backends.cuda.views import View
from layertime.graph.plan import Step
from layertime.layers.base import Tensors, around
from layertime.layers.loss import SoftmaxWithLoss
from layertime.layers.normalization import LogSoftmax, Softmax
from layertime.units import ceil_div


class SoftmaxKernel(GpuKernel[Softmax | LogSoftmax]):
    traits = ("several_passes",)

    def declare(self) -> None:
        view, self.functions = self.view(self.step.bottoms[0]), self.layer.functions
        self.teams = Teams(self, view, [self.layer.axis()])
        self.constants = (self.teams.by_value(view), isinstance(self.layer, LogSoftmax))

    def forward(self, t: Tensors) -> None:
        self.teams.launch("softmax", 2, t.x, t.y, *self.constants)

    def backward(self, t: Tensors) -> None:
        self.teams.launch("softmax_backward", 1, t.y, t.dy, t.dx, *self.constants)


class SoftmaxLossKernel(GpuKernel[SoftmaxWithLoss]):
    functions, traits = ("exp", "log"), ("several_passes",)

    @classmethod
    def supports(cls, step: Step) -> bool:
        return len(step.tops) == 1

    def declare(self) -> None:
        scores, labels = self.step.bottoms
        self.split = self.layer.split
        if self.is_permuted(scores) and self.split == around(scores.shape, 1):
            self.split = self.around(scores, 1)  # the pixels keep their order, as the labels do
        else:
            self.require_caffe_order(scores)
        self.require_caffe_order(labels)
        outer, classes, inner = self.split
        self.teams = Teams(self, View.dense(self.split), [1])
        self.scores = self.teams.by_value(View.dense(self.split))
        self.items = outer * inner
        self.sizes = (classes, inner, -1 if self.layer.ignored is None else self.layer.ignored)
        self.p = self.scratch(self.items * classes, kept=True)
        self.normalizer = self.scratch(1, dtype=self.wide, kept=True)
        self.parts = self.scratch(2, min(ceil_div(self.items, BLOCK), BLOCK), dtype=self.wide)

    def forward(self, t: Tensors) -> None:
        layer, p, (losses, counts) = self.layer, self.p.array, self.parts.array
        self.teams.launch("softmax", 2, t.x, p, self.scores, False)
        arguments = (p, t.bottoms[1], losses, counts, self.items, *self.sizes, layer.floor)
        self.launch.blocks("log_loss_parts", len(losses), *arguments)
        arrays = (losses, counts, t.y, self.normalizer.array)
        self.launch.blocks("log_loss", 1, *arrays, len(losses), layer.divisor or 0)

    def backward(self, t: Tensors) -> None:
        arrays = (self.p.array, t.bottoms[1], t.dy, self.normalizer.array, t.dx)
        self.launch.each("softmax_loss_backward", t.dx.size, *arrays, *self.sizes)
