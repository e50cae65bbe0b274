"""Turns a file's bytes into text."""

from __future__ import annotations

# Left to choose among all that it knows, the library reads GBK as Big5.
_ENCODINGS = [
    *("ascii", "utf_8"),  # with both, tidy UTF-8 is taken before any other is tried
    *("utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"),
    *("gbk", "latin_1"),
]


def text_of(raw: bytes) -> str | None:
    """None for a binary file."""
    from charset_normalizer import from_bytes  # here, so that `--help` does not wait for it

    match = from_bytes(
        raw,
        cp_isolation=_ENCODINGS,
        steps=1,  # one long sample: a few short ones miss the odd name that is not ASCII
        chunk_size=2**14,
        language_threshold=1,  # field names look like English, which would count against GBK
    ).best()
    return None if match is None else str(match)


def with_plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
