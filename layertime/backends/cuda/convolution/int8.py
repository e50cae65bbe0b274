"""What the int8 kernels share. Read `layers/quantized.py` first: the plain form.

Blobs stay in fp32. A layer quantizes its input, has a library multiply it by filters that were
quantized beforehand, and dequantizes the sums. Both libraries want channels-last operands whose
sizes are multiples of four, so those two stages also reorder and pad.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple, TypeVar

import cupy
import numpy as np
from cupy_backends.cuda.libs.cublas import CUBLASError

from layertime.backends.cuda.base import GpuKernel
from layertime.backends.cuda.blas import STATUS_NOT_SUPPORTED, Matrices
from layertime.backends.cuda.launcher import BLOCK, Launcher
from layertime.backends.kernel import AnyKernel, Stages, UnsupportedError
from layertime.errors import RunError
from layertime.layers import quantized
from layertime.layers.base import Array, Tensors
from layertime.layers.convolution import Convolution
from layertime.layers.dense import InnerProduct
from layertime.layers.work import Work
from layertime.options.engines import INT8
from layertime.support.units import ceil_div

MOST_BLOCKS = 512  # every thread ends with two atomic operations on the same words
VALUES_FOR_A_THREAD = 64
WORD = 4  # 8-bit values; the libraries refuse sizes that are not whole words


class Summary(NamedTuple):
    largest: float  # magnitude; NaN if any value is
    fingerprint: int


class Survey:
    """Summarises up to `most` fp32 arrays, each as it is when added. Only `read` waits."""

    def __init__(self, most: int) -> None:
        self._found, self._count = cupy.zeros((most, 2), np.int32), 0

    def add(self, array: Array) -> None:
        blocks = min(ceil_div(array.size, BLOCK * VALUES_FOR_A_THREAD), MOST_BLOCKS)
        launch = Launcher(np.float32, array.size)
        launch.blocks("survey", blocks, array, array.size, self._found, self._count)
        self._count += 1

    def read(self) -> list[Summary]:
        bits, hashes = self._found.get()[: self._count].T
        return list(map(Summary, bits.view(np.float32).tolist(), hashes.tolist()))


LayerT = TypeVar("LayerT", Convolution, InnerProduct)


class Padding(NamedTuple):
    """The fields of a `struct Padding`, which `kernels/int8.cu` explains."""

    groups: int
    channels: int
    padded: int
    plane: int = 1

    @property
    def width(self) -> int:
        return self.groups * self.padded


class Int8Kernel(GpuKernel[LayerT]):
    @property
    def precision(self) -> str:
        return INT8

    def declare_operands(
        self, in_fp32: AnyKernel, inputs: Padding, outputs: Padding, padded_depth: int
    ) -> None:
        self.in_fp32, self.inputs, self.outputs = in_fp32, inputs, outputs
        self.buffers += in_fp32.buffers
        [self.gemm] = self.layer.forward_gemms()
        if self.gemm.k > quantized.LONGEST_SUM:
            raise UnsupportedError(
                f"a sum of over {quantized.LONGEST_SUM:,} products could overflow 32 bits"
            )
        shape = (outputs.groups, outputs.padded, padded_depth)
        self.filters = self.scratch(*shape, dtype=np.int8, constant=True)
        self.scales = self.scratch(outputs.groups * outputs.channels, constant=True)
        self.factor = 1.0

    def prepare(self, t: Tensors) -> None:
        """Calibrates on the input and the weights that `t` holds."""
        survey = Survey(1)
        survey.add(t.x)
        self.input_range = survey.read()[0].largest
        factor = quantized.factor_for(self.input_range)
        filters = quantized.quantize_filters(self.layer, self.device.download(t.w))
        rows = self.as_rows(filters.values)
        groups, group_filters = self.outputs.groups, self.outputs.channels
        padded = np.zeros(self.filters.shape, np.int8)
        padded[:, :group_filters, : rows.shape[1]] = rows.reshape(groups, group_filters, -1)
        self.device.upload(self.filters.array, padded)
        self.device.upload(self.scales.array, quantized.scales_of(filters, factor))
        self.factor = float(factor)

    def load_weights(self, t: Tensors) -> None:
        assert self.in_fp32 is not None
        self.in_fp32.load_weights(t)

    def as_rows(self, filters: Array) -> Array:
        """One row for each filter, in the order of the quantized input."""
        raise NotImplementedError

    def quantize(self, x: Array, out: Array) -> None:
        pixels = x.size // (self.inputs.groups * self.inputs.channels)
        words = pixels * self.inputs.width // WORD
        self.launch.each("quantize", words, x, out, self.factor, self.inputs)
        self.lap("quantize")

    def multiply(
        self, a: Matrices, b: Matrices, out: Matrices, mnk: tuple[int, int, int], count: int = 1
    ) -> None:
        """cuBLAS cannot be asked beforehand, and its int8 kernels differ from card to card."""
        try:
            self.device.int8_blas.gemm(a, b, out, mnk, count)
        except CUBLASError as error:
            if error.status != STATUS_NOT_SUPPORTED:
                raise
            m, n, k = mnk
            other_engine = "-conv cudnn, " if isinstance(self.layer, Convolution) else ""
            raise RunError(
                f"cuBLAS has no int8 product of {m}×{k} by {k}×{n} on this card.",
                remedy=f"Try {other_engine}another -batch or -precision fp16.",
                layer=self.step.name,
            ) from None
        self.lap("gemm")

    def dequantize(self, sums: Array, y: Array, bias: Array) -> None:
        name = "dequantize" if sums.dtype == np.int32 else "dequantize_floats"
        count = y.size // self.outputs.channels * self.outputs.padded
        self.launch.each(name, count, sums, y, self.scales.array, bias, self.outputs)
        self.lap("dequantize")

    # The declared work. As under the other precisions, the zeros of padding are not counted.

    def eight_bit(self, count: int) -> int:
        return self.as_values(count, np.int8)

    def forward_work(self) -> Work:
        x, y = (math.prod(edge.shape) for edge in (*self.step.bottoms, *self.step.tops))
        weights = self.eight_bit(math.prod(self.layer.params[0].shape))
        return replace(super().forward_work(), values=x + weights + self._by_filter() + y)

    def forward_stages(self) -> Stages:
        x, y = (math.prod(edge.shape) for edge in (*self.step.bottoms, *self.step.tops))
        return {
            "quantize": Work(values=x + self.eight_bit(x)),
            **self.product_stages(),
            "dequantize": Work(values=2 * y + self._by_filter()),
        }

    def product_stages(self) -> Stages:
        raise NotImplementedError

    def backward_stages(self) -> Stages:
        return {}

    def _by_filter(self) -> int:
        """A scale for each filter, and a bias if the layer has them."""
        return self.scales.shape[0] * len(self.layer.params)
