"""Layers that find places in a blob, or that read and write at places which another blob names."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from layertime.layers.base import (
    Array,
    Arrays,
    Shape,
    Strict,
    Tensors,
    Values,
    around,
    axis_letters,
    count_values,
)
from layertime.layers.regression import ArgMax
from layertime.layers.work import Wanted


class ArgMin(ArgMax, Strict):
    types = ("ArgMin",)
    finds_smallest = True


class TopK(Strict):
    """The tops are the k largest values, in order, and their places. Of equals, the first wins."""

    types = ("TopK",)
    block = "top_k_param"
    settings = "k:uint axis:int=-1 smallest:bool"
    top_count = (2, 2)
    flops_per_element = (1, 0)

    def setup(self) -> list[Shape]:
        shape, axis, self.k = self.bottoms[0], self.axis(), self.positive("k")
        if self.k > shape[axis]:
            raise self.error(f"k must be at most the {shape[axis]:,} candidates.", "k")
        self.split, self.places_named = around(shape, axis), shape[axis]
        self.traits = ("sorting", "indexing") if self.k > 1 else ("indexing",)
        self.axis_names = [axis_letters(len(shape), without=[axis])] * 3
        top = (*shape[:axis], self.k, *shape[axis + 1 :])
        self.saved_elements = 2 * math.prod(top)  # 64-bit places
        return [top, top]

    def forward(self, t: Tensors) -> Arrays:
        xp, x = t.xp, t.x.reshape(self.split)
        ranks = x if self.config["smallest"] else -x
        if self.k == 1:
            best = ranks.argmin(1)[:, None]
        else:
            best = xp.argsort(ranks, 1, kind="stable")[:, : self.k].copy()
        t.saved["places"] = (xp.arange(len(x))[:, None, None], best, xp.arange(x.shape[2]))
        return [x[t.saved["places"]], best]

    def backward(self, t: Tensors) -> Arrays:
        dx = t.xp.zeros(self.split, t.dy.dtype)
        dx[t.saved["places"]] = t.dy.reshape(len(dx), self.k, -1)
        return [dx]

    def temporary_elements(self) -> int:
        return super().temporary_elements() + 3 * math.prod(self.split)


class Indexed(Strict):
    """The second bottom names places in the first, which is seen as a table of rows.

    A named row's number is an offset, which follows from where its index stands, plus the index's
    own part. Negative indices count from the end, and any others wrap round in the same way, so
    that synthetic data cannot read astray.
    """

    bottom_count = (2, 2)
    reads_bottoms = moves_values = True
    traits = ("indexing",)

    def locate(self) -> tuple[Shape, str, str]:
        """Set `indexed_axes`. Gives the shape of what is named, its axes' names, and the indices'.

        The first bottom's axes go by `axis_letters`.
        """
        raise NotImplementedError

    def setup(self) -> list[Shape]:
        shape = self.bottoms[0]
        self.indexed_axes = range(0)
        self.named, named_axes, index_axes = self.locate()
        self.lengths = tuple(shape[axis] for axis in self.indexed_axes)
        self.places_named, self.width = max(self.lengths), self.row_width()
        self.axis_names = [axis_letters(len(shape), self.indexed_axes), index_axes, named_axes]
        return [self.named]

    def row_width(self) -> int:
        return math.prod(self.bottoms[0][self.indexed_axes.stop :])

    def passes_gradient(self, bottom: int) -> bool:
        return bottom != 1

    def accepts(self, bottom: int) -> Values | None:
        return Values((0,) * len(self.lengths), self.lengths, whole=True) if bottom == 1 else None

    def constants(self) -> dict[str, Array]:
        before, length, _ = around(self.bottoms[0], self.indexed_axes.start, len(self.lengths))
        return {"offsets": np.arange(before)[:, None] * length}

    def indices(self, t: Tensors) -> Array:
        """As places on all the indexed axes taken together."""
        coordinates = t.bottoms[1].astype(t.xp.int64).reshape(-1, len(self.lengths))
        places = 0
        for axis, length in enumerate(self.lengths):
            places = places * length + coordinates[:, axis] % length
        return places

    def rows(self, t: Tensors) -> Array:
        raise NotImplementedError

    def table(self, blob: Array) -> Array:
        return blob.reshape(-1, self.width)

    def temporary_elements(self) -> int:
        rows = math.prod(self.named) // self.width
        return super().temporary_elements() + 6 * (rows + math.prod(self.bottoms[1]))


class ByElement(Indexed):
    """Each index replaces one coordinate of its own position."""

    def locate(self) -> tuple[Shape, str, str]:
        shape, indices, axis = *self.bottoms[:2], self.axis()
        others = [other for other in range(len(shape)) if other != axis]
        if len(indices) != len(shape) or any(indices[other] > shape[other] for other in others):
            remedy = f"Give them as many axes, and no longer ones except for axis {axis}."
            raise self.error(f"{self.describe(1)} does not fit {self.describe(0)}.", remedy=remedy)
        self.indexed_axes = range(axis, axis + 1)
        shorter = [other for other in others if indices[other] < shape[other]]
        names = axis_letters(len(shape), without=shorter).replace(axis_letters(axis + 1)[-1], "A")
        return indices, names, names

    def row_width(self) -> int:
        return 1

    def constants(self) -> dict[str, Array]:
        positions = list(np.indices(self.named, sparse=True))
        positions[self.indexed_axes.start] *= 0
        return {"offsets": np.ravel_multi_index(positions, self.bottoms[0]).ravel()}

    def rows(self, t: Tensors) -> Array:
        return t.constants["offsets"] + self.indices(t) * super().row_width()


class ByTuple(Indexed):
    """The indices' last axis holds coordinates. Both bottoms share the axes before `axis`."""

    def locate(self) -> tuple[Shape, str, str]:
        shape, indices, shared = *self.bottoms[:2], self.axis()
        self.require_axes(shared + 1, bottom=1)
        self.require_shape(1, shape[:shared] + indices[shared:])
        stop = shared + indices[-1]
        self.require_axes(stop)
        self.indexed_axes, letters = range(shared, stop), axis_letters(len(shape))
        names = letters[:shared] + axis_letters(len(indices) - 1 - shared).upper()
        return indices[:-1] + shape[stop:], names + letters[stop:], names + "."

    def rows(self, t: Tensors) -> Array:
        offsets = t.constants["offsets"]
        return (offsets + self.indices(t).reshape(len(offsets), -1)).ravel()


