"""A report's content, which the terminal, Markdown and HTML each lay out in their own way."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field

from layertime.units import number_text, shape_text

ABSENT = "–"
_EIGHTHS = " ▏▎▍▌▋▊▉"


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
