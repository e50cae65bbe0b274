"""Permute, ShuffleChannel and the layers that trade pixels for channels: one strided copy each."""

from __future__ import annotations

from layertime.backends.cuda.base import GpuKernel
from layertime.backends.cuda.strided import Strided
from layertime.layers.base import Tensors
from layertime.layers.shaping import Transposing


class TransposingKernel(GpuKernel[Transposing]):
    def declare(self) -> None:
        x = self.view(self.step.bottoms[0]).reshape(self.layer.grid).transpose(self.layer.order)
        y = self.view(self.step.tops[0]).reshape(x.shape)
        self.there, self.back = Strided(self, "COPY", y, x), Strided(self, "COPY", x, y)

    def forward(self, t: Tensors) -> None:
        self.there(t.y, t.x)

    def backward(self, t: Tensors) -> None:
        self.back(t.dx, t.dy)
