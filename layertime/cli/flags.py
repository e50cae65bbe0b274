"""Flags that several commands share."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import click

from layertime.api import lone_convolution as lone
from layertime.api.request import Request
from layertime.cli.output import Console, tell
from layertime.cli.parsing import Command, Switch
from layertime.errors import InputError
from layertime.options.engines import AUTO, DEFAULT_ENGINE, ENGINES
from layertime.options.records import DeviceOptions, parse_shapes
from layertime.plugins.calling import printing_to_stderr
from layertime.plugins.loading import load_files, load_installed
from layertime.support.units import shape_text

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
BATCH_AXIS = flag(
    "batch-axis", "N|none", "The first input's axis that counts images, if the net doesn't show it."
)
NET_SETTINGS = [
    flag("batch", "N", "The batch size, instead of the file's.", type=int),
    BATCH_AXIS,
    flag("shape", "BLOB=N,C,H,W", "An input's shape; repeat it for more inputs.", multiple=True),
    flag("width", "F", "Scale the channels of the hidden layers by this.", type=float, default=1.0),
    flag(
        "phase", "TRAIN|TEST", "Whose layers run.  [default: TRAIN; for an inference export, TEST]"
    ),
    flag("stage", "A,B", "Stages, as in Caffe.", multiple=True),
    flag("level", "N", "The level, as in Caffe.", type=int, default=0),
    flag(
        "backward",
        "full|caffe|none",
        "Which gradients to compute.  [default: full; for an inference export, none]",
    ),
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
        "fp32 (strict) or fp64; on a GPU also tf32, fp16, or int8 for inference.  "
        "[default: fp32; on a GPU, fp16 for an fp16 file]",
    ),
    flag("layout", "nchw|nhwc", "How a GPU stores images; nhwc is channels-last.  [default: nchw]"),
    flag(
        "launch",
        "graph|eager",
        "Whether a GPU replays whole passes from CUDA graphs.  [default: graph]",
    ),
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
LONE = [
    flag("input", "N,C,H,W", "Instead of -model: the input of one convolution."),
    *(flag(name, "N", f"With -input: its {field}.") for name, field in lone.FIELDS.items()),
]
RIVALS = [flag("devices", "cpu,N", "Devices to set against each other.")]
PLOT = [
    flag(
        "plot",
        "FILE[:NAME]",
        "Also write a figure as .png or .svg: the main one, or one by name, as in "
        "s.png:samples; repeatable.",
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


def keywords(flags: Flags, console: Console, takes_lists: bool = False) -> dict[str, Any]:
    """The flags as the functions in `functions/` take them. An empty value is as none."""
    names = [*(field.name for field in fields(Request)), *lone.KEYWORDS]
    given = {name: flags[name] for name in names if name in flags}
    given["gpu"] = gpu_from(flags.get("gpu"), console)
    for name in ("model", "phase", "layout", "launch", *(["conv"] if takes_lists else [])):
        if name in given:
            given[name] = given[name] or None
    if not given.get("precision"):
        given.pop("precision", None)
    if "iterations" in given:
        given["iterations"] = _iterations_from(given["iterations"])
    if "weights" in given:
        given["weights"] = _weights_from(given["weights"])
    _warn_about_repeated_shapes(given.get("shape", ()), console)
    return given


def request_from(flags: Flags, console: Console) -> Request:
    return Request(**keywords(flags, console))


def device_options(flags: Flags, console: Console) -> DeviceOptions:
    return request_from(flags, console).device_options()


def _iterations_from(written: str) -> int | str:
    return (
        int(written) if written.isascii() and written.isdigit() and len(written) < 20 else written
    )


def _weights_from(written: str | None) -> list[str]:
    """Caffe takes a list."""
    if written and os.path.exists(written):
        return [written]
    return [name.strip() for name in (written or "").split(",") if name.strip()]


def _warn_about_repeated_shapes(written: Sequence[str], console: Console) -> None:
    blobs = [each.rpartition("=")[0] for each in written]
    console.remark(
        f"warning: -shape {blob} is given {blobs.count(blob)} times; only the last is used: "
        f"{shape_text(shape)}."
        for blob, shape in parse_shapes(written).items()
        if blobs.count(blob) > 1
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
