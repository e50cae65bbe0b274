"""Decides which values share an array: blobs written in place, views, and shared parameters."""

from __future__ import annotations

import math

from layertime.graph.layout import param_layout
from layertime.graph.plan import Layout, Slot, Step, Weight
from layertime.layers.activation import Dropout
from layertime.layers.base import Layer, Shape
from layertime.layers.inputs import Constant, Input
from layertime.layers.routing import Split
from layertime.layers.shaping import Reshaping, Transposing
from layertime.support.units import shape_text


def assign_blobs(steps: list[Step], keeps_every_blob: bool) -> None:
    """An in-place layer overwrites its bottom only if nothing will need that value again.

    Otherwise it gets an array of its own. That costs what Caffe's private copies cost, and
    leaves every kernel free of the question.
    """
    needed: set[Slot] = set()
    for step in steps:
        layer = step.layer
        for edge in step.tops:
            edge.data, edge.diff = Slot(edge.shape, edge.layout), Slot(edge.shape, edge.layout)
        if step.runs_backward and layer.reads_bottoms:
            needed.update(edge.data.owner for edge in step.bottoms)
        if isinstance(layer, Split):
            for edge in step.tops:
                edge.data = step.bottoms[0].data
        elif step.is_view:
            top, bottom = step.tops[0], step.bottoms[0]
            top.data.viewed = bottom.data.owner
            if step.runs_backward:
                top.diff.viewed = bottom.diff.owner
            if keeps_every_blob:  # the bottom still stands for a name of its own
                needed.add(bottom.data.owner)
        elif step.is_written_in_place:
            top, bottom = step.tops[0], step.bottoms[0]
            if not top.loss_weight:
                top.diff = bottom.diff
            if bottom.data.owner not in needed:
                top.data = bottom.data
        if isinstance(layer, Input | Constant | Split) or (step.runs_backward and layer.reads_tops):
            needed.update(edge.data.owner for edge in step.tops)


def assign_weights(steps: list[Step]) -> None:
    named: dict[str, Weight] = {}
    for step in steps:
        entries = step.layer.spec.fields["param"]
        for index, param in enumerate(step.layer.params):
            name = entries[index]["name"] if index < len(entries) else ""
            if name in named:
                weight = named[name]
                weight.users += 1
                if param.shape != weight.data.shape:
                    weight.data.layout = weight.diff.layout = Layout.ROW_MAJOR  # to be reshaped
            else:
                weight = Weight(_param_slot(step, index), _param_slot(step, index))
            if name:
                named[name] = weight
            step.weights.append(weight)


def assign_gradients(steps: list[Step]) -> None:
    for step in steps:
        bottoms = zip(step.bottoms, step.wanted.bottoms, strict=False)
        step.bottom_diffs = [edge.diff if wanted else None for edge, wanted in bottoms]
        step.param_diffs = [None] * len(step.weights)
        for index, weight in enumerate(step.weights):
            if step.wanted.params[index]:
                own = weight.diff if weight.users == 1 else _param_slot(step, index)
                step.param_diffs[index] = own


def find_given_diffs(steps: list[Step]) -> dict[Slot, bool]:
    """The gradients that backward reads before it writes them, and whether it then does."""
    written = {edge.diff for step in steps for edge in step.tops if edge.loss_weight}
    given = []
    for step in reversed(steps):
        if step.runs_backward:
            given += [edge.diff.owner for edge in step.tops if edge.diff.owner not in written]
            if not step.is_view:
                written.update(slot.owner for slot in step.gradients)
    return {slot: slot in written for slot in given}


def _param_slot(step: Step, index: int) -> Slot:
    return Slot(step.layer.params[index].shape, param_layout(step.layer, index))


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


class SharedShapes:
    def __init__(self) -> None:
        self._by_name: dict[str, Shape] = {}

    def add(self, layer: Layer) -> None:
        for entry, param in zip(layer.spec.fields["param"], layer.params, strict=False):
            if not (name := entry["name"]):
                continue
            first = self._by_name.setdefault(name, param.shape)
            may_reshape = entry["share_mode"] == "PERMISSIVE"
            if param.shape == first or (may_reshape and math.prod(param.shape) == math.prod(first)):
                continue
            cause = (
                f"shared parameter {name} is {shape_text(first)} "
                f"elsewhere but {shape_text(param.shape)} here."
            )
            raise layer.spec.error(cause, entry.place, remedy="Rename it or match the shapes.")
