"""Undoes what happened to a log on its way here, and cuts it into glog's entries.

Nothing shows whether a line was wrapped at a space or inside a word, or whether the next line
continues it at all. So lines are joined with nothing between them, and the joins are remembered.
"""

from __future__ import annotations

import html
import json
import quopri
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise

from layertime.saved.caffe_log.margins import (
    without_known_margins,
    without_margins,
    without_wrapped_margins,
)
from layertime.support.text import text_of, with_plain_newlines

_QUOTED_PRINTABLE = re.compile(r"=09(?:for|back)ward|parameters:=20")
_DOCKER_RECORD = re.compile(r'^\{"log": ?("(?:[^"\\\n]|\\.)*").*\n?', re.MULTILINE)
# The tab of a row, as a Python repr, syslog and `cat -T` write it.
_ESCAPED_TAB = re.compile(r"(?:\\t|#011|\^I)(?=(?:for|back)ward:)")
_INVISIBLE = re.compile("[\0\ufeff\u200b]")
_ODD_SPACE = re.compile(r"[^\S\n ]")
_COLOUR = re.compile(r"\x1b(?:\[[\d;?]{0,30}[A-Za-z]|\][^\x07\n]{0,200}\x07|\(B)")
_WRAPPED_COLOUR = re.compile(r"\x1b\s{0,30}\[[\d;\s]{0,60}m")
_SPELT_OUT_ENDING = re.compile(r"(?:\^M|<br ?/?>)(?=\r?$)", re.MULTILINE)
_HEADER_LANDMARK = re.compile(r"[IWEF]\d{4}(?:\d{4})?(?= \d\d:| \d{0,2} *$|$)")
_MESSAGE_LANDMARK = re.compile(
    r"Us(?:e|ing) [CG]PU|Initializing net|\blayers? \{|Creat(?:ing|ed) [Ll]ayer|Top shape:"
    r"|\*\*\* Benchmark|Testing for|Iteration: |Average (?:time|Forward|Backward)"
)
# glog's header is `I1225 06:23:20.728679  8235 caffe.cpp:352]`. Only its end is relied on.
_HEADER_START = re.compile(r"[IWEF]\d{4,8} *\d\d:\d\d:\d\d\.\d{6} *(\d{1,20})")
_HEADER_END = r"\.(?:cpp|hpp|cc|cu|h|c):\d{1,6}\]"
_POWERSHELL_NOISE = r"\+ *CategoryInfo.{0,400}?NativeCommandError(?:Message)?"
_BOUNDARY = re.compile(f"(?P<header>{_HEADER_END})|{_POWERSHELL_NOISE}")
_LONGEST_HEADER = 320


class Joined:
    """Lines as one text, without the spaces at their ends."""

    def __init__(self, lines: Sequence[str]) -> None:
        kept = list(filter(None, map(str.strip, lines)))
        self.text = "".join(kept)
        self.breaks = [0, *accumulate(map(len, kept))]  # where each line starts, then the end

    def lines(self, start: int, end: int) -> list[str]:
        inner = self.breaks[bisect_right(self.breaks, start) : bisect_left(self.breaks, end)]
        return [self.text[first:last] for first, last in pairwise([start, *inner, end])]

    def line_start(self, position: int) -> int:
        return self.breaks[bisect_right(self.breaks, position) - 1]

    def is_break(self, position: int) -> bool:
        return self.line_start(position) == position


@dataclass(frozen=True)
class Entry:
    """What follows one of glog's headers, up to the next. Other programs' lines may trail it."""

    lines: list[str]
    has_header: bool = False
    process: str | None = None


def entries_of(text: str) -> Iterator[Entry]:
    """A log without headers is one long entry."""
    text = _unescaped(text)
    text_alone = _SPELT_OUT_ENDING.sub("", _COLOUR.sub("", text))
    lines = without_wrapped_margins(text_alone.split("\n"))
    lines = without_known_margins(without_margins(lines, _HEADER_LANDMARK))
    if "\x1b" in text:
        lines = _WRAPPED_COLOUR.sub(_wraps_only, "\n".join(lines)).split("\n")
    entries = list(_cut_at_headers(Joined(lines)))
    # Margins also stand after a header, or in its place.
    lines = [line for entry in entries for line in entry.lines]
    stripped = iter(without_margins(lines, _MESSAGE_LANDMARK))
    for entry in entries:
        yield Entry(list(islice(stripped, len(entry.lines))), entry.has_header, entry.process)


def _unescaped(text: str) -> str:
    """Out of mail, Docker's records or a web page. Its white space is newlines and plain spaces."""
    if _QUOTED_PRINTABLE.search(text):
        text = text_of(quopri.decodestring(text.encode()))
    text = _DOCKER_RECORD.sub(_docker_message, _INVISIBLE.sub("", text))
    if "name: &quot;" in text or " -&gt; " in text:
        text = html.unescape(text)
    return _ODD_SPACE.sub(" ", with_plain_newlines(_ESCAPED_TAB.sub(" ", text)))


def _docker_message(record: re.Match[str]) -> str:
    try:
        message: str = json.loads(record[1])
    except ValueError:
        return record[0]
    return message.encode(errors="replace").decode()


def _wraps_only(colour: re.Match[str]) -> str:
    return "\n" * colour[0].count("\n")


def _cut_at_headers(log: Joined) -> Iterator[Entry]:
    start = 0
    has_header = False
    process = None
    for boundary in _BOUNDARY.finditer(log.text):
        end, next_process = boundary.start(), None
        if boundary["header"]:
            end, next_process = _header_start(log, start, boundary.start())
        yield Entry(log.lines(start, end), has_header, process)
        start = boundary.end()
        has_header = bool(boundary["header"])
        process = next_process
    yield Entry(log.lines(start, len(log.text)), has_header, process)


def _header_start(log: Joined, earliest: int, extension: int) -> tuple[int, str | None]:
    """Where a header starts, given where its file's extension does, and its process if legible."""
    starts = list(
        _HEADER_START.finditer(log.text, max(earliest, extension - _LONGEST_HEADER), extension)
    )
    if starts:
        return starts[-1].start(), starts[-1][1]
    return max(earliest, log.line_start(extension)), None
