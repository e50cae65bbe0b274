"""What the convolution engines share: the bias, and the order of the three products."""

from __future__ import annotations

from layertime.backends.cuda.base import Channels, GpuKernel
from layertime.backends.cuda.launcher import window_argument
from layertime.backends.kernel import Tensors
from layertime.graph.plan import Step
from layertime.layers.base import Array, around
from layertime.layers.convolution import Convolution, Deconvolution


class ConvolutionKernel(GpuKernel[Convolution]):
    @classmethod
    def supports(cls, step: Step) -> bool:
        return isinstance(step.layer, Convolution) and step.layer.is_planar

    def declare(self) -> None:
        self.conv = self.layer.conv
        self.window = window_argument(self.conv.window, self.conv.size)
        self.bias = Channels(self, around(self.layer.tops[0], 1))
        self.transposed = isinstance(self.layer, Deconvolution)

    def convolve(self, x: Array, w: Array, y: Array) -> None:
        raise NotImplementedError

    def gradients(self, x: Array, w: Array, dy: Array, dx: Array, dw: Array) -> None:
        """Fill whichever of dx and dw is not None."""
        raise NotImplementedError

    def forward(self, t: Tensors) -> None:
        if self.transposed:
            self.gradients(None, t.w, t.x, t.y, None)
        else:
            self.convolve(t.x, t.w, t.y)
        self.bias.add_bias(t.y, t.b)

    def backward(self, t: Tensors) -> None:
        self.bias.bias_gradient(t.dy, t.db)
        if not self.transposed:
            self.gradients(t.x, t.w, t.dy, t.dx, t.dw)
            return
        self.gradients(t.dy, t.w, t.x, None, t.dw)
        if t.dx is not None:
            self.convolve(t.dy, t.w, t.dx)
