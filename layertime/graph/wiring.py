"""Connects layers through their blob names, and finds every shape on the way."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from layertime.errors import InputError, Kind, Problem, did_you_mean
from layertime.graph.input_shapes import InputShapes, PendingInputs
from layertime.graph.plan import Edge, Step, check_size
from layertime.graph.skipping import Bridge, UnknownLayers, objection
from layertime.graph.storage import SharedShapes
from layertime.layers.base import Disputed, Layer, Strict, find_type
from layertime.layers.inputs import Input
from layertime.options.records import NetOptions
from layertime.spec.build import build_message
from layertime.spec.netspec import LayerSpec, NetSpec, flags_to_include, layer_spec

_MOST_HINTS = 20  # looking for a near name takes time in proportion to the net


class Wiring:
    """Goes on past a bad layer, so that `problems` holds them all.

    Layers go by their places in `specs`. Under -skip-unsupported, an unknown one with one bottom
    and one top becomes a bridge, unless it is in `unbridged`.
    """

    def __init__(
        self,
        net: NetSpec,
        specs: list[LayerSpec],
        options: NetOptions,
        unbridged: Container[int] = (),
    ) -> None:
        self.net, self.specs, self.options, self.unbridged = net, specs, options, unbridged
        self.steps: list[Step] = []
        self.skipped: list[str] = []
        self.problems: list[Problem] = []
        self.warnings: list[Problem] = []
        self.accepted: set[int] = set()
        self.refusals: dict[int, Problem] = {}  # of the layers that got all their bottoms
        self.bridges: dict[int, Bridge] = {}
        self.input_names: set[str] = set()
        self.unknown = UnknownLayers()
        self._shapes = InputShapes(net, specs, options)
        self._pending = PendingInputs(self._shapes)
        self._shared = SharedShapes()
        self._edges: dict[str, Edge | None] = {}  # None where the layer that makes it is left out
        self._lost: set[Edge] = set()  # inputs for which no shape could be found
        for index, spec in enumerate(specs):
            try:
                self._add(index, spec)
            except InputError as error:
                self.problems += error.problems
                self._edges.update(dict.fromkeys(spec.tops))
        if not self.problems:
            self._finish_inputs()

    @property
    def notes(self) -> list[Problem]:
        return self._pending.notes

    @property
    def computes(self) -> bool:
        return not all(isinstance(step.layer, Input) for step in self.steps)

    def _finish_inputs(self) -> None:
        try:
            self._pending.settle_unread()
        except InputError as error:
            self.problems += error.problems
        for step in self.steps:
            if isinstance(step.layer, Input):
                step.layer = Input(step.layer.spec, [edge.shape for edge in step.tops])

    def _add(self, index: int, spec: LayerSpec) -> None:
        if not spec.type:
            raise spec.error("it has no type.", remedy='Add one, such as `type: "Convolution"`.')
        is_prototxt = bool(spec.place.line)  # elsewhere a type's name is of layertime's choosing
        name, kind = find_type(spec.type, with_plugins=is_prototxt) or (spec.type, None)
        spec = replace(spec, type=name)
        self._add_missing_inputs(spec)
        if kind is None and (spec.bottoms or not spec.tops):
            self.unknown.add(spec)
            self._skip(index, spec)
            return
        self._check_names(spec)
        bottoms = [edge for name in spec.bottoms if (edge := self._edge(name))]
        if len(bottoms) < len(spec.bottoms):
            self._skip(index, spec)
        elif kind is None or kind is Input:
            self._add_input(spec)
            self.accepted.add(index)
        else:
            self._add_or_refuse(index, kind, spec, bottoms)

    def _edge(self, name: str) -> Edge | None:
        edge = self._edges.get(name)
        return None if edge in self._lost else edge

    def _add_or_refuse(
        self, index: int, kind: type[Layer], spec: LayerSpec, bottoms: list[Edge]
    ) -> None:
        try:
            self._add_step(kind, spec, bottoms)
        except InputError as error:
            refusal, lost = error.problems[0], self._pending.abandon(bottoms)
            self._lost.update(lost)
            if lost:
                raise
            self.refusals[index] = refusal
            if not (self.options.skip_unsupported and issubclass(kind, Disputed)):
                raise
            self.warnings.append(replace(refusal, cause=f"left out, because {refusal.cause}"))
            self.unknown.add(spec)
            self._skip(index, spec, may_bridge=issubclass(kind, Strict))
        else:
            self.accepted.add(index)

    def _add_step(self, kind: type[Layer], spec: LayerSpec, bottoms: list[Edge]) -> None:
        layer = self._pending.build_reader(kind, spec, bottoms)
        for shape in layer.tops + [param.shape for param in layer.params]:
            check_size(spec, shape)
        self._shared.add(layer)
        names = spec.tops or ("(automatic)",) * len(layer.tops)
        tops = [Edge(name, shape) for name, shape in zip(names, layer.tops, strict=True)]
        self.steps.append(Step(spec.name, spec.type, layer, bottoms, tops, spec.module))
        self._edges.update(zip(spec.tops, tops, strict=False))

    def _add_input(self, spec: LayerSpec) -> None:
        if spec.bottoms:
            raise spec.error(f"{spec.type} takes no bottom.", remedy="Remove it.")
        tops = [Edge(name, ()) for name in spec.tops]
        step = Step(spec.name, spec.type, Input(spec, [()] * len(tops)), [], tops, spec.module)
        for index, edge in enumerate(tops):
            guesses = self._shapes.guesses(spec, index)
            self._pending.add(spec, tops, index, guesses)
            if guesses and not guesses[0].reason:
                self._pending.settle(edge, guesses[0])
        self.input_names.update(spec.tops)
        self._edges.update(zip(spec.tops, tops, strict=True))
        self.steps.append(step)

    def _add_missing_inputs(self, reader: LayerSpec) -> None:
        """-shape makes a blob that no layer does, as where a tool adds the inputs to the file."""
        for name in reader.bottoms:
            if name not in self._edges and name in self.options.shape:
                fields = build_message("layer", {"type": "Input", "top": name}, reader.place)
                self._edges[name] = None  # so that a bad shape is reported once
                self._add_input(layer_spec(fields, reader.phase))

    def _skip(self, index: int, spec: LayerSpec, may_bridge: bool = True) -> None:
        """Leave a layer out. Its readers go too, unless something says what they would get."""
        self.skipped.append(spec.name)
        one_to_one = len(spec.bottoms) == len(spec.tops) == 1
        source = self._edge(spec.bottoms[0]) if one_to_one else None
        self._edges.update(dict.fromkeys(spec.tops))
        if given := tuple(top for top in spec.tops if top in self.options.shape):
            self._add_input(replace(spec, type="Input", bottoms=(), tops=given))
        elif source and may_bridge and self.options.skip_unsupported:
            self._bridge(index, spec, source)

    def _bridge(self, index: int, spec: LayerSpec, source: Edge) -> None:
        bottom = self._pending.likeliest(source)
        if bottom and (warning := objection(spec, bottom)):
            self.warnings.append(warning)
        elif index not in self.unbridged:
            self.bridges[index] = Bridge(spec, source)
            self._edges[spec.tops[0]] = source

    def _check_names(self, spec: LayerSpec) -> None:
        for index, name in enumerate(spec.bottoms):
            if name not in self._edges:
                remedy = self._remedy_for_missing(name)
                self._edges[name] = None
                raise spec.error(
                    f"no earlier layer has a top named {name}.",
                    spec.fields.place_of("bottom", index),
                    remedy=remedy,
                    kind=Kind.MISSING_BLOB,
                )
        seen, bottoms = set(), set(spec.bottoms)
        for index, name in enumerate(spec.tops):
            if name in seen or (name in self._edges and name not in bottoms):
                cause = f"there is already a top named {name}."
                place = spec.fields.place_of("top", index)
                raise spec.error(cause, place, remedy="Rename one of the two.")
            seen.add(name)

    def _remedy_for_missing(self, name: str) -> str:
        if len(self.problems) > _MOST_HINTS:
            return ""
        if any(name in spec.tops and name not in spec.bottoms for spec in self.specs):
            return "A later layer makes it; check the layers' order."
        as_input = f"If it is an input, pass {self._shapes.flag_for(name)} with its real sizes."
        if not (makers := self.net.makers(name)):
            return did_you_mean(name, self._edges) or f"Check the spelling. {as_input}"
        # Another phase is advised only once it has been tried.
        flags = flags_to_include(makers, self.options.phase)
        advice = f"; try {flags}" if flags else ""
        return f"The layer that makes it is left out by its rules{advice}. {as_input}"
