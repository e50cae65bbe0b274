"""Turns drafts into the layers that a person would write in a prototxt."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from layertime.layers.base import Array, Layer, Shape
from layertime.readers.onnx.captured import LAYER_FIELDS, Parameter
from layertime.readers.onnx.drafts import Draft, DraftIndex, DraftNet, Value
from layertime.readers.onnx.inputs import as_layer
from layertime.readers.onnx.naming import UniqueNames, layer_names, modules_of, paths_of
from layertime.spec.batching import MOST_COLOURS
from layertime.spec.build import Fields
from layertime.spec.netspec import Origin, Provenance
from layertime.spec.schema import SCHEMA

_ELTWISE: dict[str, dict[str, Any]] = {
    "Add": {"operation": "SUM"},
    "Sub": {"operation": "SUM", "coeff": [1, -1]},
    "Mul": {"operation": "PROD"},
    "Max": {"operation": "MAX"},
}


def lower(net: DraftNet) -> None:
    learned = _learned_constants(net)
    net.drafts = [_as_caffe_layer(draft, learned) for draft in net.drafts]
    DraftIndex(net).rewrite([_scale_with_bias])
    _add_sources(net, learned)
    _mark_outputs(net)


def _learned_constants(net: DraftNet) -> set[Value]:
    learned, after_weights = set(), set[Value]()
    for draft in net.drafts:
        is_deep = bool(draft.params) or not after_weights.isdisjoint(draft.bottoms)
        for value in draft.bottoms:
            is_stored = value.is_constant or value.needs_no_input
            # A few numbers that meet the input before any weights do are its mean and spread.
            seems_learned = is_stored and (is_deep or value.size > MOST_COLOURS)
            if isinstance(value, Parameter) or (seems_learned and value.is_weights):
                learned.add(value)
        if is_deep or not learned.isdisjoint(draft.bottoms):
            after_weights.update(draft.tops)
    return learned


def _as_caffe_layer(draft: Draft, learned: Container[Value]) -> Draft:
    """Where one of Caffe's own layers does the same, that is used."""
    settings = draft.settings
    if draft.type in _ELTWISE:
        a, b = draft.bottoms
        if not (a.is_constant or b.is_constant) and (a.shape, a.batch) == (b.shape, b.batch):
            return replace(draft, type="Eltwise", settings=_ELTWISE[draft.type])
        if (
            draft.type in ("Add", "Mul")
            and b in learned
            and b.size > 1
            and a.shape == draft.y.shape
        ):
            return _with_param(draft, a, b)
    if draft.type == "Reduce" and settings["axis"] == list(range(2, draft.x.rank)):
        method = {"MEAN": "AVE", "MAX": "MAX"}.get(settings["operation"])
        if method and settings["keep_dims"]:
            return replace(draft, type="Pooling", settings={"pool": method, "global_pooling": True})
    return draft


def _with_param(draft: Draft, x: Value, operand: Value) -> Draft:
    """Scale and Bias take a parameter that covers a run of axes."""
    varying = [axis for axis, length in enumerate(operand.aligned(x.rank)) if length > 1]
    axes = range(varying[0], varying[-1] + 1)
    if not operand.spans(x.shape, axes) or (x.batch and x.batch.axis in axes):
        return draft
    return replace(
        draft,
        type="Scale" if draft.type == "Mul" else "Bias",
        bottoms=[x],
        settings={"axis": axes.start, "num_axes": len(axes)},
        params=[operand.reshaped(x.shape[axes.start : axes.stop])],
    )


def _scale_with_bias(index: DraftIndex, draft: Draft) -> Draft | None:
    scale = index.maker(draft.x, "Scale") if draft.type == "Bias" else None
    if not scale or scale.settings != draft.settings:
        return None
    both = replace(scale, tops=draft.tops, params=scale.params + draft.params)
    both.settings = scale.settings | {"bias_term": True}
    return index.swap([scale, draft], both)


