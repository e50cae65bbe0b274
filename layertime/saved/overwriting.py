"""Which files an output may replace: earlier reports and figures, which can be made again.

Users' files come in too many forms to list, so whatever is not known to be layertime's own is
kept. A file's content decides: a README.md or a train.log is named as a report is.
"""

from __future__ import annotations

import os
import re
from enum import Enum

from layertime.errors import InputError
from layertime.support import files
from layertime.support.text import text_of, with_plain_newlines

_HEAD_BYTES = 2**16
# Earlier releases marked no figure. Theirs are 10 inches wide, and at 160 dpi or without metadata.
_FIGURE = re.compile(
    rb"""\x89PNG .{,60} tEXtSoftware\0layertime
    | \x89PNG .{8} IHDR\0\0\x06\x40 .{,30} Software\0Matplotlib .{,80} pHYs\0\0\x18\x9b
    | <\?xml .{,900} <dc:title>layertime</dc:title>
    | <\?xml .{,300} \ width="720pt" [^>]*> \s* <defs> .{,200} <g\ id="figure_1">""",
    re.DOTALL | re.VERBOSE,
)
_BINARY = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
# A report may have any name, as in `-output run1`, so it is known by how it begins.
_DEVICE = "(cpu|gpu|unknown)"
_COLUMNS = (
    r"(layer\W+type\W+output(\W+parameters)?|name\W+input\W+layers\W+parameters)\W+\w+ (MACs|an)"
)
_REPORT_STARTS = {
    "table": rf"\S.*\n(  .*\n)*?  device  +{_DEVICE}",
    "markdown": rf"# .+\n\n(- \*\*.*\n)*?- \*\*device\*\*: {_DEVICE}",
    "either, of a device": rf"(# )?{_DEVICE}\S* .*\n(  system  |\n- \*\*system\*\*)",
    "either, of nets": rf"\S.*\n((  |- \*\*).*\n|\n)+(\| )?{_COLUMNS}",
    "either, of a net without MACs": r"(?s:.*\n(- )?Forward takes 0 MACs )",
    "either, of a grid": r"(# )?Images/s by \w+ and \w+\n+(  runs  |- \*\*runs\*\*)",
    "csv of a grid": r"run,device,engine,runtime,precision,model,batch,label,phase,",
    "csv of layers": r"(layer|name),type,engine,(precision,)?shape,parameters,forward_m",
    "csv of rivals": r"baseline,rival,layer,type,scope,|\w+,run,images_per_s,forward_images_per_s,",
    "csv of a device": r"device,system,python,numpy,|type,case,engine,precision,",
    "csv of models": r"name,batch,parameters,forward_macs,memory_bytes\n",
    "json of a result": r'\s*\{\s*"format":\s*"layertime-',
    "json of a device": rf'\{{\n "machine": \{{\n  "device": "{_DEVICE}.*\n  "system": ',
    "json of nets": r'(?s:\{\n "(name|models)": .{,999}"batch": .*"(blobs": \{|forward_macs": ))',
    "trace": r'\{"traceEvents": \[\{"ph": "M", "name": "process_name", .*"cat": "pass"',
    "html": r'(?s:<!DOCTYPE html>.*</head>\s*<body>\s*<div class="layertime)',
    "caffe": r"(I\d{4} .*\n)?I\d{4} .*\] Timed by layertime",
}
_REPORT = re.compile("|".join(_REPORT_STARTS.values()))
_COMMENT = re.compile(r"#.*")
_FIELD = re.compile(r"\s*\w+\s*[:{<]")
_FIELD_OF_A_NET = re.compile(r"""\blayers?\s*(:\s*)?[{<]|\b(train_)?net\s*:\s*["']""")


class Content(Enum):
    REPORT = "a report"
    PROTOTXT = "a prototxt"
    OTHER = "something other than a report of layertime's"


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
    if len(head) == _HEAD_BYTES:  # it may end inside a character
        head = head.rstrip(bytes(range(128, 256))) or head
    text = with_plain_newlines(text_of(head))
    if not text.strip() or _FIGURE.match(head) or _REPORT.match(text):
        return Content.REPORT
    fields = _COMMENT.sub("", text)
    is_a_net = _FIELD.match(fields) and _FIELD_OF_A_NET.search(fields)
    is_named_so = files.is_prototxt(os.path.realpath(path))  # a link's own name says nothing
    is_prototxt = (is_a_net or is_named_so) and not _BINARY.search(text)
    return Content.PROTOTXT if is_prototxt else Content.OTHER
