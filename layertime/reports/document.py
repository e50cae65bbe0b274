"""A report's content, which the terminal, Markdown and HTML each lay out in their own way."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from layertime.layers.base import Layer
from layertime.support.units import number_text, shape_text

ABSENT = "–"
LINE = 120  # characters in files and pipes, and the most that sentences take
_EIGHTHS = " ▏▎▍▌▋▊▉"
MOST_MEMBERS = 5
_ABBREVIATIONS = {"Convolution": "Conv", "BatchNorm": "BN", "Eltwise": "Sum"}
_BEFORE = re.compile(r"(\d+ (other )?)?")  # a count of rows
_AFTER = re.compile(r"( \([^()]*\))?$")  # a count or a mark
_NUMBER = re.compile(r"(?<=[ (])\d[\d.,×xe+%-]*|^\d[\d.,×x]*(?= )")  # one that stands among words
_WORD_SO_FAR = re.compile(r"[^\W_]{1,4}$")

Tile = tuple[str, str]  # a headline figure of an HTML page, and what it means


@dataclass
class Table:
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: Sequence[int] = (0,)  # the columns that hold words, not numbers
    footer: Sequence[Sequence[str]] = ()
    # The headers of the columns that a narrow terminal loses first, the least useful first.
    # "" means the columns without a header; a header that the table lacks is passed over.
    drop_order: Sequence[str] = ()
    wraps: bool = False  # it loses none: they go on in further blocks, each after the first column

    def __post_init__(self) -> None:
        """A column that is empty in every row goes."""
        columns = list(zip(*self.rows, *self.footer, strict=True))
        kept = [i for i, cells in enumerate(columns) if i == 0 or set(cells) - {"", ABSENT}]
        if len(kept) < len(columns):
            self.headers = [self.headers[i] for i in kept]
            self.rows = [[row[i] for i in kept] for row in self.rows]
            self.footer = [[row[i] for i in kept] for row in self.footer]
            self.left = [place for place, i in enumerate(kept) if i in self.left]

    def only(self, kept: Sequence[int]) -> Table:
        return replace(
            self,
            headers=[self.headers[i] for i in kept],
            rows=[[row[i] for i in kept] for row in self.rows],
            footer=[[row[i] for i in kept] for row in self.footer],
            left=[place for place, i in enumerate(kept) if i in self.left],
        )


@dataclass
class Text:
    lines: Sequence[str]
    title: str = ""
    headline: bool = False  # the answer that the reader came for


@dataclass
class Document:
    title: str
    facts: Sequence[tuple[str, str]]
    blocks: Sequence[Table | Text]
    remarks: Sequence[str] = field(default_factory=list)  # warnings and notes


def printable(text: str) -> str:
    """Names come from files, so control codes in them are shown, never obeyed."""
    if text.isprintable():
        return text
    return "".join(
        character.encode("unicode_escape").decode()
        if unicodedata.category(character) in ("Cc", "Cs", "Cn", "Zl", "Zp")
        or unicodedata.bidirectional(character) in ("LRE", "RLE", "LRO", "RLO", "LRI", "RLI", "FSI")
        else character
        for character in text
    )


def remarks_of(warnings: Sequence[str], notes: Sequence[str]) -> list[str]:
    lines = [f"note: {note}" for note in notes] + [f"warning: {warning}" for warning in warnings]
    return list(dict.fromkeys(lines))


def rate_text(per_s: float | None) -> str:
    return number_text(per_s) if per_s else ABSENT


def ms_text(value: float | None) -> str:
    return ABSENT if value is None else f"{value:.3f}" if value < 1 else number_text(value)


def share_text(value: float | None, decimals: int = 0) -> str:
    return ABSENT if value is None else f"{value:.{decimals}%}"


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def giga_rate_text(amount: float, milliseconds: float) -> str:
    if not amount or not milliseconds:
        return ABSENT
    rate = amount / milliseconds / 1e6
    return f"{rate:.2f}" if rate < 1 else number_text(rate)


def output_text(shape: Sequence[int] | None) -> str:
    return ABSENT if shape is None else shape_text(shape)


def is_bar(cell: str) -> bool:
    return not cell.strip(_EIGHTHS + "█")


def bar(share: float, width: int = 8) -> str:
    full, rest = divmod(round(share * width * 8), 8)
    return ("█" * full + _EIGHTHS[rest]).rstrip()


def shortened(text: str, width: int) -> str:
    """Cut from the middle, because layer names tend to differ at both ends."""
    if len(text) <= width:
        return text
    for form in _fused_forms(text):
        if len(text := form) <= width:
            return text
    tail = (width - 1) // 2
    head_end, tail_start = width - 1 - tail, len(text) - tail
    for number in _NUMBER.finditer(text):  # a part of one would read as another number
        if number.start() < head_end < number.end():
            head_end = number.start()
        if number.start() < tail_start < number.end():
            tail_start = number.end()
    return f"{text[:head_end]}…{text[tail_start:]}"


def kept_apart(names: Sequence[str], fit: Callable[[str, int], str]) -> list[str]:
    """What `fit` makes of each name and its place, but never the same of two different names.

    Those start where they differ instead, and if that does not do, they get a number.
    """
    short = [fit(name, place) for place, name in enumerate(names)]
    for is_last_resort in (False, True):
        meanings: dict[str, set[str]] = {}
        for name, text in zip(names, short, strict=True):
            meanings.setdefault(text, set()).add(name)
        for place, name in enumerate(names):
            if short[place] != name and len(alike := meanings[short[place]]) > 1:
                common = os.path.commonprefix(list(alike))  # noqa: RUF071
                start = len(_WORD_SO_FAR.sub("", common))
                numbered = f"{name} (#{names.index(name) + 1})"
                short[place] = fit(numbered if is_last_resort else f"…{name[start:]}", place)
    return short


def _fused_forms(text: str) -> Iterator[str]:
    """Ever shorter. A type keeps something of every member, and a name its first ones whole."""
    start, stop = _BEFORE.match(text), _AFTER.search(text)
    assert start and stop
    before, members, after = start[0], text[start.end() : stop.start()].split("+"), stop[0]
    if not 1 < len(members) <= MOST_MEMBERS:
        return
    if all(member in Layer.registry for member in members):
        members = [_ABBREVIATIONS.get(member, member) for member in members]
        for most in range(max(map(len, members)), 1, -1):
            yield before + "+".join(member[:most] for member in members) + after
    else:
        for count in range(len(members) - 1, 0, -1):
            yield f"{before}{'+'.join(members[:count])}+…{after}"
