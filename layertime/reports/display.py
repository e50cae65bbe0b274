"""Results as Python and notebooks show them. `results/shown.py` has the methods that lead here."""

from __future__ import annotations

import sys
from html import escape
from typing import TYPE_CHECKING, Any

from layertime import arguments
from layertime.errors import RunError
from layertime.reports import rendering
from layertime.reports.document import printable
from layertime.reports.formats import csv_table, terminal
from layertime.reports.rendering import AnyResult

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def title(result: AnyResult) -> str:
    return printable(rendering.document_of(result).title)


def table(result: AnyResult) -> str:
    """In characters that `print` can write."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return terminal.render_with_remarks(rendering.document_of(result), encoding).rstrip("\n")


def records(result: AnyResult) -> list[dict[str, Any]]:
    return csv_table.rectangle(csv_table.rows_of(result))


def figure(result: AnyResult, name: str | None) -> Figure:
    if name is not None and not isinstance(name, str):
        raise arguments.wrong_type("name", 'the name of a figure, such as "roofline"', name)
    rendering.require_report_extra("A figure")
    return rendering.plot_named(result, name).figure(rendering.document_of(result).title)


def html(result: AnyResult) -> str:
    try:
        rendering.require_report_extra("A report with figures")
    except RunError as missing:
        text = escape(f"{table(result)}\n\n{missing}")
        return f"<pre>{text}</pre>"
    return rendering.html_of(result, in_notebook=True)
