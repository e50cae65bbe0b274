"""Turns a file's bytes into text."""

from __future__ import annotations

import codecs
import math

# Left to choose among all that it knows, the library reads GBK as Big5.
_ENCODINGS = [
    *("ascii", "utf_8"),  # with both, tidy UTF-8 is taken before any other is tried
    *("utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"),
    *("gbk", "latin_1"),
]
_WORDS = ("layer", "input", "state", "net", "ward", "time")  # of nets, solvers, logs and results


def text_of(raw: bytes) -> str:
    """Latin-1 reads any bytes, so comments in an encoding that is not listed do no harm."""
    from charset_normalizer import CharsetMatch, from_bytes  # so that `--help` does not wait

    def merit(match: CharsetMatch) -> tuple[int, bool, bool]:
        """Only the right width spells the words. Between equals, the library's order decides."""
        words = sum(map(str(match).count, _WORDS))
        return words, "utf_8" in match.could_be_from_charset, not match.encoding.startswith("utf")

    matches = from_bytes(
        raw.removeprefix(codecs.BOM_UTF8),
        cp_isolation=_ENCODINGS,
        steps=1,  # one long sample: a few short ones miss the odd name that is not ASCII
        chunk_size=2**14,
        threshold=math.inf,  # colours and foreign comments look like a mess
        preemptive_behaviour=False,  # a comment such as `coding: gbk` outlives a conversion
        language_threshold=1,  # field names look like English, which would count against GBK
    )
    return str(max(matches, key=merit))


def with_plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
