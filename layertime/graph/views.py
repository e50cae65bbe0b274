"""Finds the layers that move nothing, whose top can be a view of their bottom."""

from __future__ import annotations

from layertime.graph.plan import Step
from layertime.layers.activation import Dropout
from layertime.layers.shaping import Reshaping, Transposing


def mark_views(steps: list[Step], keeps_every_blob: bool) -> None:
    """A view's gradient is a view too, so it must not be one that has to outlast backward."""
    overwritten = {step.tops[0] for step in steps if step.is_written_in_place}
    for step in filter(_moves_nothing, steps):
        is_overwritten = keeps_every_blob and step.bottoms[0] in overwritten
        step.is_view = not (step.runs_backward and (step.tops[0].loss_weight or is_overwritten))


def _moves_nothing(step: Step) -> bool:
    layer = step.layer
    if isinstance(layer, Dropout):
        return not layer.is_random and not step.is_written_in_place
    if isinstance(layer, Transposing):
        long_axes = [axis for axis in layer.order if layer.grid[axis] > 1]
        keeps_order = long_axes == sorted(long_axes)
    else:
        keeps_order = isinstance(layer, Reshaping)
    return keeps_order and all(edge.is_row_major for edge in (*step.bottoms, *step.tops))
