"""What a caller has asked for, in the flags' names, and the options and the plan that it means."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from layertime.api.listeners import Listener
from layertime.errors import InputError
from layertime.graph.plan import Plan
from layertime.graph.planner import make_plan
from layertime.graph.remarks import about_test_only_layers
from layertime.measure.rivals import Rival, combine_rivals
from layertime.measure.schedule import Schedule
from layertime.options.engines import engine_names
from layertime.options.records import (
    PHASES,
    TEST,
    TRAIN,
    DeviceOptions,
    NetOptions,
    device_kind,
    parse_shapes,
)
from layertime.readers.caffemodel import with_caffemodels
from layertime.readers.loading import ModelFile, is_prototxt_text, load_text, open_model
from layertime.spec.netspec import NetSpec, Source
from layertime.support import arguments

Path = str | os.PathLike[str]
_ON, _OFF = ("on", "true", "t", "yes", "y", "1"), ("off", "false", "f", "no", "n", "0")


@dataclass(frozen=True, kw_only=True)
class Request:
    """The values are as the caller gave them. The methods check them."""

    model: Path | ModelFile | Source | NetSpec | None = None
    weights: Path | Sequence[Path] | None = None
    batch: int | None = None
    batch_axis: int | str | None = None
    shape: Mapping[str, Sequence[int]] | Sequence[str] = ()
    width: float = 1.0
    phase: int | str | None = None
    stage: str | Sequence[str] = ()
    level: int = 0
    backward: str | None = None
    inference: bool = False
    skip_unsupported: bool = False
    seed: int = 0
    gpu: int | None = None
    threads: int | None = None
    memory: str | float | None = None
    workspace: str | int | None = None
    iterations: int | str = 50
    warmup: int = 1
    time_limit: float = 60
    # `compare` and `sweep` take lists of these.
    devices: Any = None
    conv: Any = None
    precision: Any = None
    layout: Any = None
    launch: Any = None
    fuse: Any = None

    def net_options(self, share_arrays: bool = True) -> NetOptions:
        shape = self.shape
        if not isinstance(shape, Mapping):
            wanted = 'a mapping such as {"data": (1, 3, 64, 64)}'
            shape = parse_shapes(arguments.names("-shape", shape, wanted))
        stages = arguments.names("-stage", self.stage)
        phase, backward = self._phase_and_backward()
        return NetOptions(
            phase=phase,
            stage=[stage for item in stages for stage in item.split(",") if stage],
            level=self.level,
            batch=self.batch,
            batch_axis=self.batch_axis,
            shape=shape,
            width=self.width,
            skip_unsupported=self.skip_unsupported,
            backward=backward,
            seed=self.seed,
            fuse=bool(one_fusion(self.fuse)),
            share_arrays=share_arrays,
        )

    def _phase_and_backward(self) -> tuple[str, str]:
        phase = None if self.phase is None else phase_name(self.phase)
        backward = self.backward
        if not arguments.switch("-inference", self.inference):
            return "TRAIN" if phase is None else phase, "full" if backward is None else backward
        for name, given, implied in (("phase", phase, "TEST"), ("backward", backward, "none")):
            if given and given != implied:
                raise InputError(
                    f"-inference means -phase TEST -backward none, but -{name} is {given}.",
                    remedy="Give -phase and -backward without it.",
                )
        return "TEST", "none"

    def opened(self, listener: Listener) -> Request:
        """With the model's file read, which must happen only once: it may be a pipe."""
        model = self.model
        if model is None or (isinstance(model, str) and not model):
            remedy = "Give a prototxt or an ONNX model, or try -model caffenet."
            raise InputError("-model is missing.", remedy=remedy)
        is_text = not listener.is_command and is_prototxt_text(model)
        if is_text or isinstance(model, ModelFile | Source | NetSpec):
            return self
        return replace(self, model=open_model(arguments.path("model", model)))

    @property
    def wants_inference(self) -> bool:
        """Whether its opened model was exported for that, and no flag asks for training."""
        if not (isinstance(self.model, ModelFile) and self.model.is_for_inference):
            return False
        is_test = self.phase is None or phase_name(self.phase) == "TEST"
        return is_test and self.backward in (None, "none")

    def forward_only(self) -> Request:
        return replace(self, phase="TEST", backward="none")

    def in_own_mode(self, listener: Listener) -> Request:
        self.net_options()  # wrong flags are refused before a large file is read
        request = self.opened(listener)
        return request.forward_only() if request.wants_inference else request

    def device_options(self, net: NetSpec | None = None) -> DeviceOptions:
        """Without -precision, the net's file has a say."""
        own = net.precision_on(device_kind(self.gpu)) if net else "fp32"
        return DeviceOptions(
            gpu=self.gpu,
            conv=self.conv,
            precision=own if self.precision is None else self.precision,
            threads=self.threads,
            memory=self.memory,
            workspace=self.workspace,
            layout=self.layout,
            launch=self.launch,
        )

    def schedule(self) -> Schedule:
        return Schedule(self.iterations, self.warmup, self.time_limit)

    def spec(self, options: NetOptions, listener: Listener) -> NetSpec:
        spec = self._read(options, listener)
        if self.phase is None and options.phase == "TRAIN":
            spec = replace(spec, notes=(*spec.notes, *about_test_only_layers(spec, options)))
        return self.with_weights(spec)

    def _read(self, options: NetOptions, listener: Listener) -> NetSpec:
        model = self.opened(listener).model
        if isinstance(model, NetSpec):
            return model
        if isinstance(model, Source):
            return model.spec_for(options)
        if not isinstance(model, ModelFile):
            return load_text(str(model), options)
        spec, files = model.read(options)
        listener.protect(files)
        return spec

    def with_weights(self, spec: NetSpec) -> NetSpec:
        files = [arguments.path("weights", file) for file in one_or_more(self.weights)]
        return with_caffemodels(spec, files)

    def plan(self, listener: Listener) -> Plan:
        options = self.net_options()
        return make_plan(self.spec(options, listener), options)

    def prepared(self, listener: Listener) -> tuple[Plan, DeviceOptions]:
        """For one run, with whatever the flags leave open taken from the model."""
        self.device_options()
        plan = self.in_own_mode(listener).plan(listener)
        device = self.device_options(plan.spec)
        listener.remark(*plan.remarks(device))
        return plan, device


