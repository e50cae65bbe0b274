"""The table of the kinds of result, and the reports that are made from it."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from html import escape
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from layertime.errors import InputError, RunError, did_you_mean
from layertime.options.engines import is_plugin
from layertime.reports import figure_names
from layertime.reports.document import Document, Tile, printable
from layertime.reports.formats import caffe_log, csv_table, markdown, terminal, trace
from layertime.reports.pages.comparison import comparison_document, comparison_tiles
from layertime.reports.pages.grid import grid_document
from layertime.reports.pages.layer_explanation import layer_document, layer_tiles
from layertime.reports.pages.net_explanation import net_document
from layertime.reports.pages.overviews import inspection_document
from layertime.reports.pages.sweep import sweep_document, sweep_tiles
from layertime.reports.pages.timing import timing_document, timing_tiles
from layertime.reports.pages.verdicts import wrong_lines
from layertime.reports.view import EVERY_ROW, ROWS_ON_A_SCREEN, View
from layertime.results.comparison import Comparison
from layertime.results.explanation import Explanation, Inspection, NetExplanation
from layertime.results.grid import GRID_FORMAT, Grid
from layertime.results.result import Result
from layertime.results.sweep import Sweep
from layertime.results.verdicts import why_no_verdict
from layertime.saved.json_form import VERSION, Record, to_json, to_text
from layertime.support import arguments
from layertime.support.streams import STDOUT
from layertime.support.units import listing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from layertime.reports.figures.base import Plot

AnyResult = Record | Inspection | Grid
Runs = tuple[Sequence[str], Sequence[Result]]  # with their labels
R = TypeVar("R")
SLOWEST_EXPLAINED = 5


@dataclass(frozen=True, kw_only=True)
class ResultKind(Generic[R]):
    page: Callable[[R, View], Document]
    rows: Callable[[R], Iterable[csv_table.Row]]
    tiles: Callable[[R], list[Tile]]
    figures: Callable[[R], list[Plot]]  # the main one first
    why_no_figure: Callable[[R, str], str]
    runs: Callable[[R], Runs]  # as a message names them
    tracks: Callable[[R], Runs]  # as a trace names them
    content: Callable[[Any], dict[str, Any]] = to_json
    is_sweep: bool = False  # for the rule of verdicts
    nothing_to_draw: str = "Nothing was measured"
    names_runs: bool = False  # a run's figures can be asked for, as in roofline:LABEL


def _figures(function: str) -> Callable[[Any], list[Plot]]:
    """By name, since only a figure needs matplotlib."""
    return lambda record: resolve_name(f"layertime.reports.figures.{function}")(record)


def _by_engine(runs: Sequence[Result]) -> Runs:
    return [f"{run.net.name}, {run.settings.conv}" for run in runs], runs


def _grid_content(grid: Grid) -> dict[str, Any]:
    panels = [
        {"measure": panel.measure, "work": panel.work}
        | {
            "cells": [
                {"row": row, "column": column, "run": entry.name, "value": panel.value(entry)}
                for (row, column), entry in panel.cells.items()
            ]
        }
        for panel in grid.panels
    ]
    head = {"format": GRID_FORMAT, "version": VERSION, "by": grid.by}
    return head | {"grids": panels, "runs": rows_of(grid), "notes": grid.notes}


_RUN = ResultKind[Result](
    page=timing_document,
    rows=lambda run: csv_table.layer_rows([run]),
    tiles=timing_tiles,
    figures=_figures("timing:timing_plots"),
    why_no_figure=figure_names.why_not_in_run,
    runs=lambda run: ([run.label or run.settings.conv], [run]),
    tracks=lambda run: _by_engine([run]),
)
KINDS: dict[type, ResultKind[Any]] = {
    Result: _RUN,
    Comparison: ResultKind[Comparison](
        page=comparison_document,
        rows=csv_table.comparison_rows,
        tiles=comparison_tiles,
        figures=_figures("comparison:comparison_plots"),
        why_no_figure=figure_names.why_not_in_comparison,
        runs=lambda comparison: (comparison.labels, comparison.runs),
        tracks=lambda comparison: (comparison.labels, comparison.runs),
        names_runs=True,
    ),
    Sweep: ResultKind[Sweep](
        page=lambda sweep, _: sweep_document(sweep),
        rows=csv_table.sweep_rows,
        tiles=sweep_tiles,
        figures=_figures("sweep:sweep_plots"),
        why_no_figure=figure_names.why_not_in_sweep,
        runs=lambda sweep: (sweep.run_labels(), sweep.runs),
        tracks=lambda sweep: (sweep.rival_labels(), sweep.runs),
        is_sweep=True,
    ),
    Explanation: ResultKind[Explanation](
        page=layer_document,
        rows=lambda facts: csv_table.layer_rows(facts.runs),
        tiles=layer_tiles,
        figures=_figures("explanation:explanation_plots"),
        why_no_figure=figure_names.why_not_in_layer,
        runs=lambda facts: (facts.labels, facts.runs),
        tracks=lambda facts: _by_engine(facts.runs),
    ),
    NetExplanation: ResultKind[NetExplanation](
        page=lambda net, view: net_document(net.runs[0], view),
        rows=lambda net: csv_table.layer_rows(net.runs),
        tiles=lambda net: _RUN.tiles(net.runs[0]),
        figures=lambda net: _RUN.figures(net.runs[0]),
        why_no_figure=lambda net, name: _RUN.why_no_figure(net.runs[0], name),
        runs=lambda net: _RUN.runs(net.runs[0]),
        tracks=lambda net: _by_engine(net.runs),
    ),
    Grid: ResultKind[Grid](
        page=grid_document,
        rows=csv_table.grid_rows,
        tiles=lambda _: [],
        figures=_figures("grid:grid_plots"),
        why_no_figure=lambda _, name: "A grid never has it.",
        runs=lambda grid: (grid.labels, grid.runs),
        tracks=lambda grid: (grid.labels, grid.runs),
        content=_grid_content,
    ),
    Inspection: ResultKind[Inspection](
        page=inspection_document,
        rows=csv_table.inspection_rows,
        tiles=lambda _: [],
        figures=_figures("timing:inspection_plots"),
        why_no_figure=lambda _, name: "An inspection never has it.",
        runs=lambda _: ([], []),
        tracks=lambda _: ([], []),
        content=asdict,
        nothing_to_draw="No layer has MACs or parameters",
    ),
}


def result_kind(record: AnyResult) -> ResultKind[Any]:
    return next(KINDS[base] for base in type(record).__mro__ if base in KINDS)


def view_of(record: AnyResult, name: str, on_a_screen: bool = False) -> View:
    """For the format of that name. Pipes and files get every row, since programs may read them."""
    view = View(record.top or None, details=record.details or name == "html")
    # The reader of a pull request's comment has to scroll too.
    is_a_comment = name == "markdown" and isinstance(record, Comparison) and len(record.runs) > 2
    if record.top is not None or view.details:
        return view
    if isinstance(record, NetExplanation):
        return replace(view, top=SLOWEST_EXPLAINED)
    if on_a_screen or is_a_comment:
        return replace(view, top=ROWS_ON_A_SCREEN, sums_alike=True)
    return view


def document_of(record: AnyResult, view: View = EVERY_ROW) -> Document:
    return result_kind(record).page(record, replace(view, depth=record.depth))


def rows_of(record: AnyResult) -> list[csv_table.Row]:
    return list(result_kind(record).rows(record))


def plots_of(record: AnyResult) -> list[Plot]:
    return result_kind(record).figures(record)


def render(record: AnyResult, name: str, encoding: str = "utf-8", view: View = EVERY_ROW) -> str:
    """Only tables adapt to `encoding`; the other formats are UTF-8."""
    if name == "json":
        return to_text(result_kind(record).content(record))
    if name == "csv":
        return csv_table.render(rows_of(record))
    if name == "trace":
        kind = result_kind(record)
        labels, runs = kind.tracks(record)
        return trace.render(labels, runs, [why_no_verdict(x, runs, kind.is_sweep) for x in runs])
    if name == "caffe":
        if not isinstance(record, Result):
            raise InputError(
                "-format caffe describes a single run.", remedy="Choose another format."
            )
        return caffe_log.render(record, datetime.now(), os.getpid())
    if name == "html":
        return html_of(record, view)
    return render_document(document_of(record, view), name, encoding)


def html_of(record: AnyResult, view: View = EVERY_ROW, in_notebook: bool = False) -> str:
    from layertime.reports.formats import html

    document = document_of(record, view)
    return html.render(document, result_kind(record).tiles(record), plots_of(record), in_notebook)


def render_document(document: Document, name: str, encoding: str = "utf-8") -> str:
    return markdown.render(document) if name == "markdown" else terminal.render(document, encoding)


def named_plots(record: AnyResult) -> dict[str, Plot]:
    """Every figure that can be asked for: a page's, and those of a comparison's runs."""
    from layertime.reports.figures.comparison import run_plots

    kind, plots = result_kind(record), plots_of(record)
    if kind.names_runs:
        for label, run in zip(*kind.runs(record), strict=True):
            plots += run_plots(label, run, record.depth)
    return {plot.name: plot for plot in plots}


def plot_named(record: AnyResult, name: str | None = None) -> Plot:
    """Without a name, the main figure."""
    kind, plots = result_kind(record), named_plots(record)
    if not plots:
        raise RunError(f"{kind.nothing_to_draw}, so there is no figure.")
    if name is None:
        return next(iter(plots.values()))
    figure_name = figure_names.kind_of(name)
    if kind.names_runs and ":" in name:
        labels, _ = kind.runs(record)
        name = f"{figure_name}:{figure_names.label_of(name, labels)}"
    if name in plots:
        return plots[name]
    if figure_name not in figure_names.EVERY_NAME:
        why = did_you_mean(name, plots)
    elif ":" in name and not kind.names_runs:
        why = "Only a comparison's figures are named after a run."
    else:
        why = kind.why_no_figure(record, name)
    remedy = f"{why} Its figures are {listing(list(plots), most=20)}."
    raise InputError(f"This result has no figure named {name}.", remedy=remedy.lstrip())


def require_report_extra(wanted_for: str) -> None:
    if missing := [name for name in ("matplotlib", "jinja2") if not importlib.util.find_spec(name)]:
        raise RunError(
            f"{wanted_for} needs {' and '.join(missing)}.",
            remedy='Install the report extra: pip install ".[report]" in layertime\'s checkout, '
            "or pip install matplotlib jinja2.",
        )


def wrong_results_in(outcome: object) -> str:
    """The causes and a remedy. Empty if all is well, or if it holds no runs."""
    if not isinstance(outcome, AnyResult):
        return ""
    labels, runs = result_kind(outcome).runs(outcome)
    lines = wrong_lines(labels, runs)
    if dropped := sorted({engine for run in runs for engine in run.dropped_engines}):
        lines.append(
            f"-conv auto caught {listing(dropped)} computing wrong results, and timed another "
            "engine instead."
        )
    if not lines:
        return ""
    causes = "\n".join(map(printable, lines))
    if any(is_plugin(wrong.engine) for run in runs for wrong in run.wrong_layers):
        return f"{causes} Correct the engine; `layertime check` with the same -plugin tests it."
    return f"{causes} Run `layertime check` on the same device."


# What `Displayable` calls.


def title(result: AnyResult) -> str:
    return printable(document_of(result).title)


def table(result: AnyResult) -> str:
    """In characters that `print` can write."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    page = document_of(result, view_of(result, "table", STDOUT.is_terminal))
    return terminal.render_with_remarks(page, encoding).rstrip("\n")


def records(result: AnyResult) -> list[dict[str, Any]]:
    return csv_table.rectangle(rows_of(result))


def figure(result: AnyResult, name: str | None) -> Figure:
    if name is not None and not isinstance(name, str):
        raise arguments.wrong_type("name", 'the name of a figure, such as "roofline"', name)
    require_report_extra("A figure")
    return plot_named(result, name).figure(document_of(result).title)


def html(result: AnyResult) -> str:
    try:
        require_report_extra("A report with figures")
    except RunError as missing:
        text = escape(f"{table(result)}\n\n{missing}")
        return f"<pre>{text}</pre>"
    return html_of(result, view_of(result, "html"), in_notebook=True)
