"""Lets the kernels for 2-D maps run inside those for 1-D and 3-D maps."""

from __future__ import annotations

from dataclasses import replace

from layertime.graph.plan import Edge, Layout, Step
from layertime.layers.axes import rearranged
from layertime.layers.base import Array, Layer, Shape, Tensors
from layertime.layers.work import Wanted


def inner_step(step: Step, layer: Layer, wanted: Wanted) -> Step:
    """A step for a 2-D layer that does some of this step's work."""
    bottoms, tops = (
        [Edge(step.name, shape, layout=Layout.IMAGES) for shape in shapes]
        for shapes in (layer.bottoms, layer.tops)
    )
    return replace(step, layer=layer, bottoms=bottoms, tops=tops, wanted=wanted)


def inner_tensors(t: Tensors, x: Array, y: Array, dx: Array, dy: Array) -> Tensors:
    return Tensors(t.xp, t.uniform, [x], t.params, [y], [dy], [dx], t.param_diffs)


def as_images(values: Array, shape: Shape) -> Array:
    """Channels-last values seen as images of another shape. None stays None."""
    if values is None:
        return None
    n, c, h, w = shape
    return rearranged(values.ravel("K").reshape(n, h, w, c), "n h w c -> n c h w")
