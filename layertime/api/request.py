"""What a caller has asked of a command, and the options and the plan that this means."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from layertime.api.listeners import Listener
from layertime.errors import InputError, did_you_mean
from layertime.graph.plan import Plan
from layertime.graph.planner import make_plan
from layertime.graph.remarks import about_test_only_layers
from layertime.measure.schedule import Schedule
from layertime.options.engines import OURS
from layertime.options.keywords import keep_as_written
from layertime.options.records import (
    DeviceOptions,
    NetOptions,
    parse_shapes,
    phase_name,
    refuse_under,
)
from layertime.options.table import DEFAULTS, OPTIONS, flag_of, options_of, switch
from layertime.plugins.loading import load_files, load_installed
from layertime.readers.caffemodel import with_caffemodels
from layertime.readers.loading import TEXT, ModelFile, is_prototxt_text, load_text, open_model
from layertime.readers.prototxt.reader import states_inference
from layertime.spec.netspec import NetSpec, Source
from layertime.support import arguments
from layertime.support.files import format_for

Path = str | os.PathLike[str]
_INFERENCE = {"phase": "TEST", "backward": "none"}
RACED = ("model", "conv", "precision", "runtime", "layout", "launch", "fuse")  # lists in `compare`
SWEPT = ("batch", "width", "threads")


@dataclass(frozen=True)
class Request:
    """The values are as the caller gave them. The methods check them."""

    command: str
    given: Mapping[str, Any]  # by the options' names
    saved: tuple[Any, ...] = ()  # results, or their files, to read instead of running a model

    def __getitem__(self, name: str) -> Any:
        if name in self.given:
            return self.given[name]
        own = options_of(self.command)
        return own[name].default if name in own else DEFAULTS[name]

    def having(self, **values: Any) -> Request:
        return replace(self, given={**self.given, **values})

    def for_model(self, model: Any) -> Request:
        """A `Net` comes as its own request, whose values this one's replace."""
        if not isinstance(model, Request):
            return self.having(model=model)
        own = dict(model.given)
        if arguments.switch("-inference", self["inference"]):
            own |= {"phase": None, "backward": None}
        if "devices" in self.given:
            own["gpu"] = None
        return replace(self, given={**own, **self.given, "model": own["model"]})

    def load_plugins(self, listener: Listener) -> None:
        listener.remark(load_installed())
        load_files(self.paths("plugin"))

    def paths(self, name: str) -> list[str]:
        return [arguments.path(name, file) for file in arguments.one_or_more(self[name])]

    def top(self) -> int | None:
        """How many rows tables are to show. 0 stands for every row."""
        top = self["top"]
        if isinstance(top, str) and top == "all":
            return 0
        try:
            return arguments.optional_count("-top", top, 1)
        except InputError:
            cause = f"-top {arguments.described(top)} is not a count of rows."
            raise InputError(cause, remedy="Give one such as 20, or all.") from None

    def depth(self) -> int | None:
        return arguments.optional_count("-depth", self["depth"], 1)

    def schedule(self) -> Schedule:
        """A Caffe log keeps the full count, on which the scripts that read one rely."""
        formats = [self["format"]] if self["format"] else map(format_for, self["output"])
        return Schedule(
            **{name: self[name] for name in _options_in(Schedule)},
            is_exact="iterations" in self.given or "caffe" in formats,
            has_stated_limit="time_limit" in self.given,
        )

    def net_options(self, share_arrays: bool = True) -> NetOptions:
        values = {name: self[name] for name in _options_in(NetOptions)}
        if not isinstance(self["shape"], Mapping):
            wanted = 'a mapping such as {"data": (1, 3, 64, 64)}'
            values["shape"] = parse_shapes(arguments.names("-shape", self["shape"], wanted))
        stages = arguments.names("-stage", self["stage"])
        values["stage"] = [stage for item in stages for stage in item.split(",") if stage]
        values["fuse"] = bool(self.fusion())
        runtimes = arguments.listed(self["runtime"])
        if runtimes and OURS not in runtimes and not self["skip_unsupported"]:
            values |= {"skip_unsupported": True, "only_describes": True}
        return NetOptions(**values | self._mode(), share_arrays=share_arrays)

    def _mode(self) -> dict[str, Any]:
        """The phase, and which gradients to compute."""
        stated = self._stated_mode()
        if not arguments.switch("-inference", self["inference"]):
            return {
                "phase": self._own_phase(DEFAULTS["phase"]),
                "backward": DEFAULTS["backward"],
            } | stated
        for name, value in stated.items():
            if value != _INFERENCE[name]:
                raise InputError(
                    f"-inference means -phase TEST -backward none, but -{name} is {value}.",
                    remedy="Give -phase and -backward without it.",
                )
        return _INFERENCE

    def _own_phase(self, otherwise: str) -> str:
        """In a PyTorch module's own phase, each of its parts keeps its mode."""
        return getattr(self["model"], "phase", otherwise)

    def _stated_mode(self) -> dict[str, Any]:
        stated = {name: self[name] for name in _INFERENCE if self.given.get(name) is not None}
        return stated | {"phase": phase_name(stated["phase"])} if "phase" in stated else stated

    def fusions(self) -> list[bool]:
        """Empty if -fuse is not given."""
        fuse = self.given.get("fuse")
        try:
            return [
                switch(each) if isinstance(each, str) else arguments.switch("-fuse", each)
                for each in arguments.listed(fuse)
            ]
        except ValueError:
            raise InputError(
                f"-fuse {str(fuse) or 'with an empty value'} is neither on nor off.",
                remedy="Write -fuse, or -fuse off; compare and sweep also take -fuse off,on.",
            ) from None

    def fusion(self) -> bool | None:
        self.refuse_lists(["fuse"])
        return next(iter(self.fusions()), None)

    def refuse_lists(self, names: Sequence[str] = (*RACED, *SWEPT)) -> None:
        """One run takes one value of each. A model's name may have a comma in it."""
        for name in names:
            split = arguments.one_or_more if name == "model" else arguments.listed
            if len(values := split(self.given.get(name))) > 1:
                raise list_refusal(name, values)

    def device_options(self, net: NetSpec | None = None) -> DeviceOptions:
        """Without -precision, the net's file has a say."""
        stated = {name: self.given.get(name) for name in _options_in(DeviceOptions)}
        options = DeviceOptions(**{name: x for name, x in stated.items() if x is not None})
        if options.runtime != OURS:
            refuse_under(options.runtime, ["-fuse"] * any(self.fusions()))
        if net and stated["precision"] is None:
            return replace(options, precision=net.precision_under(options))
        return options

    def prepared(self, listener: Listener) -> tuple[Plan, DeviceOptions]:
        """For one run, with whatever the flags leave open taken from the model."""
        self.refuse_lists()
        self.device_options()
        plan = self.in_own_mode().plan(listener)
        device = self.device_options(plan.spec)
        listener.remark(*plan.remarks(device))
        return plan, device

    def in_own_mode(self) -> Request:
        """With the model's file read, which must happen only once: it may be a pipe."""
        self.net_options()  # wrong flags are refused before a large file is read
        request = self.having(model=self._opened())
        if not request.wants_inference:
            return request
        own = (
            {}
            if arguments.switch("-inference", self["inference"])
            else {"phase": request._own_phase("TEST")}
        )
        return request.having(**_INFERENCE | own | request._stated_mode())

    @property
    def wants_inference(self) -> bool:
        """Whether its opened model is meant for that, and no flag asks for training."""
        is_meant = getattr(self["model"], "is_for_inference", False)
        return is_meant and self._stated_mode().items() <= _INFERENCE.items()

    def forward_only(self) -> Request:
        return self.having(**_INFERENCE)

    def plan(self, listener: Listener) -> Plan:
        options = self.net_options()
        return make_plan(self.spec(options, listener), options)

    def spec(self, options: NetOptions, listener: Listener) -> NetSpec:
        model = self._opened()
        if isinstance(model, ModelFile):
            spec, files = model.read(options)
            listener.protect(files)
        else:
            spec = model if isinstance(model, NetSpec) else model.spec_for(options)
        keep_as_written(spec.name, spec.fields)
        if self.given.get("phase") is None and options.phase == "TRAIN":
            spec = replace(spec, notes=(*spec.notes, *about_test_only_layers(spec, options)))
        return with_caffemodels(spec, self.paths("weights"))

    def _opened(self) -> ModelFile | ModelText | Source | NetSpec:
        model = self["model"]
        if model is None or (isinstance(model, str) and not model):
            remedy = "Give a prototxt or an ONNX model, or try -model caffenet."
            raise InputError("-model is missing.", remedy=remedy)
        if isinstance(model, ModelFile | ModelText | Source | NetSpec):
            return model
        return open_model(arguments.path("model", model))


