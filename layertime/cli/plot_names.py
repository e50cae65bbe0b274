"""Reads -plot NAME=FILE, and advises those who may have meant it."""

from __future__ import annotations

import difflib
import os
import shlex
from collections.abc import Sequence

import click

from layertime.errors import InputError
from layertime.reports import figure_names
from layertime.reports.figure_names import kind_of
from layertime.units import listing

LIKENESS = 0.75  # takes rofline for roofline, but not shape for shares


def name_and_path(written: str) -> tuple[str | None, str]:
    """A file's name may hold = too, so only a figure's name counts as one."""
    name, has_name, path = written.partition("=")
    if not has_name or kind_of(name) not in figure_names.EVERY_NAME:
        return None, written
    _refuse_if_never_drawn(name)
    return name, os.path.expanduser(path)  # not every shell expands ~ after =


def near_miss_warning(path: str) -> list[str]:
    """For the main figure's file, if its name starts almost as a request for another does."""
    prefix, has_prefix, rest = path.partition("=")
    kind, colon, run = prefix.partition(":")
    if not has_prefix or os.path.dirname(kind):
        return []
    _, names, of_runs = _figures_of_command()
    if not (near := difflib.get_close_matches(kind.lower(), [*names, *of_runs], 1, LIKENESS)):
        return []
    flag = _flag(near[0] + colon + run, rest)
    return [f"warning: {path} is taken as a file for the main figure. Did you mean {flag}?"]


def stem_note(path: str, names: Sequence[str]) -> list[str]:
    """For the main figure's file, if it is named after another of `names`, the result's figures."""
    stem = os.path.splitext(os.path.basename(path))[0].lower()
    main, *others = names
    meant = [name for name in others if kind_of(name) == stem]
    if not meant or kind_of(main) == stem:
        return []
    name = stem if stem in meant else meant[0]
    return [f"note: {path} gets the main figure, {main}. For {name}, give {_flag(name, path)}."]


def _flag(name: str, path: str) -> str:
    return f"-plot {shlex.quote(f'{name}={path}')}"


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
        f"-plot {name}=...: {command} draws no figure of that name.",
        remedy=f"Its figures are {choices}. If all of it is a file's name, put ./ before it.",
    )
