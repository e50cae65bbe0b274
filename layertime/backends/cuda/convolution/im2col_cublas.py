"""Convolution as im2col + cuBLAS. Read the plain form first: `layers/im2col.py`.

The columns of a chunk of images lie side by side, so each product is one large GEMM for each group,
and the groups go as one batch. What is copied depends on the layout and the kernel:

    nchw                im2col, and a pass that reorders the outputs.
      is_matrix         A 1×1 kernel with no stride or padding. im2col only reorders the input.
      goes_by_image     The same, with one group and maps of whole 16-byte packs. Each image is its
                        own matrix, so only the weight gradient copies anything.
    nhwc                Columns and outputs are both stored transposed, so the outputs need no copy.
      needs_no_columns  The same 1×1 kernel. The batch is its own matrix, and nothing is copied.

cuBLAS uses tensor cores best if every stored row is a multiple of 16 bytes. So the matrices made
here are padded with zeros, and filters of an odd depth, such as 3 × 11 × 11, are copied to match.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from layertime.backends.cuda.base import GpuKernel
from layertime.backends.cuda.blas import Matrices
from layertime.backends.cuda.convolution.base import ConvolutionKernel
from layertime.backends.kernel import Stages
from layertime.backends.stages import bias_stage, im2col_stages, merged
from layertime.layers.base import Array, Tensors
from layertime.layers.work import WEIGHT_GRADIENT, Columns, Gemm, Work
from layertime.options.engines import INT8
from layertime.support.units import ceil_div, round_up

# Each chunk costs launches, so a large card takes larger ones, as far as 32-bit indices reach.
CHUNK_BYTES, CHUNK_SHARE, MOST_CHUNK_VALUES = 2**29, 1 / 8, 2**30
GEMM_TILE = 128
SHORTEST_SLICE = 1024
FEW_GROUPS = 4


class Im2col(ConvolutionKernel):
    traits = ("regroups_gemms",)

    def convolve(self, x: Array, w: Array, y: Array) -> None:
        conv, gemm, weights = self.conv, self.device.blas.gemm, self._padded(w)
        if self.goes_by_image:
            sizes = (conv.filters, conv.pixels, conv.depth)
            gemm(Matrices(w, conv.depth), self._each_image(x), self._each_image(y), sizes, len(x))
            self.lap(self.y_stage)
            return
        for images, places in self._chunks():
            self._im2col(x[images], places)
            columns, outputs = self._columns(x[images], places), self._outputs(y[images], places)
            gemm(weights, columns, outputs, (conv.group_filters, places, self.depth), conv.groups)
            self.lap(self.y_stage)
            self._from_outputs(y[images], places)

    def gradients(self, x: Array, w: Array, dy: Array, dx: Array, dw: Array) -> None:
        conv, gemm = self.conv, self.device.blas.gemm
        if self.goes_by_image and dx is not None:
            sizes = (conv.depth, conv.pixels, conv.filters)
            gemm(
                Matrices(w, conv.depth).T,
                self._each_image(dy),
                self._each_image(dx),
                sizes,
                len(dy),
            )
            self.lap(self.dx_stage)
            dx = None
        if dx is None and dw is None:
            return
        weights = None if dx is None else self._padded(w)
        for images, places in self._chunks():
            self._to_outputs(dy[images], places)
            outputs = self._outputs(dy[images], places)
            if dw is not None:
                self._im2col(x[images], places)
                columns = self._columns(x[images], places)
                self._add_weight_gradient(outputs, columns, places, add=images.start > 0)
                self.lap("weight_gemm")
            if weights is not None:
                sizes = (self.depth, places, conv.group_filters)
                gemm(weights.T, outputs, self._columns(dx[images], places), sizes, conv.groups)
                self.lap(self.dx_stage)
                self._col2im(dx[images], places)
        if dw is not None:
            self._sum_weight_gradient(dw)
            self.lap("weight_gemm")

    # The copies.

    def _im2col(self, x: Array, places: int) -> None:
        if self.needs_no_columns:
            return
        copies, geometry = self.copies.array, (self.groups, self.window)
        if self.channels_last:
            self.launch.each("im2row", places * self.conv.groups * self.depth, x, copies, *geometry)
        elif self.is_matrix:
            self._to_matrix(x, copies, places)
        else:
            count = self.conv.channels * places
            self.launch.each("im2col", count, x, copies, len(x), places, *geometry)
        self.lap("im2col")

    def _col2im(self, dx: Array, places: int) -> None:
        if self.needs_no_columns:
            return
        copies, geometry = self.copies.array, (self.groups, self.window)
        if self.channels_last:
            self.launch.each("row2im", dx.size, copies, dx, *geometry)
        elif self.is_matrix:
            self._from_matrix(copies, dx, places)
        else:
            self.launch.each("col2im", dx.size, copies, dx, places, *geometry)
        self.lap("col2im")

    def _from_outputs(self, y: Array, places: int) -> None:
        if not self.channels_last:
            self._from_matrix(self.outputs.array, y, places)
            self.lap("reorder")

    def _to_outputs(self, dy: Array, places: int) -> None:
        if not self.channels_last:
            self._to_matrix(dy, self.outputs.array, places)
            self.lap("reorder")

    def _to_matrix(self, maps: Array, matrix: Array, places: int) -> None:
        images, rows = maps.shape[:2]
        sizes = (images, rows, self.conv.pixels, places)
        self.launch.each("to_matrix", rows * places, maps, matrix, *sizes)

    def _from_matrix(self, matrix: Array, maps: Array, places: int) -> None:
        sizes = (maps.shape[1], self.conv.pixels, places)
        self.launch.each("from_matrix", maps.size, matrix, maps, *sizes)

    def _padded(self, w: Array) -> Matrices:
        if self.depth == self.conv.depth:
            return self._weights(w)
        if self.pads_in_each_pass:
            self._pad(w)
            self.lap("pad")
        return self._weights(self.padded_filters.array)

    def _pad(self, w: Array) -> None:
        padded = self.padded_filters.array
        self.launch.each("pad_filters", padded.size, w, padded, self.conv.depth, self.depth)

    def load_weights(self, t: Tensors) -> None:
        if self.depth != self.conv.depth and not self.pads_in_each_pass:
            self._pad(t.w)

    # The weight gradient, whose long sum is cut into slices.

    def _add_weight_gradient(
        self, outputs: Matrices, columns: Matrices, places: int, add: bool
    ) -> None:
        conv, gemm, parts = self.conv, self.device.blas.gemm, self._weights(self.parts.array)
        length = places // self.sum_slices if self.sum_slices > 1 else 0
        if length:
            sizes = (conv.group_filters, self.depth, length)
            for group in range(conv.groups):
                a = _slices_of(outputs, group, length * outputs.column_step)
                b = _slices_of(columns, group, length * columns.column_step)
                out = _slices_of(parts, group, conv.filters * self.depth)
                gemm(a, b.T, out, sizes, self.sum_slices, add)
        done = length * self.sum_slices
        if done < places:  # the rest goes onto the first slice
            a, b = outputs.from_column(done), columns.from_column(done)
            sizes = (conv.group_filters, self.depth, places - done)
            gemm(a, b.T, parts, sizes, conv.groups, add or done > 0)

    def _sum_weight_gradient(self, dw: Array) -> None:
        arguments = (dw.size, self.parts.array, dw, self.sum_slices)
        if self.depth == self.conv.depth:
            self.launch.each("sum_slices", *arguments)
        else:
            self.launch.each("sum_padded_slices", *arguments, self.conv.depth, self.depth)

    # The matrices, one for each group. A place is one output pixel of one image of a chunk.

    def _chunks(self) -> Iterator[tuple[slice, int]]:
        for start in range(0, self.conv.batch, self.chunk):
            stop = min(start + self.chunk, self.conv.batch)
            yield slice(start, stop), self._places(stop - start)

    def _places(self, images: int) -> int:
        if self.channels_last:
            return images * self.conv.pixels
        return round_up(images * self.conv.pixels, self.sum_slices * self.lanes)

    def _columns(self, x: Array, places: int) -> Matrices:
        """depth × places"""
        if self.channels_last:
            rows = x if self.needs_no_columns else self.copies.array
            return Matrices(rows, self.conv.groups * self.depth, self.depth).T
        return Matrices(self.copies.array, places, self.depth * places)

    def _outputs(self, y: Array, places: int) -> Matrices:
        """filters × places"""
        if self.channels_last:
            return Matrices(y, self.conv.filters, self.conv.group_filters).T
        return Matrices(self.outputs.array, places, self.conv.group_filters * places)

    def _weights(self, w: Array) -> Matrices:
        """filters × depth"""
        return Matrices(w, self.depth, self.conv.group_filters * self.depth)

    def _each_image(self, blob: Array) -> Matrices:
        return Matrices(blob, self.conv.pixels, blob.size // len(blob))

    # Set-up, and the work that it declares.

    def declare(self) -> None:
        super().declare()
        conv = self.conv
        self.depth = round_up(conv.depth, self.lanes)
        self.groups = (conv.groups, conv.group_channels, self.depth)
        # A 1×1 convolution's input is its own matrix: channels-last the whole batch's, and
        # otherwise each image's, which will not do for the weight gradient's sum over images.
        self.is_matrix = conv.is_pointwise and self.depth == conv.depth
        self.needs_no_columns = self.is_matrix and self.channels_last
        aligned_images = conv.groups == 1 and conv.pixels % self.lanes == 0
        self.goes_by_image = self.is_matrix and aligned_images and not self.channels_last
        self.columns = self.layer.columns
        if self.needs_no_columns or self.goes_by_image:
            self.columns = Columns(conv.column_values, "none")
        column_length = 0 if self.needs_no_columns else conv.groups * self.depth
        output_length = 0 if self.channels_last else conv.filters
        self.chunk = self._images_in_a_chunk(conv.pixels * (column_length + output_length))
        self.sum_slices = self._slices_of_weight_gradient()
        self.copies = self.scratch(column_length * self._places(self.chunk))
        self.outputs = self.scratch(output_length * self._places(self.chunk))
        is_fixed = self.step.has_fixed_weights
        self.pads_in_each_pass = self.depth != conv.depth and not is_fixed
        if self.depth != conv.depth:
            self.padded_filters = self.scratch(conv.filters * self.depth, constant=is_fixed)
        if self.step.wanted.weights:
            self.parts = self.scratch(self.sum_slices, conv.filters, self.depth, dtype=self.wide)

    def _images_in_a_chunk(self, image_values: int) -> int:
        return images_in_a_chunk(self, self.conv.batch, image_values * self.dtype.itemsize)

    def _slices_of_weight_gradient(self) -> int:
        """It has few outputs and a very long sum, which would leave most of a card idle."""
        conv = self.conv
        tiles = ceil_div(conv.group_filters, GEMM_TILE) * ceil_div(conv.depth, GEMM_TILE)
        to_fill_the_card = 2 * self.device.multiprocessors // tiles
        slices = max(min(to_fill_the_card, self.chunk * conv.pixels // SHORTEST_SLICE), 1)
        # A call batches either the groups or one group's slices. Many calls must be worth it.
        return slices if conv.groups <= FEW_GROUPS or slices >= 2 * conv.groups else 1

    def forward_stages(self) -> Stages:
        return self._stages(self.layer.forward_gemms()) | bias_stage(self.step, backward=False)

    def backward_stages(self) -> Stages:
        products = self._stages(self.layer.backward_gemms(self.step.wanted))
        return bias_stage(self.step, backward=True) | products

    def _stages(self, gemms: list[Gemm]) -> Stages:
        parts = []
        for gemm in gemms:
            chunked = gemm.purpose == WEIGHT_GRADIENT or not self.goes_by_image
            if gemm.purpose != WEIGHT_GRADIENT and self.pads_in_each_pass:
                padded = self.conv.filters * self.depth
                parts.append({"pad": Work(values=self.conv.weight_values + padded)})
            parts.append(im2col_stages(self.layer, gemm, chunked and not self.needs_no_columns))
            if chunked and not self.channels_last:
                reorder = {"reorder": Work(values=2 * self.conv.output_values)}
                # A convolution's two gradients share one reordering of dy.
                if self.is_deconvolution or reorder not in parts:
                    parts.append(reorder)
        return merged(*parts)


def images_in_a_chunk(kernel: GpuKernel[Any], batch: int, image_bytes: int) -> int:
    device, value_bytes = kernel.device, 1 if kernel.precision == INT8 else kernel.dtype.itemsize
    room = max(CHUNK_BYTES, int(CHUNK_SHARE * device.memory_bytes))
    room = min(room, MOST_CHUNK_VALUES * value_bytes, device.scratch_budget * 3 // 4)
    most = max(room // image_bytes, 1) if image_bytes else batch
    if most >= batch:
        return batch
    # Whatever an image's size, so many of them end on a multiple of 16 bytes.
    unit = kernel.lanes if most >= kernel.lanes else 1
    chunks = ceil_div(batch, most - most % unit)
    return round_up(ceil_div(batch, chunks), unit)


def _slices_of(matrices: Matrices, group: int, step: int) -> Matrices:
    """One group's matrix, as the first of several that lie `step` apart."""
    return matrices._replace(offset=group * matrices.step, step=step)
