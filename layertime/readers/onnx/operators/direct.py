"""Operators that have a layer of their own, which checks their shapes and names their axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from layertime.errors import InputError, Place
from layertime.layers.base import Layer, Shape
from layertime.layers.indexing import Indexed
from layertime.readers.onnx.drafts import (
    FLOAT_TYPES,
    IDENTITY,
    Draft,
    DraftNet,
    InvalidNodeError,
    Node,
    UnsupportedNodeError,
    Value,
)
from layertime.spec.build import build_message
from layertime.spec.netspec import layer_spec
from layertime.spec.schema import members
from layertime.support.units import shape_text

_RECURRENT = ("LSTM", "GRU", "RNN")


def _add(
    node: Node,
    type: str,
    bottoms: Sequence[Value],
    tops: Sequence[Value | None] = (),
    params: Sequence[Value] = (),
    broadcast: Sequence[Value] = (),
    **settings: Any,
) -> Layer:
    """A setting of None is left out, and a top of None is one that the node does not name.

    `broadcast` has the bottoms in which an axis of length 1 stands for any length.
    """
    kind, tops = Layer.registry[type], tops or [node.y]
    settings = {name: value for name, value in settings.items() if value is not None}
    blobs = {"bottom": [value.name for value in bottoms], "top": [""] * len(tops)}
    try:
        fields = build_message("layer", {"type": type, kind.block: settings, **blobs}, Place(""))
        layer = kind(layer_spec(fields, "TEST"), [value.shape for value in bottoms])
    except InputError as error:
        raise InvalidNodeError(error.problems[0].cause.rstrip(".")) from None
    unused = f"{next(filter(None, node.proto.output))}/unused"
    made = [top or Value(unused, (), node.y.element) for top in tops]
    for top, shape in zip(made, layer.tops, strict=True):
        top.shape = shape
    for value, param in zip(params, layer.params, strict=True):
        if value.shape != param.shape:
            raise InvalidNodeError(f"{value.name} must be {shape_text(param.shape)}")
    names = list(layer.axis_names)
    for index, value in enumerate(bottoms):
        if value.is_constant and value in broadcast:
            pairs = zip(names[index], value.shape, strict=True)
            names[index] = "".join(name if length > 1 else "." for name, length in pairs)
    node.drafts.append(Draft(type, node.proto, list(bottoms), made, settings, list(params), names))
    return layer


def _outputs(node: Node, count: int) -> list[Value | None]:
    by_name = {value.name: value for value in node.outputs if value.name}
    return [by_name.get(name) for name in [*node.proto.output, *[""] * count][:count]]


def _member(enum: str, word: str, what: str) -> str:
    if word.upper() not in members(enum):
        raise UnsupportedNodeError(f"with the {what} {word}")
    return word.upper()


def _arg_extreme(node: Node) -> None:
    axis, keeps = node.axis_of(node.get("axis", 0)), bool(node.get("keepdims", 1))
    first = not node.get("select_last_index")
    _add(node, node.op, [node.x], axis=axis, keep_dims=keeps, prefer_first=first)


def _top_k(node: Node) -> None:
    axis, smallest = node.axis_of(node.get("axis", -1)), not node.get("largest", 1)
    k = int(node.number("k", 1, 0))
    _add(node, "TopK", [node.x], _outputs(node, 2), axis=axis, k=k, smallest=smallest)


def indexed(node: Node) -> None:
    """Gathers and scatters."""
    x, indices, *updates = node.inputs
    if updates and not updates[0].size:
        node.add(IDENTITY)
        return
    if not indices.size:
        raise UnsupportedNodeError("whose indices have no coordinates")
    if node.get("reduction") == "mean" and x.element not in FLOAT_TYPES:
        raise UnsupportedNodeError("with the reduction mean on integers")
    axis = node.axis_of(node.get("axis", node.get("batch_dims", 0)))
    while node.op.endswith("ND") and _only_counts_along(indices, axis, x.shape):
        shape = (*indices.shape[:-1], indices.shape[-1] - 1)
        indices, axis = replace(indices, shape=shape, data=indices.data[..., 1:]), axis + 1
    type = {"Gather": "DynamicGather", "Scatter": "ScatterElements"}.get(node.op, node.op)
    reduction = (
        _member("ScatterOp", node.get("reduction", "none"), "reduction") if updates else None
    )
    layer = _add(node, type, [x, indices, *updates], axis=axis, reduction=reduction)
    assert isinstance(layer, Indexed)
    if indices.data is not None:
        lengths = np.array(layer.lengths)
        if ((indices.data < -lengths) | (indices.data >= lengths)).any():
            raise InvalidNodeError("an index lies outside its axis")


def _only_counts_along(indices: Value, axis: int, shape: Shape) -> bool:
    """As in PyTorch's `x[:, 0] = y`. Such a coordinate would tie the indices to one batch."""
    if indices.data is None or indices.rank < axis + 2 or indices.shape[-1] < 2:
        return False
    first = np.moveaxis(indices.data[..., 0], axis, -1)
    is_whole = first.shape[-1:] == shape[axis : axis + 1]
    return bool(is_whole and (first == range(shape[axis])).all())


