"""Reads -plot FILE:NAME, and tells which figure a file is to get."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence

import click

from layertime import extensions
from layertime.errors import InputError, did_you_mean
from layertime.reports import figure_names
from layertime.reports.figure_names import kind_of
from layertime.units import listing

_FILE_AND_NAME = re.compile(r"(.*?\.(?:png|svg)):(.+)", re.IGNORECASE | re.DOTALL)


def path_and_name(written: str) -> tuple[str, str | None]:
    """Whatever ends as a figure's file does is a file, though it may hold a colon too."""
    if extensions.is_figure(written):
        return written, None
    if not (parts := _FILE_AND_NAME.fullmatch(written)):
        remedy = ""
        if kind_of(written) in figure_names.EVERY_NAME:
            remedy = f"For that figure, give a file too: {_flag(written, 'figure.png')}."
        cause = (
            f"-plot {written} must end in .png or .svg, or in that, a colon and a figure's name."
        )
        raise InputError(cause, remedy=remedy)
    _refuse_if_never_drawn(parts[2])
    return parts[1], parts[2]


def is_file_and_name(written: str) -> bool:
    parts = _FILE_AND_NAME.fullmatch(written)
    return parts is not None and kind_of(parts[2]) in figure_names.EVERY_NAME


def named_by_file(path: str, names: Sequence[str]) -> str | None:
    """The figure that a file such as roofline.png is named after, if the result has it."""
    stem = os.path.splitext(os.path.basename(path))[0].lower()
    stem = re.split("[=:]", stem)[0]  # as in roofline=out.png
    if stem in names:
        return stem
    return next((name for name in names if kind_of(name) == stem), None)


def _flag(name: str, path: str) -> str:
    return f"-plot {shlex.quote(f'{path}:{name}')}"


def _figures_of_command() -> tuple[str, Sequence[str], Sequence[str]]:
    """The running command, the names that it may draw, and those that it may draw for a run."""
    context = click.get_current_context()
    command = context.command.name or ""
    if command == "time":
        return command, figure_names.OF_A_RUN, ()
    if command == "sweep":
        return command, figure_names.OF_A_SWEEP, ()
    if command == "compare":
        return command, figure_names.OF_A_COMPARISON, figure_names.OF_A_RUN
    if command != "explain":  # a saved result may be of any kind
        return command, figure_names.EVERY_NAME, figure_names.OF_A_RUN
    if context.params["layer"] is None and not context.params["input"]:
        return "explain, for a whole net,", figure_names.OF_A_RUN, ()
    return "explain, for one layer,", figure_names.OF_A_LAYER, ()


def _refuse_if_never_drawn(name: str) -> None:
    command, names, of_runs = _figures_of_command()
    kind, has_run, run = name.partition(":")
    if name in names or (has_run and run and kind in of_runs):
        return
    choices = listing([*names, *(f"{each}:LABEL" for each in of_runs)], most=20)
    raise InputError(
        f"-plot: {command} draws no figure named {name}.",
        remedy=f"{did_you_mean(name, names)} Its figures are {choices}.".lstrip(),
    )
