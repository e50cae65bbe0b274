"""A document and its figures as HTML that needs nothing else to open."""

from __future__ import annotations

import re
import secrets
from collections.abc import Sequence

from markupsafe import Markup, escape

from layertime.reports.document import Document, Table, Text, Tile, printable
from layertime.reports.figures.base import Plot, filled_template
from layertime.support.version import VERSION


def render(
    document: Document,
    tiles: Sequence[Tile],
    plots: Sequence[Plot],
    in_notebook: bool = False,
) -> str:
    """A page; or a part of a notebook's, where all but the main figure are collapsed."""
    answers = [block for block in document.blocks if isinstance(block, Text) and block.headline]
    # A notebook may show one report twice, and drawings on one page must not share ids.
    salt = secrets.token_hex() if in_notebook else ""
    return filled_template(
        "report.html" if in_notebook else "page.html",
        {"text": printable, "whole_flags": _whole_flags},
        in_notebook=in_notebook,
        document=document,
        tiles=tiles,
        answers=answers,
        figures=[(plot, plot.html(f"{salt} {index}")) for index, plot in enumerate(plots)],
        blocks=[
            (block, isinstance(block, Table)) for block in document.blocks if block not in answers
        ],
        version=VERSION,
    )


def _whole_flags(text: str) -> Markup:
    """A browser would break a line after the hyphen of -iterations."""
    flag = r"(?<= )-[a-z][a-z-]{,20}\b"
    return Markup(re.sub(flag, r'<span class="flag">\g<0></span>', str(escape(text))))
