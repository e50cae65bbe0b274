"""`layertime compare`"""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

import click

from layertime.cli import flags as f
from layertime.cli.output import Output, fail_if_wrong
from layertime.errors import InputError, Kind
from layertime.graph.plan import Plan
from layertime.measure.rivals import Rival, time_rivals
from layertime.options import DeviceOptions
from layertime.reports.rendering import RIVAL_FORMATS
from layertime.results import gate
from layertime.results.comparison import Comparison
from layertime.results.files import load_comparison
from layertime.results.matching import distinct

EXAMPLES = (
    "-model caffenet -batch 32 -iterations 10",
    "-model old.prototxt -model new.onnx -inference",
    "-model caffenet -gpu 0 -conv im2col,cudnn",
    "-model resnet20 -devices cpu,0",
    "-model resnet50 -batch 1 -inference -fuse off,on",
    "old.json new.json -fail-if-slower 10",
    "caffe-time.log new.json",
)
OWN = [
    click.argument("files", nargs=-1),
    f.flag(
        "fail-if-slower", "PERCENT", "Exit 1 on a significant slowdown beyond this.", type=float
    ),
]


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

    Several -models, and the lists in -conv, -devices, -precision, -layout and -fuse, run
    interleaved; with none of them, the device's engines do. FILES are saved results or
    `caffe time` logs.
    The first rival is the baseline.
    """
    output = Output(flags, RIVAL_FORMATS, files)
    if fail_if_slower is not None and not 0 <= fail_if_slower < 1e9:
        raise InputError("-fail-if-slower takes a percentage from 0, such as 10.")
    if bool(files) == any(flags["model"]):
        raise InputError("Give either -model, to run rivals now, or two or more saved files.")

    def with_caveats(comparison: Comparison) -> Comparison:
        if fail_if_slower is not None:
            comparison.warnings += gate.caveats(comparison, fail_if_slower)
        return comparison

    if files:
        comparison = load_comparison(files, flags["batch"], for_gate=fail_if_slower is not None)
        output.record(with_caveats(comparison))
    else:
        schedule, progress = f.schedule_from(flags), output.console.progress
        plan, rivals = _rivals(flags, output)
        comparison = output.run(lambda: with_caveats(time_rivals(plan, rivals, schedule, progress)))
    fail_if_wrong(comparison.labels, comparison.runs)
    if fail_if_slower is not None:
        gate.enforce(comparison, fail_if_slower)


def _rivals(flags: f.Flags, output: Output) -> tuple[Plan, list[Rival]]:
    """The baseline's plan, and every model under every combination of options."""
    models = flags["model"]
    setups = f.rivals_from(flags, output.console, engines_by_default=len(models) == 1)
    if len(models) == len(setups) == 1:
        remedy = "List more, as in -conv im2col,auto, or give another -model."
        raise InputError("There is only one rival.", remedy=remedy)
    plans = _plans(f.with_first_fusion(flags), setups[0].options, output)
    if len(models) == 1:
        return plans[models[0]], setups
    is_short = len({os.path.basename(model) for model in models}) == len(plans)
    labels, rivals = [], []
    for model in models:
        name = os.path.basename(model) if is_short else model
        labels += [f"{name} {setup.label}" if len(setups) > 1 else name for setup in setups]
        rivals += [replace(setup, plan=plans[model]) for setup in setups]
    pairs = zip(rivals, distinct(labels), strict=True)
    return plans[models[0]], [replace(rival, label=label) for rival, label in pairs]


def _plans(flags: f.Flags, device: DeviceOptions, output: Output) -> dict[str, Plan]:
    """A -shape goes to the models that have that input, and must suit at least one."""
    plans, refusals = {}, []
    for model in dict.fromkeys(flags["model"]):
        shapes = list(flags["shape"])
        while model not in plans:
            try:
                plans[model] = f.plan_from(
                    flags | {"model": model, "shape": shapes}, device, output
                )
            except InputError as error:
                problem = error.problems[0]
                if problem.kind is not Kind.NO_SUCH_INPUT or len(set(flags["model"])) == 1:
                    raise
                refusals.append((problem.field, error))
                shapes = [shape for shape in shapes if shape.rpartition("=")[0] != problem.field]
    for blob, refusal in refusals:
        if not any(blob in plan.options.shape for plan in plans.values()):
            raise refusal
    return plans
