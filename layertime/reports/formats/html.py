"""A document and its figures as HTML that needs nothing else to open."""

from __future__ import annotations

import re
import secrets
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader
from markupsafe import Markup, escape

from layertime.reports.document import Document, Table, Text, printable
from layertime.reports.figures.base import Plot
from layertime.support.version import VERSION


def render(
    document: Document,
    tiles: Sequence[tuple[str, str]],
    plots: Sequence[Plot],
    in_notebook: bool = False,
) -> str:
    """A page; or a part of a notebook's, where all but the main figure are collapsed."""
    loader = PackageLoader("layertime.reports", "formats")
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"text": printable, "whole_flags": _whole_flags}
    answers = [block for block in document.blocks if isinstance(block, Text) and block.headline]
    # A notebook may show one report twice, and drawings on one page must not share ids.
    salt = secrets.token_hex() if in_notebook else ""
    return environment.get_template("report.html" if in_notebook else "page.html").render(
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
