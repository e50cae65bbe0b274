"""Normalisation within an image, and softmax, by `standardizing.cu` and `softmax.cu`."""

from __future__ import annotations

import math
from dataclasses import replace

from layertime.backends.cuda.base import GpuKernel
from layertime.backends.cuda.kernels.strided import Strided
from layertime.backends.cuda.launcher import BLOCK
from layertime.backends.cuda.sources import enumerator
from layertime.backends.cuda.thread_groups import ThreadGroups
from layertime.backends.cuda.views import ABSENT, View
from layertime.backends.kernel import UnsupportedError
from layertime.graph.plan import Step
from layertime.layers.base import Array, Arrays, Tensors, around
from layertime.layers.loss import SoftmaxWithLoss
from layertime.layers.normalization import MVN, GroupNorm, LayerNorm, LogSoftmax, Softmax
from layertime.layers.work import Work
from layertime.support.units import ceil_div

SPREAD = "ROOT_OF_VARIANCE_AND_EPS"


class StandardizingKernel(GpuKernel[LayerNorm | GroupNorm]):
    """Its backward may read neither x nor y, so forward keeps the normalised values."""

    traits = ("several_passes",)

    def declare(self) -> None:
        layer, wanted = self.layer, self.step.wanted
        self.require_caffe_order(*(weight.data for weight in self.step.weights))
        x, params = self.view(self.step.bottoms[0]), View.dense(layer.spread)
        if layer.has_scale and wanted.params[0]:
            self.scale_gradient = Strided(self, "MULTIPLY", params, x, x)
        if layer.has_bias and wanted.params[-1]:
            self.bias_gradient = Strided(self, "COPY", params, x)
        if isinstance(layer, GroupNorm):
            images, channels, *size = x.shape
            groups = (layer.groups, channels // layer.groups)
            x, params = (
                x.reshape((images, *groups, *size)),
                params.reshape(groups + layer.spread[1:]),
            )
            self.thread_groups = ThreadGroups(self, x, range(2, len(x.shape)))
        else:
            self.thread_groups = ThreadGroups(self, x, layer.axes)
        self.constants = (
            enumerator(SPREAD),
            self.thread_groups.by_value(x),
            self.thread_groups.by_value(params),
        )
        self.keeps = wanted.data or (layer.has_scale and wanted.params[0])
        self.unit = self.scratch(x.size if self.keeps else 0, kept=True)
        self.inverses = self.scratch(self.thread_groups.count, dtype=self.wide, kept=True)

    def forward_work(self) -> Work:
        work = super().forward_work()
        return replace(work, values=work.values + self.unit.shape[0])

    def _scale_and_bias(self, arrays: Arrays) -> tuple[Array, Array]:
        layer = self.layer
        return arrays[0] if layer.has_scale else None, arrays[-1] if layer.has_bias else None

    def forward(self, t: Tensors) -> None:
        kept = (self.unit.array if self.keeps else None, self.inverses.array)
        arguments = (t.x, t.y, *kept, *self._scale_and_bias(t.params), self.layer.eps)
        self.thread_groups.launch("standardize", 2, *arguments, *self.constants)

    def backward(self, t: Tensors) -> None:
        (scale, _), (dscale, dbias) = map(self._scale_and_bias, (t.params, t.param_diffs))
        if dscale is not None:
            self.scale_gradient(dscale, t.dy, self.unit.array)
        if dbias is not None:
            self.bias_gradient(dbias, t.dy)
        if t.dx is not None:  # last, because it may be dy
            arrays = (t.dy, t.dx, self.unit.array, self.inverses.array, scale)
            self.thread_groups.launch("standardize_backward", 2, *arrays, *self.constants)


class MvnKernel(GpuKernel[MVN]):
    """Its top is the normalised values."""

    traits = ("several_passes",)

    def declare(self) -> None:
        bottom, top = self.step.bottoms[0], self.step.tops[0]
        if self.is_permuted(bottom) != self.is_permuted(top):
            raise UnsupportedError("channels-last, its bottom and its top lie in different orders")
        x, (sets, _) = self.view(top), self.layer.rows
        first = 1 if sets == math.prod(top.shape[:1]) else 2
        self.thread_groups = ThreadGroups(self, x, range(first, len(x.shape)))
        self.divides = self.layer.reads_tops
        spread = enumerator("DEVIATION_AND_EPS" if self.divides else "NO_SPREAD")
        self.constants = (spread, self.thread_groups.by_value(x), ABSENT)
        self.sums = 2 if self.divides else 1
        self.inverses = self.scratch(sets, dtype=self.wide, kept=True)

    def forward(self, t: Tensors) -> None:
        arguments = (t.x, t.y, None, self.inverses.array, None, None, self.layer.config["eps"])
        self.thread_groups.launch("standardize", self.sums, *arguments, *self.constants)

    def backward(self, t: Tensors) -> None:
        arrays = (t.dy, t.dx, t.y if self.divides else None, self.inverses.array, None)
        self.thread_groups.launch("standardize_backward", self.sums, *arrays, *self.constants)


class SoftmaxKernel(GpuKernel[Softmax | LogSoftmax]):
    traits = ("several_passes",)

    def declare(self) -> None:
        view, self.functions = self.view(self.step.bottoms[0]), self.layer.functions
        self.thread_groups = ThreadGroups(self, view, [self.layer.axis()])
        self.constants = (self.thread_groups.by_value(view), isinstance(self.layer, LogSoftmax))

    def forward(self, t: Tensors) -> None:
        self.thread_groups.launch("softmax", 2, t.x, t.y, *self.constants)

    def backward(self, t: Tensors) -> None:
        self.thread_groups.launch("softmax_backward", 1, t.y, t.dy, t.dx, *self.constants)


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
        self.thread_groups = ThreadGroups(self, View.dense(self.split), [1])
        self.scores = self.thread_groups.by_value(View.dense(self.split))
        self.items = outer * inner
        self.sizes = (classes, inner, -1 if self.layer.ignored is None else self.layer.ignored)
        self.p = self.scratch(self.items * classes, kept=True)
        self.normalizer = self.scratch(1, dtype=self.wide, kept=True)
        self.parts = self.scratch(2, min(ceil_div(self.items, BLOCK), BLOCK), dtype=self.wide)

    def forward(self, t: Tensors) -> None:
        layer, p, (losses, counts) = self.layer, self.p.array, self.parts.array
        self.thread_groups.launch("softmax", 2, t.x, p, self.scores, False)
        arguments = (p, t.bottoms[1], losses, counts, self.items, *self.sizes, layer.floor)
        self.launch.blocks("log_loss_parts", len(losses), *arguments)
        arrays = (losses, counts, t.y, self.normalizer.array)
        self.launch.blocks("log_loss", 1, *arrays, len(losses), layer.divisor or 0)

    def backward(self, t: Tensors) -> None:
        arrays = (self.p.array, t.bottoms[1], t.dy, self.normalizer.array, t.dx)
        self.launch.each("softmax_loss_backward", t.dx.size, *arrays, *self.sizes)
