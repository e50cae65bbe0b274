"""Layers that only change the order of a blob's values: one strided copy each way."""

from __future__ import annotations

from layertime.backends.cuda.base import GpuKernel
from layertime.backends.cuda.strided import Strided
from layertime.backends.cuda.views import View
from layertime.backends.kernel import LayerT
from layertime.layers.base import Tensors
from layertime.layers.shaping import Reshaping, Transposing


class Reordering(GpuKernel[LayerT]):
    def in_the_tops_order(self, x: View) -> View:
        return x

    def declare(self) -> None:
        bottom, top = self.step.bottoms[0], self.step.tops[0]
        x, y = self.in_the_tops_order(self.view(bottom)), self.view(top)
        if len(x.merged()) == 1:  # which can take any shape
            x = x.reshape(y.shape)
        y = y.reshape(x.shape)
        self.there, self.back = Strided(self, "COPY", y, x), Strided(self, "COPY", x, y)

    def forward(self, t: Tensors) -> None:
        self.there(t.y, t.x)

    def backward(self, t: Tensors) -> None:
        self.back(t.dx, t.dy)


class TransposingKernel(Reordering[Transposing]):
    def in_the_tops_order(self, x: View) -> View:
        return x.reshape(self.layer.grid).transpose(self.layer.order)


class ReshapingKernel(Reordering[Reshaping]):
    """For a reshape that cannot be a view, because one side is an image."""
