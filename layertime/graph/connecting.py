"""Wires a net for one set of options: with its classes assumed, its width scaled, and only those
bridges with which the rest of it connects.
"""

from __future__ import annotations

from dataclasses import replace

from layertime.errors import Kind, Problem
from layertime.graph.skipping import MOST_NOTES, assumptions, blame, does_not_connect
from layertime.graph.width import WEIGHTED_BLOCKS, scale_width
from layertime.graph.wiring import Wiring
from layertime.layers.base import find_type
from layertime.layers.dense import InnerProduct
from layertime.options.records import NetOptions
from layertime.spec.netspec import LayerSpec, NetSpec
from layertime.support.units import listing

CLASSES = 10
_BLOCK = "inner_product_param"


def assume_classes(specs: list[LayerSpec]) -> tuple[list[LayerSpec], list[Problem]]:
    """Give a `num_output` to each InnerProduct that lacks one, unless a weighted layer follows."""
    top_k = (spec.fields["accuracy_param"]["top_k"] for spec in specs)
    classes = max(CLASSES, max(top_k, default=0))
    feeds_weights: set[str] = set()
    completed, assumed = [], []
    for spec in reversed(specs):
        hidden = not feeds_weights.isdisjoint(spec.tops)
        is_dense = _is_inner_product(spec)
        if hidden or is_dense or any(block in spec.fields for block in WEIGHTED_BLOCKS):
            feeds_weights.update(spec.bottoms)
        if hidden or not (is_dense and _lacks_outputs(spec)):
            completed.append(spec)
        else:
            completed.append(spec.with_settings(_BLOCK, {"num_output": [classes]}))
            assumed.append(spec)
    if not assumed:
        return specs, []
    names = listing([spec.name for spec in reversed(assumed)])
    cause = f"assuming num_output is {classes} in {names}, where the file leaves it unset."
    remedy = "If that is wrong, set it to the number of classes."
    return completed[::-1], [Problem(Kind.ASSUMPTION, cause, remedy, assumed[-1].place)]


def _lacks_outputs(spec: LayerSpec) -> bool:
    """Not if the count may stand in another block, or under another name."""
    is_written = any(
        "num_output" in spec.fields[name] for name in ("other_param", *WEIGHTED_BLOCKS)
    )
    return not (is_written or spec.fields[_BLOCK].ignored)


def _is_inner_product(spec: LayerSpec) -> bool:
    found = find_type(spec.type)
    return found is not None and found[1] is InnerProduct


MOST_ROUNDS = 4  # each takes time in proportion to the net


def connect(net: NetSpec, options: NetOptions) -> Wiring:
    """It never refuses: the wiring holds its own problems."""
    specs, notes = assume_classes(net.layers(options.phase, options.stage, options.level))
    if options.width != 1:
        scaled = scale_width(specs, options.width)
        if all(old.fields == new.fields for old, new in zip(specs, scaled, strict=True)):
            cause = f"width {options.width:g} changes no layer. It scales only hidden ones."
            notes = [*notes, Problem(Kind.NOTE, cause)]
        specs = scaled
    wiring = _with_sound_bridges(net, specs, options)
    wiring.notes.extend(notes)
    if not wiring.problems:
        relied_on = _relied_on(wiring)
        bridges = [bridge for index, bridge in wiring.bridges.items() if index in relied_on]
        wiring.notes.extend(assumptions(bridges))
        for bridge in bridges:
            bridge.edge.aliases.add(bridge.spec.tops[0])
    wiring.warnings = wiring.warnings[:MOST_NOTES]
    return wiring


def _with_sound_bridges(net: NetSpec, specs: list[LayerSpec], options: NetOptions) -> Wiring:
    """Try every bridge, and take away those after which a layer refuses its bottoms."""
    wiring = Wiring(net, specs, options)
    failed: dict[int, Problem] = {}
    for _ in range(MOST_ROUNDS):
        if not (blamed := _blamed(wiring)):
            break
        failed |= blamed
        wiring = Wiring(net, specs, options, unbridged=failed)
    if _blamed(wiring):
        wiring = Wiring(net, specs, options, unbridged=range(len(specs)))
    wiring.warnings += [does_not_connect(specs[index], failed[index]) for index in sorted(failed)]
    return wiring


def _blamed(wiring: Wiring) -> dict[int, Problem]:
    if not (wiring.bridges and (refusals := _refusals_of_shapes(wiring))):
        return {}
    likely = {index for index, bridge in wiring.bridges.items() if not bridge.in_place}
    blamed = blame(wiring.specs, refusals, likely)
    return blamed or blame(wiring.specs, refusals, set(wiring.bridges))


def _refusals_of_shapes(wiring: Wiring) -> dict[int, Problem]:
    """Those that a bridge could have caused: not a wrong setting's, and not those of -batch."""
    refusals = {i: why for i, why in wiring.refusals.items() if why.kind is not Kind.BAD_SETTING}
    if refusals and wiring.options.batch:
        options = replace(wiring.options, batch=None)
        as_written = Wiring(wiring.net, wiring.specs, options, wiring.unbridged)
        return {i: why for i, why in refusals.items() if i not in as_written.accepted}
    return refusals


def _relied_on(wiring: Wiring) -> set[int]:
    """The bridges that lead to a layer that runs. Nothing is assumed about the others."""
    read: set[str] = set()
    relied_on = set()
    for index, spec in reversed(list(enumerate(wiring.specs))):
        if index in wiring.bridges and spec.tops[0] in read:
            relied_on.add(index)
        read.difference_update(spec.tops)
        if index in wiring.accepted or index in relied_on:
            read.update(spec.bottoms)
    return relied_on
