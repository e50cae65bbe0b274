"""Documents as Markdown."""

from __future__ import annotations

import re

from layertime.reports.document import Document, Table, printable

# An underscore between letters or digits is plain text already.
_MARKUP = re.compile(r"[\\`*\[\]|~$#!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text)).translate(_ENTITIES)


def render(document: Document) -> str:
    from tabulate import tabulate  # late: with its tables of widths it takes 6 MB

    parts = [f"# {escaped(document.title)}"]
    parts.append("\n".join(f"- **{label}**: {escaped(text)}" for label, text in document.facts))
    for block in document.blocks:
        if block.title:
            parts.append(f"## {escaped(block.title)}")
        if isinstance(block, Table):
            rows = [[escaped(cell) for cell in row] for row in (*block.rows, *block.footer)]
            align = ["left" if i in block.left else "right" for i in range(len(block.headers))]
            headers = [escaped(header) for header in block.headers]
            parts.append(tabulate(rows, headers, "pipe", colalign=align, disable_numparse=True))
        else:
            parts.append("\n".join(f"- {escaped(' '.join(line.split()))}" for line in block.lines))
    parts += [f"> {escaped(remark)}" for remark in document.remarks]
    return "\n\n".join(filter(None, parts)) + "\n"
