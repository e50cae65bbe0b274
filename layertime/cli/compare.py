"""`layertime compare`"""

from __future__ import annotations

from typing import Any

import click

import layertime
from layertime.cli import flags as f
from layertime.cli.output import Output
from layertime.cli.report import report
from layertime.cli.unused_flags import typed_flags
from layertime.errors import InputError
from layertime.functions.compare import refuse_flags_of_a_run
from layertime.reports.rendering import RIVAL_FORMATS
from layertime.results.files import load_comparison
from layertime.results.gate import Gate

EXAMPLES = (
    "-model caffenet -batch 32 -iterations 10",
    "-model old.prototxt -model new.onnx -inference",
    "-model caffenet -gpu 0 -conv im2col,cudnn",
    "-model resnet20 -gpu 0 -launch eager,graph",
    "-model resnet20 -devices cpu,0",
    "-model resnet50 -batch 1 -inference -fuse off,on",
    "old.json new.json -fail-if-slower 10",
    "caffe-time.log new.json",
)
OWN = [
    click.argument("files", nargs=-1),
    f.flag(
        "fail-if-slower",
        "PERCENT",
        "Exit 0 if a slowdown beyond this is ruled out, 1 if it is shown, and else 2.",
        type=float,
    ),
]
FOR_SAVED_FILES = [*(option.opts[0] for option in report.params), "-fail-if-slower"]


@f.command(
    "compare",
    EXAMPLES,
    f.MODELS,
    f.NET_SETTINGS,
    f.DEVICE,
    f.RIVALS,
    f.ENGINE,
    f.schedule_flags(),
    OWN,
    f.output_flags(RIVAL_FORMATS),
    f.TOP,
    f.PLOT,
)
def compare(files: tuple[str, ...], fail_if_slower: float | None, **flags: Any) -> None:
    """Say which is faster, where, and whether that is real.

    Several -models, and the lists in -conv, -devices, -precision, -layout, -launch and -fuse,
    run interleaved; with none of them, the device's engines do. FILES are saved results or
    `caffe time` logs. The first rival is the baseline.
    """
    output = Output(flags, RIVAL_FORMATS, files)
    gate = None if fail_if_slower is None else Gate(fail_if_slower)
    if bool(files) == any(flags["model"]):
        raise InputError("Give either -model, to run rivals now, or two or more saved files.")
    if files:
        refuse_flags_of_a_run(typed_flags(), FOR_SAVED_FILES)
        comparison = load_comparison(
            files, flags["batch"], for_gate=gate is not None, batch_axis=flags["batch_axis"]
        )
        output.record(comparison)
    else:
        keywords = f.keywords(flags, output.console, takes_lists=True)
        if gate and "-iterations" not in typed_flags():
            keywords["iterations"] = gate
        comparison = output.run(lambda: layertime.compare(**keywords))
    if gate:
        gate.enforce(comparison)
