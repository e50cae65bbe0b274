"""Matrix products: with one weight matrix, or of two bottoms."""

from __future__ import annotations

import math

from layertime.layers.base import (
    Array,
    Arrays,
    Layer,
    Param,
    Shape,
    Strict,
    Tensors,
    Values,
    count_values,
    labels,
    weights,
)
from layertime.layers.broadcasting import RULE, broadcast_shape, summed_to
from layertime.layers.work import DATA_GRADIENT, FORWARD, WEIGHT_GRADIENT, Gemm, Wanted


def indices(t: Tensors, values: Array, count: int) -> Array:
    """Floats as a flat list of indices, held in range so that no label can read astray."""
    return t.xp.clip(values.ravel().astype(t.xp.int64), 0, count - 1)


class InnerProduct(Layer):
    types = ("InnerProduct",)
    block = "inner_product_param"
    linear = reads_bottoms = True

    def setup(self) -> list[Shape]:
        shape, axis = self.bottoms[0], self.axis()
        self.rows, self.depth = math.prod(shape[:axis]), math.prod(shape[axis:])
        self.outputs = self.positive("num_output")
        self.transposed: bool = self.config["transpose"]
        matrix = (self.depth, self.outputs) if self.transposed else (self.outputs, self.depth)
        self.params = [weights(matrix, self.depth)]
        if self.config["bias_term"]:
            self.params.append(Param((self.outputs,)))
        return [(*shape[:axis], self.outputs)]

    def forward_gemms(self) -> list[Gemm]:
        return [Gemm(FORWARD, self.outputs, self.rows, self.depth)]

    def backward_gemms(self, wanted: Wanted) -> list[Gemm]:
        gemms = []
        if wanted.weights:
            gemms.append(Gemm(WEIGHT_GRADIENT, self.outputs, self.depth, self.rows))
        if wanted.data:
            gemms.append(Gemm(DATA_GRADIENT, self.depth, self.rows, self.outputs))
        return gemms

    def weight_uses(self) -> list[int]:
        return [self.rows]

    def values_read_backward(self, wanted: Wanted) -> int:
        read = self.rows * self.outputs
        if wanted.weights:
            read += self.rows * self.depth
        if wanted.data:
            read += self.depth * self.outputs
        return read

    def forward(self, t: Tensors) -> Arrays:
        y = t.x.reshape(self.rows, self.depth) @ (t.w if self.transposed else t.w.T)
        return [y if t.b is None else y + t.b]

    def backward(self, t: Tensors) -> Arrays:
        x, dy = t.x.reshape(self.rows, self.depth), t.dy.reshape(self.rows, self.outputs)
        dx = dw = None
        if t.dx is not None:
            dx = dy @ (t.w.T if self.transposed else t.w)
        if t.dw is not None:
            dw = x.T @ dy if self.transposed else dy.T @ x
        return [dx, dw, dy.sum(0)]

    def temporary_elements(self) -> int:
        return super().temporary_elements() + self.depth * self.outputs


class Embed(Layer):
    types = ("Embed",)
    block = "embed_param"
    reads_bottoms = True
    traits = ("indexing",)

    def setup(self) -> list[Shape]:
        self.words, width = self.positive("input_dim"), self.positive("num_output")
        self.params, self.places_named = [Param((self.words, width), Values())], self.words
        if self.config["bias_term"]:
            self.params.append(Param((width,)))
        self.flops_per_element = (1 if self.config["bias_term"] else 0, 1)
        return [(*self.bottoms[0], width)]

    def values_read(self) -> int:
        """The indices and the rows that they name, not the whole table."""
        count, width = count_values(self.bottoms), self.tops[0][-1]
        bias = width if self.config["bias_term"] else 0
        return count + min(count, self.words) * width + bias

    def passes_gradient(self, bottom: int) -> bool:
        return False

    def accepts(self, bottom: int) -> Values | None:
        return labels(self.words)

    def _rows(self, t: Tensors) -> Array:
        """As in ONNX, a negative index counts from the end."""
        return indices(t, t.xp.where(t.x < 0, t.x + self.words, t.x), self.words)

    def forward(self, t: Tensors) -> Arrays:
        y = t.w[self._rows(t)]
        return [y if t.b is None else y + t.b]

    def backward(self, t: Tensors) -> Arrays:
        dy, dtable = t.dy.reshape(t.x.size, -1), None
        if t.dw is not None:
            dtable = t.xp.zeros_like(t.w)
            t.xp.add.at(dtable, self._rows(t), dy)
        return [None, dtable, dy.sum(0)]

    def temporary_elements(self) -> int:
        return super().temporary_elements() + math.prod(self.params[0].shape)


