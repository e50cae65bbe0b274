"""Operators that move values about."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from typing import Any

import numpy as np

from layertime.readers.onnx.drafts import (
    IDENTITY,
    Draft,
    InvalidNodeError,
    Node,
    UnsupportedNodeError,
)
from layertime.readers.onnx.operators.direct import indexed
from layertime.spec.schema import members
from layertime.support.units import shape_text


def _reshape(node: Node) -> None:
    """A draft Reshape's top has the shape. `inferred_axis` is where the file writes -1."""
    if node.x.size != node.y.size:
        raise InvalidNodeError(f"its input cannot take the shape {shape_text(node.y.shape)}")
    node.add("Reshape")
    target = node.input(1) if node.op == "Reshape" else None
    if target and target.data is not None and -1 in (sizes := target.data.ravel().tolist()):
        node.drafts[-1].settings["inferred_axis"] = sizes.index(-1)


def _squeeze(node: Node) -> None:
    """`moves` has where each axis that is kept goes, which sizes of 1 would leave open."""
    _reshape(node)
    adds = node.op == "Unsqueeze"
    rank = max(node.x.rank, node.y.rank)
    if ones := {node.axis_of(axis, rank) for axis in node.setting("axes", 1, [])}:
        pairs = enumerate(axis for axis in range(rank) if axis not in ones)
        node.drafts[-1].settings["moves"] = dict(pairs if adds else ((b, a) for a, b in pairs))


def _transpose(node: Node) -> None:
    order = list(node.get("perm") or reversed(range(node.x.rank)))
    if sorted(order) != list(range(node.x.rank)):
        raise InvalidNodeError("perm does not name every axis once")
    node.add("Permute", order=order)


def _concat(node: Node) -> None:
    parts = [value for value in node.inputs if value.size]
    if len(parts) == 1 and not parts[0].is_constant:
        node.add(IDENTITY, parts)
    else:
        node.add("Concat", parts, axis=node.axis_of(node.get("axis"), node.y.rank))


def _split(node: Node) -> None:
    axis, parts = node.axis_of(node.get("axis", 0)), [part for part in node.outputs if part.size]
    if sum(part.shape[axis] for part in parts) != node.x.shape[axis]:
        raise InvalidNodeError("its parts do not add up to its input")
    type = "Slice" if len(parts) > 1 else IDENTITY
    node.drafts.append(Draft(type, node.proto, [node.x], parts, {"axis": axis}))


def _slice(node: Node) -> None:
    starts, ends = node.setting("starts", 1, []), node.setting("ends", 2, [])
    axes = node.setting("axes", 3, range(len(starts)))
    steps = node.setting("steps", 4, [1] * len(starts))
    cuts: dict[str, Any] = {"axis": [], "start": [], "count": [], "step": []}
    for written, start, end, step in zip(axes, starts, ends, steps, strict=False):
        axis = node.axis_of(written)
        length = node.x.shape[axis]
        kept = range(length)[max(start, -length) : end : step]  # ONNX clamps a start to the axis
        if kept != range(length):
            values = (axis, kept.start, len(kept), step if len(kept) > 1 else 1)
            for listed, value in zip(cuts.values(), values, strict=True):
                listed.append(value)
    if cuts["axis"]:
        node.add("StridedSlice", **cuts)
    else:
        node.add(IDENTITY)


def _gather(node: Node) -> None:
    (x, indices), axis = node.inputs, node.axis_of(node.get("axis", 0))
    if x.is_constant and x.rank == 2 and axis == 0:
        words, width = x.shape
        node.add("Embed", [indices], params=[x], input_dim=words, num_output=width, bias_term=False)
        return
    if not indices.is_constant:
        indexed(node)
        return
    length, data = x.shape[axis], indices.data
    if data is None:  # their file is absent, and any indices cost about the same
        data = np.arange(indices.size) % length
    if data.min() < -length or data.max() >= length:
        raise InvalidNodeError(f"an index lies outside axis {axis}")
    index = array("q", [0]) * data.size  # a list would take several times the memory
    places = np.asarray(index)
    np.mod(data, np.int64(length), out=places.reshape(data.shape), casting="unsafe")
    if len(index) == length and (places[1:] > places[:-1]).all():  # every place, in order
        node.add("Reshape")
    else:
        node.add("Gather", axis=axis, index=index, shape={"dim": list(indices.shape)})


