"""What becomes of layers of unknown types, and what is said about them.

A bridge is one that is left out on the assumption that it keeps its shape. Its readers get the very
blob that it would have read, so gradients flow past it too.
"""

from __future__ import annotations

import heapq
from dataclasses import dataclass, replace

from layertime.errors import MOST_PROBLEMS_SHOWN, InputError, Kind, Problem
from layertime.graph.input_shapes import shape_flag
from layertime.graph.plan import Edge
from layertime.graph.width import WEIGHTED_BLOCKS
from layertime.layers.base import Layer, Shape, suggest_type
from layertime.layers.convolution import Convolution, Deconvolution
from layertime.layers.dense import InnerProduct
from layertime.layers.pooling import Pooling
from layertime.spec.netspec import LayerSpec
from layertime.support.units import listing, plural, shape_text

MOST_NOTES = 10
_SIZES = ("height", "width")
_FACTORS = ("stride", "upscale_factor", "downscale_factor", "zoom_factor", "shrink_factor")


@dataclass(frozen=True)
class Bridge:
    spec: LayerSpec
    edge: Edge

    @property
    def in_place(self) -> bool:
        """Such a layer writes over its bottom, which all but proves that it keeps the shape."""
        return self.spec.tops == self.spec.bottoms


def _shape_by_settings(spec: LayerSpec, bottom: Shape) -> Shape:
    """What an unknown layer gives if it reads its stock settings as the stock layer does."""
    convolution = Deconvolution if "deconv" in spec.type.lower() else Convolution
    kinds: tuple[type[Layer], ...] = (convolution, InnerProduct, Pooling)
    for kind in kinds:
        if kind.block in spec.fields:
            try:
                return kind(replace(spec, type=kind.types[0]), [bottom]).tops[0]
            except InputError:
                continue
    return bottom


def objection(spec: LayerSpec, bottom: Shape) -> Problem | None:
    """A warning if an unknown layer's own settings say that it changes the shape."""
    if (top := _shape_by_settings(spec, bottom)) != bottom:
        cause = f"by its settings, this unknown {spec.type} gives {shape_text(top)}."
        remedy = f"To time what follows it, pass {shape_flag(spec.tops[0], top)}."
        return Problem(Kind.UNKNOWN_TYPE, cause, remedy, spec.place, spec.name)
    if setting := _reshaping_setting(spec, bottom):
        cause = (
            f"with {setting}, this unknown {spec.type} is unlikely to keep the "
            f"shape {shape_text(bottom)}."
        )
        remedy = f"To time what follows it, give {spec.tops[0]} a -shape."
        return Problem(Kind.UNKNOWN_TYPE, cause, remedy, spec.place, spec.name)
    return None


def _reshaping_setting(spec: LayerSpec, bottom: Shape) -> str:
    """The first whose name and value suggest another shape, if there is one."""
    for block in ("other_param", *WEIGHTED_BLOCKS):
        if (outputs := spec.fields[block]["num_output"]) and outputs not in bottom[1:]:
            return f"num_output {outputs}"
    own = spec.fields["other_param"]
    for name in _SIZES:
        if own[name] and own[name] not in bottom[2:]:
            return f"{name} {own[name]}"
    return next((f"{name} {own[name]}" for name in _FACTORS if own.get(name, 1) > 1), "")


def does_not_connect(spec: LayerSpec, refusal: Problem) -> Problem:
    """The warning for a bridge that was tried and taken away."""
    cause = (
        f"what follows this {spec.type} is left out. With the shape of its bottom assumed, "
        f"layer {refusal.layer} fails: {refusal.cause}"
    )
    remedy = f"If its top has another shape, pass it: -shape {spec.tops[0]}=N,C,H,W."
    return Problem(Kind.UNKNOWN_TYPE, cause, remedy, spec.place, spec.name)


