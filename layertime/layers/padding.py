"""Padding and cropping as a layer."""

from __future__ import annotations

import math
from collections.abc import Iterator

from layertime.layers.base import Array, Arrays, Shape, Tensors
from layertime.layers.broadcasting import summed_to
from layertime.layers.forks import Strict
from layertime.layers.work import Wanted
from layertime.units import plural


class Pad(Strict):
    """Crops first, where an amount is negative, and pads what is left."""

    types = ("Pad",)
    block = "pad_param"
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
