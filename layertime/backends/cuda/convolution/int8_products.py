"""Convolution in int8, under both engines, and InnerProduct in int8.

cuBLAS wants the summed axis contiguous in both operands, pointers on 4 bytes, and leading
dimensions, depth and filters in multiples of 4. cuDNN wants channels-last, and each group's
channels and filters in multiples of 4. The simulator enforces these rules. They come from NVIDIA's
headers, its manuals as other projects quote them, and how XLA and TVM call the libraries.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from layertime.backends.cuda.blas import Matrices
from layertime.backends.cuda.convolution.cudnn import Products
from layertime.backends.cuda.convolution.im2col_cublas import Im2col, images_in_a_chunk
from layertime.backends.cuda.convolution.int8 import WORD, Int8Kernel, Padding
from layertime.backends.cuda.kernels.matmul import InnerProductKernel
from layertime.backends.cuda.launcher import PACK_BYTES, window_argument
from layertime.backends.cuda.views import as_stored
from layertime.backends.kernel import Stages, UnsupportedError
from layertime.layers.base import Array, Tensors
from layertime.layers.convolution import Convolution, Deconvolution
from layertime.layers.dense import InnerProduct
from layertime.layers.work import Columns, Work, multiplying
from layertime.support.units import round_up


class _ImageByImage(Im2col):
    """It serves only in set-up, so it should add as little as it can to the net's memory."""

    def _images_in_a_chunk(self, image_values: int) -> int:
        return 1


class Int8Convolution(Int8Kernel[Convolution]):
    def declare(self) -> None:
        self.conv = conv = self.layer.conv
        if isinstance(self.layer, Deconvolution):
            raise UnsupportedError("there is no int8 deconvolution")
        if not self.layer.is_planar:
            raise UnsupportedError("an int8 convolution takes one bottom of 2-D maps")
        if conv.is_depthwise:
            raise UnsupportedError("the libraries multiply four channels of a group at a time")
        # Whole packs are faster to move, but would make a few channels mostly zeros.
        unit = PACK_BYTES if conv.group_channels >= PACK_BYTES else WORD
        channels, filters = round_up(conv.group_channels, unit), round_up(conv.group_filters, WORD)
        inputs = Padding(conv.groups, conv.group_channels, channels)
        outputs = Padding(conv.groups, conv.group_filters, filters)
        if not self.device.channels_last:
            inputs = inputs._replace(plane=math.prod(conv.size))
            outputs = outputs._replace(plane=conv.pixels)
        self.depth = self.row_length(channels * conv.window.taps)
        self.declare_operands(_ImageByImage(self.step, self.device), inputs, outputs, self.depth)

    def row_length(self, values: int) -> int:
        """How many bytes a filter of so many values takes."""
        return values

    def as_rows(self, filters: Array) -> Array:
        zeros = self.inputs.padded - self.inputs.channels
        padded = np.pad(as_stored(filters), [(0, 0), (0, 0), (0, 0), (0, zeros)])
        return padded.reshape(len(filters), -1)


