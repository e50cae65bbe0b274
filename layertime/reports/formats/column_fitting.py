"""Chooses a table's columns and their widths. Numbers are never shortened."""

from __future__ import annotations

import re
from collections.abc import Sequence

from layertime.reports.document import ABSENT, Table, is_bar

try:
    from wcwidth import wcswidth
except ImportError:  # then tabulate counts characters too
    wcswidth = len  # type: ignore[assignment]

__all__ = ["GAP", "fit_columns", "fit_every_column", "wcswidth"]

GAP = 2
READABLE = 20  # longer words are shortened before any column goes
RECOGNISABLE = 12  # and to this before a column goes that the table did not offer
MOST_NAMING_COLUMNS = 3
_NOTHING = {"", ABSENT, "-"}  # the last stands for ABSENT in ASCII
_SHAPE = re.compile(r"\d+([×x]\d+)+")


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
    empty = [i for i in kept[1:] if columns[i][1:] and set(columns[i][1:]) <= _NOTHING]
    for index in dict.fromkeys(empty + offered + _general_drop_order(table)):
        is_last_resort = bool(offered) and index not in empty + offered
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
