"""Where -output, -plot and -format send a report. Whatever could fail is checked before the run."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from layertime.api.request import Request
from layertime.errors import InputError, did_you_mean
from layertime.options.table import PROTOTXT, options_of
from layertime.reports import figure_names
from layertime.reports.figure_names import kind_of
from layertime.reports.kinds import require_report_extra
from layertime.saved.overwriting import check_replaceable
from layertime.support import files
from layertime.support.files import check_writable, descriptor_of, is_same_file, is_stream
from layertime.support.streams import STDERR, STDOUT, Stream
from layertime.support.units import listing

STANDARD_STREAM = "-"
_FILE_AND_NAME = re.compile(r"(.*?\.(?:png|svg)):(.+)", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class Destination:
    path: str
    format: str  # of a report, or the kind of a figure
    stream: Stream | None = None  # if the path means stdout or stderr
    figure: str | None = None  # the name of a figure, if one was given

    @property
    def is_figure(self) -> bool:
        return self.format in files.FIGURE_KINDS

    @property
    def can_block(self) -> bool:
        """Whether writing may have to wait for a reader."""
        return self.stream is not None or is_stream(self.path)


def destinations_from(
    request: Request, formats: Sequence[str], inputs: Iterable[str]
) -> list[Destination]:
    """Reports first, then figures. Without -output, the report goes to a standard stream."""
    draws = "plot" in options_of(request.command)
    figures = [path for path in request["output"] if draws and _names_a_figure(path)]
    reports = [path for path in request["output"] if path not in figures] or [STANDARD_STREAM]
    asked = PROTOTXT if PROTOTXT in formats else request["format"]
    wanted = [_report(path, asked, formats) for path in reports]
    wanted += [_figure(written, request) for written in (*request["plot"], *figures)]
    destinations: list[Destination] = []
    for destination in wanted:
        if destination.path != STANDARD_STREAM:
            check_writable(destination.path)
        if not any(_repeats(destination, earlier) for earlier in destinations):
            destinations.append(destination)
    refuse_overwriting(destinations, inputs)
    for destination in destinations:
        if destination.path != STANDARD_STREAM:
            check_replaceable(destination.path, replaces_prototxt=destination.format == PROTOTXT)
    streams = [destination.stream for destination in destinations if destination.stream]
    if len(streams) == len(destinations):  # with no file to write, a run would be in vain
        streams[0].check_open()
    return destinations


def refuse_overwriting(destinations: Sequence[Destination], inputs: Iterable[str]) -> None:
    """Of the command's own inputs, not even a report or a prototxt may be replaced."""
    for source in filter(os.path.isfile, inputs):
        for path in (destination.path for destination in destinations):
            if path != STANDARD_STREAM and is_same_file(path, source):
                alias = "" if path == source else f", {source}"
                raise InputError(
                    f"{path} is already in use as an input of this command{alias}.",
                    remedy="Write to another file.",
                )


def _report(path: str, asked: str | None, formats: Sequence[str]) -> Destination:
    if PROTOTXT in formats and files.misleads(path, PROTOTXT):
        raise InputError(
            f"-output {path}: this command writes a prototxt.", remedy="End its name in .prototxt."
        )
    if _names_a_figure(path):
        raise InputError(
            f"-output {path} names a figure, and this command draws none.",
            remedy="End its name in .txt, .md, .csv or .json.",
        )
    name = asked or files.format_for(path) or "table"
    if not asked and files.misleads(path, name):
        remedy = "End its name in .txt, .md, .csv or .json."
        if "html" in formats:
            remedy = "End its name in .txt, .md, .csv, .json or .html; for a figure, .png or .svg."
        extension = files.extension_of(path)
        raise InputError(f"-output {path}: layertime writes no .{extension} files.", remedy=remedy)
    if name not in formats:
        raise InputError(
            f"This command has no {name} format.", remedy=f"Give -format {', '.join(formats)}."
        )
    if name == "html":
        require_report_extra("-format html")
    if path == STANDARD_STREAM:
        return Destination(path, name, STDERR if name == "caffe" else STDOUT)
    return Destination(path, name, _stream_of(path))


