"""`layertime sweep`"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from layertime.cli import flags as f
from layertime.cli.lone_convolution import FLAGS, is_described, lone_plan
from layertime.cli.output import Output, fail_if_wrong
from layertime.errors import InputError
from layertime.graph.plan import Plan
from layertime.graph.planner import make_plan
from layertime.measure.sweep import parse_axis, run_sweep, varying
from layertime.options import NetOptions
from layertime.reports.rendering import RIVAL_FORMATS

EXAMPLES = (
    "-model caffenet -over batch=1,8,32 -conv im2col,dft -iterations 5",
    "-model lenet -over width=0.5,1,4 -devices cpu,0",
    "-model resnet20 -over threads=1,2",
    "-model resnet50 -batch 1 -inference -over size=224,320",
    "-input 16,64,28,28 -filters 64 -over kernel=1,3,5,7 -plot stages.png",
)
OWN = [
    f.flag("over", "NAME=A,B,C", "What to vary: batch, width, size, threads, kernel or filters.")
]


@f.command(
    "sweep",
    EXAMPLES,
    OWN,
    f.NET,
    FLAGS,
    f.DEVICE,
    f.RIVALS,
    f.ENGINE,
    f.schedule_flags(),
    f.output_flags(RIVAL_FORMATS),
    f.PLOT,
)
def sweep(over: str | None, **flags: Any) -> None:
    """Time a net, or one convolution, over a range of one setting; find the crossover.

    -conv, -devices, -precision, -layout and -fuse take lists.
    """
    output = Output(flags, RIVAL_FORMATS)
    if not over:
        raise InputError("-over is missing.", remedy="Say what to vary, as in -over batch=1,8,32.")
    console, schedule, (name, values) = output.console, f.schedule_from(flags), parse_axis(over)
    rivals = f.rivals_from(flags, console, engines_by_default=False)
    options = f.net_options(f.with_first_fusion(flags), console)
    plan_at = _planner(flags, options, name, output)
    result = output.run(
        lambda: run_sweep(plan_at, rivals, name, values, schedule, console.progress)
    )
    if len(rivals) > 1:
        fail_if_wrong(result.run_labels(), result.runs)


def _planner(
    flags: f.Flags, options: NetOptions, over: str, output: Output
) -> Callable[[float], Plan]:
    if over in ("kernel", "filters"):
        other = "filters" if over == "kernel" else "kernel"
        if flags["model"] or not (flags["input"] and flags[other]):
            remedy = f"Give -input N,C,H,W and -{other}, and no -model."
            raise InputError(f"-over {over} is for a lone convolution.", remedy=remedy)
        return lambda value: lone_plan(flags | {over: str(value)}, options)
    if is_described(flags):
        return varying(partial(lone_plan, flags), options, over)
    return varying(partial(make_plan, f.spec_from(flags, options, output)), options, over)
