"""InnerProduct: three GEMMs, in each of which the threads share out the weights."""

from __future__ import annotations

import numpy as np

from layertime.backends.cpu.base import LEAST_SHARED, PIECE, CpuKernel
from layertime.backends.kernel import Buffer
from layertime.layers.base import Array, Tensors
from layertime.layers.dense import InnerProduct


class InnerProductKernel(CpuKernel[InnerProduct]):
    """The weights follow Caffe's C, H, W order, so a channels-last blob is reordered first."""

    makes_the_layers_gemms = True

    def declare(self) -> None:
        layer = self.layer
        self.x_rows = self.scratch(layer.rows, layer.depth if len(layer.bottoms[0]) > 2 else 0)
        self.y_rows = self.scratch(layer.rows, layer.outputs)

    def _copy(self, target: Array, source: Array) -> None:
        image = target.size // len(target)
        parts = self.team.split(len(target), PIECE // image, LEAST_SHARED // 2 // image)
        self.team.run(lambda _, part: np.copyto(target[part], source[part]), parts)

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
