"""Each command's call to `api/`, under the name that it has in `help.py`."""

from __future__ import annotations

import contextlib
import filecmp
from dataclasses import replace

from layertime.api import commands, overviews
from layertime.cli.destinations import STANDARD_STREAM
from layertime.cli.output import Output
from layertime.cli.parsing import Line
from layertime.errors import InputError
from layertime.options.table import PROTOTXT
from layertime.readers.files import bundled_files
from layertime.saved.overwriting import check_replaceable


def time(line: Line) -> None:
    Output(line).run(commands.time)


def inspect(line: Line) -> None:
    Output(line).run(commands.inspect)


def compare(line: Line) -> None:
    comparison = Output(line).run(commands.compare)
    if gate := commands.gate_of(line.request):
        gate.enforce(comparison)


def sweep(line: Line) -> None:
    Output(line).run(commands.sweep)


def explain(line: Line) -> None:
    Output(line).run(commands.explain)


def report(line: Line) -> None:
    output = Output(line)
    output.send(*commands.report(line.request))


def convert(line: Line) -> None:
    Output(line).run(overviews.convert)


def check(line: Line) -> None:
    Output(line).run(overviews.check)


def device_query(line: Line) -> None:
    Output(line).run(overviews.device_query)


def models(line: Line) -> None:
    request, bundled = line.request, {name: str(file) for name, file in bundled_files().items()}
    for name in filter(None, request.saved):
        _refuse_if_given(line, "model", f"NAME is {name}")
        request = request.having(model=name)
    if request["model"]:
        _refuse_if_given(line, "format", "a net is printed as a prototxt")
    formats = [PROTOTXT] if request["model"] else line.formats
    output = Output(replace(line, request=request, formats=formats, inputs=[*bundled.values()]))
    found = overviews.models(request, output)
    for path in request["output"] if request["model"] else ():
        # The copy is there to be edited, and running the command again must not undo that.
        if path != STANDARD_STREAM and not _is_a_copy(path, bundled[request["model"]]):
            check_replaceable(path)
    output.send(found)


def _refuse_if_given(line: Line, name: str, because: str) -> None:
    if name in line.request.given:
        raise InputError(f"-{name} has no effect, because {because}.", remedy="Leave it out.")


def _is_a_copy(path: str, original: str) -> bool:
    with contextlib.suppress(OSError):
        return filecmp.cmp(path, original, shallow=False)
    return False