def _add_sources(net: DraftNet, learned: Container[Value]) -> None:
    """Each stored value that is still a bottom gets a layer that holds it."""
    drafts, net.drafts = net.drafts, []
    held = {*net.inputs, *(top for draft in drafts for top in draft.tops)}
    for draft in drafts:
        for value in draft.bottoms:
            if value not in held:
                held.add(value)
                source = Draft("Constant", draft.node, [], [value])
                if value in learned:
                    source.type, source.params = "Parameter", [value]
                net.drafts.append(source)
        net.drafts.append(draft)


def _mark_outputs(net: DraftNet) -> None:
    """In a prototxt, the outputs are the tops that nothing reads."""
    index, drafts = DraftIndex(net), []
    unread = [value for value in net.inputs if not index.readers[value]]
    for draft in net.drafts:
        drafts.append(draft)
        for top in list(draft.tops):
            if top in index.outputs and index.readers[top]:
                shared, passed = (replace(top, name=f"{top.name}/{to}") for to in ("whole", "on"))
                index.give_top(draft, top, shared)
                index.redirect(top, passed)
                drafts.append(Draft("Split", draft.node, [shared], [top, passed]))
            elif len(draft.tops) > 1 and top not in index.outputs and not index.readers[top]:
                unread.append(top)
    if unread := [value for value in unread if value not in index.outputs]:
        drafts.append(Draft("Silence", drafts[-1].node, unread, []))
    net.drafts = drafts


MOST_WRITTEN_VALUES = 16  # of a Constant; more are kept with the weights
_WINDOW_DEFAULTS = {"kernel_size": None, "stride": 1, "pad": 0, "dilation": 1, "output_padding": 0}
_ALWAYS_WRITTEN = ("pool", "operation", "mode")


def emit(
    net: DraftNet, origin: Origin
) -> tuple[list[Fields], dict[str, list[Array]], dict[str, Provenance]]:
    """The layers, the stored values of those that have any, and where each came from."""
    unique = UniqueNames()
    tops = [top for draft in net.drafts for top in draft.tops]
    blobs = {v: unique.take(v.name) for v in dict.fromkeys((*net.inputs, *net.outputs, *tops))}
    entries = (_stated_params if origin.is_module else _inferred_params)(net.drafts)
    layers: list[Fields] = [{"name": "input", **_input(net.inputs, blobs)}]
    stored, provenance, modules = {}, {}, modules_of(net.drafts)
    names = layer_names(modules)
    paths = paths_of(modules, names)
    for draft in net.drafts:
        name = names[draft]
        buffers = [i for i, value in enumerate(draft.params) if not isinstance(value, Parameter)]
        provenance[name] = Provenance(paths[draft], tuple(buffers) if origin.is_module else ())
        if draft.type == "Input":
            layers.append({"name": name, **_input(draft.tops, blobs)})
            continue
        type, settings = _type_and_settings(draft)
        layer: dict[str, Any] = {"name": name, "type": type, **settings.pop(LAYER_FIELDS, {})}
        layer["bottom"] = [blobs[value] for value in draft.bottoms]
        layer["top"] = [blobs[value] for value in draft.tops]
        if any(entries[draft]):
            layer["param"] = entries[draft]
        block = Layer.registry[type].block if settings else ""
        if block and (written := _without_defaults(block, settings)):
            layer[block] = written
        layers.append(layer)
        if draft.params or (type == "Constant" and "value" not in settings):
            stored[name] = [value.data for value in draft.params or draft.tops]
    return layers, stored, provenance


def _input(values: Sequence[Value], blobs: Mapping[Value, str]) -> Fields:
    return as_layer({blobs[value]: value for value in values})


def _stated_params(drafts: Sequence[Draft]) -> dict[Draft, list[Fields]]:
    """The `param` entries of a module, which says what is shared and what learns."""

    def entry(value: Value) -> Fields:
        if not isinstance(value, Parameter):
            return {"lr_mult": 0}
        return {"name": value.name, "share_mode": "PERMISSIVE", "lr_mult": int(value.learns)}

    return {draft: list(map(entry, draft.params)) for draft in drafts}


