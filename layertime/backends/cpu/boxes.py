"""Cuts an array with any number of axes into boxes, which the threads take as pieces of work."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from layertime.backends.cpu.team import Team
from layertime.layers.base import Shape
from layertime.units import ceil_div

Index = tuple[slice, ...]
ALL = slice(None)


class Box(NamedTuple):
    slices: Index
    place: Shape  # which of the parts of each axis it is

    def within(self, shape: Shape) -> Index:
        """Its index in an array that may broadcast: an axis of length 1 serves every box."""
        return tuple(ALL if n == 1 else part for n, part in zip(shape, self.slices, strict=True))


class Boxes:
    """Boxes of about `ideal` values. It cuts each of `axes` as far as it can before the next."""

    def __init__(
        self, team: Team, shape: Shape, axes: Iterable[int], ideal: int, least: int
    ) -> None:
        self.shape, self.counts = shape, [1] * len(shape)
        wanted = team.parts(math.prod(shape), ideal, least)
        for axis in axes:
            self.counts[axis] = min(wanted, shape[axis])
            wanted = ceil_div(wanted, self.counts[axis])
        self.count = math.prod(self.counts)
        self.largest = tuple(map(ceil_div, shape, self.counts))

    @cached_property
    def all(self) -> list[Box]:
        boxes = []
        for place in np.ndindex(*self.counts):
            axes = zip(self.shape, self.counts, place, strict=True)
            index = tuple(slice(n * i // parts, n * (i + 1) // parts) for n, parts, i in axes)
            boxes.append(Box(index, place))
        return boxes
