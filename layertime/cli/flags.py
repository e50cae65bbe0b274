"""Flags that several commands share."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import click

from layertime.cli.console import Console, tell
from layertime.cli.output import Output
from layertime.cli.parsing import Command, Switch
from layertime.engines import AUTO, DEFAULT_ENGINE, ENGINES, engine_names
from layertime.errors import InputError
from layertime.graph.plan import Plan
from layertime.graph.planner import make_plan
from layertime.graph.remarks import about_test_only_layers
from layertime.measure.rivals import Rival, combine_rivals
from layertime.measure.schedule import Schedule
from layertime.options import DeviceOptions, NetOptions, device_kind, parse_shapes
from layertime.plugins.calling import printing_to_stderr
from layertime.plugins.loading import load_files, load_installed
from layertime.reports.document import remarks_of
from layertime.spec.caffemodel import with_caffemodels
from layertime.spec.loading import load_model
from layertime.spec.netspec import NetSpec
from layertime.units import shape_text

Flags = dict[str, Any]
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

OVERVIEW_FORMATS = ("table", "markdown", "csv", "json")


class EngineOption(click.Option):
    """Its help lists the engines that are registered when it is shown."""

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        self.help = f"{', '.join(ENGINES)} or {AUTO}.  [default: {DEFAULT_ENGINE}]"
        return super().get_help_record(ctx)


def _load_plugins(context: click.Context, option: click.Parameter, paths: Any) -> Any:
    for failure in load_installed():
        tell(f"warning: {failure}")
    load_files(paths)
    context.with_resource(printing_to_stderr())
    return paths


def command(
    name: str, examples: Sequence[str], *groups: Sequence[Decorator]
) -> Callable[..., Command]:
    def decorate(function: Callable[..., Any]) -> Command:
        for option in reversed([option for group in groups for option in group]):
            function = option(function)
        epilog = "\b\nExamples:\n" + "\n".join(
            f"  layertime {name} {line}".rstrip() for line in examples
        )
        return click.command(name, cls=Command, epilog=epilog)(function)

    return decorate


def flag(name: str, metavar: str, help: str, **details: Any) -> Decorator:
    shown = details.get("default") is not None
    return click.option(
        f"-{name}",
        name.replace("-", "_"),
        metavar=metavar,
        help=help,
        show_default=shown,
        **details,
    )


_MODEL_HELP = "A prototxt, a solver file, an ONNX model, or a name from `layertime models`."
MODELS = [flag("model", "FILE|NAME", f"{_MODEL_HELP} Repeat it to compare models.", multiple=True)]
PLUGINS = [
    flag(
        "plugin",
        "FILE.py",
        "Import a file that registers engines or layers; repeatable.",
        multiple=True,
        is_eager=True,
        callback=_load_plugins,
    )
]
NET_SETTINGS = [
    flag("batch", "N", "The batch size, instead of the file's.", type=int),
    flag("shape", "BLOB=N,C,H,W", "An input's shape; repeat it for more inputs.", multiple=True),
    flag("width", "F", "Scale the channels of the hidden layers by this.", type=float, default=1.0),
    flag("phase", "TRAIN|TEST", "The phase whose layers run.  [default: TRAIN]"),
    flag("stage", "A,B", "Stages, as in Caffe.", multiple=True),
    flag("level", "N", "The level, as in Caffe.", type=int, default=0),
    flag("backward", "full|caffe|none", "Which gradients to compute.  [default: full]"),
    flag("inference", "", "Short for -phase TEST -backward none.", is_flag=True),
    flag("skip-unsupported", "", "Leave out unknown layers, and time the rest.", is_flag=True),
    *PLUGINS,
]
NET = [flag("model", "FILE|NAME", _MODEL_HELP), *NET_SETTINGS]
TOP = [flag("top", "N|all", "Only the N costliest rows, and one for the rest.")]
DEVICE = [
    flag("gpu", "N", "Run on this GPU instead of the CPU."),
    flag(
        "precision",
        "TYPE",
        "fp32 (strict; the default) or fp64; on a GPU also tf32, fp16, or int8 with -inference.",
    ),
    flag("layout", "nchw|nhwc", "How a GPU stores images; nhwc is channels-last.  [default: nchw]"),
    flag("threads", "N", "CPU threads.  [default: the cores at hand]", type=int),
    flag("memory", "SHARE|SIZE", "A cap on device memory, such as 0.7 or 2GiB."),
]
ENGINE = [
    flag("conv", "ENGINE", "", cls=EngineOption),
    flag(
        "fuse", "[on|off]", "Fold and fuse layers, as a runtime would.  [default: off]", cls=Switch
    ),
    flag("workspace", "SIZE", "The most workspace that cuDNN may use.  [default: 1GiB]"),
]
RIVALS = [flag("devices", "cpu,N", "Devices to set against each other.")]
PLOT = [
    flag(
        "plot",
        "[NAME=]FILE",
        "Also write a figure as .png or .svg: the main one, or one by name, as in "
        "samples=s.png; repeatable.",
        multiple=True,
    )
]


def schedule_flags(iterations: str = "50", time_limit: float = 60) -> list[Decorator]:
    return [
        flag("iterations", "N|auto", "Timed iterations; auto stops at ±2%.", default=iterations),
        flag("warmup", "N", "Untimed iterations first.", type=int, default=1),
        flag(
            "time-limit",
            "SECONDS",
            "When -iterations auto gives up.",
            type=float,
            default=time_limit,
        ),
        flag("seed", "N", "The seed of the synthetic data and weights.", type=int, default=0),
        flag("weights", "FILE", "A .caffemodel to time with, instead of synthetic weights."),
    ]


def output_flags(formats: Sequence[str]) -> list[Decorator]:
    return [
        flag(
            "format",
            "FORMAT",
            f"{', '.join(formats)}.  [default: table, or by -output's extension]",
        ),
        flag(
            "output",
            "FILE",
            "Write the report here, and still show the table; repeatable.",
            multiple=True,
        ),
    ]


def net_options(flags: Flags, console: Console) -> NetOptions:
    shapes = parse_shapes(flags["shape"])
    blobs = [written.rpartition("=")[0] for written in flags["shape"]]
    console.remark(
        f"warning: -shape {blob} is given {blobs.count(blob)} times; only the last is used: "
        f"{shape_text(shape)}."
        for blob, shape in shapes.items()
        if blobs.count(blob) > 1
    )
    phase, backward = _phase_and_backward(flags)
    return NetOptions(
        phase=phase,
        stage=[stage for item in flags["stage"] for stage in item.split(",") if stage],
        level=flags["level"],
        batch=flags["batch"],
        shape=shapes,
        width=flags["width"],
        skip_unsupported=flags["skip_unsupported"],
        backward=backward,
        seed=flags.get("seed", 0),
        fuse=bool(one_fusion(flags)),
        share_arrays=True,
    )


def fusions(flags: Flags) -> list[bool]:
    """The list in -fuse; empty without that flag."""
    if (written := flags.get("fuse")) is None:
        return []
    # click would take an empty word for off.
    words = [word.strip() or "nothing" for word in written.split(",")]
    try:
        return [click.BOOL.convert(word, None, None) for word in words]
    except click.BadParameter:
        raise InputError(
            f"-fuse {written or 'with an empty value'} is neither on nor off.",
            remedy="Write -fuse, or -fuse off; compare and sweep also take -fuse off,on.",
        ) from None


def one_fusion(flags: Flags) -> bool | None:
    listed = fusions(flags)
    if len(listed) > 1:
        raise InputError(
            f"-fuse {flags['fuse']} is a list, which only compare and sweep take.",
            remedy="Write -fuse, or -fuse off.",
        )
    return listed[0] if listed else None


def with_first_fusion(flags: Flags) -> Flags:
    """The flags of the baseline's net, for a command that takes lists."""
    return flags | {"fuse": flags["fuse"] and flags["fuse"].split(",")[0]}


