"""Arranges the threads of a kernel that is built on `kernels/thread_groups.cu`."""

from __future__ import annotations

import math
from collections.abc import Collection
from itertools import takewhile
from typing import Any

from layertime.backends.cuda.base import PACKS_ACROSS, GpuKernel
from layertime.backends.cuda.launcher import BLOCK, WARP
from layertime.backends.cuda.views import View
from layertime.layers.base import Shape
from layertime.support.units import ceil_div

PACKS_FOR_A_THREAD = 4  # enough to be worth its part in the group's sum
LEAST_PACKS_IN_A_SLICE = 16  # for each thread, to be worth the further launches
MOST_REDUCTIONS = 2  # sums or maxima that one kernel takes


def power_of_two_from(least: int) -> int:
    return 1 << (least - 1).bit_length()


class ThreadGroups:
    """A set is the values of the dense array `lead` that differ only along `axes`."""

    def __init__(self, kernel: GpuKernel[Any], lead: View, axes: Collection[int]) -> None:
        self.kernel, self.shape, stored = kernel, lead.shape, lead.memory_order()
        self.kept = [axis for axis in stored if axis not in axes]
        summed = [axis for axis in stored if axis in axes]
        self.count, terms = lead.transpose(self.kept).size, lead.transpose(summed).size
        by_columns = bool(self.kept) and stored[-1] in self.kept
        self.order = summed + self.kept if by_columns else self.kept + summed
        innermost = takewhile(lambda axis: (axis in self.kept) == by_columns, reversed(stored))
        run = math.prod(lead.shape[axis] for axis in innermost)
        lanes = 1 if run % kernel.lanes else kernel.lanes
        neighbours = WARP if lanes == 1 else PACKS_ACROSS  # threads that should read side by side
        if by_columns:
            groups, packs = self.count // lanes, terms
            across = min(power_of_two_from(groups), neighbours)
            wanted = ceil_div(packs, PACKS_FOR_A_THREAD)
        else:
            groups, packs, across = self.count, terms // lanes, 1
            wanted = max(ceil_div(packs, PACKS_FOR_A_THREAD), min(packs, neighbours))
        threads = min(power_of_two_from(wanted), BLOCK // across)
        self.blocks = ceil_div(groups * threads, BLOCK)
        self.slices = kernel.slices(self.blocks, packs * BLOCK // threads // LEAST_PACKS_IN_A_SLICE)
        self.sets = (self.count, terms, by_columns, lanes, across, threads, self.slices)
        shares = MOST_REDUCTIONS * self.slices * self.count if self.slices > 1 else 0
        self.parts = kernel.scratch(shares, dtype=kernel.wide)

    def by_value(self, view: View) -> Shape:
        """The argument for an array that has a value for each of `lead`'s, or broadcasts so."""
        return view.broadcast_to(self.shape).transpose(self.order).argument()

    def by_set(self, view: View) -> Shape:
        """The argument for an array that has a value for each set."""
        return view.broadcast_to(self.shape).transpose(self.kept).argument()

    def launch(
        self, name: str, reductions: int, *arguments: Any, writes_terms: bool = True
    ) -> None:
        """Unless it `writes_terms`, one slice's groups are enough to finish."""
        last = reductions if self.slices > 1 else 0
        for number in range(last + 1):
            slices = self.slices if number < last or writes_terms else 1
            own = (self.sets, self.parts.array, number)
            self.kernel.launch.blocks(name, slices * self.blocks, *own, *arguments)
