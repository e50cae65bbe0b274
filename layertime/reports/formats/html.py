"""A document and its figures as HTML that needs nothing else to open."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import astuple

from jinja2 import Environment, PackageLoader
from markupsafe import Markup, escape

from layertime.reports.document import Document, Table, Text, printable
from layertime.reports.figures.base import Plot
from layertime.reports.figures.picture.layout import Picture
from layertime.reports.figures.picture.scene import Point, Position, Shape
from layertime.support.version import VERSION


def render(
    document: Document,
    tiles: Sequence[tuple[str, str]],
    plots: Sequence[Plot],
    in_notebook: bool = False,
) -> str:
    """A page; or a part of a notebook's, where all but the main figure are folded away."""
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


def interactive_html(picture: Picture) -> str:
    from jinja2 import Environment, PackageLoader  # a still figure needs only matplotlib

    loader = PackageLoader("layertime.reports", "formats")
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"path": _path, "track": _track, "steps": _steps}
    return environment.get_template("im2col.html").render(
        picture=picture,
        scenes={"wide": picture.wide(), "narrow": picture.narrow()},
        last=Position(picture.rows - 1, picture.columns - 1),
    )


def _path(shape: Shape, position: Position) -> str:
    outlines = [[point.at(position) for point in outline] for outline in shape.outlines]
    return "".join("M" + " ".join(f"{x:.2f},{y:.2f}" for x, y in each) for each in outlines)


def _steps(point: Point) -> list[float]:
    """A step is multiplied by thousands of rows, so it keeps more digits than a place does."""
    return [float(f"{value:.8g}") for value in astuple(point)]


def _track(shape: Shape) -> str:
    """What the script needs to draw a shape again; nothing if it stays where it is."""
    if not any(point.moves for outline in shape.outlines for point in outline):
        return ""
    outlines = [list(map(_steps, outline)) for outline in shape.outlines]
    return json.dumps(outlines, separators=(",", ":"))