def _phase_and_backward(flags: Flags) -> tuple[str, str]:
    phase, backward = (flags["phase"] or "").upper(), flags["backward"]
    if not flags["inference"]:
        return phase or "TRAIN", "full" if backward is None else backward
    for name, given, implied in (("phase", phase, "TEST"), ("backward", backward, "none")):
        if given and given != implied:
            raise InputError(
                f"-inference means -phase TEST -backward none, but -{name} is {given}.",
                remedy="Give -phase and -backward without it.",
            )
    return "TEST", "none"


def device_options(flags: Flags, console: Console) -> DeviceOptions:
    return DeviceOptions(
        gpu=gpu_from(flags["gpu"], console),
        conv=flags.get("conv"),
        precision=flags["precision"] or "fp32",
        threads=flags["threads"],
        memory=flags["memory"],
        workspace=flags.get("workspace"),
        layout=flags["layout"] or None,
    )


def gpu_from(written: str | None, console: Console) -> int | None:
    if written in (None, "", "-1"):  # older Caffe wrote -1 for the CPU
        return None
    first = "0" if written == "all" else str(written).split(",")[0].strip()
    if not (first.isascii() and first.isdigit() and len(first) < 6):
        raise InputError(
            f"-gpu {written} is not a device.", remedy="Give its number, such as -gpu 0."
        )
    if first != written:
        console.remark([f"note: of -gpu {written}, only GPU {first} is used, as in `caffe time`."])
    return int(first)


