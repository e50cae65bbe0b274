"""Tells which of a fork's fields set a layer's geometry, by the words of their names."""

from __future__ import annotations

import re

_SETTING = "kernel|ksize|r?stride|pad|padding|dilation|dilate|hole|group|out|output|ceil|global"
_QUALIFIER = (
    "[a-z]|[123]d|size|shape|dim|depth|height|width|length|temporal|spatial|time|top|bottom|left|"
    "right|front|back|beg|begin|end|mode|type|method|same|auto|rate|num|channel"
)
_WORD = re.compile(f"(?:(?P<setting>{_SETTING})|{_QUALIFIER})s?")


def is_about_geometry(name: str) -> bool:
    """True for `pad_top` and `kernel_stride`, but not for `kernel_mask` or `sparse_ratio`."""
    words = [_WORD.fullmatch(word) for word in name.lower().split("_")]
    return all(words) and any(word["setting"] for word in filter(None, words))
