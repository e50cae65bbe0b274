"""`layertime.report`"""

from __future__ import annotations

from layertime import arguments
from layertime.functions.request import Path
from layertime.results.files import load_every_and_last
from layertime.results.json_form import Record


def report(file: Path, *, batch: int | None = None, batch_axis: int | str | None = None) -> Record:
    """Open whatever a saved file holds: a run, a comparison, a sweep or an explanation.

    A log of `caffe time` that has several runs gives a comparison of them. `batch` and
    `batch_axis` are for a log that does not show its own.
    """
    every_run, _ = load_every_and_last(arguments.path("file", file), batch, batch_axis)
    return every_run
