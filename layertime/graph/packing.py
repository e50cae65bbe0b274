"""Finds when each array is needed, and places them in one block so that no two meet.

The calls of an iteration are numbered: forward from the first layer to the last, then backward.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator

from layertime.graph.plan import Plan, Slot, Step
from layertime.layers.inputs import Constant, Input
from layertime.support.units import round_up

Lifetime = tuple[int, int]  # the first call that touches an array, and the last


def lifetimes(plan: Plan) -> dict[Slot, Lifetime]:
    """Only of the arrays that every iteration writes anew, and that nobody reads after it."""
    lasting = {slot.owner for slot in _lasting(plan)}
    found: dict[Slot, Lifetime] = {}
    for call, touched in enumerate(_calls(plan.steps)):
        for slot in (each.owner for each in touched):
            if slot not in lasting:
                found[slot] = (found[slot][0] if slot in found else call, call)
    return found


def _calls(steps: list[Step]) -> Iterator[Iterable[Slot]]:
    """The arrays that each call touches."""
    for step in steps:
        yield [edge.data for edge in (*step.bottoms, *step.tops)]
    for step in reversed(steps):
        if step.runs_backward:
            yield _touched_by_backward(step)


def _touched_by_backward(step: Step) -> Iterator[Slot]:
    yield from (edge.diff for edge in step.tops)
    yield from filter(None, step.bottom_diffs)
    if step.layer.reads_bottoms:
        yield from (edge.data for edge in step.bottoms)
    if step.layer.reads_tops:
        yield from (edge.data for edge in step.tops)


def _lasting(plan: Plan) -> Iterator[Slot]:
    yield from plan.given_diffs
    yield from (edge.data for edge in plan.outputs)
    yield from (edge.diff for edge in plan.inputs)
    for step in plan.steps:
        yield from (edge.diff for edge in step.tops if edge.loss_weight)
        if isinstance(step.layer, Input | Constant):
            yield from (edge.data for edge in step.tops)


ALIGNMENT = 256  # values, which is 512 bytes or more in every precision
MOST_BY_SIZE = 2000  # arrays; the time of that method grows with their square
ENDLESS = 2**4096  # more than the arrays of any net that can be written down

Span = tuple[int, int]  # of values in the block: the first, and the one after the last


def pack(lifetimes: dict[Slot, Lifetime]) -> dict[Slot, int]:
    """Each array's offset, in values."""
    tries = [_in_time_order(lifetimes)]
    if len(lifetimes) <= MOST_BY_SIZE:
        tries.append(_largest_first(lifetimes))
    return min(
        tries, key=lambda offsets: max((at + s.size for s, at in offsets.items()), default=0)
    )


def _room(slot: Slot) -> int:
    return round_up(slot.size, ALIGNMENT)


def _largest_first(lifetimes: dict[Slot, Lifetime]) -> dict[Slot, int]:
    """Each takes the lowest place that is free for all its life. That seldom leaves a gap."""
    placed: list[tuple[Span, Lifetime]] = []
    offsets = {}
    for slot in sorted(lifetimes, key=lambda slot: -slot.size):
        (first, last), room, offset = lifetimes[slot], _room(slot), 0
        for (start, stop), (born, dead) in placed:
            if start >= offset + room:
                break
            if stop > offset and born <= last and first <= dead:
                offset = stop
        insort(placed, ((offset, offset + room), (first, last)))
        offsets[slot] = offset
    return offsets


def _in_time_order(lifetimes: dict[Slot, Lifetime]) -> dict[Slot, int]:
    """As an allocator would, if it ran beside the net."""
    events = [(first, False, slot) for slot, (first, _) in lifetimes.items()]
    events += [(last, True, slot) for slot, (_, last) in lifetimes.items()]
    events.sort(key=lambda event: (event[0], event[1], -event[2].size))
    gaps, offsets = _Gaps(), dict[Slot, int]()
    for _, is_finished, slot in events:
        if is_finished:
            gaps.give_back(offsets[slot], offsets[slot] + _room(slot))
        else:
            offsets[slot] = gaps.take(_room(slot))
    return offsets


class _Gaps:
    """The free spans of a block. The last has no end."""

    def __init__(self) -> None:
        self._by_length: list[tuple[int, int]] = []
        self._stops: dict[int, int] = {}  # by start
        self._starts: dict[int, int] = {}  # by stop
        self._add(0, ENDLESS)

    def take(self, room: int) -> int:
        """From the smallest gap that has room."""
        _, start = self._by_length[bisect_left(self._by_length, (room, 0))]
        stop = self._remove(start)
        if start + room < stop:
            self._add(start + room, stop)
        return start

    def give_back(self, start: int, stop: int) -> None:
        if stop in self._stops:
            stop = self._remove(stop)
        if start in self._starts:
            start = self._starts[start]
            self._remove(start)
        self._add(start, stop)

    def _add(self, start: int, stop: int) -> None:
        self._stops[start], self._starts[stop] = stop, start
        insort(self._by_length, (stop - start, start))

    def _remove(self, start: int) -> int:
        stop = self._stops.pop(start)
        del self._starts[stop]
        del self._by_length[bisect_left(self._by_length, (stop - start, start))]
        return stop
