"""Finds a prototxt's batch by following each axis through its layers, and wires it at -batch."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import replace

from layertime.graph.connecting import connect
from layertime.graph.plan import Edge, Step
from layertime.graph.wiring import Wiring
from layertime.layers.base import Layer
from layertime.layers.broadcasting import Reduce
from layertime.layers.convolution import Convolution
from layertime.layers.dense import InnerProduct, MatMul
from layertime.layers.inputs import Input
from layertime.layers.normalization import LayerNorm, LogSoftmax, Softmax
from layertime.layers.pooling import Pooling
from layertime.layers.recurrent import Recurrent
from layertime.layers.sequence_models import SequenceModel
from layertime.layers.shaping import Permute, Reshaping, Transpose
from layertime.layers.sliding import Sliding
from layertime.options.records import NetOptions
from layertime.spec.batching import (
    Batching,
    BatchPlace,
    Fate,
    axis_in_other_input,
    find_batch,
    images_first,
    places_after_reshape,
)
from layertime.spec.netspec import NetSpec
from layertime.support.units import shape_text


def follow(steps: Sequence[Step], start: Edge, axis: int) -> tuple[Fate, dict[Edge, BatchPlace]]:
    """Also where the axis lies in each blob, as far as that can be told."""
    fate, places = Fate(), {start: BatchPlace(axis)}
    for step in steps:
        layer = step.layer
        for index, bottom in enumerate(step.bottoms):
            if (place := places.get(bottom)) is None:
                continue
            if place.axis in _axes_worked_along(layer, index):
                if not fate.mixed:
                    fate.mixed = f"layer {step.name} works along axis {place.axis} of {bottom.name}"
                    fate.sees_one_image = isinstance(layer, Sliding) and bottom.shape[0] == 1
                continue
            fate.is_multiplied |= bool(layer.macs)
            fate.is_batched |= isinstance(layer, Convolution | Recurrent | SequenceModel)
            for top in step.tops:
                if found := _place_in(top, layer, index, place, start.shape[axis]):
                    places.setdefault(top, found)
                elif isinstance(layer, Reshaping):
                    fate.mixed = fate.mixed or f"layer {step.name} spreads it over several axes"
    return fate, places


def _axes_worked_along(layer: Layer, bottom: int) -> Container[int]:
    rank = len(layer.bottoms[bottom])
    if names := layer.axis_names:
        apart = set(names[-1]) - {"."}
        return [axis for axis, name in enumerate(names[bottom]) if name not in apart]
    if isinstance(layer, Recurrent):
        return {*range(rank)} - {_stream_axis(layer, bottom)}
    if isinstance(layer, Pooling):
        return range(1, rank)
    if isinstance(layer, Sliding | InnerProduct):
        return range(layer.axis(), rank)
    if isinstance(layer, Softmax | LogSoftmax):
        return [layer.axis()]
    if isinstance(layer, Reduce | LayerNorm):
        return layer.axes
    if isinstance(layer, MatMul):
        return [max(rank - 1 - bottom, 0)]
    return ()


def _stream_axis(layer: Recurrent, bottom: int) -> int:
    return 0 if layer.static and bottom == 2 else 1


def _place_in(
    top: Edge, layer: Layer, bottom: int, place: BatchPlace, length: int
) -> BatchPlace | None:
    shape, axis = layer.bottoms[bottom], place.axis
    if isinstance(layer, Reshaping):
        return next(iter(places_after_reshape(shape, place, top.shape, length)), None)
    if names := layer.axis_names:
        axis = names[len(layer.bottoms) + layer.tops.index(top.shape)].find(names[bottom][axis])
    elif isinstance(layer, Permute | Transpose):
        axis = layer.order.index(axis)
    elif isinstance(layer, Recurrent):
        axis = 1
    elif isinstance(layer, Reduce) and len(top.shape) < len(shape):
        axis -= sum(other < axis for other in layer.axes)
    elif len(top.shape) != len(shape) and top.shape[:axis] != shape[:axis]:
        return None
    is_kept = top.shape[axis : axis + 1] == (shape[place.axis],)
    return place._replace(axis=axis) if is_kept else None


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
    named = {edge.name: edge for edge in inputs}
    first, *others = map(
        named.__getitem__, images_first({e.name: e.shape for e in inputs}, options)
    )

    def fates(edge: Edge) -> Callable[[int], Fate]:
        return lambda axis: follow(wiring.steps, edge, axis)[0]

    found = find_batch(first.name, first.shape, fates(first), options, wiring.net.fields.place)
    if found.size is None or found.axis is None:
        return found
    # Without a sequence, the other inputs have their batch where the first has.
    has_sequence = found.axis or any(
        isinstance(step.layer, Recurrent | SequenceModel) for step in wiring.steps
    )
    axes = dict(found.axes)
    for edge in others:
        fate_of = fates(edge) if has_sequence else lambda _: Fate()
        if (axis := axis_in_other_input(edge.shape, found.size, found.axis, fate_of)) is not None:
            axes[edge.name] = axis
    return replace(found, axes=axes)


def _refuse_baked_batch(written: Wiring, changed: Wiring, batching: Batching) -> None:
    """A layer that spells out the old batch may still run, by squeezing all images into that."""
    assert batching.axis is not None
    first = next(edge for edge in _inputs(written) if edge.name == next(iter(batching.axes)))
    _, places = follow(written.steps, first, batching.axis)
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
