"""Matches a file's stored values with a plan's parameters, by layer name as Caffe does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import dropwhile

from layertime.errors import InputError, Kind, Place, Problem, all_at_once
from layertime.errors.places import shown_name
from layertime.graph.plan import Plan, Slot, Step
from layertime.layers.base import Array, Shape
from layertime.layers.inputs import Constant
from layertime.spec.netspec import Weights
from layertime.support.units import listing, plural, shape_text


def attach_weights(plan: Plan, files: Sequence[Weights]) -> None:
    """Set `stored` in the slots that the files fill, and remark on what will be timed."""
    used: list[Weights] = []
    for weights in files:
        try:
            matches = _matches(plan.unfused, weights)
        except InputError as error:
            _about_misfit(plan, weights, error.problems[0])
            continue
        for slot, values in matches.items():
            slot.stored = values.reshape(slot.shape)
        if matches:
            used.append(weights)
        elif not weights.is_own:
            names = listing([name for name, blobs in weights.layers.items() if blobs], most=3)
            raise InputError(
                f"none of its layers with weights ({names}) is in the net.",
                Place(weights.file),
                remedy="Give the weights of this net, or leave -weights out.",
            )
    if not all(weights.is_own for weights in used):
        plan.notes.append(_note_on_sources(plan, used))


def _about_misfit(plan: Plan, weights: Weights, misfit: Problem) -> None:
    """Weights that the user asked for must be used. A model's own give way to -width."""
    width = plan.options.width
    if weights.is_own:
        cause = f"at width {width:g} its weights do not fit; synthetic ones are used."
        plan.notes.append(Problem(Kind.NOTE, cause, "", misfit.place))
        return
    if width != 1:
        misfit = replace(misfit, remedy=f"This is at width {width:g}: leave -weights out.")
    raise all_at_once([misfit]) from None


def slots_to_fill(step: Step) -> list[Slot]:
    if isinstance(step.layer, Constant):
        return [step.tops[0].data]
    return [weight.data for weight in step.weights]


def _matches(steps: Sequence[Step], weights: Weights) -> dict[Slot, Array]:
    named: dict[str, Step] = {}
    for step in filter(slots_to_fill, steps):
        named.setdefault(step.name, step)
    matches: dict[Slot, Array] = {}
    for name, blobs in weights.layers.items():
        if name not in named or (isinstance(named[name].layer, Constant) and not blobs):
            continue
        step = named[name]
        wanted = [param.shape for param in step.layer.params] or step.layer.tops
        found = [blob.shape for blob in blobs]
        if list(map(_essential, found)) != list(map(_essential, wanted)):
            raise InputError(
                f"the file has {_described(found)}, but the net needs {_described(wanted)}.",
                Place(weights.file),
                remedy="Use the net and the input size that they were trained with, or rename "
                "that layer to leave its weights synthetic.",
                layer=name,
            )
        matches.update(zip(slots_to_fill(step), blobs, strict=True))
    return matches


def _essential(shape: Shape) -> Shape:
    """Old files give every blob four axes, by adding 1s in front."""
    return tuple(dropwhile(lambda size: size == 1, shape))


def _described(shapes: Sequence[Shape]) -> str:
    return listing([shape_text(shape or (1,)) for shape in shapes], most=6) or "no weights"


def _note_on_sources(plan: Plan, used: Sequence[Weights]) -> Problem:
    weighted = [step for step in plan.unfused if step.weights]
    synthetic = [step.name for step in weighted if step.weights[0].data.stored is None]
    files = listing([shown_name(weights.file, [each.file for each in used]) for weights in used])
    cause = f"the weights of {plural(len(weighted) - len(synthetic), 'layer')} are from {files}"
    return Problem(
        Kind.NOTE, f"{cause}; synthetic in {listing(synthetic)}." if synthetic else f"{cause}."
    )
