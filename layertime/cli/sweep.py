"""`layertime sweep`"""

from __future__ import annotations

from typing import Any

import layertime
from layertime.cli import flags as f
from layertime.cli.output import Output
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
    f.LONE,
    f.DEVICE,
    f.RIVALS,
    f.ENGINE,
    f.schedule_flags(),
    f.output_flags(RIVAL_FORMATS),
    f.PLOT,
)
def sweep(over: str | None, **flags: Any) -> None:
    """Time a net, or one convolution, over a range of one setting; find the crossover.

    -conv, -devices, -precision, -layout, -launch and -fuse take lists.
    """
    output = Output(flags, RIVAL_FORMATS)
    keywords = f.keywords(flags, output.console, takes_lists=True)
    output.run(lambda: layertime.sweep(over=over or None, **keywords))
