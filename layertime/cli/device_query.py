"""`layertime device_query`"""

from __future__ import annotations

from typing import Any

from layertime.cli import flags as f
from layertime.cli.output import Output
from layertime.reports.document import remarks_of
from layertime.reports.pages.overviews import device_document
from layertime.runtime.devices import open_device


@f.command(
    "device_query", ("", "-gpu 0 -precision tf32"), f.DEVICE, f.output_flags(f.OVERVIEW_FORMATS)
)
def device_query(**flags: Any) -> None:
    """Show the device, its libraries and its measured ceilings."""
    output = Output(flags, f.OVERVIEW_FORMATS)
    options = f.device_options(flags, output.console)
    device = open_device(options)
    problems = device.load_libraries()
    machine, ceilings = device.describe(), device.ceilings()
    document = device_document(machine, ceilings, options.precision)
    document.remarks = remarks_of(problems, [])
    content: dict[str, Any] = {"machine": machine, "ceilings": ceilings, "problems": problems}
    content["precisions"] = device.precisions()
    output.overview(document, content, [machine | ceilings])