def _pad(node: Node) -> None:
    rank, pads = node.x.rank, node.setting("pads", 1, [])
    axes = [node.axis_of(axis) for axis in node.setting("axes", 3, range(rank))]
    begin, end = [0] * rank, [0] * rank
    for index, axis in enumerate(axes):
        begin[axis], end[axis] = pads[index], pads[len(axes) + index]
    if not any(begin + end):
        node.add(IDENTITY)
        return
    if any(
        length + min(a, 0) + min(b, 0) < 1
        for length, a, b in zip(node.x.shape, begin, end, strict=True)
    ):
        raise UnsupportedNodeError("that crops away a whole axis")
    mode = _member("PadMode", node.get("mode", "constant"))
    node.add("Pad", mode=mode, begin=begin, end=end, value=node.number("value", 2, 0))


def _member(enum: str, mode: str) -> str:
    if mode.upper() not in members(enum):
        raise UnsupportedNodeError(f"in {mode} mode")
    return mode.upper()


def _resize(node: Node) -> None:
    if node.get("antialias"):
        raise UnsupportedNodeError("with antialiasing")
    is_old, x = node.op == "Upsample" or node.opset < 11, node.x
    scales, sizes = node.setting("scales", 1 if is_old else 2), node.setting("sizes", 3)
    if sizes and node.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise UnsupportedNodeError("that keeps the aspect ratio")
    axes = [node.axis_of(axis) for axis in node.get("axes", range(x.rank))]
    coordinates = node.get("coordinate_transformation_mode", "half_pixel")
    rounding = node.get("nearest_mode", "round_prefer_floor")
    if is_old:
        coordinates, rounding = "asymmetric", "floor"
    settings: dict[str, Any] = {
        "mode": _member("ResizeMode", node.get("mode", "nearest").replace("bilinear", "linear")),
        "coordinates": _member("Coordinates", coordinates),
    }
    if settings["mode"] == "NEAREST":
        settings["rounding"] = _member("Rounding", rounding)
    if sizes:
        changed = {a: size for a, size in zip(axes, sizes, strict=False) if size != x.shape[a]}
    else:
        changed = {a: scale for a, scale in zip(axes, scales, strict=False) if scale != 1}
        node.y.shape = tuple(  # in float32, as runtimes compute it
            int(np.float32(length) * np.float32(changed[axis])) if axis in changed else length
            for axis, length in enumerate(x.shape)
        )
    shrinking = [axis for axis in changed if changed[axis] < 1]
    if is_old and shrinking and "rounding" in settings:  # it rounded up along these axes alone
        shrunk = tuple(map(min, x.shape, node.y.shape))
        along = {"axis": shrinking, "scale": list(map(changed.pop, shrinking)), "rounding": "CEIL"}
        x = node.add("Resize", [x], node.between(shrunk), **settings | along)
    if changed:
        settings["size" if sizes else "scale"] = list(changed.values())
        node.add("Resize", [x], axis=list(changed), **settings)
    else:
        node.add(IDENTITY, [x])


def _expand(node: Node) -> None:
    if node.x.size == node.y.size:
        node.add("Reshape")
        return
    pairs = zip(node.x.aligned(node.y.rank), node.y.shape, strict=True)
    node.add("Expand", shape={"dim": [1 if old == new else new for old, new in pairs]})


def _tile(node: Node) -> None:
    y = node.x
    for axis, tiles in enumerate(node.setting("repeats", 1, [])):
        if tiles > 1:
            shape = (*y.shape[:axis], y.shape[axis] * tiles, *y.shape[axis + 1 :])
            y = node.add("Tile", [y], node.between(shape), axis=axis, tiles=tiles)
    node.add(IDENTITY, [y])


def _blocks(node: Node) -> None:
    mode = _member("BlockOrder", node.get("mode", "DCR"))
    node.add(node.op, block_size=node.get("blocksize"), mode=mode)


TRANSLATIONS: dict[str, Callable[[Node], object]] = {
    **dict.fromkeys(("Reshape", "Flatten"), _reshape),
    **dict.fromkeys(("Squeeze", "Unsqueeze"), _squeeze),
    "Concat": _concat,
    "DepthToSpace": _blocks,
    "Expand": _expand,
    "Gather": _gather,
    "Pad": _pad,
    "Resize": _resize,
    "Slice": _slice,
    "SpaceToDepth": _blocks,
    "Split": _split,
    "Tile": _tile,
    "Transpose": _transpose,
    "Upsample": _resize,
}
