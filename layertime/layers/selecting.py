"""Layers that pick some of a blob's values, at places that the settings fix."""

from __future__ import annotations

import math

import numpy as np

from layertime.layers.axes import taken
from layertime.layers.axis_lists import for_each_axis, required_axes
from layertime.layers.base import Array, Arrays, Shape, Tensors, around
from layertime.layers.forks import Strict
from layertime.layers.resize_tables import Table
from layertime.layers.shaping import Cutting
from layertime.units import plural, shape_text


class StridedSlice(Cutting, Strict):
    types = ("StridedSlice",)
    block = "strided_slice_param"

    def setup(self) -> list[Shape]:
        top, axes = list(self.bottoms[0]), required_axes(self)
        starts, counts = for_each_axis(self, "start"), for_each_axis(self, "count")
        steps = for_each_axis(self, "step") if "step" in self.config else [1] * len(axes)
        kept = [slice(None)] * len(top)
        for axis, start, count, step in zip(axes, starts, counts, steps, strict=True):
            kept[axis], top[axis] = self._slice(axis, start, count, step), count
        self.kept = tuple(kept)
        return [tuple(top)]

    def _slice(self, axis: int, start: int, count: int, step: int) -> slice:
        if count == 0:
            raise self.bad_setting("count is 0.", "count", remedy="It must be at least 1.")
        if step == 0:
            raise self.bad_setting("step is 0.", "step", remedy="Use 1 to take every value.")
        last = start + (count - 1) * step
        if last < 0 or max(start, last) >= self.bottoms[0][axis]:
            cause = f"places {start} to {last} are not all on axis {axis} of {self.describe(0)}."
            raise self.error(cause, "count", remedy="Change start, count or step.")
        stop = last + step
        return slice(start, stop if stop >= 0 else None, step)


class Gather(Strict):
    """Replaces one axis by the axes of an array of indices into it."""

    types = ("Gather",)
    block = "gather_param"
    moves_values = True

    def setup(self) -> list[Shape]:
        shape, self.along = self.bottoms[0], self.axis()
        self.indices = self._read_indices(shape[self.along])
        sizes = self._index_shape()
        before, _, after = around(shape, self.along)
        distinct = 1 + int(np.count_nonzero(np.diff(np.sort(self.indices))))
        self.distinct_values = before * distinct * after
        self.repeats = distinct < len(self.indices)
        self.keeps_layout = len(sizes) == 1
        self.traits = ("indexing",) if len(self.indices) > 1 else ()
        self.flops_per_element = (0, 1 if self.repeats else 0)
        self.resized_axes = [self.along]
        self.listed = (*shape[: self.along], len(self.indices), *shape[self.along + 1 :])
        return [(*shape[: self.along], *sizes, *shape[self.along + 1 :])]

    def _read_indices(self, length: int) -> Array:
        if "index" not in self.config:
            raise self.bad_setting("index is missing.", remedy="Set it in gather_param.")
        indices = np.asarray(self.config["index"], np.int64)
        for index in (indices.min(), indices.max()):
            if not -length <= index < length:
                cause = f"index {index} is not on axis {self.along} of {self.describe(0)}."
                raise self.error(cause, "index", remedy=f"Use {-length} to {length - 1}.")
        return indices % length if indices.min() < 0 else indices

    def _index_shape(self) -> Shape:
        count = len(self.indices)
        if "shape" not in self.config:
            return (count,)
        sizes = tuple(self.config["shape"]["dim"])
        if min(sizes, default=1) < 1 or math.prod(sizes) != count:
            cause = f"index has {plural(count, 'value')}, but shape is {shape_text(sizes)}."
            raise self.bad_setting(cause, "shape", remedy="Its sizes must multiply to that count.")
        return sizes

    def elements(self) -> int:
        return math.prod(self.tops[0])

    def values_read(self) -> int:
        return self.distinct_values

    def table(self, axis: int) -> Table:
        return Table.picking(self.indices)

    def constants(self) -> dict[str, Array]:
        return {"indices": self.indices}

    def _places(self, t: Tensors) -> tuple[Array, ...]:
        """An index for the bottom. One place is a slice, which needs no copy."""
        first = int(self.indices[0])
        along = slice(first, first + 1) if len(self.indices) == 1 else t.constants["indices"]
        return (*[slice(None)] * self.along, along)

    def forward(self, t: Tensors) -> Arrays:
        if len(self.indices) == 1:
            return [t.x[self._places(t)]]
        return [taken(t.x, t.constants["indices"], self.along)]

    def backward(self, t: Tensors) -> Arrays:
        dx, dy = t.xp.zeros_like(t.x), t.dy.reshape(self.listed)
        if self.repeats:
            t.xp.add.at(dx, self._places(t), dy)
        else:
            dx[self._places(t)] = dy
        return [dx]
