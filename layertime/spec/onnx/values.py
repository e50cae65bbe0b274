"""A tensor of an ONNX graph, once the inputs have their shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto, helper

from layertime.layers.base import Array, Shape
from layertime.spec.batching import BatchPlace

HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE, *HALF_TYPES)


@dataclass(eq=False)
class Value:
    name: str
    shape: Shape
    element: int = TensorProto.FLOAT  # ONNX's number for its type
    is_constant: bool = False  # it does not depend on what the inputs hold
    data: Array = None  # a constant's, unless the file that has it is absent
    from_weights: bool = False  # stored in the file as numbers, or computed from such
    batch: BatchPlace | None = None  # if it grows with the batch, and that has been worked out
    transpose_of: Value | None = None  # the constant matrix that it is, turned over

    @classmethod
    def of(cls, name: str, data: Array, from_weights: bool = False) -> Value:
        data = np.asarray(data)
        element = helper.np_dtype_to_tensor_dtype(data.dtype)
        return cls(name, data.shape, element, True, data, from_weights)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def number(self) -> float | None:
        """What it holds, if that is one number."""
        if self.data is None or self.size != 1:
            return None
        return float(self.data.reshape(()))

    def reshaped(self, shape: Shape) -> Value:
        data = None if self.data is None else self.data.reshape(shape)
        return replace(self, shape=shape, data=data, transpose_of=None)

    def aligned(self, rank: int) -> Shape:
        """Its shape as broadcasting sees it, beside a tensor of this rank."""
        return (1,) * (rank - self.rank) + self.shape

    def spans(self, shape: Shape, axes: Sequence[int]) -> bool:
        """Whether, beside a tensor of this shape, it has one value for each place on these axes."""
        wanted = tuple(length if axis in axes else 1 for axis, length in enumerate(shape))
        return self.aligned(len(shape)) == wanted

    @property
    def _unrepeated(self) -> Array:
        """Its data without the copies that an Expand stands for, which take no memory."""
        return self.data[(*(slice(None if step else 1) for step in self.data.strides), ...)]

    def holds_only(self, number: float) -> bool:
        return self.data is not None and all(
            bool((values == number).all()) for values in (self.data.flat[:8], self._unrepeated)
        )

    @property
    def is_uniform(self) -> bool:
        return self.data is not None and self.holds_only(self.data.flat[0])

    @property
    def looks_like_a_table(self) -> bool:
        """Masks and grids hold several values, all multiples of ½. Training never gives that."""
        if self.data is None or self.is_uniform:
            return False
        with np.errstate(all="ignore"):
            for values in (self.data.flat[:64], self._unrepeated):  # most weights fail at once
                doubled = 2 * values.astype(np.float32)
                if (doubled != np.round(doubled)).any():
                    return False
        return True

    @property
    def is_weights(self) -> bool:
        return self.from_weights and self.size > 1 and not self.looks_like_a_table
