"""Connects layers through their blob names, and finds every shape on the way."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

from layertime.errors import MOST_PROBLEMS_SHOWN, InputError, all_at_once, did_you_mean
from layertime.graph.input_shapes import InputShapes, Option, label_options, no_clue
from layertime.graph.plan import Edge, Step
from layertime.layers.base import Layer, Shape, find_type, suggest_type
from layertime.layers.inputs import Input
from layertime.settings import Settings
from layertime.spec.netspec import LayerSpec, NetSpec
from layertime.units import listing, shape_text

MAX_AXES = 32
MAX_ELEMENTS = 2**48
_MOST_HINTS = 20  # looking for a near name takes time in proportion to the net


@dataclass
class _Unsettled:
    """An input whose shape waits for its first reader, who may rule some options out."""

    spec: LayerSpec
    top: int
    options: list[Option]
    image: Edge  # the layer's first top


class Wiring:
    """With `bridging`, a skipped layer is assumed to give what it gets, so its readers can run."""

    def __init__(
        self, net: NetSpec, specs: list[LayerSpec], settings: Settings, bridging: bool = False
    ) -> None:
        self.net, self.settings, self._bridging = net, settings, bridging
        self.steps: list[Step] = []
        self.skipped: list[str] = []
        self.notes: list[str] = []
        self._shapes = InputShapes(net.name, settings)
        self._edges: dict[str, Edge | None] = {}  # None where the layer that makes it is left out
        self._unsettled: dict[Edge, _Unsettled] = {}
        self._unknown: dict[str, list[LayerSpec]] = {}
        self._problems: list[InputError] = []
        self._given: set[str] = set()
        for spec in specs:
            try:
                self._add(spec)
            except InputError as problem:
                self._problems.append(problem)
                self._edges.update(dict.fromkeys(spec.tops))
        self._finish()

    def _add(self, spec: LayerSpec) -> None:
        if not spec.type:
            raise spec.error('it has no type. Add one, such as `type: "Convolution"`.')
        name, kind = find_type(spec.type) or (spec.type, None)
        spec = replace(spec, type=name)
        if kind is None and (spec.bottoms or not spec.tops):
            self._unknown.setdefault(name, []).append(spec)
            self._skip(spec)
            return
        self._check_names(spec)
        bottoms = [edge for name in spec.bottoms if (edge := self._edges[name])]
        if len(bottoms) < len(spec.bottoms):
            self._skip(spec)
        elif kind is None or kind is Input:
            self._add_input(spec)
        else:
            layer = self._build(kind, spec, bottoms)
            for shape in layer.tops + [param.shape for param in layer.params]:
                _check_size(spec, shape)
            names = spec.tops or ("(automatic)",) * len(layer.tops)
            tops = [Edge(name, shape) for name, shape in zip(names, layer.tops, strict=True)]
            self.steps.append(Step(spec.name, name, layer, bottoms, tops))
            self._edges.update(zip(spec.tops, tops, strict=False))

    def _check_names(self, spec: LayerSpec) -> None:
        for index, name in enumerate(spec.bottoms):
            if name not in self._edges:
                cause = f"no earlier layer has a top named {name}.{self._remedy_for_missing(name)}"
                self._edges[name] = None
                raise spec.error(cause, spec.fields.place_of("bottom", index))
        seen, bottoms = set(), set(spec.bottoms)
        for index, name in enumerate(spec.tops):
            if name in seen or (name in self._edges and name not in bottoms):
                cause = f"there is already a top named {name}. Rename one of the two."
                raise spec.error(cause, spec.fields.place_of("top", index))
            seen.add(name)

    def _remedy_for_missing(self, name: str) -> str:
        if len(self._problems) > _MOST_HINTS:
            return ""
        if flags := self.net.flags_to_include(name):
            return f" The layer that makes it is left out by its rules; try {flags}."
        return did_you_mean(name, self._edges) or " Check the spelling and the layers' order."

    def _skip(self, spec: LayerSpec) -> None:
        """Leave a layer out. Its readers go too, unless -shape says what they would get."""
        self.skipped.append(spec.name)
        source = (
            self._edges.get(spec.bottoms[0]) if len(spec.bottoms) == len(spec.tops) == 1 else None
        )
        self._edges.update(dict.fromkeys(spec.tops))
        stand_in = replace(spec, type="Input", bottoms=())
        if given := tuple(top for top in spec.tops if top in self.settings.shape):
            self._add_input(replace(stand_in, tops=given))
        elif self._bridging and source and source not in self._unsettled:
            reason = f"as the bottom of the unknown {spec.type}, without which nothing could run"
            self._add_input(stand_in, [Option(source.shape, reason)])

    def _add_input(self, spec: LayerSpec, assumed: list[Option] | None = None) -> None:
        if spec.bottoms:
            raise spec.error(f"{spec.type} takes no bottom. Remove it.")
        tops = [Edge(name, ()) for name in spec.tops]
        step = Step(spec.name, spec.type, Input(spec, [()] * len(tops)), [], tops)
        for index, edge in enumerate(tops):
            options = assumed or self._shapes.options(spec, index)
            self._unsettled[edge] = _Unsettled(spec, index, options, tops[0])
            if assumed or (options and not options[0].reason):
                self._settle(edge, options[0])
        self._given.update(spec.tops)
        self._edges.update(zip(spec.tops, tops, strict=True))
        self.steps.append(step)

    def _options(self, edge: Edge, scores: Shape | None) -> list[Option]:
        waiting = self._unsettled[edge]
        image = None
        if waiting.top:
            image = waiting.image.shape
            if waiting.image in self._unsettled:
                image = self._options(waiting.image, None)[0].shape
        if options := waiting.options + label_options(image, scores):
            return options
        raise no_clue(waiting.spec, waiting.top)

    def _build(self, kind: type[Layer], spec: LayerSpec, bottoms: list[Edge]) -> Layer:
        """The layer, on the first combination of input shapes that it accepts."""
        waiting = list(dict.fromkeys(edge for edge in bottoms if edge in self._unsettled))
        scores = bottoms[0].shape if waiting and bottoms[0] not in waiting else None
        refusals = []
        try:
            offers = [self._options(edge, scores) for edge in waiting]
            for choice in itertools.islice(itertools.product(*offers), 64):
                chosen = dict(zip(waiting, choice, strict=True))
                for option in choice:
                    _check_size(spec, option.shape)
                try:
                    layer = kind(
                        spec, [chosen[e].shape if e in chosen else e.shape for e in bottoms]
                    )
                except InputError as refusal:
                    refusals.append(refusal)
                    continue
                for edge, option in chosen.items():
                    self._settle(edge, option)
                return layer
            for edge, options in zip(waiting, offers, strict=True):
                self._settle(edge, options[0])
            raise refusals[0]
        except InputError:
            self._abandon(waiting)
            raise

    def _abandon(self, inputs: list[Edge]) -> None:
        """Keep one input's problem from being reported again by its labels and other readers."""
        lost = {self._unsettled[edge].image for edge in inputs if edge in self._unsettled}
        for edge in [e for e, waiting in self._unsettled.items() if waiting.image in lost]:
            del self._unsettled[edge]
            self._edges[edge.name] = None

    def _settle(self, edge: Edge, option: Option) -> None:
        spec = self._unsettled.pop(edge).spec
        _check_size(spec, option.shape)
        edge.shape = option.shape
        if option.reason:
            self.notes.append(
                f"{spec.place}: assuming {edge.name} is {shape_text(edge.shape)} "
                f"({option.reason}). If that is wrong, adapt this flag: -shape "
                f"{edge.name}={','.join(map(str, edge.shape))}"
            )

    def _finish(self) -> None:
        if not self._problems:
            for edge in list(self._unsettled):
                self._settle(edge, self._options(edge, None)[0])
        for step in self.steps:
            if isinstance(step.layer, Input):
                step.layer = Input(step.layer.spec, [edge.shape for edge in step.tops])
        problems: list[object] = [*self._problems]
        if self._unknown and not self.settings.skip_unsupported:
            shown = itertools.islice(self._unknown.values(), MOST_PROBLEMS_SHOWN + 1)
            problems += [_describe_unknown(specs) for specs in shown]
            problems.append("Add -skip-unsupported to time the layers that do not need these.")
        if self._problems:
            problems += self._likely_causes()
        if problems:
            raise all_at_once(problems)
        for name in self.settings.shape.keys() - self._given:
            inputs = listing(sorted(self._given), most=10)
            raise InputError(f"-shape names {name}, which is not an input. The inputs: {inputs}.")
        if not self.steps and not self.skipped:
            cause = "the file's rules leave no layer. Try another -phase, -stage or -level."
            raise InputError(cause, self.net.fields.place)

    def nothing_left(self) -> InputError | None:
        """The error to raise if skipping has left no layer that computes."""
        if not self.skipped or not all(isinstance(step.layer, Input) for step in self.steps):
            return None
        first = next(iter(self._unknown.values()))[0]
        return first.error(
            f"every other layer needs this unknown {first.type}. "
            f"Pass -shape {[*first.tops, 'BLOB'][0]}=N,C,H,W for what it would give."
        )

    def _likely_causes(self) -> list[str]:
        causes = [warning for warning in self.net.warnings if warning.endswith("?")] + self.notes
        if self.settings.batch:
            causes.append(
                f"This is with -batch {self.settings.batch}. If the file fixes its batch size "
                "elsewhere, as in a Reshape, write 0 for that size or leave -batch out."
            )
        return causes


def _check_size(spec: LayerSpec, shape: Shape) -> None:
    if len(shape) > MAX_AXES:
        raise spec.error(f"a blob has {len(shape)} axes; the limit is {MAX_AXES}.")
    if min(shape, default=1) < 1:
        raise spec.error(f"a blob would be {shape_text(shape)}. Every size must be at least 1.")
    if math.prod(shape) > MAX_ELEMENTS:
        raise spec.error(f"a blob would be {shape_text(shape)}, too large for any machine.")


def _describe_unknown(specs: list[LayerSpec]) -> InputError:
    first = specs[0]
    layers = listing([f"{spec.name} (line {spec.place.line})" for spec in specs], most=20)
    hint = " Python layers are never imported." if first.type == "Python" else ""
    cause = f"unknown layer type {first.type}, in {layers}.{hint or suggest_type(first.type)}"
    return InputError(cause, first.fields.place_of("type"))
