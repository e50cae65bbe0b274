"""`layertime report`"""

from __future__ import annotations

from typing import Any

import click

from layertime.cli import flags as f
from layertime.cli.output import Output
from layertime.reports.rendering import FORMATS
from layertime.results.files import load_comparison, load_every_and_last

EXAMPLES = (
    "run.json -output run.html",
    "old.json new.json -format markdown",
    "run.json -plot slide.png",
)
OWN = [
    click.argument("files", nargs=-1, required=True),
    f.flag("batch", "N", "The batch size of a Caffe log that does not show it.", type=int),
    f.BATCH_AXIS,
]


@f.command("report", EXAMPLES, OWN, f.output_flags(FORMATS), f.TOP, f.PLOT)
def report(files: tuple[str, ...], batch: int | None, batch_axis: str | None, **flags: Any) -> None:
    """Render saved results or `caffe time` logs; several are compared."""
    output = Output(flags, FORMATS, files)
    if len(files) > 1:
        output.record(load_comparison(files, batch, every_run=True, batch_axis=batch_axis))
        return
    # The caffe format describes a single run: of a log's several, the last.
    [file] = files
    every_run, last_run = load_every_and_last(file, batch, batch_axis)
    output.record(last_run if output.formats() == {"caffe"} else every_run, for_caffe=last_run)
