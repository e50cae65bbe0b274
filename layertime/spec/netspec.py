"""The one description of a net, whether it was read from a file or built from Python values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, runtime_checkable

from layertime.errors import InputError, Kind, Place, Problem
from layertime.options.engines import OURS, PRECISIONS
from layertime.options.records import DeviceOptions, NetOptions
from layertime.spec.batching import Batching
from layertime.spec.schema import SCHEMA


@dataclass
class Message:
    """A checked block of fields. `message["stride"]` gives the value or Caffe's default."""

    kind: str
    place: Place
    values: dict[str, list[Any]] = field(default_factory=dict)
    places: dict[str, list[Place]] = field(default_factory=dict)
    # In a layer: the blocks that may be a fork's, each with the reason.
    unread: dict[str, Problem] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list, compare=False)  # the names of forks' fields
    written: Sequence[Any] = field(default=(), compare=False)  # a layer's fields, if it was text

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def __getitem__(self, name: str) -> Any:
        declared = SCHEMA[self.kind][name]
        if declared.repeated:
            return self.values.get(name, [])
        if name in self.values:
            return self.values[name][0]
        return Message(declared.kind, self.place) if declared.kind in SCHEMA else declared.default

    def get(self, name: str, otherwise: Any) -> Any:
        """The value as written, for fields whose default depends on something else."""
        return self.values.get(name, [otherwise])[0]

    def place_of(self, name: str, index: int = 0) -> Place:
        """Where a field is written, or where its block starts if it is absent."""
        places = self.places.get(name, [])
        return places[index] if index < len(places) else self.place

    def add(self, name: str, value: Any, place: Place) -> None:
        self.values.setdefault(name, []).append(value)
        self.places.setdefault(name, []).append(place)


# These only hold or pass on values: no ONNX node asks for one, and PyTorch makes no call for it.
HELPER_TYPES = ("Input", "Split", "Silence", "Constant", "Parameter")
# In a net's `state`, it makes inference the default. A phase cannot: `caffe time` overrides that.
INFERENCE_STAGE = "layertime:inference"
_PRECISIONS = {"DOUBLE": "fp64", "FLOAT16": "fp16"}


@dataclass(frozen=True)
class Provenance:
    """What a layer was in its source, which a prototxt has no fields for."""

    module: str = ""  # its path, such as layer1.0.conv1; empty for the model's own top level
    buffers: tuple[int, ...] = ()  # which of its blobs the source counts as no parameters


@dataclass(frozen=True)
class LayerSpec:
    name: str
    type: str
    bottoms: tuple[str, ...]
    tops: tuple[str, ...]
    phase: str
    fields: Message
    module: str = ""  # these two as in `Provenance`
    buffers: tuple[int, ...] = ()

    @property
    def place(self) -> Place:
        return self.fields.place

    def with_settings(self, block: str, values: dict[str, list[Any]]) -> LayerSpec:
        """A copy in which these fields of one block have other values."""
        config = replace(self.fields[block], values=self.fields[block].values | values)
        fields = replace(self.fields, values=self.fields.values | {block: [config]})
        return replace(self, fields=fields)

    def error(
        self,
        cause: str,
        place: Place | None = None,
        *,
        remedy: str = "",
        kind: Kind = Kind.INVALID,
        field: str = "",
    ) -> InputError:
        place = place or self.place
        return InputError(cause, place, remedy=remedy, kind=kind, layer=self.name, field=field)


@dataclass(frozen=True)
class Weights:
    """A file's stored values: by layer name, a NumPy array for each parameter."""

    file: str
    layers: Mapping[str, Sequence[Any]]
    is_own: bool = False  # they came in the model's file


@dataclass(frozen=True)
class Origin:
    """What an exported model says of itself. A prototxt can say only its mode."""

    stored_precision: str | None = None  # of its weights
    is_for_inference: bool = False
    beyond_fp16: str = ""  # a blob whose integers half precision might round
    is_module: bool = False  # PyTorch's, whose rules then say what is a parameter and what learns
    inputs_with_gradient: tuple[str, ...] = ()  # those of a module's example that require one


@runtime_checkable
class Source(Protocol):
    """A model whose very layers depend on its inputs' shapes, as an ONNX graph's do."""

    def spec_for(self, options: NetOptions) -> NetSpec: ...


