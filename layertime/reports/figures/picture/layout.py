"""The whole picture: its panels and arrows, for a wide page or a phone, still or as a live SVG.

The arrows keep to lanes between the panels, so that they cross no text wherever the window is.
"""

from __future__ import annotations

import json
from dataclasses import astuple, replace
from typing import Any

from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.path import Path

from layertime.layers.window import ConvShape
from layertime.reports.figures.base import INK, filled_template
from layertime.reports.figures.picture.maps import add_input, add_output
from layertime.reports.figures.picture.panels import add_product, add_stage_list, add_unrolling
from layertime.reports.figures.picture.scene import Area, Label, Point, Position, Scene, Shape
from layertime.reports.pages.stages import how_often, picture_notes, readout
from layertime.results.explanation import Explanation

# `formats/im2col.css` chooses between them, so that text stays large enough.
WIDE, NARROW = 1000, 334
PANEL_GAP = 22
MARGIN = 4
POINTS_AN_INCH = 72
BORDER, TITLE_ROOM = 0.2, 0.6  # inches


class Picture:
    """Of a convolution in one or two dimensions. The first is drawn as a map of one row."""

    def __init__(self, facts: Explanation, conv: ConvShape) -> None:
        self.facts = facts
        self.notes = picture_notes(facts, conv)
        self.readout = readout(conv)
        self.how_often = how_often(facts, conv)
        if len(conv.size) == 1:
            conv = replace(conv, size=(1, *conv.size), window=conv.window.on_axes(None, 0))
        self.conv = conv
        self.rows, self.columns = conv.output_size
        self.start = Position(self.rows // 3, self.columns // 2)

    def readout_at(self, position: Position) -> str:
        row, column = position
        index = row * self.columns + column
        return self.readout.format(row=f"{row:,}", column=f"{column:,}", index=f"{index:,}")

    def wide(self) -> Scene:
        scene, conv = Scene(WIDE), self.conv
        source = add_input(scene, Area(0, 0, 300, tallest=190), conv)
        unrolling = add_unrolling(scene, Area(345, 0, 340, tallest=180), conv)
        stages_bottom = add_stage_list(scene, Area(715, 0, 284), self.facts)
        top = max(source.bottom, unrolling.bottom, stages_bottom) + PANEL_GAP
        foot = unrolling.column.point(0.5, 1)
        area = Area(0, top, 670, tallest=230)
        gemm = add_product(scene, area, conv, self.how_often, text_width=foot.x - 12)
        output = add_output(scene, Area(715, top, 284, tallest=165), conv, height_on_right=True)

        start, end = source.lit.point(1, 0.5), unrolling.window.point(0, 0.5)
        scene.add_arrow([start, start.with_x(318), end.with_x(318), end], "right")
        end = gemm.lit_column.point(0.5, 0)
        scene.add_arrow([foot, foot.with_y(gemm.art_top), end.with_y(gemm.art_top), end], "down")
        start, end = gemm.product.point(1, 0.5), output.lit.point(0, 0.5)
        scene.add_arrow([start, start.with_x(695), end.with_x(695), end], "right")
        scene.height = max(gemm.bottom, output.bottom) + MARGIN
        return scene

    def narrow(self) -> Scene:
        scene, conv = Scene(NARROW), self.conv
        width, lane = NARROW - 16, NARROW - 3
        source = add_input(scene, Area(0, 0, width, tallest=200), conv)
        area = Area(0, source.bottom + PANEL_GAP, width, tallest=130)
        unrolling = add_unrolling(scene, area, conv)
        area = Area(0, unrolling.bottom + PANEL_GAP, width, tallest=220)
        gemm = add_product(scene, area, conv, self.how_often, text_width=width)
        area = Area(0, gemm.bottom + PANEL_GAP, width, tallest=150)
        output = add_output(scene, area, conv, height_on_right=False)
        area = Area(0, output.bottom + PANEL_GAP, NARROW - 1)
        scene.height = add_stage_list(scene, area, self.facts) + MARGIN

        def from_above(start: Point, level: float, end: Point) -> list[Point]:
            return [start, start.with_x(lane), Point(lane, level), end.with_y(level), end]

        end = unrolling.window.point(0, 0).shifted(8, 0)
        scene.add_arrow(from_above(source.lit.point(1, 0.5), unrolling.art_top, end), "down")
        foot = unrolling.column.point(0.5, 1)
        route = from_above(foot.shifted(0, 10), gemm.art_top, gemm.lit_column.point(0.5, 0))
        scene.add_arrow([foot, *route], "down")
        start, end = gemm.product.point(1, 0.5), output.lit.point(1, 0.5)
        scene.add_arrow([start, start.with_x(lane), end.with_x(lane), end], "left")
        return scene


def draw_still(picture: Picture, figure: Figure) -> None:
    width, scene = figure.get_figwidth(), picture.wide()
    # A file has no caption, so it carries what a page says around the picture.
    below = Area(0, scene.height, scene.width)
    sentence = f"{picture.readout_at(picture.start)}, counting from 0."
    bottom = scene.add_text(below, below.top + 10, sentence, INK)
    for note in picture.notes:
        bottom = scene.add_text(below, bottom, note)

    inches_a_unit = (width - 2 * BORDER) / scene.width
    height = TITLE_ROOM + bottom * inches_a_unit + BORDER
    figure.set_layout_engine("none")  # text must keep its size against the shapes
    figure.set_figheight(height)
    frame = (
        BORDER / width,
        BORDER / height,
        1 - 2 * BORDER / width,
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


def interactive_html(picture: Picture) -> str:
    return filled_template(
        "im2col.html",
        {"path": _path, "track": _track, "steps": _steps},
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
