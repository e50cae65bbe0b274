"""When each array of values or gradients is needed, during one iteration.

The calls of an iteration are numbered: forward from the first layer to the last, then backward.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from layertime.graph.plan import Plan, Slot, Step
from layertime.layers.inputs import Constant, Input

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