def _inferred_params(drafts: Sequence[Draft]) -> dict[Draft, list[Fields]]:
    """The `param` entries of a file, in which all learn."""
    uses = Counter(value.name for draft in drafts for value in draft.params)
    keys = {draft: _sharing_keys(draft, uses) for draft in drafts}
    users = Counter(key for draft in drafts for key in keys[draft] if key)
    unique = UniqueNames()
    shared = {key: {"name": unique.take(key[0])} for key, count in users.items() if count > 1}
    return {draft: [shared.get(key, {}) if key else {} for key in keys[draft]] for draft in drafts}


def _sharing_keys(draft: Draft, uses: Counter[str]) -> list[tuple[str, Shape, int] | None]:
    """Exporters also store equal tensors once, such as fresh biases. Those are not shared."""
    keys: list[tuple[str, Shape, int] | None] = []
    for index, value in enumerate(draft.params):
        is_statistic = draft.type == "BatchNorm" and index < 3
        is_distinctive = value.rank > 1 if value.data is None else not value.is_uniform
        may_share = value.name and uses[value.name] > 1 and is_distinctive and not is_statistic
        # In a Loop, one name may stand for other values in each step.
        content = hash(value.data.tobytes()) if may_share and value.data is not None else 0
        keys.append((value.name, value.shape, content) if may_share else None)
    return keys


def _type_and_settings(draft: Draft) -> tuple[str, dict[str, Any]]:
    settings = dict(draft.settings)
    if draft.type == "Reshape":
        return _reshape(draft.x, draft.y)
    if draft.type in ("Parameter", "Constant"):
        settings["shape"] = {"dim": draft.y.shape}
    if draft.type == "Constant" and (data := draft.y.data) is not None:
        values = data.flat[:1] if draft.y.is_uniform else data.flat[: MOST_WRITTEN_VALUES + 1]
        if len(values) <= MOST_WRITTEN_VALUES and not np.isnan(values.astype(float)).any():
            settings["value"] = values.astype(float).tolist()
    if draft.type == "Slice":
        lengths = [top.shape[settings["axis"]] for top in draft.tops]
        settings["slice_point"] = list(accumulate(lengths[:-1])) if len(set(lengths)) > 1 else []
    if "kernel_size" in settings:
        _shorten_window(settings)
    return draft.type, settings


def _reshape(x: Value, y: Value) -> tuple[str, dict[str, Any]]:
    """Sizes are copied (0) or inferred (-1) where they can be, so that -batch works on the text."""
    x_batch, y_batch = (value.batch.axis if value.batch else None for value in (x, y))
    kept = 0
    while kept < min(x.rank, y.rank) and x.shape[kept] == y.shape[kept]:
        if (kept == x_batch) != (kept == y_batch):
            break
        kept += 1
    if x.rank > y.rank > 0 and kept >= y.rank - 1:
        return "Flatten", {"axis": y.rank - 1}
    dims = [0] * kept + list(y.shape[kept:])
    if y_batch is not None and y_batch >= kept:
        dims[y_batch] = -1
    return "Reshape", {"shape": {"dim": dims}}


def _shorten_window(settings: dict[str, Any]) -> None:
    # In pooling, pad_end also chooses ONNX's rule for the last window.
    if settings["pad_end"] == settings["pad"] and settings.get("round_mode") != "CEIL":
        del settings["pad_end"]
    for name in (*_WINDOW_DEFAULTS, "pad_end"):
        if len(set(values := settings.get(name, []))) == 1:
            settings[name] = [] if values[0] == _WINDOW_DEFAULTS.get(name) else values[:1]


def _without_defaults(block: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    written = {}
    for name in sorted(settings, key=list(SCHEMA[block]).index):
        declared, value = SCHEMA[block][name], settings[name]
        if declared.kind == "float":
            value = [_tidy(number) for number in value] if declared.repeated else _tidy(value)
        if name in _ALWAYS_WRITTEN or value != ([] if declared.repeated else declared.default):
            written[name] = value
    return written


def _tidy(number: float) -> float:
    """The shortest decimal that is the same in single precision: 0.2, not 0.20000000298."""
    with np.errstate(over="ignore"):
        return float(str(np.float32(number)))
