"""What to say about the nodes that layertime cannot run, and how to time the rest."""

from __future__ import annotations

from layertime.errors import InputError, Kind, Place, Problem, all_at_once
from layertime.readers.onnx.drafts import IN_ABSENT_FILE, LEFT_OUT, TOO_LARGE, Draft, DraftNet
from layertime.readers.onnx.model import Model
from layertime.support.units import listing, shape_text


def mark_needed(net: DraftNet) -> None:
    """Note in each draft that is left out which of its tops lead to layers that run."""
    needed = set()
    for draft in reversed(net.drafts):
        if draft.type == LEFT_OUT:
            draft.settings["needed"] = [top for top in draft.tops if top in needed]
        if draft.type != LEFT_OUT or _bridged(draft):
            needed.update(draft.bottoms)


def _bridged(draft: Draft) -> bool:
    """Whether what follows can read the node's own input, so that gradients flow past it."""
    needed = draft.settings["needed"]
    return len(needed) == len(draft.bottoms) == 1 and needed[0].shape == draft.x.shape


def check_supported(net: DraftNet, model: Model, skip: bool) -> None:
    place = model.place
    by_cause: dict[str, list[Draft]] = {}
    for draft in net.drafts:
        if draft.type == LEFT_OUT and (why := draft.settings["why"]) is not None:
            by_cause.setdefault(f"{draft.node.op_type} {why}".rstrip(), []).append(draft)
    some_remain = any(draft.type != LEFT_OUT for draft in net.drafts)
    if not net.drafts:
        cause = "no output of the graph is computed from an input, so there is nothing to time."
        raise InputError(cause, place, remedy="Export the model again.")
    if not by_cause or (skip and some_remain):
        return
    problems = []
    for cause, drafts in by_cause.items():
        nodes = listing([draft.node.name or draft.y.name for draft in drafts], most=5)
        remedy = "Keep them within 2²⁴, or make them floats." if TOO_LARGE in cause else ""
        text = f"unsupported: {cause}, in {nodes}."
        problems.append(Problem(Kind.UNKNOWN_TYPE, text, remedy, place))
    advice = "Add -skip-unsupported to time the rest of the net."
    if not some_remain:
        advice = "No layer that layertime runs remains."
        if any(draft.settings["why"] is None for draft in net.drafts):
            flag = f"-shape {net.drafts[0].y.name}=N,C,H,W"
            advice = f"To time what follows, add -skip-unsupported and {flag} with its real sizes."
    if model.tensors.absent and any(IN_ABSENT_FILE in cause for cause in by_cause):
        advice = f"Put {listing(model.tensors.absent)} beside the model. {advice}"
    raise all_at_once([*problems, Problem(Kind.NOTE, advice)])


def stand_in(net: DraftNet, place: Place) -> list[Problem]:
    """Turn what is left out into layers of unknown types, and inputs that stand for their tops."""
    drafts, net.drafts = net.drafts, []
    made, synthetic = set(net.inputs), []
    for draft in drafts:
        net.drafts.append(draft)
        if draft.type == LEFT_OUT:
            needed, is_bridged = draft.settings["needed"], _bridged(draft)
            draft.type, draft.settings = f"onnx::{draft.node.op_type}", {}
            draft.bottoms = [value for value in draft.bottoms if value in made]
            draft.tops = needed if is_bridged else []
            if needed and not is_bridged:
                net.drafts.append(Draft("Input", draft.node, [], needed))
                synthetic += [f"{top.name} ({shape_text(top.shape)})" for top in needed]
        made.update(net.drafts[-1].tops)
    if not synthetic:
        return []
    cause = f"synthetic data stands for what unsupported nodes make: {listing(synthetic)}."
    return [Problem(Kind.OUR_LIMIT, cause, "", place)]
