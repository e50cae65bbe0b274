"""Layers that broadcast as NumPy does, and Reduce, which undoes a broadcast."""

from __future__ import annotations

import itertools
import math
from typing import Any, ClassVar

from layertime.layers.axes import listed_axes
from layertime.layers.base import (
    POSITIVE,
    Array,
    Arrays,
    Shape,
    Strict,
    Tensors,
    Values,
    count_values,
)
from layertime.layers.work import Wanted
from layertime.support.units import shape_text

RULE = "Counted from the last axis, sizes must be equal or 1."


def broadcast_shape(first: Shape, second: Shape) -> Shape | None:
    """None if they do not broadcast."""
    sizes = []
    for a, b in itertools.zip_longest(reversed(first), reversed(second), fillvalue=1):
        if a != b and 1 not in (a, b):
            return None
        sizes.append(max(a, b))
    return tuple(reversed(sizes))


def summed_to(gradient: Array, shape: Shape) -> Array:
    """The transpose of broadcasting: add up the copies of each value."""
    aligned = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(aligned) if size != gradient.shape[axis])
    return (gradient.sum(axes) if axes else gradient).reshape(shape)


class Binary(Strict):
    """y = f(a, b), value for value."""

    bottom_count = (2, 2)
    keeps_layout = True
    flops_per_element = (1, 0)
    # For the gradient of a, then of b: the bottoms that it reads, and its FLOPs for each output.
    gradient_reads: ClassVar[tuple[set[int], set[int]]] = ({0, 1}, {0, 1})
    gradient_flops: ClassVar[tuple[int, int]]

    def setup(self) -> list[Shape]:
        top = broadcast_shape(*self.bottoms)
        if top is None:
            cause = f"{self.describe(0)} and {self.describe(1)} do not broadcast."
            raise self.error(cause, remedy=RULE)
        self.reads_bottoms = any(self.gradient_reads)
        return [top]

    def value(self, xp: Any, a: Array, b: Array) -> Array:
        raise NotImplementedError

    def gradient(self, xp: Any, bottom: int, a: Array, b: Array, dy: Array) -> Array:
        """That of one bottom, in the top's shape."""
        raise NotImplementedError

    def forward(self, t: Tensors) -> Arrays:
        a, b = t.bottoms
        return [self.value(t.xp, a, b)]

    def backward(self, t: Tensors) -> Arrays:
        a, b = t.bottoms
        return [
            None if diff is None else summed_to(self.gradient(t.xp, bottom, a, b, t.dy), diff.shape)
            for bottom, diff in enumerate(t.bottom_diffs)
        ]

    def backward_flops(self, wanted: Wanted) -> int:
        each = 0
        for bottom in itertools.compress((0, 1), wanted.bottoms):
            each += self.gradient_flops[bottom]
            if math.prod(self.bottoms[bottom]) < self.elements():
                each += 1  # to add up its copies
        return each * self.elements()

    def values_read_backward(self, wanted: Wanted) -> int:
        read = set[int]().union(*itertools.compress(self.gradient_reads, wanted.bottoms))
        return self.elements() + count_values(self.bottoms[bottom] for bottom in read)

    def temporary_elements(self) -> int:
        return 4 * self.elements()


class Add(Binary):
    types = ("Add",)
    gradient_reads, gradient_flops = (set(), set()), (0, 0)

    def value(self, xp: Any, a: Array, b: Array) -> Array:
        return a + b

    def gradient(self, xp: Any, bottom: int, a: Array, b: Array, dy: Array) -> Array:
        return dy


class Sub(Binary):
    types = ("Sub",)
    gradient_reads, gradient_flops = (set(), set()), (0, 1)

    def value(self, xp: Any, a: Array, b: Array) -> Array:
        return a - b

    def gradient(self, xp: Any, bottom: int, a: Array, b: Array, dy: Array) -> Array:
        return dy if bottom == 0 else -dy


class Mul(Binary):
    types = ("Mul",)
    gradient_reads, gradient_flops = ({1}, {0}), (1, 1)

    def value(self, xp: Any, a: Array, b: Array) -> Array:
        return a * b

    def gradient(self, xp: Any, bottom: int, a: Array, b: Array, dy: Array) -> Array:
        return dy * (b if bottom == 0 else a)


class Div(Binary):
    types = ("Div",)
    gradient_reads, gradient_flops = ({1}, {0, 1}), (1, 3)

    def accepts(self, bottom: int) -> Values | None:
        return POSITIVE if bottom == 1 else None

    def value(self, xp: Any, a: Array, b: Array) -> Array:
        return a / b

    def gradient(self, xp: Any, bottom: int, a: Array, b: Array, dy: Array) -> Array:
        return dy / b if bottom == 0 else dy * (a / b) / -b  # b² could overflow


class Pow(Binary):
    types = ("Pow",)
    functions = ("pow", "log")
    gradient_flops = (3, 4)

    def accepts(self, bottom: int) -> Values | None:
        return POSITIVE if bottom == 0 else None

    def value(self, xp: Any, a: Array, b: Array) -> Array:
        return a**b

    def gradient(self, xp: Any, bottom: int, a: Array, b: Array, dy: Array) -> Array:
        if bottom == 0:
            return dy * b * a ** (b - (b != 0))  # a⁰ is flat, even at a = 0
        base = xp.where(a > 0, a, 1)  # other bases have no logarithm, and give the exponent 0
        return dy * base**b * xp.log(base)


