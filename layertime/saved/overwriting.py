"""Which files an output may replace: earlier reports and figures, which can be made again.

Models, weights and source code come in too many forms to list, so whatever is not known to be a
report is kept. A file's content decides, and its name only where the content is plain text.
"""

from __future__ import annotations

import os
import re
from enum import Enum

from layertime.errors import InputError
from layertime.support import files
from layertime.support.text import text_of, with_plain_newlines

_HEAD_BYTES = 2**16
_PNG_START = b"\x89PNG\r\n"
_BINARY = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
# A report may have any name, as in `-output run1`, so it is known by how it begins.
_REPORT_STARTS = {
    "table": r"\S.*\n(  .*\n){0,3}  (device|system)  ",
    "table without facts": r"\S.*\n(  .*\n)*\n(layer|name)  .*\n-{20,}\n",
    "markdown": r"# .+\n\n(- \*\*\w[\w ]*\*\*: |\| )",
    "csv": r"[a-z_]+(,[a-z]\w*){4,}\n",
    "json of a result": r'(?s:\s*\{\s*(".*)?"format":\s*"layertime-)',
    "json of an overview": r'\{\n "(machine|models|name)": ',
    "trace": r'\{"traceEvents": ',
    "html": r'(?s:<!DOCTYPE html>.*<div class="layertime)',
    "caffe": r"I\d{4} .*\n.*\] Timed by layertime",
}
_REPORT = re.compile("|".join(_REPORT_STARTS.values()))
_COMMENT = re.compile(r"#.*")
_FIELD = re.compile(r"\s*\w+\s*[:{<]")
_FIELD_OF_A_NET = re.compile(r"""\blayers?\s*(:\s*)?[{<]|\b(train_)?net\s*:\s*["']""")
_SCRIPT_OR_JSON = re.compile(r'#!|[\s\[]*\{\s*"')  # some frameworks save their models as JSON


class Content(Enum):
    REPORT = "a report"
    PROTOTXT = "a prototxt"
    OTHER = "something other than a report"


def check_replaceable(path: str, replaces_prototxt: bool = False) -> None:
    if files.is_stream(path) or not os.path.isfile(path):
        return
    content = _content_of(path)
    if content is Content.OTHER or (content is Content.PROTOTXT and not replaces_prototxt):
        raise InputError(
            f"{path} already holds {content.value}, which would be lost.",
            remedy="Write to another file. If you no longer need that one, delete it first.",
        )


def _content_of(path: str) -> Content:
    try:
        with open(path, "rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError:
        return Content.OTHER
    if head.startswith(_PNG_START):
        return Content.REPORT
    if len(head) == _HEAD_BYTES:  # it may end inside a character
        head = head.rstrip(bytes(range(128, 256))) or head
    if (text := text_of(head)) is None:
        return Content.OTHER
    text = with_plain_newlines(text)
    if not text.strip() or _REPORT.match(text):
        return Content.REPORT
    if _BINARY.search(text) or _SCRIPT_OR_JSON.match(text):
        return Content.OTHER
    target = os.path.realpath(path)  # a link's own name says nothing
    fields = _COMMENT.sub("", text)
    if files.is_prototxt(target) or (_FIELD.match(fields) and _FIELD_OF_A_NET.search(fields)):
        return Content.PROTOTXT
    return Content.REPORT if files.is_report(target) else Content.OTHER
