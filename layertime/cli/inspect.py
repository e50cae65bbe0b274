"""`layertime inspect`"""

from __future__ import annotations

from typing import Any

from layertime.cli import flags as f
from layertime.cli.output import Output
from layertime.reports.pages.overviews import inspection_document
from layertime.runtime.inspection import inspect_plan

EXAMPLES = ("-model caffenet", "-model train_val.prototxt -shape data=64,1,28,28 -format json")


@f.command("inspect", EXAMPLES, f.NET, f.DEVICE, f.ENGINE, f.output_flags(f.OVERVIEW_FORMATS))
def inspect(**flags: Any) -> None:
    """Show shapes, parameters, MACs, gradients and memory, without running."""
    output = Output(flags, f.OVERVIEW_FORMATS)
    options = f.device_options(flags, output.console)
    net = inspect_plan(f.plan_from(flags, options, output), options)
    layers = [vars(layer) for layer in net.layers]
    # In CSV a row's name lists its members.
    rows = [{key: row[key] for key in row if key != "members"} for row in layers]
    if net.fuse:
        rows = [row | {"fuse": True} for row in rows]
    output.overview(inspection_document(net), vars(net) | {"layers": layers}, rows)