def _grid_sample(node: Node) -> None:
    mode = _member("SampleMode", node.get("mode", "linear").removeprefix("bi"), "mode")
    padding = _member("SamplePadding", node.get("padding_mode", "zeros"), "padding")
    aligns = bool(node.get("align_corners"))
    _add(node, "GridSample", node.inputs, mode=mode, padding=padding, align_corners=aligns)


def take_computed_filters(node: Node) -> None:
    """If the convolution that has just been drafted has any, its parameters become bottoms."""
    if not all(value.is_constant for value in node.drafts[-1].params):
        draft = node.drafts.pop()
        bottoms = draft.bottoms + draft.params
        _add(node, f"Dynamic{draft.type}", bottoms, draft.tops, **draft.settings)


def _einsum(node: Node) -> None:
    _add(node, "Einsum", node.inputs, broadcast=node.inputs, equation=node.get("equation"))


def _attention(node: Node) -> None:
    q, k, v, mask, past_k, past_v, counts = map(node.input, range(7))
    if not (q and k and v):
        raise UnsupportedNodeError("with no keys")
    y, all_k, all_v, scores = _outputs(node, 4)
    k, v = _with_past(node, k, past_k, all_k), _with_past(node, v, past_v, all_v)
    kind = "NONE" if not mask else "BOOLEAN" if mask.element == TensorProto.BOOL else "ADDED"
    missing = k.shape[-2] - mask.shape[-1] if mask and mask.rank else 0
    if mask and missing > 0 and (node.opset > 23 or mask.shape[-1] > 1):  # its keys are hidden
        padded, begin = node.between((*mask.shape[:-1], k.shape[-2])), [0] * mask.rank
        hidden, end = 0.0 if kind == "BOOLEAN" else -math.inf, [*begin[1:], missing]
        mask = node.add("Pad", [mask], padded, mode="CONSTANT", begin=begin, end=end, value=hidden)
    before, after = (node.get(f"{side}_window_size", -1) for side in ("left", "right"))
    stage = dict(enumerate(members("ScoreStage"))).get(node.get("qk_matmul_output_mode", 0))
    if stage is None:
        raise InvalidNodeError("its qk_matmul_output_mode is not from 0 to 3")
    _add(
        node,
        "Attention",
        [value for value in (q, k, v, mask, counts) if value],
        [y, scores] if scores else [y],
        broadcast=[mask] if mask else [],
        heads=node.get("q_num_heads") or None,
        key_heads=node.get("kv_num_heads") or None,
        scale=node.get("scale"),
        softcap=max(node.get("softcap", 0.0), 0.0),
        mask=kind,
        key_counts=bool(counts),
        past_length=past_k.shape[2] if past_k else 0,
        sees_before=None if before == -1 else before,
        sees_after=0 if node.get("is_causal") else None if after == -1 else after,
        scores=stage,
    )


