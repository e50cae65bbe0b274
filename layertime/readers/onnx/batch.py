"""Follows the batch through a graph and changes it, even where a Reshape has merged its axis.

At batch 1 a Reshape may leave several places open, since a factor of 1 can sit anywhere. Any choice
is right after which every layer still treats the images one by one, so we search for such.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from layertime.layers.base import Layer, Shape
from layertime.layers.broadcasting import Binary
from layertime.layers.elementwise import Pointwise
from layertime.readers.onnx.drafts import LEFT_OUT, Draft, DraftNet, Value, describe
from layertime.spec.batching import BatchPlace, Fate, places_after_reshape, with_length
from layertime.support.units import shape_text

MOST_RETRIES = 500  # without getting any further, which keeps the search linear

_ON_IMAGES = (
    *("Convolution", "Deconvolution", "Pooling", "LRN", "BatchNorm", "GroupNorm", "InstanceNorm"),
    *("DepthToSpace", "SpaceToDepth", "ShuffleChannel"),
)
_CONVOLUTIONS = ("Convolution", "Deconvolution")
_RECURRENT = ("LSTM", "GRU", "RNN")
BROADCASTING = [
    name for name, kind in Layer.registry.items() if issubclass(kind, Binary | Pointwise)
]

Places = list[BatchPlace | None]  # one for each top


class AcrossBatchError(Exception):
    """Its text completes "node …"."""


@dataclass
class Trail(Fate):
    baked: int | None = None  # another batch, which a Reshape or a Resize spells out


def inner_factor(value: Value, place: BatchPlace, batch: int) -> int:
    return value.shape[place.axis] // (place.outer * batch)


def locate_batch(net: DraftNet, batch: int) -> Trail:
    """Set `batch` in every value that grows with it, given that it is set in the inputs.

    If the images do not stay apart, it is set in no value, and the trail says why.
    """
    for may_join in (False, True):
        follower = _Follower(batch, may_join)
        try:
            _search(net, follower)
        except AcrossBatchError as reason:
            follower.trail.mixed = str(reason)
        else:
            return follower.trail
    for value in net.inputs:
        value.batch = None
    return follower.trail


def _search(net: DraftNet, follower: _Follower) -> None:
    untried: list[tuple[int, list[Places]]] = []
    index, furthest, retries, cause = 0, -1, 0, ""
    while index < len(net.drafts):
        try:
            choices = follower.choices(net.drafts[index])
        except AcrossBatchError as error:
            if index > furthest:
                furthest, retries = index, 0
                draft = net.drafts[index]
                cause = f"{describe(draft.node)} {error}"
                follower.trail.sees_one_image = draft.type in _ON_IMAGES and draft.x.shape[0] == 1
            retries += 1
            if not untried or retries > MOST_RETRIES:
                _forget(net.drafts)
                raise AcrossBatchError(cause) from None
            index, choices = untried.pop()
        if len(choices) > 1:
            untried.append((index, choices[1:]))
        for top, place in zip(net.drafts[index].tops, choices[0], strict=True):
            top.batch = place
        index += 1


def _forget(drafts: Iterable[Draft]) -> None:
    for draft in drafts:
        for top in draft.tops:
            top.batch = None


class _Follower:
    """With `may_join`, batches may be joined end to end and parted again, as in a Siamese net."""

    def __init__(self, batch: int, may_join: bool) -> None:
        self.batch, self.may_join, self.trail = batch, may_join, Trail()

    def choices(self, draft: Draft) -> list[Places]:
        """The places that the tops may have, the likeliest first."""
        x = next((value for value in draft.bottoms if value.batch), None)
        if x is None or x.batch is None:
            return [[None] * len(draft.tops)]
        self._look_for_baked_batch(draft, x, x.batch)
        if draft.axis_names:
            return [self._by_name(draft, x, x.batch)]
        choices = self._choices(draft, x, x.batch)
        is_batched = draft.type in _CONVOLUTIONS
        self.trail.is_batched |= is_batched
        self.trail.is_multiplied |= is_batched or draft.type in ("InnerProduct", "MatMul")
        return choices

    def _look_for_baked_batch(self, draft: Draft, x: Value, place: BatchPlace) -> None:
        """As in a Reshape to [1, -1], whose -1 then takes up the images with the features."""
        axis = place.axis
        if draft.type not in ("Reshape", "Resize") or not 1 < self.batch == x.shape[axis]:
            return
        shape, inferred = draft.y.shape, draft.settings.get("inferred_axis", 0)
        if draft.type == "Resize":
            is_baked = "size" in draft.settings and axis in draft.settings["axis"]
        else:
            is_baked = (
                inferred > axis
                and shape[:axis] == x.shape[:axis]
                and math.prod(shape[axis:inferred]) % self.batch != 0
                and shape[inferred] != self.batch
            )
        if is_baked and not self.trail.baked:
            self.trail.baked = shape[axis]

    def _choices(self, draft: Draft, x: Value, place: BatchPlace) -> list[Places]:
        if draft.type == "Reshape":
            stated = draft.settings.get("moves", {}).get(place.axis)
            places = places_after_reshape(x.shape, place, draft.y.shape, self.batch)
            if not places:
                raise AcrossBatchError(
                    f"spreads it over several axes of {shape_text(draft.y.shape)}"
                )
            return [[each] for each in sorted(places, key=lambda each: each.axis != stated)]
        if draft.type == LEFT_OUT:
            return [[self._guessed(draft, x, place, top) for top in draft.tops]]
        if draft.type == "Slice" and draft.settings["axis"] == place.axis:
            return [[self._part(x, place, top.shape[place.axis]) for top in draft.tops]]
        if draft.type == "DynamicQuantize":  # one scale serves a batch of any size
            return [[place, None, None]]
        if draft.type in BROADCASTING:
            return [[self._broadcast(draft, x, place)]]
        rules: Mapping[str, Callable[[Draft, Value, BatchPlace], BatchPlace]] = {
            "Concat": self._joined,
            "Expand": self._broadcast,
            "MatMul": self._multiplied,
            "StridedSlice": self._cut,
        }
        return [[rules.get(draft.type, _through)(draft, x, place)] * len(draft.tops)]

    def _by_name(self, draft: Draft, x: Value, place: BatchPlace) -> Places:
        count = len(draft.bottoms)
        name = draft.axis_names[draft.bottoms.index(x)][place.axis]
        axes = [names.find(name) for names in draft.axis_names]
        if name == "." or -1 in axes[count:]:
            raise AcrossBatchError(
                f"works along axis {place.axis} of {x.name}, which holds the batch"
            )
        is_batched = draft.node.op_type in (*_RECURRENT, "Conv", "ConvTranspose")
        self.trail.is_batched |= is_batched
        self.trail.is_multiplied |= is_batched or draft.type in ("Einsum", "Attention")
        for value, axis in zip(draft.bottoms, axes, strict=False):
            if axis >= 0:
                whole = Value("", with_length(value.shape, axis, x.shape[place.axis]))
                self._check_operand(value, whole, place._replace(axis=axis))
            elif value.batch:
                raise AcrossBatchError("combines each image with others")
        return [place._replace(axis=axis) for axis in axes[count:]]

    def _broadcast(self, draft: Draft, x: Value, place: BatchPlace) -> BatchPlace:
        place = place._replace(axis=place.axis + draft.y.rank - x.rank)
        for value in draft.bottoms:
            self._check_operand(value, draft.y, place)
        return place

    def _check_operand(self, value: Value, y: Value, place: BatchPlace) -> None:
        """An operand must grow as `y` does, or be the same for every image."""
        length, axis = value.aligned(y.rank)[place.axis], place.axis - y.rank + value.rank
        if value.batch:
            if value.batch != (axis, place.outer) or length != y.shape[place.axis]:
                raise AcrossBatchError("combines each image with others")
        elif length > 1 and not (value.is_constant or value.needs_no_input):
            raise AcrossBatchError(f"needs {value.name}, which does not grow with the batch")
        elif length > 1 and value.data is not None:
            rows = value.data.reshape(math.prod(value.shape[:axis]) * place.outer, self.batch, -1)
            if not (rows == rows[:, :1]).all():
                raise AcrossBatchError(f"has other values for each image in {value.name}")

    def _joined(self, draft: Draft, x: Value, place: BatchPlace) -> BatchPlace:
        if draft.settings["axis"] != place.axis:
            if not all(v.batch or v.is_constant or v.needs_no_input for v in draft.bottoms):
                raise AcrossBatchError("joins it to an input that does not grow with the batch")
            return self._broadcast(draft, x, place)
        inner = inner_factor(x, place, self.batch)
        for value in draft.bottoms:
            alike = value.batch and value.batch.axis == place.axis
            if not (
                alike and value.batch and inner_factor(value, value.batch, self.batch) == inner
            ):
                raise AcrossBatchError("adds something else to the batch")
        return self._part(x, place, draft.y.shape[place.axis])

    def _part(self, x: Value, place: BatchPlace, length: int) -> BatchPlace:
        """The place in a run of this length along the batch's axis, which must be whole batches."""
        count, rest = divmod(length, x.shape[place.axis] // place.outer)
        if rest or not self.may_join:
            raise AcrossBatchError("picks images out of the batch")
        return place._replace(outer=count)

    def _cut(self, draft: Draft, x: Value, place: BatchPlace) -> BatchPlace:
        if place.axis not in draft.settings["axis"]:
            return place
        index = draft.settings["axis"].index(place.axis)
        if draft.settings["step"][index] != 1:
            raise AcrossBatchError("picks images out of the batch")
        self._part(x, place, draft.settings["start"][index])
        return self._part(x, place, draft.settings["count"][index])

    def _multiplied(self, draft: Draft, x: Value, place: BatchPlace) -> BatchPlace:
        (a, b), y = draft.bottoms, draft.y
        summed = {a: a.rank - 1, b: max(b.rank - 2, 0)}
        if any(value.batch and value.batch.axis == summed[value] for value in (a, b)):
            raise AcrossBatchError("sums over the batch")
        if place.axis < x.rank - 2 and min(a.rank, b.rank) > 1:
            return self._broadcast(draft, x, place)
        if a.batch and b.batch:
            raise AcrossBatchError("multiplies each image with others")
        if min(a.rank, b.rank) == 1:
            return place._replace(axis=min(place.axis, y.rank - 1))
        return place._replace(axis=place.axis + y.rank - x.rank)

    def _guessed(self, draft: Draft, x: Value, place: BatchPlace, top: Value) -> BatchPlace | None:
        """An unsupported node is taken to leave the batch where it is, if its shape allows that."""
        upto = place.axis + 1
        if top.shape[:upto] == x.shape[:upto]:
            return place
        if top.rank and top in draft.settings["needed"]:
            raise AcrossBatchError("is unsupported, so there is no telling where it puts the batch")
        return None


def _through(draft: Draft, x: Value, place: BatchPlace) -> BatchPlace:
    """For a draft with one bottom."""
    settings, axis = draft.settings, place.axis
    if axis in _axes_worked_along(draft):
        raise AcrossBatchError(f"works along axis {axis} of {x.name}, which holds the batch")
    if draft.type == "Permute":
        return place._replace(axis=settings["order"].index(axis))
    if draft.type == "Reduce" and not settings["keep_dims"]:
        return place._replace(axis=axis - sum(other < axis for other in settings["axis"]))
    if draft.type == "Gather" and settings["axis"] < axis:
        return place._replace(axis=axis + draft.y.rank - x.rank)
    if draft.type == "Tile" and settings["axis"] == axis:
        return place._replace(outer=place.outer * settings["tiles"])
    return place


def _axes_worked_along(draft: Draft) -> Iterable[int]:
    settings, rank = draft.settings, draft.x.rank
    if draft.type in _ON_IMAGES:
        return range(1, rank)
    if draft.type == "LayerNorm":
        return range(settings["axis"], settings["axis"] + settings["num_axes"])
    if draft.type == "Pad":
        return [axis for axis in range(rank) if settings["begin"][axis] or settings["end"][axis]]
    if draft.type == "PReLU":
        return [1] if draft.params[0].rank else []
    # Any other type works along the axes that its settings name.
    return [] if draft.type == "Tile" else np.ravel(settings.get("axis", [])).tolist()


def rebatch(net: DraftNet, old: int, new: int) -> None:
    """Also of use with the same batch: it frees the weights that were repeated for each image."""
    for value in (*net.inputs, *(top for draft in net.drafts for top in draft.tops)):
        if value.batch:
            axis = value.batch.axis
            value.shape = with_length(value.shape, axis, value.shape[axis] // old * new)
    drafts, net.drafts = net.drafts, []
    for draft in drafts:
        if draft.type in (*BROADCASTING, "Concat", "MatMul") and draft.y.batch:
            draft.bottoms = [_refitted(net, draft, value, old, new) for value in draft.bottoms]
        elif draft.axis_names and (place := draft.y.batch):
            name = draft.axis_names[len(draft.bottoms)][place.axis]
            for index, value in enumerate(draft.bottoms):
                if value.is_constant and (axis := draft.axis_names[index].find(name)) >= 0:
                    own = place._replace(axis=axis)
                    draft.bottoms[index] = _repeated(net, draft, value, own, old, new)
        elif draft.type == "StridedSlice" and draft.y.batch:
            _move_cut(draft, draft.y.batch.axis, old, new)
        net.drafts.append(draft)


def _move_cut(draft: Draft, axis: int, old: int, new: int) -> None:
    if axis in draft.settings["axis"]:
        index = draft.settings["axis"].index(axis)
        for name in ("start", "count"):
            draft.settings[name][index] = draft.settings[name][index] // old * new


def _refitted(net: DraftNet, reader: Draft, value: Value, old: int, new: int) -> Value:
    """A constant operand for the new batch. Any drafts that this takes are added to the net."""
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
    if outer == 1 and value.shape[axis] == old:
        one, shape = _for_one_image(value, axis), with_length(value.shape, axis, new)
        return one if broadcasts else _expanded(net, reader, one, shape, axis)
    return _repeated(net, reader, value, BatchPlace(axis, outer), old, new)


def _repeated(
    net: DraftNet, reader: Draft, value: Value, place: BatchPlace, old: int, new: int
) -> Value:
    """A constant that is the same for each image, with a copy for each of the new batch."""
    axis, outer = place
    inner = value.shape[axis] // (outer * old)
    one = _for_one_image(
        value.reshaped(with_length(value.shape, axis, outer, old, inner)), axis + 1
    )
    shape = with_length(value.shape, axis, outer * new * inner)
    if new == 1:
        return one.reshaped(shape)
    spread = with_length(one.shape, axis + 1, new)
    if not one.is_weights:
        data = None if one.data is None else np.broadcast_to(one.data, spread).reshape(shape)
        return replace(one, shape=shape, data=data)
    copies = Value(f"{value.name}/copies", spread, batch=BatchPlace(axis + 1))
    merged = Value(f"{value.name}/merged", shape, batch=BatchPlace(axis, outer))
    net.drafts += [
        Draft("Expand", reader.node, [one], [copies], {"shape": {"dim": list(spread)}}),
        Draft("Reshape", reader.node, [copies], [merged]),
    ]
    return merged


def _for_one_image(value: Value, axis: int) -> Value:
    data = None if value.data is None else value.data.take([0], axis)
    return replace(value, shape=with_length(value.shape, axis, 1), data=data)


def _expanded(net: DraftNet, reader: Draft, one: Value, shape: Shape, axis: int) -> Value:
    """As a class token is. A second bottom lends the batch, so that a prototxt can change it."""
    lenders = (*net.inputs, *reader.bottoms)
    lender = next(value for value in lenders if value.batch == BatchPlace(axis))
    top = Value(f"{one.name}/copies", shape, batch=BatchPlace(axis))
    dims = with_length((1,) * len(shape), axis, 0)
    net.drafts.append(Draft("Expand", reader.node, [one, lender], [top], {"shape": {"dim": dims}}))
    return top
