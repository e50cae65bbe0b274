"""The checked values of the options that the net and the device depend on.

Each field has the name of its row in `table.py`, and gets its value by that name.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from layertime.errors import InputError, did_you_mean
from layertime.options.engines import (
    AUTO,
    ENGINES,
    INT8,
    ONNX_RUNTIME,
    OURS,
    PRECISIONS,
    PYTORCH,
    RUNTIMES,
    engine_names,
)
from layertime.options.table import DEFAULTS, count_or_word
from layertime.support import arguments
from layertime.support.units import listing, parse_bytes

TRAIN, TEST = 0, 1  # as in pycaffe
PHASES = ("TRAIN", "TEST")
BACKWARD_MODES = ("full", "caffe", "none")
LAYOUTS = ("nchw", "nhwc")  # of images on a GPU
GRAPH, EAGER = LAUNCHES = ("graph", "eager")  # of a GPU's whole passes
MOST_THREADS = 1024
UNBATCHED = "none"  # as -batch-axis: the input is one image
ONLY_OURS = ("conv", "layout", "launch", "workspace", "memory", "fuse")  # no runtime takes these


@dataclass(frozen=True, kw_only=True)
class NetOptions:
    """What is computed. A plan depends on these alone, so rivals can share one."""

    phase: str = DEFAULTS["phase"]
    stage: Sequence[str] = ()
    level: int = DEFAULTS["level"]
    batch: int | None = None
    batch_axis: int | str | None = None  # None leaves it to be found
    shape: Mapping[str, Sequence[int]] = field(default_factory=dict)
    width: float = DEFAULTS["width"]
    skip_unsupported: bool = DEFAULTS["skip_unsupported"]
    backward: str = DEFAULTS["backward"]
    seed: int = DEFAULTS["seed"]
    fuse: bool = DEFAULTS["fuse"]
    # No flag: the commands reuse the arrays that are no longer needed, and a `Net` keeps them all.
    share_arrays: bool = False
    # No flag: another runtime will run the model, so the plan may lack what layertime cannot.
    only_describes: bool = False

    def __post_init__(self) -> None:
        _check_choice("-phase", self.phase, PHASES)
        _check_choice("-backward", self.backward, BACKWARD_MODES)
        arguments.store(
            self,
            stage=arguments.names("-stage", self.stage),
            level=_level(self.level),
            batch=arguments.optional_count("-batch", self.batch, 1),
            batch_axis=batch_axis_of(self.batch_axis),
            shape={name: _shape(name, sizes) for name, sizes in self.shape.items()},
            width=arguments.number("-width", self.width, "a factor such as 0.5"),
            skip_unsupported=arguments.switch("-skip-unsupported", self.skip_unsupported),
            seed=arguments.count("-seed", self.seed, 0),
            fuse=arguments.switch("-fuse", self.fuse),
        )
        if not 0 < self.width < 1e6:
            raise InputError(f"The width must be a positive factor such as 0.5, not {self.width}.")


@dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    """Where and how it is computed."""

    runtime: str = DEFAULTS["runtime"]
    gpu: int | None = None
    conv: str | None = None
    precision: str = DEFAULTS["precision"]
    threads: int | None = None
    memory: str | float | None = None
    workspace: str | int | None = None
    layout: str | None = None
    launch: str | None = None

    def __post_init__(self) -> None:
        _check_choice("-runtime", self.runtime, RUNTIMES, _runtime_hint(self.runtime))
        _check_choice("-precision", self.precision, PRECISIONS["gpu"])
        if self.layout is not None:
            _check_choice("-layout", self.layout, LAYOUTS, _layout_hint(self.layout))
        if self.launch is not None:
            _check_choice("-launch", self.launch, LAUNCHES)
        if self.conv is not None:
            _check_choice("-conv", self.conv, [*ENGINES, AUTO], _engine_hint(self.conv))
        arguments.store(
            self,
            threads=arguments.optional_count("-threads", self.threads, 1, MOST_THREADS),
            gpu=arguments.optional_count("-gpu", self.gpu, 0),
        )
        if self.memory is not None and not isinstance(self.memory, str):
            arguments.number("-memory", self.memory, 'a share such as 0.7 or a size such as "2GiB"')
        self.memory_cap(total=1)
        self.workspace_bytes()
        self._check_combination()

    @property
    def kind(self) -> str:
        return device_kind(self.gpu)

    @property
    def gpu_layout(self) -> str | None:
        """The layout in use, asked for or not. The CPU offers no choice."""
        return None if self.gpu is None else self.layout or DEFAULTS["layout"]

    @property
    def gpu_launch(self) -> str | None:
        """How whole passes are to be launched, asked for or not. The CPU launches nothing."""
        return None if self.gpu is None else self.launch or DEFAULTS["launch"]

    @property
    def float_precision(self) -> str:
        """That of the blobs, and of every layer that does not compute in int8."""
        return "fp32" if self.precision == INT8 else self.precision

    def of_our_kernels(self) -> DeviceOptions:
        """The same device as layertime drives it, to describe it and find its ceilings."""
        precision = self.precision if self.precision in PRECISIONS[self.kind] else "fp32"
        return self if self.runtime == OURS else replace(self, runtime=OURS, precision=precision)

    def check_can_compute(self, net: NetOptions) -> None:
        """Call it before opening the device: wrong flags are wrong with or without a card."""
        if self.runtime == ONNX_RUNTIME and (net.phase, net.backward) != ("TEST", "none"):
            cause = "ONNX Runtime has no backward pass, and does not train."
            raise InputError(cause, remedy="Add -inference, or use -runtime pytorch.")
        if self.runtime == PYTORCH and net.backward == "caffe":
            cause = "PyTorch cannot leave gradients out as `caffe time` does."
            raise InputError(cause, remedy="Use -backward full or none.")
        if self.precision == INT8 and net.backward != "none":
            raise InputError(
                f"-precision int8 has no backward pass, but -backward is {net.backward}.",
                remedy="Use -backward none, which is part of -inference.",
            )

    def _check_combination(self) -> None:
        if self.runtime != OURS:
            given = [f"-{name}" for name in ONLY_OURS if getattr(self, name, None) is not None]
            refuse_under(self.runtime, given + ["-precision int8"] * (self.precision == INT8))
            if self.precision == "fp16":  # they have it on the CPU too
                return
        if self.layout is not None and self.gpu is None:
            cause = (
                f"-layout {self.layout} needs a GPU: the CPU always stores images channels-last."
            )
            raise InputError(cause, remedy="Add -gpu 0, or leave -layout out.")
        if self.launch is not None and self.gpu is None:
            cause = f"-launch {self.launch} needs a GPU: the CPU launches no kernels."
            raise InputError(cause, remedy="Add -gpu 0, or leave -launch out.")
        if self.precision not in PRECISIONS[self.kind]:
            cause = f"-precision {self.precision} needs a GPU."
            if self.precision == INT8:
                cause = "-precision int8 needs a GPU: NumPy has no fast int8 product."
            raise InputError(cause, remedy="Add -gpu 0, or use fp32.")
        engine = ENGINES.get(self.conv or "")
        if engine is None or engine.runs(self.kind, self.precision):
            return
        others = listing(engine_names(self.kind, self.precision), conjunction="or")
        if self.kind in engine.kernels:
            cause, remedy = f"does not compute in {self.precision}.", f"Use {others}."
        elif self.kind == "cpu":
            cause, remedy = "needs a GPU.", f"Add -gpu 0, or use {others}."
        else:
            cause, remedy = "runs on the CPU.", f"With -gpu, use {others}."
        raise InputError(f"-conv {engine.name} {cause}", remedy=remedy)

    def memory_cap(self, total: int) -> int | None:
        """The bytes that `-memory` allows on a device that has `total`."""
        if self.memory is None:
            return None
        try:
            share = float(self.memory)
        except ValueError:
            return parse_bytes(str(self.memory), "-memory")
        if 0 < share <= 1:
            return int(share * total)
        if share >= 1024 and share.is_integer():
            return int(share)
        raise InputError(
            f"-memory {self.memory} is neither a share nor a size.",
            remedy="Write 0.7 for 70%, or 2GiB.",
        )

    def workspace_bytes(self) -> int:
        size = DEFAULTS["workspace"] if self.workspace is None else self.workspace
        return parse_bytes(size, "-workspace")


def refuse_under(runtime: str, flags: Sequence[str]) -> None:
    if flags:
        cause = f"{listing(flags)} can only apply to layertime's own kernels, and not to {runtime}."
        raise InputError(cause, remedy=f"Leave that out, or compare -runtime {OURS},{runtime}.")


def _runtime_hint(name: object) -> str:
    meant = {"ort": ONNX_RUNTIME, "onnx": ONNX_RUNTIME, "torch": PYTORCH}.get(str(name).lower())
    return f"Did you mean {meant}?" if meant else ""


def device_kind(gpu: int | None) -> str:
    return "cpu" if gpu is None else "gpu"


def _check_choice(flag: str, value: object, choices: Sequence[str], hint: str = "") -> None:
    if not isinstance(value, str):
        raise arguments.wrong_type(flag, f"one of {', '.join(choices)}", value)
    if value not in choices:
        hint = hint or did_you_mean(value, choices)
        raise InputError(f"{flag} {value} is not one of {', '.join(choices)}.", remedy=hint)


def _engine_hint(name: object) -> str:
    for engine in ENGINES.values():
        if str(name).lower() in engine.other_names:
            return f"Did you mean {engine.name}?"
    near = did_you_mean(str(name), [*ENGINES, AUTO])
    return near or "An engine of your own needs -plugin FILE.py, or in Python register_engine."


def _layout_hint(name: object) -> str:
    is_channels_last = str(name).lower().replace("_", "-") in ("nhwc", "channels-last")
    return (
        "Did you mean nhwc?"
        if is_channels_last
        else "nchw is Caffe's order; nhwc is channels-last."
    )


def phase_name(phase: object) -> str:
    if isinstance(phase, str):
        return phase.upper()
    wanted = "layertime.TRAIN or layertime.TEST"
    if (number := arguments.number("phase", phase, wanted)) not in (TRAIN, TEST):
        raise arguments.wrong_type("phase", wanted, phase)
    return PHASES[int(number)]


def batch_axis_of(value: object) -> int | str | None:
    if not isinstance(value, str):
        return arguments.optional_count('-batch-axis, unless it is "none",', value, 0)
    if isinstance(axis := count_or_word(value), int):
        return batch_axis_of(axis)
    if value.lower() != UNBATCHED:
        remedy = "Count the first input's axes from 0, or write none for one unbatched image."
        raise InputError(f"-batch-axis {value} is not an axis.", remedy=remedy)
    return UNBATCHED


def _level(value: object) -> int:
    if value is None:
        return 0
    level = arguments.number("-level", value, "a whole number")
    if not level.is_integer():
        raise arguments.wrong_type("-level", "a whole number", value)
    return int(level)


def _shape(name: object, sizes: object) -> tuple[int, ...]:
    if not isinstance(name, str):
        raise arguments.wrong_type("each key of -shape", "a blob's name", name)
    listed = arguments.items(f"-shape {name}", "a sequence such as (1, 3, 64, 64)", sizes)
    return tuple(arguments.count(f"each size in -shape {name}", size, 1) for size in listed)


def parse_shapes(written: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """`BLOB=N,C,H,W` strings as a mapping."""
    shapes = {}
    for item in written:
        name, _, sizes = item.rpartition("=")
        try:
            shapes[name] = tuple(int(size) for size in sizes.split(","))
        except ValueError:
            name = ""
        if not name:
            raise InputError(
                f"-shape {item} is not a shape.", remedy="Write it as -shape data=10,3,227,227."
            )
    return shapes