FIRST_GRADIENT, SECOND_GRADIENT = "first input's gradient", "second input's gradient"


class MatMul(Strict):
    """Y = A B for each of a stack of matrices: A is rows × depth, and B is depth × columns."""

    types = ("MatMul",)
    bottom_count = (2, 2)
    reads_bottoms = True

    def setup(self) -> list[Shape]:
        first, second = self.bottoms
        for bottom in (0, 1):
            if not self.bottoms[bottom]:
                raise self.error(f"{self.describe(bottom)} has no axis.", remedy="Use Mul.")
        # A vector is one row if it comes first, and one column if it comes second.
        a = first if len(first) > 1 else (1, *first)
        b = second if len(second) > 1 else (*second, 1)
        both = f"{self.describe(0)} and {self.describe(1)}"
        if a[-1] != b[-2]:
            remedy = f"The first has {a[-1]:,} columns, so the second needs as many rows."
            raise self.error(f"{both} cannot be multiplied.", remedy=remedy)
        stack = broadcast_shape(a[:-2], b[:-2])
        if stack is None:
            raise self.error(f"the leading axes of {both} do not broadcast.", remedy=RULE)
        top = stack + first[-2:-1]
        if len(second) > 1:
            top += second[-1:]
        if math.prod(b[:-2]) == 1:  # with one B for all, the stack of A is one tall matrix
            a, b, stack = (math.prod(a[:-1]), a[-1]), b[-2:], ()
        self.a_shape, self.b_shape, self.y_shape = a, b, (*stack, a[-2], b[-1])
        self.rows, self.depth, self.columns_of_b, self.count = a[-2], a[-1], b[-1], math.prod(stack)
        return [top]

    def forward_gemms(self) -> list[Gemm]:
        return [Gemm(FORWARD, self.rows, self.columns_of_b, self.depth, self.count)]

    def backward_gemms(self, wanted: Wanted) -> list[Gemm]:
        rows, depth, columns, gemms = self.rows, self.depth, self.columns_of_b, []
        if wanted.bottoms[0]:
            gemms.append(Gemm(FIRST_GRADIENT, rows, depth, columns, self.count))
        if wanted.bottoms[1]:
            gemms.append(Gemm(SECOND_GRADIENT, depth, columns, rows, self.count))
        return gemms

    def values_read_backward(self, wanted: Wanted) -> int:
        """dy, and for each gradient the other bottom."""
        others = [self.bottoms[1 - bottom] for bottom in (0, 1) if wanted.bottoms[bottom]]
        return count_values(self.tops + others)

    def forward(self, t: Tensors) -> Arrays:
        a, b = t.bottoms
        return [t.xp.matmul(_matrices(t, a, self.a_shape), _matrices(t, b, self.b_shape))]

    def backward(self, t: Tensors) -> Arrays:
        (a, b), dy = t.bottoms, _matrices(t, t.dy, self.y_shape)
        da = db = None
        if t.bottom_diffs[0] is not None:
            b_transposed = _matrices(t, b, self.b_shape).swapaxes(-1, -2)
            da = summed_to(t.xp.matmul(dy, b_transposed), self.a_shape)
        if t.bottom_diffs[1] is not None:
            a_transposed = _matrices(t, a, self.a_shape).swapaxes(-1, -2)
            db = summed_to(t.xp.matmul(a_transposed, dy), self.b_shape)
        return [da, db]

    def temporary_elements(self) -> int:
        """A broadcast bottom's gradient is a whole stack until it is added up."""
        stacks = self.count * self.depth * (self.rows + self.columns_of_b)
        return super().temporary_elements() + stacks


def _matrices(t: Tensors, blob: Array, shape: Shape) -> Array:
    """BLAS cannot take the matrices of a channels-last blob, so such a blob is copied."""
    return t.xp.ascontiguousarray(blob).reshape(shape)
