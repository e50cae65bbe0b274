"""What the CPU's convolutions share, and how a deconvolution uses the same three products."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from layertime.backends.cpu.base import CpuKernel, nhwc, repeated
from layertime.backends.cpu.team import Worker
from layertime.graph.plan import Step
from layertime.layers.axes import rearranged
from layertime.layers.base import Array, Tensors
from layertime.layers.convolution import Convolution, Deconvolution

MOST_PADDING = 16  # times the pixels that a map and its windows hold
SMALL_MAP = 2**14  # pixels; up to here any padding is affordable

EVERY_FILTER = slice(None)
Epilogue = Callable[[Worker, slice, slice], None]  # on ranges of the batch's rows, and of filters


def taps_first(weights: Array) -> Array:
    """Weights or their gradient, with their axes as they are stored. None stays None."""
    if weights is None:
        return None
    return rearranged(weights, "filter channel row column -> row column channel filter")


def add_bias(worker: Worker, outputs: Array, bias_row: Array) -> None:
    """The row may repeat the bias: NumPy is faster with a long inner loop."""
    rows = outputs.reshape(-1, len(bias_row))
    rows += bias_row
    worker.lap("bias")


class ConvolutionKernel(CpuKernel[Convolution]):
    """`convolve` and `gradients` take maps as N, H, W, C and weights with their taps first."""

    finishes_pieces = (
        False  # true if `convolve` calls `finish` or `finish_filters` for every output
    )
    _epilogue: Epilogue | None = None

    @classmethod
    def supports(cls, step: Step) -> bool:
        if not (isinstance(step.layer, Convolution) and step.layer.is_planar):
            return False
        # These kernels make the padding, which a huge stride or dilation then steps over.
        conv = step.layer.conv
        used = math.prod(conv.size) + conv.window.taps * conv.pixels
        return math.prod(conv.window.padded_size(conv.size)) <= max(MOST_PADDING * used, SMALL_MAP)

    def declare(self) -> None:
        self.conv = self.layer.conv
        self.is_deconvolution = isinstance(self.layer, Deconvolution)
        # The stages that `convolve`'s product and dx's product are billed to.
        self.y_stage, self.dx_stage = "gemm", "data_gemm"
        if self.is_deconvolution:
            self.y_stage, self.dx_stage = "data_gemm", "gemm"

    def convolve(self, x: Array, w: Array, bias: Array, y: Array) -> None:
        raise NotImplementedError

    def gradients(self, x: Array, w: Array, dy: Array, dx: Array, dw: Array, db: Array) -> None:
        """Fill whichever of dx, dw and db is not None."""
        raise NotImplementedError

    def finish(self, worker: Worker, images: slice, rows: slice) -> None:
        """These outputs are complete: whole images, or some rows of one. See `folded.py`."""
        if self._epilogue:
            height = self.conv.output_size[0]
            last = (images.stop - 1) * height + min(rows.stop, height)
            self._epilogue(worker, slice(images.start * height + rows.start, last), EVERY_FILTER)

    def finish_filters(self, worker: Worker, filters: slice) -> None:
        """The outputs of these filters are complete."""
        if self._epilogue:
            self._epilogue(worker, slice(0, self.conv.batch * self.conv.output_size[0]), filters)

    def forward(self, t: Tensors, epilogue: Epilogue | None = None) -> None:
        self._epilogue = epilogue
        x, w, y = nhwc(t.x), taps_first(t.w), nhwc(t.y)
        if not self.is_deconvolution:
            self.convolve(x, w, t.b, y)
            return
        # A deconvolution's forward is a convolution's data gradient, and the other way round.
        self.gradients(x=None, w=w, dy=x, dx=y, dw=None, db=None)
        if t.b is not None:
            bias_row = repeated(t.b, y.shape[2])
            self.team.run(lambda worker, image: add_bias(worker, image, bias_row), list(y))

    def backward(self, t: Tensors) -> None:
        x, w, dy = nhwc(t.x), taps_first(t.w), nhwc(t.dy)
        dx, dw = nhwc(t.dx), taps_first(t.dw)
        if not self.is_deconvolution:
            self.gradients(x, w, dy, dx, dw, t.db)
            return
        if t.db is not None:
            pixels = dy.reshape(-1, len(t.db))
            self.multiply(np.ones((1, len(pixels)), self.dtype), pixels, t.db[None], "bias")
        if dw is not None:
            self.gradients(x=dy, w=w, dy=x, dx=None, dw=dw, db=None)
        if dx is not None:
            self.convolve(dy, w, None, dx)
