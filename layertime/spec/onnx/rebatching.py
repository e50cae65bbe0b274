"""Gives a sketch another batch, once `batch_places.py` has found where that lies."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from layertime.layers.base import Shape
from layertime.spec.batching import BatchPlace, with_length
from layertime.spec.onnx.batch_places import BROADCASTING
from layertime.spec.onnx.drafts import Draft, Sketch
from layertime.spec.onnx.values import Value


def rebatch(sketch: Sketch, old: int, new: int) -> None:
    """Also of use with the same batch: it frees the weights that were repeated for each image."""
    for value in (*sketch.inputs, *(top for draft in sketch.drafts for top in draft.tops)):
        if value.batch:
            axis = value.batch.axis
            value.shape = with_length(value.shape, axis, value.shape[axis] // old * new)
    drafts, sketch.drafts = sketch.drafts, []
    for draft in drafts:
        if draft.type in (*BROADCASTING, "Concat", "MatMul") and draft.y.batch:
            draft.bottoms = [_refitted(sketch, draft, value, old, new) for value in draft.bottoms]
        elif draft.type == "StridedSlice" and draft.y.batch:
            _move_cut(draft, draft.y.batch.axis, old, new)
        sketch.drafts.append(draft)


def _move_cut(draft: Draft, axis: int, old: int, new: int) -> None:
    if axis in draft.settings["axis"]:
        index = draft.settings["axis"].index(axis)
        for name in ("start", "count"):
            draft.settings[name][index] = draft.settings[name][index] // old * new


def _refitted(sketch: Sketch, reader: Draft, value: Value, old: int, new: int) -> Value:
    """A constant operand for the new batch. Any drafts that this takes are added to the sketch."""
    y = reader.y
    assert y.batch
    axis, outer = y.batch.axis - y.rank + value.rank, y.batch.outer
    is_matrix_axis = reader.type == "MatMul" and (
        axis >= value.rank - 2 or any(operand.rank == 1 for operand in reader.bottoms)
    )
    if not value.is_constant or axis < 0 or is_matrix_axis:
        return value
    broadcasts = reader.type != "Concat"
    if broadcasts and value.shape[axis] == 1:
        return value
    inner = value.shape[axis] // (outer * old)
    one = _for_one_image(
        value.reshaped(with_length(value.shape, axis, outer, old, inner)), axis + 1
    )
    shape = with_length(value.shape, axis, outer * new * inner)
    if outer == inner == 1:
        one = one.reshaped(with_length(shape, axis, 1))
        return one if broadcasts else _expanded(sketch, reader, one, shape, axis)
    if new == 1:
        return one.reshaped(shape)
    spread = with_length(one.shape, axis + 1, new)
    if not one.is_weights:
        data = None if one.data is None else np.broadcast_to(one.data, spread).reshape(shape)
        return replace(one, shape=shape, data=data)
    copies = Value(f"{value.name}/copies", spread, batch=BatchPlace(axis + 1))
    merged = Value(f"{value.name}/merged", shape, batch=BatchPlace(axis, outer))
    sketch.drafts += [
        Draft("Expand", reader.node, [one], [copies], {"shape": {"dim": list(spread)}}),
        Draft("Reshape", reader.node, [copies], [merged]),
    ]
    return merged


def _for_one_image(value: Value, axis: int) -> Value:
    data = None if value.data is None else value.data.take([0], axis)
    return replace(value, shape=with_length(value.shape, axis, 1), data=data)


def _expanded(sketch: Sketch, reader: Draft, one: Value, shape: Shape, axis: int) -> Value:
    """As a class token is. A second bottom lends the batch, so that a prototxt can change it."""
    lenders = (*sketch.inputs, *reader.bottoms)
    lender = next(value for value in lenders if value.batch == BatchPlace(axis))
    top = Value(f"{one.name}/copies", shape, batch=BatchPlace(axis))
    dims = with_length((1,) * len(shape), axis, 0)
    sketch.drafts.append(
        Draft("Expand", reader.node, [one, lender], [top], {"shape": {"dim": dims}})
    )
    return top
