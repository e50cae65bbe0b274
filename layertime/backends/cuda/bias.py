"""A convolution's bias as a pass of its own, for an engine that computes only the products."""

from __future__ import annotations

from layertime.backends.cuda.base import Channels, GpuKernel
from layertime.layers.base import Tensors
from layertime.layers.convolution import Convolution


class ConvolutionBias(GpuKernel[Convolution]):
    def declare(self) -> None:
        self.channels = Channels(self, self.around(self.step.tops[0], 1))

    def forward(self, t: Tensors) -> None:
        self.channels.add_bias(t.y, t.b)

    def backward(self, t: Tensors) -> None:
        self.channels.bias_gradient(t.dy, t.db)