def _with_past(node: Node, new: Value, past: Value | None, whole: Value | None) -> Value:
    """Keys or values. Those that are kept for later have an axis for their heads."""
    if not (past or whole):
        return new
    if new.rank == 3:
        (batch, length, width), heads = new.shape, node.get("kv_num_heads", 0)
        if heads < 1 or width % heads:
            raise InvalidNodeError(f"{new.name} cannot be parted into {heads} heads")
        new = node.add("Reshape", [new], node.between((batch, length, heads, width // heads)))
        by_head = node.between((batch, heads, length, width // heads))
        new = node.add("Permute", [new], by_head, order=[0, 2, 1, 3])
    if not past:
        return node.add(IDENTITY, [new], whole)
    if past.rank != 4 or past.shape[:2] + past.shape[3:] != new.shape[:2] + new.shape[3:]:
        raise InvalidNodeError(f"{past.name} does not match what is added to it")
    joined = node.between((*new.shape[:2], past.shape[2] + new.shape[2], new.shape[3]))
    return node.add("Concat", [past, new], whole or joined, axis=2)


def _recurrent(node: Node) -> None:
    bottoms, params = {}, []
    for index, role in enumerate(members("SequenceInput"), 1):
        value, is_state = node.input(index), role in ("HIDDEN", "CELL")
        if not value or (is_state and value.is_constant and value.holds_only(0)):
            continue
        if role == "LENGTHS" and value.holds_only(node.x.shape[node.get("layout", 0) == 1]):
            continue
        if value.is_constant and not is_state and role != "LENGTHS":
            params.append(value)
        else:
            bottoms[role] = value
    if not (node.input(1) and (recurrence := node.input(2))):
        raise InvalidNodeError("it has no weights")
    names = [name.decode(errors="replace") for name in node.get("activations", [])]
    direction = _member("Direction", node.get("direction", "forward"), "direction")
    if node.op == "RNN" and direction != "BIDIRECTIONAL":
        names = names[:1]  # ONNX's own default lists two
    _add(
        node,
        "GRU" if node.op == "GRU" else f"Sequence{node.op}",
        [node.x, *bottoms.values()],
        _outputs(node, len(node.proto.output)),
        params,
        num_output=node.get("hidden_size", recurrence.shape[-1]),
        input=list(bottoms),
        direction=direction,
        batch_first=bool(node.get("layout")),
        bias_term=bool(node.input(3)),
        peepholes=bool(node.input(7)) or None,
        activation=[_member("GateFunction", name, "activation") for name in names],
        alpha=node.get("activation_alpha"),
        beta=node.get("activation_beta"),
        clip=node.get("clip"),
        input_forget=bool(node.get("input_forget")) or None,
        linear_before_reset=bool(node.get("linear_before_reset")) or None,
    )


def batch_axes_of_states(net: DraftNet) -> dict[str, int]:
    """By name, for the inputs that recurrent layers take, whole or in parts."""
    from_end: dict[Value, int] = {}
    for draft in reversed(net.drafts):
        if draft.node.op_type in _RECURRENT:
            pairs = zip(draft.bottoms, draft.axis_names, strict=False)
            from_end |= {x: names.index("n") - x.rank for x, names in pairs if "n" in names}
        elif draft.type in ("Slice", "StridedSlice", "Gather", "Reshape", "Split"):
            for top in filter(from_end.__contains__, draft.tops):
                if top.shape[from_end[top] :] == draft.x.shape[from_end[top] :]:
                    from_end[draft.x] = from_end[top]
    return {x.name: x.rank + from_end[x] for x in net.inputs if x in from_end}


TRANSLATIONS: dict[str, Callable[[Node], object]] = {
    **dict.fromkeys(("ArgMax", "ArgMin"), _arg_extreme),
    **dict.fromkeys(("GatherElements", "GatherND"), indexed),
    **dict.fromkeys(("Scatter", "ScatterElements", "ScatterND"), indexed),
    **dict.fromkeys(_RECURRENT, _recurrent),
    "Attention": _attention,
    "Einsum": _einsum,
    "GridSample": _grid_sample,
    "TopK": _top_k,
}