def _figure(written: str, request: Request) -> Destination:
    """Whatever ends as a figure's file does is a file, though it may hold a colon too."""
    if files.is_figure(written):
        path, name = written, None
    elif parts := _FILE_AND_NAME.fullmatch(written):
        path, name = parts.groups()
        _refuse_if_never_drawn(parts[2], request)
    else:
        remedy = ""
        if kind_of(written) in figure_names.EVERY_NAME:
            example = shlex.quote(f"figure.png:{written}")
            remedy = f"For that figure, give a file too: -plot {example}."
        cause = (
            f"-plot {written} must end in .png or .svg, or in that, a colon and a figure's name."
        )
        raise InputError(cause, remedy=remedy)
    require_report_extra(f"The figure {path}")
    return Destination(path, files.extension_of(path), _stream_of(path), name)


def _names_a_figure(written: str) -> bool:
    parts = _FILE_AND_NAME.fullmatch(written)
    return files.is_figure(written) or bool(parts and kind_of(parts[2]) in figure_names.EVERY_NAME)


def _refuse_if_never_drawn(name: str, request: Request) -> None:
    command, names, of_runs = _figures_of(request)
    kind, has_run, run = name.partition(":")
    if name in names or (has_run and run and kind in of_runs):
        return
    choices = listing([*names, *(f"{each}:LABEL" for each in of_runs)], most=20)
    raise InputError(
        f"-plot: {command} draws no figure named {name}.",
        remedy=f"{did_you_mean(name, names)} Its figures are {choices}.".lstrip(),
    )


def _figures_of(request: Request) -> tuple[str, Sequence[str], Sequence[str]]:
    """The command, the names that it may draw, and those that it may draw for a run."""
    command = request.command
    if command == "time":
        return command, figure_names.OF_A_RUN, ()
    if command == "sweep":
        return command, figure_names.OF_A_SWEEP, ()
    if command == "compare":
        return command, figure_names.OF_A_COMPARISON, figure_names.OF_A_RUN
    if request["by"] is not None:
        return "report -by", figure_names.OF_A_GRID, ()
    if command != "explain":  # a saved result may be of any kind
        return command, figure_names.EVERY_NAME, figure_names.OF_A_RUN
    if request["layer"] is None and not request["input"]:
        return "explain, for a whole net,", figure_names.OF_A_RUN, ()
    return "explain, for one layer,", figure_names.OF_A_LAYER, ()


def named_by_file(path: str, names: Sequence[str]) -> str | None:
    """The figure that a file such as roofline.png is named after, if the result has it."""
    stem = os.path.splitext(os.path.basename(path))[0].lower()
    stem = re.split("[=:]", stem)[0]  # as in roofline=out.png
    if stem in names:
        return stem
    return next((name for name in names if kind_of(name) == stem), None)


def _stream_of(path: str) -> Stream | None:
    descriptor = descriptor_of(path)
    return next((stream for stream in (STDOUT, STDERR) if stream.descriptor == descriptor), None)


def _repeats(destination: Destination, earlier: Destination) -> bool:
    """Two contents for one file are refused, because the second would replace the first."""
    same_content = (destination.format, destination.figure) == (earlier.format, earlier.figure)
    if destination.can_block or earlier.can_block:
        return same_content and destination.path == earlier.path
    if not is_same_file(destination.path, earlier.path):
        return False
    if not same_content:
        raise InputError(
            f"{destination.path} is already in use as an output of this command, {earlier.path}.",
            remedy="Write to another file.",
        )
    # Each name of a hard-linked file is replaced on its own.
    return os.path.realpath(destination.path) == os.path.realpath(earlier.path)
