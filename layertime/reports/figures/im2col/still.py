"""The picture in matplotlib, with the window where a page first shows it."""

from __future__ import annotations

from typing import Any

from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.path import Path

from layertime.reports.figures.base import INK
from layertime.reports.figures.im2col.layout import Picture
from layertime.reports.figures.im2col.scene import Area, Label, Position, Shape

POINTS_AN_INCH = 72
MARGIN, TITLE_ROOM = 0.2, 0.6  # inches


def draw_still(picture: Picture, figure: Figure) -> None:
    width, scene = figure.get_figwidth(), picture.wide()
    # A file has no caption, so it carries what a page says around the picture.
    below = Area(0, scene.height, scene.width)
    sentence = f"{picture.readout_at(picture.start)}, counting from 0."
    bottom = scene.add_text(below, below.top + 10, sentence, INK)
    for note in picture.notes:
        bottom = scene.add_text(below, bottom, note)

    inches_a_unit = (width - 2 * MARGIN) / scene.width
    height = TITLE_ROOM + bottom * inches_a_unit + MARGIN
    figure.set_layout_engine("none")  # text must keep its size against the shapes
    figure.set_figheight(height)
    frame = (
        MARGIN / width,
        MARGIN / height,
        1 - 2 * MARGIN / width,
        bottom * inches_a_unit / height,
    )
    axes = figure.add_axes(frame, xlim=(0, scene.width), ylim=(bottom, 0))
    axes.set_axis_off()
    points_a_unit = inches_a_unit * POINTS_AN_INCH
    for shape in scene.shapes:
        axes.add_patch(_patch(shape, picture.start, points_a_unit))
    for label in scene.labels:
        _write(axes, label, points_a_unit)


def _patch(shape: Shape, position: Position, points_a_unit: float) -> PathPatch:
    paths = [Path([point.at(position) for point in outline]) for outline in shape.outlines]
    style = shape.style
    return PathPatch(
        Path.make_compound_path(*paths),
        facecolor=to_rgba(style.fill, style.fill_opacity),
        edgecolor=style.stroke,
        linewidth=style.stroke_width * points_a_unit,
        linestyle="--" if style.is_dashed else "-",
        joinstyle="round",
        clip_on=False,
    )


def _write(axes: Any, label: Label, points_a_unit: float) -> None:
    axes.text(
        label.x,
        label.y,
        label.text,
        ha=label.align,
        color=label.colour,
        size=label.size * points_a_unit,
        weight="bold" if label.is_bold else "normal",
    )
