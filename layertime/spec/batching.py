"""Decides which axis of a net's input counts its images, from what the layers do to each.

A batch's images stay apart, so an axis along which a layer works is no batch: not a convolution's
channels, and not a recurrent layer's time steps. `readers/onnx/batch.py` follows an axis through an
ONNX graph, and `graph/batch.py` through a prototxt's layers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from layertime.errors import InputError, Place
from layertime.options.records import UNBATCHED, NetOptions
from layertime.support.units import shape_text

Shape = tuple[int, ...]
MOST_COLOURS = 4


@dataclass(frozen=True)
class Batching:
    """One image without a batch's axis has the size 1, and no axes."""

    size: int | None  # None if it can't be told
    axes: Mapping[str, int] = field(default_factory=dict)  # of the inputs that grow with it

    @property
    def axis(self) -> int | None:
        """The first input's."""
        return next(iter(self.axes.values()), None)


class BatchPlace(NamedTuple):
    """Where the batch lies in a tensor. That axis's length is outer × batch × inner."""

    axis: int
    outer: int = 1


@dataclass
class Fate:
    """What becomes of one axis of an input."""

    mixed: str = ""  # how a layer combines the places along it, if any does
    is_multiplied: bool = False  # a matrix product treats them one by one
    is_batched: bool = False  # a convolution or a recurrent layer takes them for its own batch
    sees_one_image: bool = False  # the convolution that mixes them has a batch of 1


def images_first(shapes: Mapping[str, Sequence[int | str]], options: NetOptions) -> list[str]:
    """The inputs in the order in which to look for the batch. A size may be a symbol.

    A time step or a few prompts may come before the pictures, and it is those that count.
    """
    names = list(shapes)
    if options.batch_axis is not None or len(shapes[names[0]]) > 2:
        return names

    def is_picture(name: str) -> bool:
        shape = shapes[name]
        return len(shape) > 3 and any(
            size in range(1, MOST_COLOURS + 1) for size in (shape[1], shape[-1])
        )

    return sorted(names, key=lambda name: not is_picture(name))


def find_batch(
    name: str,
    shape: Shape,
    fate_of: Callable[[int], Fate],
    options: NetOptions,
    place: Place,
    named_axis: int | None = None,
) -> Batching:
    """Of the first input as the model states it. `named_axis` is one that the file calls batch.

    It refuses a -batch that has no axis to change.
    """
    fate_of, described = cache(fate_of), f"{name} ({shape_text(shape)})"
    axis: int | str | None = options.batch_axis
    if axis is None:
        axis = _likeliest_axis(shape, fate_of, named_axis)
    if isinstance(axis, int):
        if axis >= len(shape):
            cause = f"-batch-axis is {axis}, but {described} has no such axis."
            raise InputError(cause, place, remedy="Count the axes from 0.")
        return Batching(shape[axis], {name: axis})
    if axis == UNBATCHED and options.batch not in (None, 1):
        raise InputError(
            f"-batch {options.batch} cannot apply: {described} is one image, with no batch axis.",
            place,
            remedy="Give the model a batch axis, or name the one that it has with -batch-axis.",
        )
    if axis is None and options.batch not in (None, shape[0]):
        raise InputError(
            f"its batch cannot change from {shape[0]} to {options.batch}: {fate_of(0).mixed}.",
            place,
            remedy=f"If an axis of {described} does count images, name it with -batch-axis.",
        )
    return Batching(1 if axis == UNBATCHED else None)


def _likeliest_axis(
    shape: Shape, fate_of: Callable[[int], Fate], named_axis: int | None
) -> int | str | None:
    if not shape:
        return UNBATCHED
    for usual in (named_axis, 0):
        if usual is not None and not fate_of(usual).mixed:
            return usual
    fates = [fate_of(axis) for axis in range(len(shape))]
    apart = [axis for axis, fate in enumerate(fates) if fate.is_multiplied and not fate.mixed]
    if len(apart) == 1:
        return apart[0]
    # Images are still images if a later layer compares them, or averages a video's frames.
    batched = [axis for axis, fate in enumerate(fates) if fate.is_batched]
    if len(batched) == 1:
        return batched[0]
    if shape[0] == 1 and not apart:
        return 0
    if all(fate.sees_one_image for fate in fates):
        return UNBATCHED
    return named_axis


def axis_in_other_input(
    shape: Shape, batch: int, first_axis: int, fate_of: Callable[[int], Fate]
) -> int | None:
    """Beside a sequence, labels have the batch second too, but a static input has it first."""
    axes = [axis for axis, length in enumerate(shape) if length == batch]
    if batched := [axis for axis in axes if axes != [first_axis] and fate_of(axis).is_batched]:
        return batched[0]
    return next((axis for axis in (first_axis, 0) if axis in axes), None)


def places_after_reshape(old: Shape, place: BatchPlace, new: Shape, batch: int) -> list[BatchPlace]:
    """The likeliest first, since a batch of 1 can sit anywhere. None if it is cut into pieces."""
    before = math.prod(old[: place.axis]) * place.outer
    counts = [1, *accumulate(new, lambda count, length: count * length)]
    places = [
        BatchPlace(axis, before // counts[axis])
        for axis in range(len(new))
        if before % counts[axis] == 0 and counts[axis + 1] % (before * batch) == 0
    ]

    def oddness(place: BatchPlace) -> tuple[bool, bool, bool]:
        """An axis of its own is likeliest; then not the features'; then as in batch × heads."""
        return new[place.axis] != batch, place.axis == len(new) - 1, place.outer > 1

    return sorted(places, key=oddness)


def with_length(shape: Sequence[int], axis: int, *lengths: int) -> Shape:
    return (*shape[:axis], *lengths, *shape[axis + 1 :])
