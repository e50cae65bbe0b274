"""InnerProduct and MatMul: three GEMMs each, whose results the threads share out."""

from __future__ import annotations

import numpy as np

from layertime.backends.cpu.base import LEAST_SHARED, LEAST_SHARED_MACS, PIECE, CpuKernel
from layertime.backends.cpu.grid import Box, Boxes, padded
from layertime.backends.cpu.kernels.moves import Reshaped
from layertime.backends.cpu.threads import Worker
from layertime.backends.kernel import Buffer
from layertime.graph.plan import Step
from layertime.layers.base import Array, Shape, Tensors
from layertime.layers.dense import InnerProduct, MatMul


class InnerProductKernel(CpuKernel[InnerProduct]):
    """The weights follow Caffe's C, H, W order, so a channels-last blob is reordered first."""

    makes_the_layers_gemms = True

    def declare(self) -> None:
        layer = self.layer
        self.x_rows = self.scratch(layer.rows, layer.depth if len(layer.bottoms[0]) > 2 else 0)
        self.y_rows = self.scratch(layer.rows, layer.outputs)

    def _copy(self, target: Array, source: Array) -> None:
        image = target.size // len(target)
        parts = self.thread_pool.split(len(target), PIECE // image, LEAST_SHARED // 2 // image)
        self.thread_pool.run(lambda _, part: np.copyto(target[part], source[part]), parts)

    def _as_rows(self, blob: Array, spare: Buffer) -> Array:
        if blob.flags.c_contiguous:
            return blob.reshape(self.layer.rows, -1)
        self._copy(spare.array.reshape(blob.shape), blob)
        return spare.array

    def _by_output(self, weights: Array) -> Array:
        return weights.T if self.layer.transposed else weights

    def forward(self, t: Tensors) -> None:
        # Computing yᵀ = W xᵀ lets BLAS stream the weights, which are most of the traffic.
        product = self.y_rows.array.reshape(self.layer.outputs, -1)
        self.multiply(self._by_output(t.w), self._as_rows(t.x, self.x_rows).T, product)
        if t.b is not None:
            product += t.b[:, None]
        self._copy(t.y, product.T.reshape(t.y.shape))

    def backward(self, t: Tensors) -> None:
        dy = self._as_rows(t.dy, self.y_rows)
        if t.db is not None:
            dy.sum(0, out=t.db)
        if t.dw is not None:
            self.multiply(dy.T, self._as_rows(t.x, self.x_rows), self._by_output(t.dw))
        if t.dx is not None and t.dx.flags.c_contiguous:
            self.multiply(dy, self._by_output(t.w), t.dx.reshape(len(dy), -1))
        elif t.dx is not None:
            self.multiply(dy, self._by_output(t.w), self.x_rows.array)
            self._copy(t.dx, self.x_rows.array.reshape(t.dx.shape))


class MatMulKernel(CpuKernel[MatMul]):
    makes_the_layers_gemms = True

    @classmethod
    def supports(cls, step: Step) -> bool:
        """Not where the gradient of a broadcast stack would have to be added up."""
        layer = step.layer
        assert isinstance(layer, MatMul)
        stack = layer.y_shape[:-2]
        shapes = zip((layer.a_shape, layer.b_shape), step.wanted.bottoms, strict=True)
        return all(padded(shape[:-2], len(stack)) == stack for shape, wanted in shapes if wanted)

    def declare(self) -> None:
        layer, rank = self.layer, len(self.layer.y_shape)
        edges = (*self.step.bottoms, *self.step.tops)
        shapes = (layer.a_shape, layer.b_shape, layer.y_shape)
        # BLAS cannot take the matrices of a channels-last blob, so such a blob is copied.
        self.a, self.b, self.y = (
            Reshaped(self, edge, padded(shape, rank), copied=not edge.is_row_major)
            for edge, shape in zip(edges, shapes, strict=True)
        )
        self.traits = ("regroups_gemms",)
        if self.a.is_copy or self.b.is_copy or self.y.is_copy:
            self.traits += ("several_passes",)
        self._boxes: dict[Shape, Boxes] = {}

    def _product(self, a: Array, b: Array, out: Array) -> None:
        if self.layer.count == 1:
            self.multiply(a, b, out)
            return
        if out.shape not in self._boxes:
            # A few matrices seldom divide evenly among the threads, so then cut their rows.
            rows = out.ndim - 2
            axes = [rows] if self.layer.count < 2 * self.thread_pool.size else range(rows + 1)
            least = LEAST_SHARED_MACS * out.size // self.layer.macs
            self._boxes[out.shape] = Boxes(self.thread_pool, out.shape, axes, 8 * least, least)

        def task(worker: Worker, box: Box) -> None:
            rows_of_a, matrices_of_b = box.within(a.shape)[:-1], box.within(b.shape)[:-2]
            np.matmul(a[rows_of_a], b[matrices_of_b], out=out[box.slices])

        self._boxes[out.shape].run(task)

    def forward(self, t: Tensors) -> None:
        a, b = t.bottoms
        self._product(self.a.read(a), self.b.read(b), self.y.space(t.y))
        self.y.write(t.y)

    def backward(self, t: Tensors) -> None:
        (a, b), (da, db), dy = t.bottoms, t.bottom_diffs, self.y.read(t.dy)
        if da is not None:
            self._product(dy, self.b.read(b).mT, self.a.space(da))
            self.a.write(da)
        if db is not None:
            self._product(self.a.read(a).mT, dy, self.b.space(db))
            self.b.write(db)
