"""DIGITS leaves a classifier's `num_output` unset, and fills it in from the data set."""

from __future__ import annotations

from layertime.errors import Kind, Problem
from layertime.graph.width import WEIGHTED_BLOCKS
from layertime.layers.base import find_type
from layertime.layers.dense import InnerProduct
from layertime.spec.netspec import LayerSpec
from layertime.units import listing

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