def rivals_from(flags: Flags, console: Console, engines_by_default: bool) -> list[Rival]:
    """Every combination of the lists in -devices, -conv, -precision, -layout and -fuse."""
    base = device_options(flags | {"conv": None, "precision": None, "layout": None}, console)
    gpus = [base.gpu]
    if flags["devices"] is not None:
        if base.gpu is not None:
            raise InputError("Give -gpu or -devices, not both.")
        gpus = [_device_from(name.strip()) for name in flags["devices"].split(",")]
    engines: Sequence[str | None] = flags["conv"].split(",") if flags["conv"] else [None]
    precisions = (flags["precision"] or "fp32").split(",")
    layouts: Sequence[str | None] = flags["layout"].split(",") if flags["layout"] else [None]
    nothing_else_varies = max(map(len, (gpus, precisions, layouts, fusions(flags)))) == 1
    if engines_by_default and not flags["conv"] and nothing_else_varies:
        engines = engine_names(device_kind(gpus[0]), precisions[0]) or [None]
    return combine_rivals(base, gpus, engines, precisions, layouts, fusions(flags))


def _device_from(name: str) -> int | None:
    number = name.lower().removeprefix("gpu").strip(" :")
    if name.lower() != "cpu" and not (number.isascii() and number.isdigit() and len(number) < 6):
        raise InputError(
            f"-devices has {name or 'an empty name'}.", remedy="Write cpu or a GPU's number: cpu,0."
        )
    return None if name.lower() == "cpu" else int(number)


def schedule_from(flags: Flags) -> Schedule:
    written = flags["iterations"]
    iterations = (
        int(written) if written.isascii() and written.isdigit() and len(written) < 20 else written
    )
    limits = (flags["warmup"], flags["time_limit"], flags.get("epoch_size"))
    return Schedule(iterations, *limits, label=flags.get("label") or "")


def spec_from(flags: Flags, options: NetOptions, output: Output) -> NetSpec:
    if not flags["model"]:
        raise InputError(
            "-model is missing.", remedy="Give a prototxt or an ONNX model, or try -model caffenet."
        )
    spec, files = load_model(flags["model"], options)
    output.protect(files)
    if not flags["phase"] and options.phase == "TRAIN":
        spec = replace(spec, notes=(*spec.notes, *about_test_only_layers(spec, options)))
    return with_weights(spec, flags.get("weights"))


def with_weights(spec: NetSpec, written: str | None) -> NetSpec:
    """`caffe time` ignores -weights, so a command that it accepts must not fail on them."""
    if not written:
        return spec
    files = [written] if os.path.exists(written) else list(map(str.strip, written.split(",")))
    return with_caffemodels(spec, list(filter(None, files)), is_optional=True)


def plan_from(flags: Flags, device: DeviceOptions, output: Output) -> Plan:
    options = net_options(flags, output.console)
    plan = make_plan(spec_from(flags, options, output), options)
    output.console.remark(remarks_of(*plan.remarks(device.precision)))
    return plan


def integers_from(written: str, name: str) -> list[int]:
    try:
        return [int(value) for value in written.split(",")]
    except ValueError:
        raise InputError(f"-{name} {written} must be whole numbers with commas between.") from None
