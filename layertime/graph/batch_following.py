"""Follows one axis of an input through a net's layers, to see whether it can be the batch."""

from __future__ import annotations

from collections.abc import Container, Sequence

from layertime.graph.plan import Edge, Step
from layertime.layers.base import Layer
from layertime.layers.convolution import Convolution
from layertime.layers.dense import InnerProduct
from layertime.layers.matmul import MatMul
from layertime.layers.normalization import LogSoftmax, Softmax
from layertime.layers.pooling import Pooling
from layertime.layers.recurrent import Recurrent
from layertime.layers.reducing import Reduce
from layertime.layers.shaping import Permute, Reshaping, Transpose
from layertime.layers.sliding import Sliding
from layertime.layers.standardizing import LayerNorm
from layertime.spec.batching import BatchPlace, Fate, places_after_reshape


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
            fate.is_batched |= isinstance(layer, Convolution | Recurrent)
            for top in step.tops:
                if found := _place_in(top, layer, index, place, start.shape[axis]):
                    places.setdefault(top, found)
                elif isinstance(layer, Reshaping):
                    fate.mixed = fate.mixed or f"layer {step.name} spreads it over several axes"
    return fate, places


def _axes_worked_along(layer: Layer, bottom: int) -> Container[int]:
    rank = len(layer.bottoms[bottom])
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
    if isinstance(layer, Permute | Transpose):
        axis = layer.order.index(axis)
    elif isinstance(layer, Recurrent):
        axis = 1
    elif isinstance(layer, Reduce) and len(top.shape) < len(shape):
        axis -= sum(other < axis for other in layer.axes)
    elif len(top.shape) != len(shape) and top.shape[:axis] != shape[:axis]:
        return None
    is_kept = top.shape[axis : axis + 1] == (shape[place.axis],)
    return place._replace(axis=axis) if is_kept else None
