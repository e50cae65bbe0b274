"""Chooses the renderer for a kind of record and a format."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from html import escape
from typing import TYPE_CHECKING, Any

from layertime.errors import InputError, RunError, did_you_mean
from layertime.options.engines import is_plugin
from layertime.reports import figure_names
from layertime.reports.document import Document, ms_text, printable
from layertime.reports.formats import caffe_log, csv_table, markdown, terminal, trace
from layertime.reports.pages.comparison import comparison_document
from layertime.reports.pages.comparison_tables import speedup_cells
from layertime.reports.pages.header import partial_mark, wrong_lines, wrong_mark
from layertime.reports.pages.layer_explanation import layer_document, layer_tiles
from layertime.reports.pages.net_explanation import net_document
from layertime.reports.pages.overviews import inspection_document
from layertime.reports.pages.sweep import sweep_document
from layertime.reports.pages.timing import timing_document
from layertime.reports.view import EVERY_ROW, View
from layertime.results.comparison import Comparison
from layertime.results.explanation import Explanation, Inspection, NetExplanation
from layertime.results.result import Result
from layertime.results.sweep import Sweep, throughput
from layertime.results.verdicts import why_no_verdict
from layertime.saved.json_form import Record, to_json, to_text
from layertime.support import arguments
from layertime.support.units import listing, number_text

if TYPE_CHECKING:
    from layertime.reports.figures.base import Plot
if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = ("table", "markdown", "csv", "json", "caffe", "html", "trace")
RIVAL_FORMATS = tuple(name for name in FORMATS if name != "caffe")  # a log holds one run
MOST_TILES = 5
AnyResult = Record | Inspection


def require_report_extra(wanted_for: str) -> None:
    if missing := [name for name in ("matplotlib", "jinja2") if not importlib.util.find_spec(name)]:
        raise RunError(
            f"{wanted_for} needs {' and '.join(missing)}.",
            remedy='Install the report extra: pip install ".[report]" in layertime\'s checkout, '
            "or pip install matplotlib jinja2.",
        )


def document_of(record: AnyResult, view: View = EVERY_ROW) -> Document:
    if isinstance(record, Inspection):
        return inspection_document(record)
    if isinstance(record, Comparison):
        return comparison_document(record, view)
    if isinstance(record, Sweep):
        return sweep_document(record)
    if isinstance(record, Explanation):
        return layer_document(record)
    if isinstance(record, NetExplanation):
        return net_document(record.runs[0])
    return timing_document(record, view)


def render(record: Record, name: str, encoding: str = "utf-8", view: View = EVERY_ROW) -> str:
    """Only tables adapt to `encoding`; the other formats are UTF-8."""
    if name == "json":
        return to_text(to_json(record))
    if name == "csv":
        return csv_table.render(csv_table.rows_of(record))
    if name == "trace":
        labels, runs = _labelled_runs(record)
        why = (
            record.why_no_verdict
            if isinstance(record, Sweep)
            else partial(why_no_verdict, race=runs)
        )
        return trace.render(labels, runs, list(map(why, runs)))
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
    return html.render(document, _tiles(record), plots_of(record), in_notebook)


def render_document(document: Document, name: str, encoding: str = "utf-8") -> str:
    return markdown.render(document) if name == "markdown" else terminal.render(document, encoding)


def plots_of(record: AnyResult) -> list[Plot]:
    """The main figure comes first."""
    from layertime.reports.figures.comparison import comparison_plots
    from layertime.reports.figures.explanation import explanation_plots
    from layertime.reports.figures.sweep import sweep_plots
    from layertime.reports.figures.timing import inspection_plots, timing_plots

    if isinstance(record, Inspection):
        return inspection_plots(record)
    if isinstance(record, Comparison):
        return comparison_plots(record)
    if isinstance(record, Sweep):
        return sweep_plots(record)
    if isinstance(record, Explanation):
        return explanation_plots(record)
    return timing_plots(record if isinstance(record, Result) else record.runs[0])


def named_plots(record: AnyResult) -> dict[str, Plot]:
    """Every figure that can be asked for: a page's, and those of a comparison's runs."""
    from layertime.reports.figures.comparison import run_plots

    plots = plots_of(record)
    if isinstance(record, Comparison):
        for label, run in zip(record.labels, record.runs, strict=True):
            plots += run_plots(label, run)
    return {plot.name: plot for plot in plots}


def plot_named(record: AnyResult, name: str | None = None) -> Plot:
    """Without a name, the main figure."""
    plots = named_plots(record)
    if not plots:
        lack = (
            "No layer has MACs or parameters"
            if isinstance(record, Inspection)
            else "Nothing was measured"
        )
        raise RunError(f"{lack}, so there is no figure.")
    if name is None:
        return next(iter(plots.values()))
    if isinstance(record, Comparison) and ":" in name:
        name = f"{figure_names.kind_of(name)}:{figure_names.label_of(name, record.labels)}"
    if name not in plots:
        is_misspelt = figure_names.kind_of(name) not in figure_names.EVERY_NAME
        why = did_you_mean(name, plots) if is_misspelt else figure_names.why_missing(record, name)
        remedy = f"{why} Its figures are {listing(list(plots), most=20)}."
        raise InputError(f"This result has no figure named {name}.", remedy=remedy.lstrip())
    return plots[name]


def _labelled_runs(record: Record) -> tuple[list[str], list[Result]]:
    if isinstance(record, Comparison):
        return record.labels, record.runs
    if isinstance(record, Sweep):
        return [
            f"{p.label}, {record.over} {p.value:.10g}" for p, _ in record.measured()
        ], record.runs
    runs = [record] if isinstance(record, Result) else record.runs
    return [f"{run.net.name}, {run.settings.conv}" for run in runs], runs


def _speed_tile(label: str, run: Result) -> tuple[str, str]:
    name = label + partial_mark(run)
    if rate := throughput(run):
        return number_text(rate), f"{'' if run.images_per_s else 'forward '}images/s: {name}"
    return ms_text(run.mean_ms), f"ms an iteration: {name}"


def _tiles(record: AnyResult) -> list[tuple[str, str]]:
    """The headline figures of a page."""
    if isinstance(record, Result):
        rates = {
            "images/s forward + backward": record.images_per_s,
            "images/s forward": record.forward_images_per_s,
        }
        tiles = [(number_text(rate), meaning) for meaning, rate in rates.items() if rate]
        tiles.append((ms_text(record.mean_ms), "ms an iteration"))
        return [
            (value, meaning + partial_mark(record) + wrong_mark(record)) for value, meaning in tiles
        ]
    if isinstance(record, Explanation):
        return layer_tiles(record)
    if isinstance(record, NetExplanation):
        return _tiles(record.runs[0])
    if isinstance(record, Inspection):
        return []
    pairs = list(zip(*_labelled_runs(record), strict=True))
    pairs = [(label, run) for label, run in pairs if not record.why_no_verdict(run)]
    if isinstance(record, Sweep) and pairs:
        _, best = record.best()
        pairs = [(label, run) for label, run in pairs if run is best]
    tiles = [_speed_tile(label, run) for label, run in pairs]
    for pair in record.comparisons if isinstance(record, Comparison) else ():
        if pair.total.speedup:
            value, _, verdict = speedup_cells(pair.total)
            tiles.append((value, f"{pair.rival}: {verdict}"))
    return tiles[:MOST_TILES]


def title(result: AnyResult) -> str:
    return printable(document_of(result).title)


def table(result: AnyResult) -> str:
    """In characters that `print` can write."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    page = document_of(result, View(result.top))
    return terminal.render_with_remarks(page, encoding).rstrip("\n")


def records(result: AnyResult) -> list[dict[str, Any]]:
    return csv_table.rectangle(csv_table.rows_of(result))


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
    return html_of(result, View(result.top), in_notebook=True)


def wrong_results_in(outcome: object) -> str:
    """The causes and a remedy. Empty if all is well, or if it holds no runs."""
    labels, runs = _checked_runs(outcome)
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


def _checked_runs(outcome: object) -> tuple[Sequence[str], Sequence[Result]]:
    match outcome:
        case Result():
            return [outcome.label or outcome.settings.conv], [outcome]
        case Comparison():
            return outcome.labels, outcome.runs
        case Sweep():
            return outcome.run_labels(), outcome.runs
        case Explanation():
            return [run.layers[-1].engine for run in outcome.runs], outcome.runs
        case NetExplanation():
            return _checked_runs(outcome.runs[0])
    return [], []
