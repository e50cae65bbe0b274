"""`layertime explain`"""

from __future__ import annotations

from typing import Any

from layertime.cli import flags as f
from layertime.cli.lone_convolution import FLAGS, is_described, lone_plan
from layertime.cli.output import Output, fail_if_wrong
from layertime.measure.explain import (
    LONE_LAYER,
    explain_layer,
    explain_net,
    find_step,
)

EXAMPLES = (
    "-model caffenet -layer conv2",
    "-model caffenet",
    "-input 128,96,27,27 -kernel 5 -filters 256 -pad 2 -group 2",
)
FORMATS = (*f.OVERVIEW_FORMATS, "html")
OWN = [f.flag("layer", "NAME", "The layer to explain; without it, the whole net."), *FLAGS]


@f.command(
    "explain",
    EXAMPLES,
    OWN,
    f.NET,
    f.DEVICE,
    f.ENGINE,
    f.schedule_flags("auto", 5),
    f.output_flags(FORMATS),
    f.PLOT,
)
def explain(layer: str | None, **flags: Any) -> None:
    """Show why a layer, or a whole net, costs what it does."""
    output = Output(flags, FORMATS)
    console, schedule = output.console, f.schedule_from(flags)
    options = f.device_options(flags, console)
    if is_described(flags):
        plan, layer = lone_plan(flags, f.net_options(flags, console)), layer or LONE_LAYER
    else:
        plan = f.plan_from(flags, options, output)
    if layer is None:
        output.run(lambda: explain_net(plan, options, schedule, console.progress))
    else:
        step = find_step(plan, layer)
        runs = output.run(
            lambda: explain_layer(plan, step, options, schedule, console.progress)
        ).runs
        if len(runs) > 1:
            fail_if_wrong([run.layers[-1].engine for run in runs], runs)