def list_refusal(name: str, values: Sequence[object], command_line: str = "") -> InputError:
    way = "compare"
    if name in SWEPT:
        way = f"sweep with -over {name}={','.join(map(str, values))}"
    return InputError(
        f"{flag_of(name)} has {len(values)} values, and one run takes only one.",
        remedy=f"To set them against each other, {command_line or f'use {way}.'}",
    )


def _options_in(record: Any) -> list[str]:
    return [field.name for field in fields(record) if field.name in DEFAULTS]


@dataclass(frozen=True)
class ModelText:
    """A prototxt that is in no file. Only Python takes one: in a shell, a brace is a slip."""

    text: str

    @property
    def is_for_inference(self) -> bool:
        return states_inference(self.text, TEXT)

    def spec_for(self, options: NetOptions) -> NetSpec:
        return load_text(self.text, options)


def text_or_file(model: Any) -> Any:
    return ModelText(model) if is_prototxt_text(model) else model


class UnknownKeywordError(InputError, TypeError):
    """Python's own is a `TypeError`."""


def request_from(command: str, keywords: Mapping[str, Any]) -> Request:
    """For a call in Python."""
    known = [name for name, option in options_of(command).items() if not option.in_python]
    for name in keywords:
        if name not in known:
            instead = {option.name: option.in_python for option in OPTIONS}.get(name)
            remedy = instead or did_you_mean(name, known) or f"It takes {', '.join(known)}."
            raise UnknownKeywordError(f"{command} has no keyword {name}.", remedy=remedy)
    return Request(command, keywords)
