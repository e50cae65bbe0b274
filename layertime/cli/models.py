"""`layertime models`"""

from __future__ import annotations

from typing import Any

import click

from layertime.cli import flags as f
from layertime.cli.output import Output
from layertime.errors import InputError, did_you_mean
from layertime.graph.planner import make_plan
from layertime.options import DeviceOptions, NetOptions
from layertime.reports.pages.overviews import models_document
from layertime.runtime.inspection import inspect_plan
from layertime.spec.prototxt.reader import spec_from_text
from layertime.spec.source import bundled_files, bundled_nets
from layertime.units import listing

OWN = [click.argument("name", required=False), f.flag("model", "NAME", "The same as NAME.")]


@f.command(
    "models", ("", "caffenet -output mine.prototxt"), OWN, f.output_flags(f.OVERVIEW_FORMATS)
)
def models(name: str | None, model: str | None, **flags: Any) -> None:
    """List the bundled nets, or print one."""
    output = Output(flags, f.OVERVIEW_FORMATS, [str(file) for file in bundled_files().values()])
    if name and model:
        output.console.remark([f"warning: -model {model} is not used, because NAME is {name}."])
    name = name or model
    texts = bundled_nets()
    if name is None:
        options = NetOptions(share_arrays=True)
        plans = {name: make_plan(spec_from_text(text), options) for name, text in texts.items()}
        nets = {name: inspect_plan(plan, DeviceOptions()) for name, plan in plans.items()}
        figures = ("batch", "parameters", "forward_macs", "memory_bytes")
        rows = [
            {"name": name} | {key: getattr(net, key) for key in figures}
            for name, net in nets.items()
        ]
        output.overview(models_document(nets), {"models": rows}, rows)
    elif name not in texts:
        hint = did_you_mean(name, texts) or f"There are {listing(list(texts), most=20)}."
        raise InputError(f"No bundled net is named {name}.", remedy=hint)
    else:
        output.prototxt(texts[name])
