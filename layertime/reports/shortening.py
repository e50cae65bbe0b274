"""Shortens a name that does not fit."""

from __future__ import annotations

import re
from collections.abc import Iterator

from layertime.layers.base import Layer

MOST_MEMBERS = 5
_ABBREVIATIONS = {"Convolution": "Conv", "BatchNorm": "BN", "Eltwise": "Sum"}
_BEFORE = re.compile(r"(\d+ (other )?)?")  # a count of rows
_AFTER = re.compile(r"( \([^()]*\))?$")  # a count or a mark
_NUMBER = re.compile(r"(?<=[ (])\d[\d.,×xe+%-]*|^\d[\d.,×x]*(?= )")  # one that stands among words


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
