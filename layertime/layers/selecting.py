"""Layers that pick some of a blob's values, or pad it, at places that the settings fix."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from layertime.layers.axes import for_each_axis, required_axes, taken
from layertime.layers.base import Array, Arrays, Shape, Strict, Tensors, around
from layertime.layers.broadcasting import summed_to
from layertime.layers.resize import Table
from layertime.layers.shaping import Cutting
from layertime.layers.work import Wanted
from layertime.support.units import plural, shape_text


class StridedSlice(Cutting, Strict):
    types = ("StridedSlice",)
    block = "strided_slice_param"
    settings = "axis:int* start:uint* count:uint* step:int*"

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
    settings = "axis:int=0 index:int* shape:shape"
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


class Pad(Strict):
    """Crops first, where an amount is negative, and pads what is left."""

    types = ("Pad",)
    block = "pad_param"
    settings = "mode:PadMode begin:int* end:int* value:float=0"
    keeps_layout = moves_values = True

    def setup(self) -> list[Shape]:
        self.mode: str = self.config["mode"]
        kept, inside, top = [], [], []
        amounts = zip(self.bottoms[0], self._amounts("begin"), self._amounts("end"), strict=True)
        for axis, (length, begin, end) in enumerate(amounts):
            first, stop = max(-begin, 0), length - max(-end, 0)
            if stop <= first:
                cause = f"begin and end crop away all of axis {axis} of {self.describe(0)}."
                raise self.error(cause, "begin", remedy="Crop less.")
            kept.append(slice(first, stop))
            inside.append(slice(max(begin, 0), max(begin, 0) + stop - first))
            top.append(begin + length + end)
        # The same values: where they lie in the bottom, and where in the top.
        self.kept, self.inside = tuple(kept), tuple(inside)
        self.kept_values = math.prod(part.stop - part.start for part in kept)
        return [tuple(top)]

    def _amounts(self, name: str) -> list[int]:
        amounts: list[int] = self.config[name]
        if len(amounts) != len(self.bottoms[0]):
            remedy = f"Give one for each axis of {self.describe(0)}, in pad_param."
            raise self.error(f"{name} has {plural(len(amounts), 'value')}.", name, remedy=remedy)
        return amounts

    def values_read(self) -> int:
        return self.kept_values

    def values_read_backward(self, wanted: Wanted) -> int:
        return self.kept_values if self.mode == "CONSTANT" else math.prod(self.tops[0])

    def backward_flops(self, wanted: Wanted) -> int:
        """One addition for each copy in the border."""
        return 0 if self.mode == "CONSTANT" else math.prod(self.tops[0]) - self.kept_values

    def forward(self, t: Tensors) -> Arrays:
        y = t.xp.empty_like(t.x, shape=self.tops[0])
        y[self.inside] = t.x[self.kept]
        for axis in range(y.ndim):
            for border, source in self._borders(y, axis):
                border[...] = self.config["value"] if self.mode == "CONSTANT" else source
        return [y]

    def backward(self, t: Tensors) -> Arrays:
        dy = t.dy
        if self.mode != "CONSTANT":
            dy = dy.copy(order="K")
            for axis in reversed(range(dy.ndim)):
                for border, source in self._borders(dy, axis):
                    source += summed_to(border, source.shape)
        if self.kept_values == t.x.size:
            return [dy[self.inside]]
        dx = t.xp.zeros_like(t.x)
        dx[self.kept] = dy[self.inside]
        return [dx]

    def _borders(self, top: Array, axis: int) -> Iterator[tuple[Array, Array]]:
        """Views of the padding along one axis, each with a view of the values that it repeats.

        They span the padding of the earlier axes, which fills the corners.
        """
        lines = top[(slice(None),) * (axis + 1) + self.inside[axis + 1 :]].swapaxes(0, axis)
        first, stop = self.inside[axis].start, self.inside[axis].stop
        yield from self._continuation(lines[first:stop], lines[stop:])
        # The padding before is the padding after, seen from the other end.
        yield from self._continuation(lines[first:stop][::-1], lines[:first][::-1])

    def repeats(self, axis: int) -> Iterator[tuple[slice, slice]]:
        """Along one axis: where padding lies in the top, and what it repeats of the bottom."""
        if self.mode == "CONSTANT":
            return
        values, top = range(self.bottoms[0][axis])[self.kept[axis]], range(self.tops[0][axis])
        after, before = top[self.inside[axis].stop :], top[: self.inside[axis].start]
        for ends in ((values, after), (values[::-1], before[::-1])):
            for border, source in self._continuation(*ends):
                yield _as_slice(border), _as_slice(source)

    def _continuation(self, values: Array, border: Array) -> Iterator[tuple[Array, Array]]:
        if self.mode in ("CONSTANT", "EDGE") or len(values) == 1:
            if len(border):
                yield border, values[-1:]
            return
        # A border that is longer than the values repeats them, or goes back and forth over them.
        turns = [values] if self.mode == "WRAP" else [values[:-1][::-1], values[1:]]
        length = len(turns[0])
        for turn, start in enumerate(range(0, len(border), length)):
            part = border[start : start + length]
            yield part, turns[turn % len(turns)][: len(part)]


def _as_slice(places: range) -> slice:
    return slice(places.start, places.stop if places.stop >= 0 else None, places.step)
