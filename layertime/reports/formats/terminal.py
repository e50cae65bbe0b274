"""Documents as plain text, within a terminal's width and encoding."""

from __future__ import annotations

import textwrap
from functools import cache

from tabulate import tabulate

from layertime.reports.document import Document, Table, printable
from layertime.reports.formats.column_fitting import fit_columns, fit_every_column, wcswidth
from layertime.reports.shortening import shortened
from layertime.units import listing

WIDTH = 120  # for files and pipes, and the most that sentences take
_LOOKALIKES = {"×": "x", "–": "-", "…": "~", "±": "+/-", "→": "->", "·": "*", "µ": "u", "█": "#"}
_LOOKALIKES |= dict.fromkeys("▏▎▍", "") | dict.fromkeys("▌▋▊▉", "#")


def for_terminal(text: str, encoding: str) -> str:
    """One line, in characters that the terminal has. Others become look-alikes or escapes."""
    text = printable(text)
    return text if text.isascii() else "".join(_encodable(c, encoding) for c in text)


@cache
def _encodable(character: str, encoding: str) -> str:
    try:
        character.encode(encoding)
    except UnicodeEncodeError:
        return _LOOKALIKES.get(character, character.encode("ascii", "backslashreplace").decode())
    return character


def render(document: Document, encoding: str = "utf-8", window: int | None = None) -> str:
    """`window` is a terminal's width, to which tables lose columns. Without it they keep all."""

    def wrapped(line: str, indent: int = 2) -> str:
        return _wrapped(for_terminal(line, encoding), indent, window)

    width = max((len(label) for label, _ in document.facts), default=0)
    facts = [wrapped(f"  {label:{width}}  {text}", width + 4) for label, text in document.facts]
    sections = [[wrapped(document.title), *facts]]
    for block in document.blocks:
        lines = [wrapped(block.title)] if block.title else []
        if isinstance(block, Table):
            lines += _table(block, encoding, window)
        else:
            lines += map(wrapped, block.lines)
        sections.append(lines)
    return "\n\n".join("\n".join(lines) for lines in sections) + "\n"


def render_with_remarks(document: Document, encoding: str = "utf-8") -> str:
    """For a file or a string, which has no stderr beside it."""
    remarks = "".join(f"{for_terminal(line, encoding)}\n" for line in document.remarks)
    return render(document, encoding) + remarks


def _wrapped(line: str, indent: int, window: int | None) -> str:
    length = min(window or WIDTH, WIDTH)
    while True:
        margin = " " * min(indent, length // 3)
        lines = textwrap.wrap(line, length, subsequent_indent=margin, break_on_hyphens=False)
        # textwrap counts characters, but some scripts take two columns for one.
        if window is None or length <= 3 or all(wcswidth(each) <= window for each in lines):
            return "\n".join(lines)
        length -= 1


def _table(table: Table, encoding: str, window: int | None) -> list[str]:
    rows = [table.headers, *table.rows, *table.footer]
    cells = [[for_terminal(cell, encoding) for cell in row] for row in rows]
    if window is None:
        limits = fit_every_column(table, cells, WIDTH)
    else:
        limits = fit_columns(table, cells, window)
    cells = [[_fitted(row[i], limit, encoding) for i, limit in limits.items()] for row in cells]
    align = ["left" if index in table.left else "right" for index in limits]
    text = tabulate(cells, tablefmt="plain", colalign=align, disable_numparse=True)
    header, *lines = (line.rstrip() for line in text.split("\n"))
    rule = "-" * max(map(wcswidth, (header, *lines)))
    body, footer = lines[: len(table.rows)], lines[len(table.rows) :]
    lines = [header, rule, *body, *([rule, *footer] if footer else [])]
    if dropped := [name for i, name in enumerate(table.headers) if name and i not in limits]:
        note = f"(No room for {listing(dropped, most=len(dropped))}.)"
        lines.append(_wrapped(for_terminal(note, encoding), 1, window))
    return lines


def _fitted(cell: str, width: int, encoding: str) -> str:
    if wcswidth(cell) <= width:
        return cell
    for length in range(width, 2, -1):  # some scripts take two columns for a character
        if wcswidth(short := shortened(cell, length)) <= width:
            return for_terminal(short, encoding)
    return for_terminal("…", encoding)
