"""Transposes: those that name their axes, and those that follow an array's order in memory."""

from __future__ import annotations

from functools import cache
from typing import Any

from layertime.layers.base import Array, Layer
from layertime.support.units import plural


def rearranged(array: Array, pattern: str) -> Array:
    """A view with its axes reordered as in "n c h w -> n h w c"."""
    return array.transpose(axis_order(pattern))


@cache
def axis_order(pattern: str) -> tuple[int, ...]:
    """The same pattern as the numbers that `transpose` takes."""
    before, after = (side.split() for side in pattern.split("->"))
    return tuple(before.index(axis) for axis in after)


def memory_order(array: Array) -> list[int]:
    """Its axes as they lie in memory, outermost first."""
    return sorted(range(array.ndim), key=lambda axis: -array.strides[axis])


def restored(array: Array, order: list[int]) -> Array:
    """Undoes `transpose(order)`."""
    return array.transpose([order.index(axis) for axis in range(len(order))])


def taken(array: Array, indices: Array, axis: int) -> Array:
    """`take` for a list of indices, without first reordering an array that is channels-last."""
    order = memory_order(array)
    return restored(array.transpose(order).take(indices, order.index(axis)), order)


def listed_axes(layer: Layer) -> list[int]:
    """The axes of the first bottom that `axis` names. Negative values count from the end."""
    rank, axes = len(layer.bottoms[0]), []
    for axis in layer.config["axis"]:
        if not -rank <= axis < rank:
            raise layer.error(f"axis {axis} is not an axis of {layer.describe(0)}.", "axis")
        if axis % rank in axes:
            raise layer.error(f"axis {axis % rank} is named twice.", "axis", remedy="Keep one.")
        axes.append(axis % rank)
    return axes


def for_each_axis(layer: Layer, name: str) -> list[Any]:
    """A list that must be as long as `axis`."""
    values: list[Any] = layer.config[name]
    if len(values) != len(layer.config["axis"]):
        cause = f"{name} has {plural(len(values), 'value')}, and axis {len(layer.config['axis'])}."
        raise layer.bad_setting(cause, name, remedy="Give one for each axis that is named.")
    return values


def required_axes(layer: Layer) -> list[int]:
    if "axis" not in layer.config:
        raise layer.bad_setting("axis is missing.", remedy=f"Set it in {layer.block}.")
    return listed_axes(layer)
