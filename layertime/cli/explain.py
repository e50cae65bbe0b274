"""`layertime explain`"""

from __future__ import annotations

from typing import Any

import layertime
from layertime.cli import flags as f
from layertime.cli.output import Output
from layertime.functions.explain import ITERATIONS, TIME_LIMIT_S

EXAMPLES = (
    "-model caffenet -layer conv2",
    "-model caffenet",
    "-input 128,96,27,27 -kernel 5 -filters 256 -pad 2 -group 2",
)
FORMATS = (*f.OVERVIEW_FORMATS, "html")
OWN = [f.flag("layer", "NAME", "The layer to explain; without it, the whole net."), *f.LONE]


@f.command(
    "explain",
    EXAMPLES,
    OWN,
    f.NET,
    f.DEVICE,
    f.ENGINE,
    f.schedule_flags(ITERATIONS, TIME_LIMIT_S),
    f.output_flags(FORMATS),
    f.PLOT,
)
def explain(layer: str | None, **flags: Any) -> None:
    """Show why a layer, or a whole net, costs what it does."""
    output = Output(flags, FORMATS)
    keywords = f.keywords(flags, output.console)
    output.run(lambda: layertime.explain(layer=layer, **keywords))