class Max(Binary):
    """Of equal values, the first bottom's gets the gradient. So it does in Min."""

    types = ("Max",)
    gradient_flops = (2, 2)

    def value(self, xp: Any, a: Array, b: Array) -> Array:
        return xp.maximum(a, b)

    def gradient(self, xp: Any, bottom: int, a: Array, b: Array, dy: Array) -> Array:
        return dy * (a >= b if bottom == 0 else a < b)


class Min(Binary):
    types = ("Min",)
    gradient_flops = (2, 2)

    def value(self, xp: Any, a: Array, b: Array) -> Array:
        return xp.minimum(a, b)

    def gradient(self, xp: Any, bottom: int, a: Array, b: Array, dy: Array) -> Array:
        return dy * (a <= b if bottom == 0 else a > b)


class Expand(Strict):
    """Broadcasts the bottom against a shape. A second bottom lends the sizes written as 0."""

    types = ("Expand",)
    block = "expand_param"
    bottoms_with_values = 1
    settings = "shape:shape"
    bottom_count = (1, 2)
    moves_values = True

    def setup(self) -> list[Shape]:
        if "shape" not in self.config:
            raise self.bad_setting("shape is missing.", remedy="Set it in expand_param.")
        sizes = tuple(self._size(axis, n) for axis, n in enumerate(self.config["shape"]["dim"]))
        top = broadcast_shape(self.bottoms[0], sizes)
        if top is None:
            cause = f"{self.describe(0)} does not broadcast with {shape_text(sizes)}."
            raise self.error(cause, "shape", remedy=RULE)
        self.keeps_layout = len(self.bottoms) == 1
        return [top]

    def _size(self, axis: int, written: int) -> int:
        if written > 0:
            return written
        if written < 0 or len(self.bottoms) == 1:
            remedy = "It must be at least 1, or 0 to copy a second bottom's size."
            raise self.bad_setting(f"a dim is {written}.", "shape", remedy=remedy)
        self.require_axes(axis + 1, bottom=1)
        return self.bottoms[1][axis]

    def passes_gradient(self, bottom: int) -> bool:
        return bottom == 0

    def values_read(self) -> int:
        return math.prod(self.bottoms[0])

    def backward_flops(self, wanted: Wanted) -> int:
        outputs = math.prod(self.tops[0])
        return outputs if outputs > math.prod(self.bottoms[0]) else 0

    def forward(self, t: Tensors) -> Arrays:
        return [t.xp.broadcast_to(t.x, self.tops[0])]

    def backward(self, t: Tensors) -> Arrays:
        return [summed_to(t.dy, self.bottoms[0])]


# For each value of the bottom: forward, backward.
FLOPS = {"SUM": (1, 0), "MEAN": (1, 0), "MAX": (1, 3), "MIN": (1, 3), "L2": (2, 1)}


class Reduce(Strict):
    types = ("Reduce",)
    block = "reduce_param"
    settings = "operation:ReduceOp axis:int* keep_dims:bool"

    def setup(self) -> list[Shape]:
        shape = self.bottoms[0]
        self.operation: str = self.config["operation"]
        self.axes = tuple(sorted(listed_axes(self) or range(len(shape))))
        self.kept = tuple(1 if axis in self.axes else n for axis, n in enumerate(shape))
        self.terms = math.prod(shape[axis] for axis in self.axes)
        self.reads_bottoms = self.reads_tops = self.operation not in ("SUM", "MEAN")
        self.flops_per_element = FLOPS[self.operation]
        if self.config["keep_dims"]:
            return [self.kept]
        return [tuple(n for axis, n in enumerate(shape) if axis not in self.axes)]

    def backward_flops(self, wanted: Wanted) -> int:
        divisions = 0 if self.operation == "SUM" else math.prod(self.kept)
        return super().backward_flops(wanted) + divisions

    def forward(self, t: Tensors) -> Arrays:
        if self.operation == "MAX":
            return [t.x.max(self.axes)]
        if self.operation == "MIN":
            return [t.x.min(self.axes)]
        if self.operation == "L2":
            return [t.xp.sqrt((t.x * t.x).sum(self.axes))]
        return [t.x.mean(self.axes) if self.operation == "MEAN" else t.x.sum(self.axes)]

    def backward(self, t: Tensors) -> Arrays:
        y, dy = t.y.reshape(self.kept), t.dy.reshape(self.kept)
        if self.operation in ("MAX", "MIN"):
            winners = t.x == y  # equal ones share the gradient
            return [winners * (dy / winners.sum(self.axes, dy.dtype, keepdims=True))]
        if self.operation == "L2":
            return [t.x * (dy / t.xp.where(y > 0, y, 1))]
        share = dy / self.terms if self.operation == "MEAN" else dy
        return [t.xp.broadcast_to(share, self.bottoms[0])]
