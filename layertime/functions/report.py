"""`layertime.report` and `layertime.load_result`"""

from __future__ import annotations

from layertime import arguments
from layertime.functions.listeners import warned_if_wrong
from layertime.functions.request import Path
from layertime.results import files
from layertime.results.json_form import Record
from layertime.results.result import Result


def report(file: Path, *, batch: int | None = None, batch_axis: int | str | None = None) -> Record:
    """Open whatever a saved file holds: a run, a comparison, a sweep or an explanation.

    A log of `caffe time` that has several runs gives a comparison of them. `batch` and
    `batch_axis` are for a log that does not show its own.
    """
    every_run, _ = files.load_every_and_last(arguments.path("file", file), batch, batch_axis)
    return warned_if_wrong(every_run)


def load_result(path: Path) -> Result:
    """Open a result saved as JSON, or a log of `caffe time`."""
    return warned_if_wrong(files.load_result(path))
