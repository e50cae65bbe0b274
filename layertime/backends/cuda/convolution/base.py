"""What the convolution engines share: the bias, and the order of the three products."""

from __future__ import annotations

from layertime.backends.cuda.base import Channels, GpuKernel
from layertime.backends.cuda.launcher import window_argument
from layertime.backends.cuda.views import orders_differ
from layertime.backends.kernel import UnsupportedError
from layertime.graph.plan import Step
from layertime.layers.base import Array, Tensors
from layertime.layers.convolution import Convolution, Deconvolution


class ConvolutionKernel(GpuKernel[Convolution]):
    @classmethod
    def supports(cls, step: Step) -> bool:
        layer = step.layer
        return isinstance(layer, Convolution) and (layer.is_planar or layer.is_on_series)

    def declare(self) -> None:
        self.conv = self.layer.conv
        self.channels_last = self.device.channels_last and self.layer.is_planar
        permuted = self.channels_last and orders_differ(self.conv.weight_shape)
        if permuted != self.is_permuted(self.step.weights[0].data):
            raise UnsupportedError("its filters are shared with a layer that keeps Caffe's order")
        self.window = window_argument(self.conv.window, self.conv.size)
        self.bias = Channels(self, self.around(self.step.tops[0], 1))
        self.is_deconvolution = isinstance(self.layer, Deconvolution)
        # The stages that `convolve`'s product and dx's product are billed to.
        self.y_stage, self.dx_stage = "gemm", "data_gemm"
        if self.is_deconvolution:
            self.y_stage, self.dx_stage = "data_gemm", "gemm"

    def convolve(self, x: Array, w: Array, y: Array) -> None:
        raise NotImplementedError

    def gradients(self, x: Array, w: Array, dy: Array, dx: Array, dw: Array) -> None:
        """Fill whichever of dx and dw is not None."""
        raise NotImplementedError

    def forward(self, t: Tensors) -> None:
        if self.is_deconvolution:
            self.gradients(x=None, w=t.w, dy=t.x, dx=t.y, dw=None)
        else:
            self.convolve(t.x, t.w, t.y)
        self.bias.add_bias(t.y, t.b)

    def backward(self, t: Tensors) -> None:
        self.bias.bias_gradient(t.dy, t.db)
        if not self.is_deconvolution:
            if t.dx is not None or t.dw is not None:
                self.gradients(t.x, t.w, t.dy, t.dx, t.dw)
            return
        if t.dw is not None:
            self.gradients(x=t.dy, w=t.w, dy=t.x, dx=None, dw=t.dw)
        if t.dx is not None:
            self.convolve(t.dy, t.w, t.dx)


class ConvolutionBias(GpuKernel[Convolution]):
    def declare(self) -> None:
        self.channels = Channels(self, self.around(self.step.tops[0], 1))

    def forward(self, t: Tensors) -> None:
        self.channels.add_bias(t.y, t.b)

    def backward(self, t: Tensors) -> None:
        self.channels.bias_gradient(t.dy, t.db)
