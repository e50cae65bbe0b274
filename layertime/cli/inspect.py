"""`layertime inspect`"""

from __future__ import annotations

from typing import Any

import layertime
from layertime.cli import flags as f
from layertime.cli.output import Output
from layertime.reports.formats.csv_table import rows_of
from layertime.reports.pages.overviews import inspection_document

EXAMPLES = ("-model caffenet", "-model train_val.prototxt -shape data=64,1,28,28 -format json")


@f.command("inspect", EXAMPLES, f.NET, f.DEVICE, f.ENGINE, f.output_flags(f.OVERVIEW_FORMATS))
def inspect(**flags: Any) -> None:
    """Show shapes, parameters, MACs, gradients and memory, without running."""
    output = Output(flags, f.OVERVIEW_FORMATS)
    with output.listening():
        net = layertime.inspect(**f.keywords(flags, output.console))
    layers = [vars(layer) for layer in net.layers]
    output.overview(inspection_document(net), vars(net) | {"layers": layers}, rows_of(net))
