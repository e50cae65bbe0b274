"""`layertime models`"""

from __future__ import annotations

import contextlib
import filecmp
from typing import Any

import click

from layertime.cli import flags as f
from layertime.cli.destinations import PROTOTXT, STANDARD_STREAM
from layertime.cli.output import Output
from layertime.cli.unused_flags import refuse_if_typed
from layertime.errors import InputError, did_you_mean
from layertime.graph.planner import make_plan
from layertime.options import DeviceOptions, NetOptions
from layertime.overwriting import check_replaceable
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
    if name:
        refuse_if_typed("-model", f"NAME is {name}")
    if chosen := name or model:
        _print_one(chosen, flags)
    else:
        _list_all(flags)


def _list_all(flags: dict[str, Any]) -> None:
    output = Output(flags, f.OVERVIEW_FORMATS, _bundled_paths())
    options = NetOptions(share_arrays=True)
    texts = bundled_nets()
    plans = {name: make_plan(spec_from_text(text), options) for name, text in texts.items()}
    nets = {name: inspect_plan(plan, DeviceOptions()) for name, plan in plans.items()}
    figures = ("batch", "parameters", "forward_macs", "memory_bytes")
    rows = [
        {"name": name} | {key: getattr(net, key) for key in figures} for name, net in nets.items()
    ]
    output.overview(models_document(nets), {"models": rows}, rows)


def _print_one(name: str, flags: dict[str, Any]) -> None:
    refuse_if_typed("-format", "a net is printed as a prototxt")
    output = Output(flags | {"format": PROTOTXT}, [PROTOTXT], _bundled_paths())
    texts = bundled_nets()
    if name not in texts:
        hint = did_you_mean(name, texts) or f"There are {listing(list(texts), most=20)}."
        raise InputError(f"No bundled net is named {name}.", remedy=hint)
    for path in flags["output"]:
        # The copy is there to be edited, and running the command again must not undo that.
        if path != STANDARD_STREAM and not _is_a_copy(path, name):
            check_replaceable(path)
    output.prototxt(texts[name])


def _is_a_copy(path: str, name: str) -> bool:
    with contextlib.suppress(OSError):
        return filecmp.cmp(path, str(bundled_files()[name]), shallow=False)
    return False


def _bundled_paths() -> list[str]:
    return [str(file) for file in bundled_files().values()]
