"""Removes what stands at the start of lines: quoting, timestamps, and the tags of other tools.

A margin is whatever stands before something that Caffe is known to start a line with, a landmark.
The lines up to the next landmark lose as much of that margin as they have, because a line that was
wrapped between two tools has only the outer one's.
"""

from __future__ import annotations

import re
from functools import lru_cache
from itertools import pairwise
from statistics import mode

_LONGEST_MARGIN = 200
_LONGEST_LANDMARK = 20
_MOST_MARGIN_LINES = 4
_MAY_TOUCH = ("+", "-", "#")  # the margins of a diff and of a comment
_WELL_KNOWN = re.compile(
    r"""(?: \ * (?:
        [>|]                                                      # mail's quoting
      | \[? \d{4}-\d\d-\d\d [T\ ] \d\d:\d\d:\d\d [.,\d]* Z? \]?   # docker and CI
      | \[ [\w\ ,:.@/-]{1,60} \] (?: <std(?:err|out)>: )?         # mpirun, and other tags
      | [\w.-]{1,60} \ + \|                                       # docker compose
      | \S{0,200} caffe \S{0,20} \ :\                             # PowerShell names the program
    )){1,20}""",
    re.VERBOSE,
)
# One tool's margin can end at a space or a closing mark, but not inside a time of day.
_PART = re.compile(r"(?:[^\s>:\]|)]|(?<=\d):(?=\d))+[>:\]|)]?|\S")
_TOKEN = re.compile(r"\d+|[^\W\d]+|\S")
_NUMBER = re.compile(r"[\d. ]+")
_DIGITS = re.compile(r"\d+")


def without_known_margins(lines: list[str]) -> list[str]:
    return [_after(_WELL_KNOWN, line) for line in lines]


def without_wrapped_margins(lines: list[str]) -> list[str]:
    """A margin too wide for the wrap leaves lines of its own, even between `}` and `layer {`."""
    for _ in range(_MOST_MARGIN_LINES):
        before = [_outline(a) for a, b in pairwise(lines) if b.endswith(("layer {", "layers {"))]
        repeated = [a for a, b in pairwise(before) if a == b and len(a) > 8 and "}" not in a]
        if not repeated:
            break
        pattern = _pattern(mode(repeated), is_numbered=False)
        lines = [rest for line in lines if (rest := _after(pattern, line)).strip()]
    return lines


def without_margins(lines: list[str], landmark: re.Pattern[str]) -> list[str]:
    margins = _margins(lines, landmark)
    if not any(margins.values()):
        return lines
    # A bare number may as well be the rest of a wrapped time, unless the lines are all numbered.
    numbered = sum(line.lstrip()[:1].isdigit() for line in lines)
    is_numbered = numbered > 0.9 * sum(bool(line.strip()) for line in lines)
    margin = next(iter(margins.values()))
    stripped = []
    for index, line in enumerate(lines):
        margin = margins.get(index, margin)
        stripped.append(_after(_pattern(margin, is_numbered), line))
    return stripped


def _after(pattern: re.Pattern[str], line: str) -> str:
    found = pattern.match(line)
    return line[found.end() :] if found else line


def _outline(margin: str) -> str:
    """With every number as 0, since times and line numbers change."""
    return _DIGITS.sub("0", " ".join(margin[:_LONGEST_MARGIN].split()))


def _margins(lines: list[str], landmark: re.Pattern[str]) -> dict[int, str]:
    """By line. Two landmarks in a row must agree: prose is no margin."""
    seen = []
    for index, (line, following) in enumerate(pairwise([*lines, ""])):
        # The landmark itself may be wrapped.
        text = line[:_LONGEST_MARGIN] + _after(_WELL_KNOWN, following).lstrip()[:_LONGEST_LANDMARK]
        found = landmark.search(line, 0, _LONGEST_MARGIN) or landmark.search(text)
        if found and found.start() < len(line):
            seen.append((index, _outline(line[: found.start()])))
    margins = {}
    for (first, margin), (second, next_margin) in pairwise(seen):
        if margin == next_margin:
            margins[first] = margins[second] = margin
    # PowerShell puts more before a run's first line, so that no neighbour agrees with it.
    for (second, _), (first, margin) in pairwise(reversed(seen)):
        if margins.get(second) and margin.startswith(margins[second]):
            margins.setdefault(first, margins[second])
    return margins


@lru_cache(maxsize=256)
def _pattern(margin: str, is_numbered: bool) -> re.Pattern[str]:
    """Matches the margin's first part, and as many of the following ones as are there."""
    pattern = ""
    for part in reversed(list(_PART.finditer(margin))):
        tokens = [r"\d+" if token == "0" else re.escape(token) for token in _TOKEN.findall(part[0])]
        own = " *" + " *".join(tokens)
        if part[0][-1] not in ">:]|)" and margin not in _MAY_TOUCH:
            own += "(?![^ ])"  # a whole word
        if _NUMBER.fullmatch(margin[: part.end()]) and not is_numbered:
            pattern = own + (pattern or "(?!)")
        else:
            pattern = f"{own}(?:{pattern})?"
    return re.compile(pattern)
