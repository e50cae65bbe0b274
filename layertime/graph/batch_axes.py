"""Finds a prototxt's batch in the net as it is written, and wires the net at -batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from layertime.graph.batch_following import follow
from layertime.graph.connecting import connect
from layertime.graph.plan import Edge
from layertime.graph.wiring import Wiring
from layertime.layers.inputs import Input
from layertime.layers.recurrent import Recurrent
from layertime.options import NetOptions
from layertime.spec.batching import Batching, Fate, axis_in_other_input, find_batch
from layertime.spec.netspec import NetSpec
from layertime.units import shape_text


def connect_at_batch(net: NetSpec, options: NetOptions) -> tuple[Wiring, Batching]:
    if net.batching:  # its reader has built -batch and -shape in
        return connect(net, replace(options, batch=None, shape={})), net.batching
    written = connect(net, replace(options, batch=None))
    if options.batch and not _inputs(written):  # as where a template has 0 for its batch
        tops = [top for spec in written.specs if not spec.bottoms for top in spec.tops]
        written = connect(replace(net, batching=Batching(None, dict.fromkeys(tops, 0))), options)
    batching = _batching(written, options)
    if options.batch in (None, batching.size) or not batching.axes:
        return written, batching
    wiring = connect(replace(net, batching=batching), options)
    if not (written.problems or wiring.problems):
        _refuse_baked_batch(written, wiring, batching)
    return wiring, replace(batching, size=options.batch)


def _inputs(wiring: Wiring) -> list[Edge]:
    steps = [step for step in wiring.steps if isinstance(step.layer, Input)]
    return [edge for step in steps for edge in step.tops if edge.shape]


def _batching(wiring: Wiring, options: NetOptions) -> Batching:
    if not (inputs := _inputs(wiring)):
        return Batching(1)
    first, *others = inputs

    def fates(edge: Edge) -> Callable[[int], Fate]:
        return lambda axis: follow(wiring.steps, edge, axis)[0]

    found = find_batch(first.name, first.shape, fates(first), options, wiring.net.fields.place)
    if found.size is None or found.axis is None:
        return found
    # Without a sequence, the other inputs have their batch where the first has.
    has_sequence = found.axis or any(isinstance(step.layer, Recurrent) for step in wiring.steps)
    axes = dict(found.axes)
    for edge in others:
        fate_of = fates(edge) if has_sequence else lambda _: Fate()
        if (axis := axis_in_other_input(edge.shape, found.size, found.axis, fate_of)) is not None:
            axes[edge.name] = axis
    return replace(found, axes=axes)


def _refuse_baked_batch(written: Wiring, changed: Wiring, batching: Batching) -> None:
    """A layer that spells out the old batch may still run, by squeezing all images into that."""
    assert batching.axis is not None
    _, places = follow(written.steps, _inputs(written)[0], batching.axis)
    now = {(step.name, step.layer.spec.place): step for step in changed.steps}
    for old in written.steps:
        new = now.get((old.name, old.layer.spec.place))
        if old.type not in ("Reshape", "Resize") or not new or old.bottoms[0] not in places:
            continue
        axis = places[old.bottoms[0]].axis
        before, after = old.tops[0].shape, new.tops[0].shape
        is_pinned = before[axis : axis + 1] == after[axis : axis + 1] == (batching.size,)
        has_own_axis = (batching.size, changed.options.batch) in [*zip(before, after, strict=True)]
        if is_pinned and not has_own_axis and old.bottoms[0].shape[axis] == batching.size:
            raise new.layer.error(
                f"it fixes the batch at {batching.size}, so with -batch {changed.options.batch} "
                f"it would make {shape_text(after)} of {new.layer.describe(0)}.",
                remedy="Leave that axis as it is (in a Reshape, write 0), or leave -batch out.",
            )
