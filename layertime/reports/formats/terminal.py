"""Documents as plain text, within a terminal's width and encoding."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable, Sequence
from functools import cache

from layertime.reports.document import (
    LINE,
    Document,
    Table,
    is_bar,
    kept_apart,
    printable,
    shortened,
)
from layertime.support.units import listing

GAP = 2
READABLE = 20  # longer words are shortened before any column goes
RECOGNISABLE = 12  # and to this before a column goes that the table did not offer
MOST_NAMING_COLUMNS = 3
_SHAPE = re.compile(r"\d+([×x]\d+)+")
_LOOKALIKES = {"×": "x", "–": "-", "…": "~", "±": "+/-", "→": "->", "·": "*", "µ": "u", "█": "#"}
_LOOKALIKES |= {"∞": "inf"} | dict.fromkeys("▏▎▍", "") | dict.fromkeys("▌▋▊▉", "#")


def wcswidth(text: str) -> int:
    return _measure()(text)


@cache
def _measure() -> Callable[[str], int]:
    try:
        import wcwidth
    except ImportError:  # then tabulate counts characters too
        return len
    return wcwidth.wcswidth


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
            for count, part in enumerate(_parts(block, encoding, window)):
                lines += [""] * bool(count) + _table(part, encoding, window)
        else:
            lines += map(wrapped, block.lines)
        sections.append(lines)
    return "\n\n".join("\n".join(lines) for lines in sections) + "\n"


def render_with_remarks(document: Document, encoding: str = "utf-8") -> str:
    """For a file or a string, which has no stderr beside it."""
    remarks = "".join(f"{for_terminal(line, encoding)}\n" for line in document.remarks)
    return render(document, encoding) + remarks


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


def _wrapped(line: str, indent: int, window: int | None) -> str:
    length = min(window or LINE, LINE)
    while True:
        margin = " " * min(indent, length // 3)
        lines = textwrap.wrap(line, length, subsequent_indent=margin, break_on_hyphens=False)
        # textwrap counts characters, but some scripts take two columns for one.
        if window is None or length <= 3 or all(wcswidth(each) <= window for each in lines):
            return "\n".join(lines)
        length -= 1


def _parts(table: Table, encoding: str, window: int | None) -> list[Table]:
    """A table that wraps, as several that fit. The rows' names may claim half of the window."""
    if not table.wraps or window is None:
        return [table]
    columns = zip(table.headers, *table.rows, *table.footer, strict=True)
    widths = [max(wcswidth(for_terminal(cell, encoding)) for cell in each) for each in columns]
    room = window - min(widths[0], max(window // 2, READABLE))
    parts = [[0]]
    for index in range(1, len(widths)):
        if parts[-1][1:] and sum(GAP + widths[i] for i in (*parts[-1][1:], index)) > room:
            parts.append([0])
        parts[-1].append(index)
    return [table.only(part) for part in parts]


def _table(table: Table, encoding: str, window: int | None) -> list[str]:
    rows = [table.headers, *table.rows, *table.footer]
    cells = [[for_terminal(cell, encoding) for cell in row] for row in rows]
    if window is None:
        limits = fit_every_column(table, cells, LINE)
    else:
        limits = fit_columns(table, cells, window)
    widths = list(limits.values())
    headers = kept_apart(
        [cells[0][i] for i in limits], lambda cell, i: _fitted(cell, widths[i], encoding)
    )
    columns = [_column([row[i] for row in cells[1:]], limits[i], encoding) for i in limits]
    cells = [headers, *map(list, zip(*columns, strict=True))]
    align = ["left" if index in table.left else "right" for index in limits]
    from tabulate import tabulate  # late, as in markdown.py

    text = tabulate(cells, tablefmt="plain", colalign=align, disable_numparse=True)
    header, *lines = (line.rstrip() for line in text.split("\n"))
    rule = "-" * max(map(wcswidth, (header, *lines)))
    body, footer = lines[: len(table.rows)], lines[len(table.rows) :]
    lines = [header, rule, *body, *([rule, *footer] if footer else [])]
    if dropped := [name for i, name in enumerate(table.headers) if name and i not in limits]:
        note = f"(No room for {listing(dropped, most=len(dropped))}.)"
        lines.append(_wrapped(for_terminal(note, encoding), 1, window))
    return lines


def _column(cells: Sequence[str], width: int, encoding: str) -> list[str]:
    return kept_apart(cells, lambda cell, _: _fitted(cell, width, encoding))


def _fitted(cell: str, width: int, encoding: str) -> str:
    if wcswidth(cell) <= width:
        return for_terminal(cell, encoding)
    for length in range(width, 2, -1):  # some scripts take two columns for a character
        if wcswidth(short := shortened(cell, length)) <= width:
            return for_terminal(short, encoding)
    return for_terminal("…", encoding)


def fit_columns(table: Table, cells: Sequence[Sequence[str]], window: int) -> dict[int, int]:
    """The width of each column that stays, by index. `cells` begins with the headers."""
    columns = list(zip(*cells, strict=True))
    full = [max(map(wcswidth, column)) for column in columns]
    uncuttable = _number_widths(table, cells)
    kept = list(range(len(columns)))

    def widths(word_limit: int) -> dict[int, int]:
        return {index: max(min(full[index], word_limit), uncuttable[index]) for index in kept}

    def fits(word_limit: int) -> bool:
        return sum(widths(word_limit).values()) + GAP * (len(kept) - 1) <= window

    offered = [i for name in table.drop_order for i in kept[1:] if table.headers[i] == name]
    for index in dict.fromkeys(offered + _general_drop_order(table)):
        is_last_resort = bool(offered) and index not in offered
        if fits(RECOGNISABLE if is_last_resort else READABLE):
            break
        if len(kept) > 2 or not fits(3):  # a name and one value are worth cutting short
            kept.remove(index)
    return widths(next((limit for limit in range(window, 1, -1) if fits(limit)), 1))


def fit_every_column(table: Table, cells: Sequence[Sequence[str]], room: int) -> dict[int, int]:
    """The widest names give way, a character at a time. The table may still exceed `room`."""
    full = [max(map(wcswidth, column)) for column in zip(*cells, strict=True)]
    least = [max(width, RECOGNISABLE) for width in _number_widths(table, cells)]
    widths = {index: min(width, max(room, least[index])) for index, width in enumerate(full)}
    for _ in range(sum(widths.values()) + GAP * (len(widths) - 1) - room):
        if yielding := [index for index in widths if widths[index] > least[index]]:
            widths[max(yielding, key=lambda index: widths[index])] -= 1
    return widths


def _number_widths(table: Table, cells: Sequence[Sequence[str]]) -> list[int]:
    """What each column needs for its numbers. Shapes count, though they stand among the words."""
    widths = []
    for index, (_, *body) in enumerate(zip(*cells, strict=True)):
        numbers = [cell for cell in body if index not in table.left or _SHAPE.fullmatch(cell)]
        widths.append(max(map(wcswidth, numbers), default=0))
    return widths


def _general_drop_order(table: Table) -> list[int]:
    """Bars, words before the numbers, numbers, verdicts after them, and what names a row.

    Among columns of one kind, the rightmost goes first.
    """
    count = len(table.headers)
    first_number = next((index for index in range(1, count) if index not in table.left), count)
    naming = _naming_columns(table)

    def usefulness(index: int) -> tuple[int, int]:
        if all(is_bar(row[index]) for row in table.rows):
            group = 0
        elif index < naming:
            group = 4
        elif index not in table.left:
            group = 2
        else:
            group = 3 if index > first_number else 1
        return group, -index

    return sorted(range(1, count), key=usefulness)


def _naming_columns(table: Table) -> int:
    """How many of the first columns it takes to tell the rows apart."""
    count = 1
    while count < MOST_NAMING_COLUMNS and count in table.left:
        if len({tuple(row[:count]) for row in table.rows}) == len(table.rows):
            break
        count += 1
    return count
