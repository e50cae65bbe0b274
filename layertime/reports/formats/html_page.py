"""A document and its figures as HTML that needs nothing else to open."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader

from layertime.reports.document import Document, Table, Text, printable
from layertime.reports.figures.base import Plot
from layertime.version import VERSION

PAGE, FRAGMENT = "page.html", "report.html"  # a file of its own; a part of a notebook's page


def render(
    document: Document,
    tiles: Sequence[tuple[str, str]],
    plots: Sequence[Plot],
    template: str = PAGE,
) -> str:
    loader = PackageLoader("layertime.reports", "formats")
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["text"] = printable
    answers = [block for block in document.blocks if isinstance(block, Text) and block.headline]
    # A notebook shows many reports on one page, where their drawings must not share ids.
    salt = hashlib.sha256(ascii((document, tiles)).encode()).hexdigest()
    return environment.get_template(template).render(
        document=document,
        tiles=tiles,
        answers=answers,
        figures=[(plot, plot.html(f"{salt} {index}")) for index, plot in enumerate(plots)],
        blocks=[
            (block, isinstance(block, Table)) for block in document.blocks if block not in answers
        ],
        version=VERSION,
    )
