"""Decides which blobs are images, which a device may store channels-last.

Four axes do not make an image: attention's are batch, head, query and key. A blob is one if a
layer such as a convolution reads or writes it. Layers that go value for value, such as ReLU, need
all their blobs to lie alike, so the choice spreads through them in both directions. The maps of
1-D and 3-D layers, which have three and five axes, are found in the same way.
"""

from __future__ import annotations

from layertime.graph.plan import Edge, Layout, Step
from layertime.layers.base import Layer
from layertime.layers.convolution import Convolution

BY_AXES = {3: Layout.SERIES, 4: Layout.IMAGES, 5: Layout.SERIES}


def assign_layouts(steps: list[Step]) -> None:
    for axes, layout in BY_AXES.items():
        for edge in _maps(steps, axes):
            edge.layout = layout


def _maps(steps: list[Step], axes: int) -> set[Edge]:
    """Of the blobs with this many axes, those whose second axis counts channels."""
    alike: dict[Edge, list[Step]] = {}  # the layout-keeping steps that touch each edge
    pending: list[Edge] = []
    for step in steps:
        if step.layer.on_images and len(step.tops[0].shape) == axes:
            pending += _with_axes(step, axes)
        elif step.layer.keeps_layout:
            for edge in _with_axes(step, axes):
                alike.setdefault(edge, []).append(step)
    maps: set[Edge] = set()
    visited: set[Step] = set()
    while pending:
        edge = pending.pop()
        maps.add(edge)
        for step in alike.get(edge, []):
            if step not in visited:
                visited.add(step)
                pending += _with_axes(step, axes)
    return maps


def param_layout(layer: Layer, index: int) -> Layout:
    if isinstance(layer, Convolution) and index == 0:
        if layer.is_planar:
            return Layout.FILTERS
        if layer.is_on_series:
            return Layout.SERIES_FILTERS
    return Layout.ROW_MAJOR


def place_among_images(step: Step) -> bool:
    """Mark a lone step's blobs as they would be after a convolution. False if none can be."""
    edges = _with_axes(step, 4)
    if not (step.layer.on_images or step.layer.keeps_layout):
        edges = [edge for edge in edges if edge in step.bottoms]
    for edge in edges:
        edge.layout = Layout.IMAGES
    return bool(edges)


def _with_axes(step: Step, axes: int) -> list[Edge]:
    return [edge for edge in (*step.bottoms, *step.tops) if len(edge.shape) == axes]
