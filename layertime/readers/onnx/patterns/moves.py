"""Patterns among the drafts that only move values, and products that take in a bias or a Pad."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import accumulate

import numpy as np

from layertime.readers.onnx.drafts import IDENTITY, Draft, DraftIndex, Rule, Value


def _bias(index: DraftIndex, draft: Draft) -> Draft | None:
    if draft.type not in ("Add", "Power") or draft.x.shape != draft.y.shape:
        return None
    product = index.maker(draft.x, "Convolution", "Deconvolution", "InnerProduct")
    if not product or product.settings["bias_term"] or not (bias := _addend(draft)):
        return None
    if not bias.spans(draft.y.shape, [product.settings.get("axis", 1)]):
        return None
    whole = replace(product, tops=draft.tops, settings=product.settings | {"bias_term": True})
    whole.params = [*product.params, bias.reshaped((bias.size,))]
    return index.swap([product, draft], whole)


def _addend(draft: Draft) -> Value | None:
    """The bias of a layer with one output is a single number, so it was drafted as a shift."""
    if draft.type == "Add":
        return draft.bottoms[1] if draft.bottoms[1].is_constant else None
    if draft.settings["power"] == draft.settings["scale"] == 1:
        return Value.of("", np.array([draft.settings["shift"]]))
    return None


def _padding(index: DraftIndex, draft: Draft) -> Draft | None:
    if draft.type not in ("Convolution", "Pooling") or not (pad := index.maker(draft.x, "Pad")):
        return None
    window, begin, end = dict(draft.settings), pad.settings["begin"], pad.settings["end"]
    idle = -math.inf if window.get("pool") == "MAX" else 0
    if (pad.settings["mode"], pad.settings["value"]) != ("CONSTANT", idle):
        return None
    if any(begin[:2] + end[:2]) or min(begin + end) < 0:
        return None
    window["pad"] = np.add(window["pad"], begin[2:]).tolist()
    window["pad_end"] = np.add(window["pad_end"], end[2:]).tolist()
    if draft.type == "Pooling":
        too_wide = (np.maximum(window["pad"], window["pad_end"]) >= window["kernel_size"]).any()
        if too_wide or window["exclude_pad"] or window["round_mode"] == "CEIL":
            return None
    return index.swap([pad, draft], replace(draft, bottoms=[pad.x], settings=window))


def drop_identity(index: DraftIndex, draft: Draft) -> Draft | None:
    """Of its two names, that of an output of the graph survives, or else that of a node's."""
    if draft.type != IDENTITY:
        return None
    x, y, maker = draft.x, draft.y, index.maker(draft.x)
    is_free = maker is not None and x not in index.outputs and len(index.readers[x]) == 1
    if y in index.outputs and not is_free:
        return index.swap([draft], replace(draft, type="Split", settings={}))
    index.remove(draft)
    if maker and is_free and (y in index.outputs or maker.node is draft.node):
        index.give_top(maker, x, y)
    else:
        index.redirect(y, x)
    return draft


def _idle(index: DraftIndex, draft: Draft) -> Draft | None:
    moves_first_axis = draft.settings.get("moves", {}).get(0, 0) != 0  # which may be the batch
    keeps_shape = (
        draft.type == "Reshape" and draft.x.shape == draft.y.shape and not moves_first_axis
    )
    keeps_order = draft.type == "Permute" and draft.settings["order"] == [*range(draft.x.rank)]
    if (keeps_shape or keeps_order) and not draft.x.is_constant:
        return index.swap([draft], replace(draft, type=IDENTITY))
    return None


def _two_in_a_row(index: DraftIndex, draft: Draft) -> Draft | None:
    if draft.type not in ("Reshape", "Permute") or not (first := index.maker(draft.x, draft.type)):
        return None
    both = replace(draft, bottoms=[first.x])
    if draft.type == "Permute":
        both.settings = {"order": [first.settings["order"][i] for i in draft.settings["order"]]}
    else:
        before, after = (each.settings.get("moves", {}) for each in (first, draft))
        both.settings = {"moves": {old: after[new] for old, new in before.items() if new in after}}
    return index.swap([first, draft], both)


def _there_and_back(index: DraftIndex, draft: Draft) -> Draft | None:
    """A Reshape undoes a Permute that moved only axes of length 1."""
    if draft.type != "Reshape" or not (permute := index.maker(draft.x, "Permute")):
        return None
    order, shape = permute.settings["order"], permute.x.shape
    longer = [axis for axis in order if shape[axis] > 1]
    if draft.y.shape != shape or order[:1] != [0] or longer != sorted(longer):
        return None
    return index.swap([permute, draft], replace(draft, bottoms=[permute.x], settings={}))


def _channel_shuffle(index: DraftIndex, draft: Draft) -> Draft | None:
    if draft.type != "Reshape" or not (permute := index.maker(draft.x, "Permute")):
        return None
    split, grid = index.maker(permute.x, "Reshape"), permute.x.shape
    if not split or permute.settings["order"] != [0, 2, 1, *range(3, len(grid))]:
        return None
    if len(grid) < 4 or not split.x.shape == draft.y.shape == (
        grid[0],
        grid[1] * grid[2],
        *grid[3:],
    ):
        return None
    shuffle = Draft("ShuffleChannel", permute.node, [split.x], draft.tops, {"group": grid[1]})
    return index.swap([split, permute, draft], shuffle)


def _chunks(index: DraftIndex, draft: Draft) -> Draft | None:
    """Slices that share out an axis are one layer, whose backward writes each gradient once."""
    if not _is_plain_cut(draft) or draft.settings["start"] != [0]:
        return None
    axis = draft.settings["axis"]
    if (draft.x, *axis) in index.examined:  # a second cut from the start overlaps the first
        return None
    index.examined.add((draft.x, *axis))
    cuts = [
        cut for cut in index.readers[draft.x] if _is_plain_cut(cut) and cut.settings["axis"] == axis
    ]
    cuts.sort(key=lambda cut: cut.settings["start"])
    edges = [0, *accumulate(cut.settings["count"][0] for cut in cuts)]
    if edges != [*(cut.settings["start"][0] for cut in cuts), draft.x.shape[axis[0]]]:
        return None
    position = min(index.order[cut] for cut in cuts)
    for cut in cuts:
        index.remove(cut)
    whole = Draft("Slice", draft.node, [draft.x], [cut.y for cut in cuts], {"axis": axis[0]})
    index.add(whole, position)
    return whole


def _is_plain_cut(draft: Draft) -> bool:
    return draft.type == "StridedSlice" and draft.settings["step"] == [1]


RULES: list[Rule] = [
    _bias,
    _padding,
    drop_identity,
    _channel_shuffle,
    _two_in_a_row,
    _there_and_back,
    _idle,
    _chunks,
]