@dataclass(frozen=True)
class NetSpec:
    """Every layer of a net, in today's format."""

    name: str
    fields: Message
    warnings: tuple[Problem, ...] = ()
    notes: tuple[Problem, ...] = ()
    weights: tuple[Weights, ...] = ()  # later ones replace earlier ones
    source: Source | None = None
    batching: Batching | None = None  # once it has been found; a `source` does that itself
    origin: Origin = Origin()
    provenance: Mapping[str, Provenance] = field(default_factory=dict)  # by layer, if it is known

    def read_again(self, options: NetOptions) -> NetSpec:
        """The net for these options. One with a `source` then has -batch and -shape built in."""
        if self.source is None:
            return self
        spec = self.source.spec_for(options)
        added = [weights for weights in self.weights if not weights.is_own]
        return replace(spec, weights=(*spec.weights, *added))

    def layers(self, phase: str, stages: Sequence[str] = (), level: int = 0) -> list[LayerSpec]:
        """The layers that the include and exclude rules keep."""
        active = {*stages, *self.fields["state"]["stage"]}

        def holds(rule: Message) -> bool:
            return (
                ("phase" not in rule or rule["phase"] == phase)
                and ("min_level" not in rule or level >= rule["min_level"])
                and ("max_level" not in rule or level <= rule["max_level"])
                and active.issuperset(rule["stage"])
                and active.isdisjoint(rule["not_stage"])
            )

        return [
            self._with_provenance(layer_spec(layer, phase))
            for layer in self.fields["layer"]
            if (not layer["include"] or any(map(holds, layer["include"])))
            and not any(map(holds, layer["exclude"]))
        ]

    def _with_provenance(self, spec: LayerSpec) -> LayerSpec:
        known = self.provenance.get(spec.name)
        return replace(spec, module=known.module, buffers=known.buffers) if known else spec

    def precision_under(self, device: DeviceOptions) -> str:
        """The default. Another runtime runs a model in the precision that it is stored in."""
        if device.runtime != OURS and self.origin.stored_precision in ("fp16", "fp64"):
            return self.origin.stored_precision
        return self.precision_on(device.kind)

    def precision_on(self, device_kind: str) -> str:
        """The default: the file's own, where the device has it."""
        is_half = self.origin.stored_precision == "fp16" and not self.origin.beyond_fp16
        own = "fp16" if is_half else self._asked_precision()
        return own if own in PRECISIONS[device_kind] else "fp32"

    def _asked_precision(self) -> str:
        return _PRECISIONS.get(self.fields["default_forward_type"], "fp32")

    def notes_on_precision(self, device_kind: str) -> list[Problem]:
        """NVIDIA's files can ask for a precision that the CPU lacks."""
        if (asked := self._asked_precision()) in PRECISIONS[device_kind]:
            return []
        cause = f"the file asks for {asked}, which the CPU lacks."
        place = self.fields.place_of("default_forward_type")
        return [Problem(Kind.NOTE, cause, "To follow the file, pass -gpu 0.", place)]

    def makers(self, blob: str) -> list[Message]:
        """The layers that create a blob, whatever their rules."""
        layers = self.fields["layer"]
        return [layer for layer in layers if blob in layer["top"] and blob not in layer["bottom"]]


def flags_to_include(layers: Sequence[Message], phase: str) -> str:
    """The stage and level that a rule of one of these layers asks for in this phase, if any."""
    for layer in layers:
        for rule in layer["include"]:
            if rule.get("phase", phase) == phase and (flags := _flags_for(rule)):
                return flags
    return ""


def _flags_for(rule: Message) -> str:
    flags = []
    if rule["stage"]:
        flags.append(f"-stage {','.join(rule['stage'])}")
    if (level := rule.get("min_level", rule["max_level"])) is not None:
        flags.append(f"-level {level}")
    return " ".join(flags)


def layer_spec(layer: Message, phase: str) -> LayerSpec:
    name = layer["name"] or next(iter(layer["top"]), f"line{layer.place.line}")
    phase = layer.get("phase", phase)
    bottoms, tops = tuple(layer["bottom"]), tuple(layer["top"])
    return LayerSpec(name, layer["type"], bottoms, tops, phase, layer, path_in(name))


def path_in(name: str) -> str:
    """Only slashes part a prototxt's name, so a dot in it must not look like one of a path's."""
    return ".".join(filter(None, name.replace(".", "_").split("/")))
