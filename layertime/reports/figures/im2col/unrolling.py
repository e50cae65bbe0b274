"""The second panel: the window enlarged, and the column that it becomes."""

from __future__ import annotations

from dataclasses import dataclass

from layertime.layers.conv_products import ConvShape
from layertime.reports.figures.base import INK, RED
from layertime.reports.figures.im2col import blocks
from layertime.reports.figures.im2col.blocks import EDGE, Cell
from layertime.reports.figures.im2col.scene import (
    MUTED,
    Area,
    Box,
    Label,
    Point,
    Scene,
    Shape,
    Style,
    label_width,
)
from layertime.units import plural, shape_text

DEEPEST = 14
COLUMN_WIDTH = 22
ARROW_ROOM = 36
MOST_CHANNELS = 3  # drawn in the column; a gap stands for the rest
GAP_HEIGHT = 24
MOST_SHADES = 16
PALEST = 0.35


@dataclass(frozen=True)
class UnrollingPanel:
    window: Box
    column: Box
    art_top: float
    bottom: float


def add_unrolling(scene: Scene, area: Area, conv: ConvShape) -> UnrollingPanel:
    names = label_width(f"channel {conv.group_channels - 1:,}")
    room = max(area.width - names - COLUMN_WIDTH - ARROW_ROOM - DEEPEST, blocks.SHORTEST_SIDE)
    step, (rows, columns) = _step_shown(conv), conv.window.span
    cell = Cell.fitting(rows, columns + step, room, area.tallest - DEEPEST)
    lines = _description(conv, step, cell)
    art_top = scene.add_heading(area, "2  A window becomes a column", *lines) + 8

    top = art_top + 14
    window = _add_window(scene, Point(area.left + 1, top + DEEPEST), cell, conv, step)
    start = window.right + DEEPEST + 4
    column = _add_column(scene, Area(start + ARROW_ROOM - 4, top, 0, area.tallest), conv)
    level = top + min(column.height, window.height + DEEPEST) / 2
    scene.add_arrow([Point(start, level), Point(column.left, level)], "right")

    bottom = max(window.bottom, column.bottom)
    return UnrollingPanel(window, column, art_top, bottom)


def _description(conv: ConvShape, step: int, cell: Cell) -> list[str]:
    window = conv.window
    channels, values = plural(conv.group_channels, "channel"), plural(conv.depth, "value")
    lines = [f"{window.describe()}.", f"{channels} × {shape_text(window.kernel)} = {values}."]
    if step:
        lines.append("The next window is dashed.")
    axes = zip(window.kernel, window.dilation, strict=True)
    if any(taps > blocks.MOST_DILATED_TAPS and dilation > 1 for taps, dilation in axes):
        lines.append("Its gaps are too many to draw.")
    if cell.width != cell.height:
        lines.append("Its short side is widened.")
    return lines


def _step_shown(conv: ConvShape) -> int:
    """How many pixels to the right the next window is; 0 if there is none, or it is far away."""
    stride, span = conv.window.stride[1], conv.window.span[1]
    return stride if conv.output_size[1] > 1 and stride <= span + 3 else 0


def _shade(row: int, rows: int) -> Style:
    """Each row of the kernel has its own, by which it can be found again in the column."""
    darkness = row / (rows - 1) if rows > 1 else 0.6
    return Style(RED, fill_opacity=PALEST + (1 - PALEST) * darkness)


def _add_shaded(scene: Scene, boxes: list[Box], row: int, rows: int) -> None:
    outlines = [box.outline() for box in boxes]
    scene.shapes += [Shape(outlines, Style("#ffffff")), Shape(outlines, _shade(row, rows))]


def _add_window(scene: Scene, corner: Point, cell: Cell, conv: ConvShape, step: int) -> Box:
    window = conv.window
    rows, columns = window.span
    front = blocks.patch(corner, cell, (0, rows), (0, columns + step))
    depth = min(blocks.depth_of(conv.group_channels), DEEPEST)
    blocks.add_depth(scene, front, blocks.INPUT, conv.group_channels, 1, depth)
    scene.add_box(front, Style(blocks.INPUT.front, EDGE, 0.6))

    row_runs, column_runs = map(blocks.runs_of_taps, window.kernel, window.dilation)
    if window.kernel[0] <= MOST_SHADES:
        row_runs = [(tap * window.dilation[0], 1) for tap in range(window.kernel[0])]
    for row, run in enumerate(row_runs):
        taps = [blocks.patch(corner, cell, run, across).visible() for across in column_runs]
        _add_shaded(scene, taps, row, len(row_runs))
    scene.add_grid(front, rows, columns + step)
    scene.add_box(blocks.patch(corner, cell, (0, rows), (0, columns)), Style("none", RED, 2))
    if step:
        following = blocks.patch(corner, cell, (0, rows), (step, columns))
        scene.add_box(following, Style(stroke=INK, stroke_width=1.2, is_dashed=True), "next-window")
    return front


def _add_column(scene: Scene, area: Area, conv: ConvShape) -> Box:
    count = conv.group_channels
    has_gap = count > MOST_CHANNELS
    shown = [*range(MOST_CHANNELS - 1), count - 1] if has_gap else list(range(count))
    room = area.tallest - (GAP_HEIGHT if has_gap else 0)
    height = min(room / len(shown), conv.window.taps * COLUMN_WIDTH)
    y = area.top
    for channel in shown:
        if has_gap and channel == count - 1:
            _add_gap(scene, Box(Point(area.left, y), COLUMN_WIDTH, GAP_HEIGHT))
            y += GAP_HEIGHT
        box = Box(Point(area.left, y), COLUMN_WIDTH, height)
        _add_channel(scene, box, conv)
        name = f"channel {channel:,}"
        scene.labels.append(Label(box.right + 6, y + height / 2 + 5, name, colour=MUTED))
        y += height
    return Box(Point(area.left, area.top), COLUMN_WIDTH, y - area.top)


def _add_channel(scene: Scene, box: Box, conv: ConvShape) -> None:
    rows = conv.window.kernel[0] if conv.window.kernel[0] <= MOST_SHADES else 1
    for row in range(rows):
        band = Box(box.point(0, row / rows), box.width, box.height / rows)
        _add_shaded(scene, [band], row, rows)
    scene.add_grid(box, conv.window.taps, 1)
    scene.add_box(box, Style(stroke=INK))


def _add_gap(scene: Scene, box: Box) -> None:
    dots = [Box(box.point(0.5, share), 0, 0).visible().outline() for share in (0.25, 0.5, 0.75)]
    scene.shapes.append(Shape(dots, Style(INK)))