def summed_into(xp: Any, count: int, rows: Array, values: Array) -> Array:
    """A table of `count` rows, each the sum of the values that name it."""
    table = xp.zeros((count, values.shape[1]), values.dtype)
    xp.add.at(table, rows, values)
    return table


class Gathering(Indexed):
    flops_per_element = (0, 1)

    def elements(self) -> int:
        return math.prod(self.named)

    def values_read(self) -> int:
        return math.prod(self.bottoms[1]) + min(self.elements(), math.prod(self.bottoms[0]))

    def values_read_backward(self, wanted: Wanted) -> int:
        return count_values([self.bottoms[1], self.named])

    def forward(self, t: Tensors) -> Arrays:
        return [self.table(t.x).take(self.rows(t), 0)]

    def backward(self, t: Tensors) -> Arrays:
        return [summed_into(t.xp, t.x.size // self.width, self.rows(t), self.table(t.dy))]


class DynamicGather(Gathering):
    """A Gather whose indices are a bottom."""

    types = ("DynamicGather",)
    block = "dynamic_gather_param"
    settings = "axis:int=0"

    def locate(self) -> tuple[Shape, str, str]:
        (shape, indices), axis = self.bottoms, self.axis()
        self.indexed_axes = range(axis, axis + 1)
        letters, names = axis_letters(len(shape)), axis_letters(len(indices)).upper()
        named = shape[:axis] + indices + shape[axis + 1 :]
        return named, letters[:axis] + names + letters[axis + 1 :], names

    def rows(self, t: Tensors) -> Array:
        return (t.constants["offsets"] + self.indices(t)).ravel()


class GatherElements(ByElement, Gathering):
    types = ("GatherElements",)
    block = "gather_elements_param"
    settings = "axis:int=0"


class GatherND(ByTuple, Gathering):
    types = ("GatherND",)
    block = "gather_nd_param"
    settings = "axis:int=0"


SCATTER_FLOPS = {"NONE": (0, 0), "ADD": (1, 0), "MEAN": (2, 1)}  # for each value that is scattered


class Scattering(Indexed):
    """A copy of the first bottom, with the third's values written to the places or combined there.

    Of several that are written to one place, the last stays.
    """

    bottom_count = (3, 3)

    def setup(self) -> list[Shape]:
        self.require_shape(2, *super().setup())
        self.reduction: str = self.config["reduction"]
        self.reads_tops = self.reduction in ("MAX", "MIN")
        self.functions = ("log", "exp") if self.reduction == "MUL" else ()
        self.flops_per_element = SCATTER_FLOPS.get(self.reduction, (1, 3))
        whole, _, named = self.axis_names
        apart = "".join(name if name in named else "." for name in whole)
        self.axis_names = [*self.axis_names, apart]
        return [self.bottoms[0]]

    def elements(self) -> int:
        return math.prod(self.named)

    def values_read_backward(self, wanted: Wanted) -> int:
        if self.reduction in ("NONE", "ADD", "MEAN"):
            return count_values(self.bottoms[:2])
        return super().values_read_backward(wanted)

    def _last_writers(self, t: Tensors, rows: Array) -> Array:
        """A GPU writes in any order, so all that name a row write the same values."""
        last = t.xp.zeros(t.x.size // self.width, t.xp.int32)
        t.xp.maximum.at(last, rows, t.xp.arange(len(rows), dtype=t.xp.int32))
        return last[rows]

    def _counts(self, t: Tensors, rows: Array) -> Array:
        """Of the values that meet in each row, with the first bottom's own."""
        ones = t.xp.ones((len(rows), 1), t.x.dtype)
        return 1 + summed_into(t.xp, t.x.size // self.width, rows, ones)

    def _products(self, t: Tensors, rows: Array, factors: Array) -> tuple[Array, Array]:
        """Of those that are not 0, and how many are. CuPy can only add at repeated places."""
        xp, count = t.xp, t.x.size // self.width
        terms = (xp.log(abs(factors + (factors == 0)).astype(float)), factors < 0, factors == 0)
        logs, flips, zeros = (summed_into(xp, count, rows, term.astype(float)) for term in terms)
        return xp.exp(logs) * (1 - 2 * (flips % 2)), zeros

    def forward(self, t: Tensors) -> Arrays:
        rows, y, updates = self.rows(t), self.table(t.x.copy()), self.table(t.bottoms[2])
        if self.reduction == "NONE":
            y[rows] = updates[self._last_writers(t, rows)]
        elif self.reduction == "MUL":
            products, zeros = self._products(t, rows, updates)
            y *= products * (zeros == 0)
        else:
            combine = {"MAX": t.xp.maximum, "MIN": t.xp.minimum}.get(self.reduction, t.xp.add)
            combine.at(y, rows, updates)
        return [y / self._counts(t, rows) if self.reduction == "MEAN" else y]

    def backward(self, t: Tensors) -> Arrays:
        rows, dy = self.rows(t), self.table(t.dy)
        if self.reduction in ("ADD", "MEAN"):
            share = dy if self.reduction == "ADD" else dy / self._counts(t, rows)
            return [share, None, share[rows]]
        if self.reduction == "NONE":
            dx, stays = dy.copy(), self._last_writers(t, rows) == t.xp.arange(len(rows))
            dx[rows] = t.xp.zeros((), dx.dtype)
            return [dx, None, dy[rows] * stays[:, None]]
        x, updates = self.table(t.x), self.table(t.bottoms[2])
        if self.reduction == "MUL":
            (products, zeros), is_zero = self._products(t, rows, updates), updates == 0
            others = (x * products)[rows] / (updates + is_zero) * (zeros[rows] == is_zero)
            return [dy * products * (zeros == 0), None, dy[rows] * others]
        y = self.table(t.y)
        kept, won = x == y, (updates == y[rows]).astype(dy.dtype)  # equal ones share the gradient
        share = dy / (kept + summed_into(t.xp, len(y), rows, won))
        return [share * kept, None, share[rows] * won]

    def temporary_elements(self) -> int:
        extra = 12 * count_values(self.bottoms) if self.reduction == "MUL" else 0
        return super().temporary_elements() + extra


class ScatterElements(ByElement, Scattering):
    types = ("ScatterElements",)
    block = "scatter_elements_param"
    settings = "axis:int=0 reduction:ScatterOp"


class ScatterND(ByTuple, Scattering):
    types = ("ScatterND",)
    block = "scatter_nd_param"
    settings = "axis:int=0 reduction:ScatterOp"
