"""Where -output, -plot and -format send a report. Whatever could fail is checked before the run."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from layertime import extensions
from layertime.atomic import check_writable, descriptor_of, is_same_file, is_stream
from layertime.cli import plot_names
from layertime.errors import InputError
from layertime.overwriting import check_replaceable
from layertime.reports.rendering import require_report_extra
from layertime.streams import STDERR, STDOUT, Stream

STANDARD_STREAM = "-"
PROTOTXT = "prototxt"


@dataclass(frozen=True)
class Destination:
    path: str
    format: str  # of a report, or the kind of a figure
    stream: Stream | None = None  # if the path means stdout or stderr
    figure: str | None = None  # the name of a figure, if one was given

    @property
    def is_figure(self) -> bool:
        return self.format in extensions.FIGURE_KINDS

    @property
    def can_block(self) -> bool:
        """Whether writing may have to wait for a reader."""
        return self.stream is not None or is_stream(self.path)


def destinations_from(flags: dict[str, Any], formats: Sequence[str]) -> list[Destination]:
    """Reports first, then figures. Without -output, the report goes to a standard stream."""
    reports, figures = [], [_plot(written) for written in flags.get("plot", ())]
    for path in flags["output"]:
        if _names_a_figure(path) and "plot" in flags:
            figures.append(_plot(path))
        else:
            reports.append(path)
    wanted = [_report(path, flags["format"], formats) for path in reports or [STANDARD_STREAM]]
    wanted += figures
    destinations: list[Destination] = []
    for destination in wanted:
        if destination.path != STANDARD_STREAM:
            check_writable(destination.path)
        if not any(_repeats(destination, earlier) for earlier in destinations):
            destinations.append(destination)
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


def refuse_losing_files(destinations: Sequence[Destination]) -> None:
    for destination in destinations:
        if destination.path != STANDARD_STREAM:
            check_replaceable(destination.path, replaces_prototxt=destination.format == PROTOTXT)


def _names_a_figure(written: str) -> bool:
    return extensions.is_figure(written) or plot_names.is_file_and_name(written)


def _report(path: str, asked: str | None, formats: Sequence[str]) -> Destination:
    if asked == PROTOTXT and PROTOTXT in formats and extensions.misleads(path, PROTOTXT):
        raise InputError(
            f"-output {path}: this command writes a prototxt.", remedy="End its name in .prototxt."
        )
    if _names_a_figure(path):
        raise InputError(
            f"-output {path} names a figure, and this command draws none.",
            remedy="End its name in .txt, .md, .csv or .json.",
        )
    name = asked or extensions.format_for(path) or "table"
    if not asked and extensions.misleads(path, name):
        remedy = "End its name in .txt, .md, .csv or .json."
        if "html" in formats:
            remedy = "End its name in .txt, .md, .csv, .json or .html; for a figure, .png or .svg."
        extension = extensions.extension_of(path)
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


def _plot(written: str) -> Destination:
    return _figure(*plot_names.path_and_name(written))


def _figure(path: str, name: str | None = None) -> Destination:
    require_report_extra(f"The figure {path}")
    return Destination(path, extensions.extension_of(path), _stream_of(path), name)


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