class Int8Im2col(Int8Convolution):
    """Each group's product is (places × depth) · (filters × depth)ᵀ, a chunk of images at a time.

    The depth runs along the rows of both, which is the form that cuBLAS's int8 kernels are for.
    """

    traits = ("regroups_gemms",)

    def row_length(self, values: int) -> int:
        return round_up(values, PACK_BYTES)

    def declare(self) -> None:
        super().declare()
        conv = self.conv
        self.window = window_argument(conv.window, conv.size)
        self.in_words = (conv.groups, self.inputs.padded // WORD, self.depth // WORD)
        is_matrix = conv.is_pointwise and conv.output_size == conv.size
        self.needs_columns = not is_matrix or self.depth != self.inputs.padded
        self.columns = Columns(conv.column_values, "im2col" if self.needs_columns else "none")
        input_bytes = math.prod(conv.size) * self.inputs.width
        column_bytes = conv.pixels * conv.groups * self.depth if self.needs_columns else 0
        sums = conv.pixels * self.outputs.width
        image_bytes = input_bytes + column_bytes + sums * np.dtype(np.int32).itemsize
        self.chunk = images_in_a_chunk(self, conv.batch, image_bytes)
        self.quantized = self.scratch(self.chunk * input_bytes, dtype=np.int8)
        self.copies = self.scratch(self.chunk * column_bytes, dtype=np.int8)
        self.sums = self.scratch(self.chunk * sums, dtype=np.int32)

    def forward(self, t: Tensors) -> None:
        groups, filters, depth = self.conv.groups, self.outputs.padded, self.depth
        for start in range(0, self.conv.batch, self.chunk):
            x, y = t.x[start : start + self.chunk], t.y[start : start + self.chunk]
            places = len(x) * self.conv.pixels
            self.quantize(x, self.quantized.array)
            self.multiply(
                Matrices(self._rows(places), groups * depth, depth),
                Matrices(self.filters.array, depth, filters * depth).T,
                Matrices(self.sums.array, groups * filters, filters),
                (places, filters, depth),
                groups,
            )
            self.dequantize(self.sums.array, y, t.b)

    def _rows(self, places: int) -> Array:
        if not self.needs_columns:
            return self.quantized.array
        words = places * self.conv.groups * self.depth // WORD
        arrays = (self.quantized.array, self.copies.array)
        self.launch.each("im2row_int8", words, *arrays, self.in_words, self.window)
        self.lap("im2col")
        return self.copies.array

    def product_stages(self) -> Stages:
        conv, stages = self.conv, {}
        if self.needs_columns:
            stages["im2col"] = Work(values=self.eight_bit(conv.covered_values + conv.column_values))
        operands = self.eight_bit(conv.column_values + conv.weight_values) + conv.output_values
        return stages | {"gemm": multiplying([self.gemm], operands)}


class Int8Cudnn(Int8Convolution):
    """cuDNN sums in 32-bit integers, and gives the sums as floats."""

    knows_its_flops = False

    def declare(self) -> None:
        super().declare()
        padded = replace(self.conv, channels=self.inputs.width, filters=self.outputs.width)
        self.products = Products(self, padded, ["forward"])
        self.quantized = self.scratch(padded.input_values, dtype=np.int8)
        self.sums = self.scratch(padded.output_values)

    def _operands(self) -> dict[str, Array]:
        return {"x": self.quantized.array, "w": self.filters.array, "y": self.sums.array}

    def prepare(self, t: Tensors) -> None:
        super().prepare(t)
        self.products.choose({"forward": self._operands()})

    def forward(self, t: Tensors) -> None:
        self.quantize(t.x, self.quantized.array)
        self.products.run("forward", self._operands())
        self.lap("convolution")
        self.dequantize(self.sums.array, t.y, t.b)

    def product_stages(self) -> Stages:
        conv = self.conv
        operands = self.eight_bit(conv.covered_values + conv.weight_values) + conv.output_values
        return {"convolution": Work(2 * conv.macs, operands)}

    def executes_declared_flops(self, stage: str) -> bool:
        return self.products.is_direct("forward")


class Int8InnerProduct(Int8Kernel[InnerProduct]):
    def declare(self) -> None:
        layer, bottom = self.layer, self.step.bottoms[0]
        self.depth = round_up(layer.depth, PACK_BYTES)
        inputs = Padding(1, layer.depth, self.depth)
        outputs = Padding(1, layer.outputs, round_up(layer.outputs, WORD))
        self.declare_operands(
            InnerProductKernel(self.step, self.device), inputs, outputs, self.depth
        )
        self.quantized = self.scratch(layer.rows, self.depth, dtype=np.int8)
        self.sums = self.scratch(layer.rows, outputs.width, dtype=np.int32)
        # Where a row is a whole image, the filters take its order once, and it needs no copy.
        is_permuted = self.is_permuted(bottom)
        self.follows_images = is_permuted and layer.rows == bottom.shape[0]
        self.reorders = is_permuted and not self.follows_images
        self.flat_x = self.scratch(layer.rows * layer.depth if self.reorders else 0)

    def as_rows(self, filters: Array) -> Array:
        if self.follows_images:
            filters = as_stored(filters.reshape(-1, *self.step.bottoms[0].shape[1:]))
        return filters.reshape(self.layer.outputs, -1)

    def forward(self, t: Tensors) -> None:
        x, width = t.x, self.outputs.width
        if self.reorders:
            x, channels, pixels = self.flat_x.array, t.x.shape[1], math.prod(t.x.shape[2:])
            self.launch.each("transpose", x.size, t.x, x, channels, pixels)
            self.lap("reorder")
        self.quantize(x, self.quantized.array)
        self.multiply(
            Matrices(self.quantized.array, self.depth),
            Matrices(self.filters.array, self.depth).T,
            Matrices(self.sums.array, width),
            (self.layer.rows, width, self.depth),
        )
        self.dequantize(self.sums.array, t.y, t.b)

    def forward_stages(self) -> Stages:
        reorder = {"reorder": Work(values=2 * self.flat_x.shape[0])} if self.reorders else {}
        return reorder | super().forward_stages()

    def product_stages(self) -> Stages:
        rows, depth, outputs = self.layer.rows, self.layer.depth, self.layer.outputs
        operands = self.eight_bit((rows + outputs) * depth) + rows * outputs
        return {"gemm": multiplying([self.gemm], operands)}