def assumptions(bridges: list[Bridge]) -> list[Problem]:
    """One note for each type."""
    by_type: dict[str, list[Bridge]] = {}
    for bridge in bridges:
        by_type.setdefault(bridge.spec.type, []).append(bridge)
    groups = list(by_type.values())
    notes = []
    for group in groups[:MOST_NOTES]:
        first = group[0].spec
        names = listing([bridge.spec.name for bridge in group], most=3)
        cause = (
            f"assuming {first.tops[0]} is {shape_text(group[0].edge.shape)}: {first.type} is not "
            f"timed, and is taken to keep its shape (in {names})."
        )
        remedy = "If that is wrong, give its top a -shape."
        notes.append(Problem(Kind.ASSUMPTION, cause, remedy, first.place))
    if others := groups[MOST_NOTES:]:
        layers = plural(sum(map(len, others)), "layer")
        cause = f"assuming the same of {plural(len(others), 'more type')}, in {layers}."
        notes.append(Problem(Kind.ASSUMPTION, cause))
    return notes


def blame(
    specs: list[LayerSpec], refusals: dict[int, Problem], suspects: set[int]
) -> dict[int, Problem]:
    """The bridges that may have caused these refusals, each with one of them.

    Layers go by their places in `specs`. From a refused layer we walk back, latest layer first, to
    the nearest suspect. If its bottoms come along different paths, we go on to where those part,
    since any suspect on one of them may have spoilt the match.
    """
    sources, readers = _connections(specs)
    blamed: dict[int, Problem] = {}
    visited: set[int] = set()  # shared by all the walks, which keeps the time linear
    for refused, refusal in refusals.items():
        paths, found = [-refused], False  # negated, so that the heap gives the latest
        while paths and (len(paths) > 1 or not found):
            index = -heapq.heappop(paths)
            if index in suspects:
                blamed[index], found = refusal, True
            for source in sources[index]:
                is_label = not specs[source.layer].bottoms and readers[source] == 1
                if source.layer not in visited and not is_label:
                    visited.add(source.layer)
                    heapq.heappush(paths, -source.layer)
        # The paths parted here. A later walk may need to go further.
        visited.difference_update(-index for index in paths)
    return blamed


@dataclass(frozen=True)
class _Top:
    layer: int
    name: str


def _connections(specs: list[LayerSpec]) -> tuple[list[list[_Top]], dict[_Top, int]]:
    """The tops that each layer reads, and how many readers each top has."""
    latest: dict[str, _Top] = {}
    sources, readers = [], dict[_Top, int]()
    for index, spec in enumerate(specs):
        sources.append([latest[name] for name in spec.bottoms if name in latest])
        for top in sources[-1]:
            readers[top] = readers.get(top, 0) + 1
        latest.update((name, _Top(index, name)) for name in spec.tops)
    return sources, readers


class UnknownLayers:
    def __init__(self) -> None:
        self._by_type: dict[str, list[LayerSpec]] = {}

    def add(self, spec: LayerSpec) -> None:
        self._by_type.setdefault(spec.type, []).append(spec)

    def problems(self) -> list[Problem]:
        """One for each type. Finding a near name is slow, so only those that are shown get one."""
        groups = enumerate(self._by_type.values())
        return [_problem(specs, with_hint=index < MOST_PROBLEMS_SHOWN) for index, specs in groups]

    def leave_nothing(self) -> InputError:
        """The error for a net in which every layer that computes needs an unknown one."""
        first = next(iter(self._by_type.values()))[0]
        top = first.tops[0] if first.tops else "BLOB"
        return first.error(
            f"this {first.type} is left out, and no layer remains to be timed.",
            remedy=f"Pass -shape {top}=N,C,H,W for what it would give.",
            kind=Kind.UNKNOWN_TYPE,
        )


def _problem(specs: list[LayerSpec], with_hint: bool) -> Problem:
    first = specs[0]
    layers = listing([f"{spec.name} (line {spec.place.line})" for spec in specs], most=20)
    cause = f"unknown layer type {first.type}, in {layers}."
    if first.type == "Python":
        cause += " Python layers are never imported."
    hint = suggest_type(first.type) if with_hint else ""
    return Problem(Kind.UNKNOWN_TYPE, cause, hint, first.fields.place_of("type"))
