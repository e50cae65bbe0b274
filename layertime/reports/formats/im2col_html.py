"""The im2col picture as inline SVG, with the style and the script that move its window."""

from __future__ import annotations

import json
from dataclasses import astuple

from layertime.reports.figures.im2col.layout import Picture
from layertime.reports.figures.im2col.scene import Point, Position, Shape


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
