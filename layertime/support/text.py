"""Turns a file's bytes into text."""

from __future__ import annotations

import json
import math
import re

# A word, or a quoted name, that holds a byte which `surrogateescape` has passed through.
_NOT_UTF_8 = re.compile(r"""(?<![^\s"'])([^\s"'\udc80-\udcff]*[\udc80-\udcff][^\s"']*)""", re.ASCII)


def text_of(raw: bytes) -> str:
    """Damage stays where it is: a stray byte, or a cut, has no say in how the rest is read."""
    raw = re.sub(rb"\A\0{4,}", b"", raw)  # as in a log that was emptied while it was open
    encoding = json.detect_encoding(raw)  # UTF-8, -16 or -32
    text = raw.decode(encoding, "surrogateescape" if "utf-8" in encoding else "replace")
    words = _NOT_UTF_8.split(text)
    if words[1:]:
        words[1::2] = _legacy(" ".join(words[1::2]).encode(errors="surrogateescape")).split(" ")
    return "".join(words)


def _legacy(raw: bytes) -> str:
    """Latin-1 reads any bytes. Left to choose among all, the library would take GBK for Big5."""
    from charset_normalizer import from_bytes

    matches = from_bytes(
        raw,
        cp_isolation=["gbk", "latin_1"],
        threshold=math.inf,  # colours and foreign comments look like a mess
        language_threshold=1,  # field names look like English, which would count against GBK
    )
    return str(matches.best())


def with_plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