def phase_name(phase: object) -> str:
    if isinstance(phase, str):
        return phase.upper()
    wanted = "layertime.TRAIN or layertime.TEST"
    if (number := arguments.number("phase", phase, wanted)) not in (TRAIN, TEST):
        raise arguments.wrong_type("phase", wanted, phase)
    return PHASES[int(number)]


def one_or_more(value: Any) -> list[Any]:
    """None is an empty list."""
    if isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) == 1:
        return list(value)
    return [] if value is None else [value]


def listed(value: Any) -> list[Any]:
    """A list may also be written as on the command line, with commas."""
    return value.split(",") if isinstance(value, str) else one_or_more(value)


def fusions(fuse: Any) -> list[bool]:
    """Empty if it is not given."""
    switches = []
    for each in listed(fuse):
        if not isinstance(each, str):
            switches.append(arguments.switch("-fuse", each))
        elif (word := each.strip().lower()) in (*_ON, *_OFF):
            switches.append(word in _ON)
        else:
            raise InputError(
                f"-fuse {fuse or 'with an empty value'} is neither on nor off.",
                remedy="Write -fuse, or -fuse off; compare and sweep also take -fuse off,on.",
            )
    return switches


def one_fusion(fuse: Any) -> bool | None:
    switches = fusions(fuse)
    if len(switches) > 1:
        raise InputError(
            f"-fuse {fuse} is a list, which only compare and sweep take.",
            remedy="Write -fuse, or -fuse off.",
        )
    return switches[0] if switches else None


def rivals_of(
    request: Request, engines_by_default: bool, net: NetSpec | None = None
) -> list[Rival]:
    """Without -precision, each runs in the one that the net has by default on its device."""
    base = replace(request, conv=None, precision=None, layout=None, launch=None).device_options()
    gpus = [_gpu_of(device) for device in listed(request.devices)]
    if gpus and base.gpu is not None:
        raise InputError("Give -gpu or -devices, not both.")
    gpus = gpus or [base.gpu]
    engines = _names("-conv", request.conv)
    stated = _names("-precision", request.precision)
    precisions = stated or ["fp32"]

    def precision_on(gpu: int | None) -> str:
        return net.precision_on(device_kind(gpu)) if net and not stated else precisions[0]

    layouts, launches = _names("-layout", request.layout), _names("-launch", request.launch)
    switches = fusions(request.fuse)
    nothing_else_varies = not (
        gpus[1:] or precisions[1:] or layouts[1:] or launches[1:] or switches[1:]
    )
    if engines_by_default and not engines and nothing_else_varies:
        engines = list(engine_names(device_kind(gpus[0]), precision_on(gpus[0])))
    rivals = combine_rivals(
        base, gpus, engines or [None], precisions, layouts or [None], launches or [None], switches
    )
    if stated:
        return rivals
    own = [replace(rival.options, precision=precision_on(rival.options.gpu)) for rival in rivals]
    return [replace(rival, options=options) for rival, options in zip(rivals, own, strict=True)]


def with_precisions_shown(rivals: list[Rival]) -> list[Rival]:
    """Rivals may differ in that although no flag says so, and then their labels must."""
    if len({rival.options.precision for rival in rivals}) == 1:
        return rivals
    return [
        rival
        if rival.options.precision in rival.label.split()
        else replace(rival, label=f"{rival.label} {rival.options.precision}")
        for rival in rivals
    ]


def baseline_of(request: Request) -> Request:
    """Of the lists, only `fuse` has a say in the plan."""
    return replace(request, fuse=fusions(request.fuse)[:1])


def _names(flag: str, given: object) -> list[str]:
    return arguments.names(flag, listed(given))


def _gpu_of(device: object) -> int | None:
    if not isinstance(device, str):
        return arguments.count('each of -devices, unless it is "cpu",', device, 0)
    name = device.strip()
    if name.lower() == "cpu":
        return None
    number = name.lower().removeprefix("gpu").strip(" :")
    if not (number.isascii() and number.isdigit() and len(number) < 6):
        raise InputError(
            f"-devices has {name or 'an empty name'}.", remedy="Write cpu or a GPU's number: cpu,0."
        )
    return int(number)
