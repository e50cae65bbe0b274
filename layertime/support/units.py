"""Quantities: reading, rounding and writing them."""

from __future__ import annotations

import re
from collections.abc import Sequence

from layertime.errors import InputError

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_bytes(text: str | int, flag: str) -> int:
    """Bytes from `2GiB`, `500MB` or a bare number. `2G` means `2GiB`."""
    written = str(text).strip()
    match = _SIZE.fullmatch(written) if len(written) < 40 else None
    if not match:
        raise InputError(
            f"{flag} {text} is not a size.", remedy="Write one such as 512MiB or 2GiB."
        )
    number, prefix, binary = match.groups()
    base = 1000 if written[-1] in "bB" and not binary else 1024
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * base**power)


def bytes_text(count: float) -> str:
    """`1.5 GiB`, in the binary units that `-memory` takes."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1000:
            return f"{number_text(count)} {unit}" if unit != "B" else f"{count:.0f} B"
        count /= 1024
    return f"{number_text(count)} TiB"


def count_text(count: float) -> str:
    """`61.0 M`, for parameters and operations."""
    for scale, prefix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if count >= scale:
            return f"{number_text(count / scale)} {prefix}"
    return f"{count:.0f}"


def number_text(value: float, digits: int = 3) -> str:
    """At least `digits` significant digits, and never an exponent."""
    if value == 0:
        return "0"
    exponent = int(f"{value:.{digits - 1}e}".partition("e")[2] or 0)
    return f"{value:.{min(max(digits - 1 - exponent, 0), 9)}f}"


def shape_text(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "scalar"


def batch_text(batch: int | None) -> str:
    return f"batch {batch or 'unknown'}"


def share_of_batch(batch: int | None) -> str:
    """What a count is for, once it has been divided by the batch if that is known."""
    return "an image" if batch else "a pass"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listing(words: Sequence[str], most: int = 5, conjunction: str = "and") -> str:
    """`a, b and c`, cut short when there are many."""
    if len(words) > most:
        return f"{', '.join(words[:most])} {conjunction} {len(words) - most} more"
    if len(words) < 2:
        return "".join(words)
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}"


def ceil_div(count: int, size: int) -> int:
    """How many parts of `size` it takes to hold `count`."""
    return (count + size - 1) // size


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple
