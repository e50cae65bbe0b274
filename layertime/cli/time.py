"""`layertime time`"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from layertime import arguments
from layertime.cli import flags as f
from layertime.cli.output import Output
from layertime.cli.repeats import MOST_REPEATS, Processes
from layertime.measure.timing import time_plan
from layertime.reports.rendering import FORMATS

EXAMPLES = (
    "-model caffenet -iterations 5",
    "-model model.onnx -inference -repeats 5 -label before -output old.json",
    "-model deploy.prototxt -gpu 0 -conv cudnn",
    "-model train_val.prototxt -batch 32 -conv auto -output report.html",
)
OWN = [
    f.flag(
        "repeats", "N", "Run in N fresh processes, for verdicts that hold.", type=int, default=1
    ),
    f.flag("label", "TEXT", "A name for this run in comparisons."),
    f.flag("epoch-size", "N", "Images in an epoch; adds compute seconds per epoch.", type=int),
]


@f.command(
    "time",
    EXAMPLES,
    f.NET,
    f.DEVICE,
    f.ENGINE,
    f.schedule_flags(),
    OWN,
    f.output_flags(FORMATS),
    f.TOP,
    f.PLOT,
)
def time(**flags: Any) -> None:
    """Time every layer forward and backward, and report images/s."""
    output = Output(flags, FORMATS)
    console, request = output.console, f.request_from(flags, output.console)
    schedule = replace(
        request.schedule(), epoch_size=flags["epoch_size"], label=flags["label"] or ""
    )
    repeats = arguments.count("-repeats", flags["repeats"], 1, MOST_REPEATS)
    plan, options = request.prepared(output)
    if repeats == 1:
        output.run(lambda: time_plan(plan, options, schedule, console.progress))
        return
    processes = Processes(plan, options, schedule, console.progress, flags["plugin"])
    output.run(lambda: processes.run(repeats))
    if processes.failure:
        raise processes.failure
