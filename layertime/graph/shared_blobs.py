"""Refuses a net in which Caffe would change one blob by writing in place on another.

There, a Reshape's top is its bottom's memory under another name. Caffe's gradients take no account
of that, so such a net has no consistent meaning to follow.
"""

from __future__ import annotations

from collections import Counter

from layertime.errors import InputError
from layertime.graph.plan import Edge, Step
from layertime.layers.routing import ConcatOrSlice, Split
from layertime.layers.shaping import Permute, Reshaping


def check_shared_blobs(steps: list[Step]) -> None:
    memory: dict[Edge, list[Step]] = {}  # the layers that have written over it; sharers have one
    seen: dict[Edge, int] = {}  # how many of those had run when the blob was made
    readers = Counter(edge for step in steps for edge in step.bottoms)
    for step in steps:
        for edge in step.bottoms[: step.layer.bottoms_with_values]:
            if len(memory[edge]) > seen[edge]:
                raise _refusal(memory[edge][seen[edge]], edge, f"layer {step.name} reads later")
        in_place = _is_in_place(step) and readers[step.bottoms[0]] == 1  # or Caffe has no such net
        if in_place and step.layer.forward_work_in_place().values:
            memory[step.bottoms[0]].append(step)
        for edge in step.tops:
            memory[edge] = memory[step.bottoms[0]] if in_place or _shares(step) else []
            seen[edge] = len(memory[edge])
    for edge, writers in memory.items():
        if not readers[edge] and len(writers) > seen[edge]:
            raise _refusal(writers[seen[edge]], edge, "is an output")


def _is_in_place(step: Step) -> bool:
    """Not by an alias, which stands for the top of a layer that is left out."""
    return step.is_written_in_place and step.bottoms[0].name == step.tops[0].name


def _shares(step: Step) -> bool:
    layer = step.layer
    if isinstance(layer, Permute):
        return list(layer.order) == sorted(layer.order)
    if isinstance(layer, ConcatOrSlice):
        return len(step.bottoms) == len(step.tops)
    return isinstance(layer, Reshaping | Split)


def _refusal(writer: Step, edge: Edge, use: str) -> InputError:
    name = writer.tops[0].name
    return writer.layer.spec.error(
        f"it works in place on {name}, so in Caffe it also changes {edge.name}, which shares that "
        f"memory and {use}.",
        remedy=f"To leave {edge.name} as it is, give this layer's top another name. To change "
        "both, move this layer before the Reshape, Flatten or Split that joins them.",
    )
