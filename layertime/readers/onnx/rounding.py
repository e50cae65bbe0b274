"""Has arithmetic round as the file's nodes do, wherever a last digit can become a whole step.

Dividing by a number is drafted as a product, and patterns join such layers. That is close enough,
except before a Floor or its like: 41 × (1 / 41) is just below 1.
"""

from __future__ import annotations

from dataclasses import replace

from layertime.readers.onnx.drafts import Draft, DraftNet, Value

_STEP_FUNCTIONS = {
    *("Floor", "Ceil", "Round", "Sign", "Cast", "Mod", "Fmod", "Quantize", "DynamicQuantize"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "ArgMax", "ArgMin", "TopK"),
}


def round_as_written(net: DraftNet) -> None:
    sensitive: set[Value] = set()
    pending, net.drafts = net.drafts, []
    while pending:
        draft = pending.pop()
        leads_there = not sensitive.isdisjoint(draft.tops)
        if leads_there and draft.parts:
            pending += _taken_apart(draft)
            continue
        if _is_step_function(draft) or (leads_there and not _has_trained_weights(draft)):
            sensitive.update(draft.bottoms)
        net.drafts.append(draft)
    net.drafts.reverse()


def _is_step_function(draft: Draft) -> bool:
    picks_a_place = draft.type == "GridSample" and draft.settings["mode"] == "NEAREST"
    return picks_a_place or draft.type in _STEP_FUNCTIONS


def _has_trained_weights(draft: Draft) -> bool:
    """No two runtimes round sums of such products alike, so nothing before them is exact."""
    return any(
        param.rank > 1 and param.is_weights and not param.is_uniform for param in draft.params
    )


def _taken_apart(whole: Draft) -> list[Draft]:
    """Its parts, from its present bottom to its present top, which patterns may have replaced."""
    inner = {part.y for part in whole.parts}
    parts = [
        replace(part, bottoms=[x if x.is_constant or x in inner else whole.x for x in part.bottoms])
        for part in whole.parts
    ]
    parts[-1].tops = whole.tops
    return parts
