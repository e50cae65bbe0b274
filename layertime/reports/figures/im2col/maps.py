"""The first panel and the last: the input with its window, and the output with its pixel."""

from __future__ import annotations

from dataclasses import dataclass, replace

from layertime.layers.conv_products import ConvShape
from layertime.reports.figures.base import RED
from layertime.reports.figures.im2col import blocks
from layertime.reports.figures.im2col.blocks import EDGE, Cell
from layertime.reports.figures.im2col.scene import (
    LINE_HEIGHT,
    MUTED,
    THINNEST,
    Area,
    Box,
    Label,
    Point,
    Scene,
    Shape,
    Style,
    Target,
    label_width,
)
from layertime.units import plural

PADDING = "#fbeea6"
TAPS = Style("#ea7a22", fill_opacity=0.85)
LIT_PIXEL = Style(RED, RED, 1.5)
LABEL_GAP = 6
SWATCH = 12


@dataclass(frozen=True)
class MapPanel:
    lit: Box
    bottom: float


def add_input(scene: Scene, area: Area, conv: ConvShape) -> MapPanel:
    window, (height, width) = conv.window, conv.size
    (above, before), (below, after) = window.pad, window.pad_after
    rows, columns = above + height + below, before + width + after
    top = scene.add_heading(area, "1  Input", "One image, with its channels as depth.")
    front, cell = _place(area, top, rows, columns, conv.channels, height_on_right=False)
    pixels = blocks.patch(front.corner, cell, (above, height), (before, width))
    padded = _with_visible_padding(front, pixels, conv)

    depth = blocks.depth_of(conv.channels)
    blocks.add_depth(scene, padded, blocks.INPUT, conv.channels, conv.groups, depth)
    if window.is_padded:
        scene.add_box(padded, Style(PADDING), "padding")
    scene.add_box(pixels, Style(blocks.INPUT.front), "input")
    scene.add_grid(front, rows, columns)
    scene.add_box(padded, Style(stroke=EDGE))
    span = _add_window(scene, front, cell, conv)
    scene.targets.append(Target(padded, span.point(0.5, 0.5), "input"))

    y = _add_sizes(scene, padded, conv.channels, conv.size, height_on_right=False)
    keys = _group_keys(blocks.INPUT.side, conv.channels, conv.groups, "channel")
    if window.is_padded:
        keys.append((PADDING, f"zeros that pad {height:,}×{width:,} to {rows:,}×{columns:,}"))
    y = _add_keys(scene, area, y, keys)
    widened = _stretched(cell)
    if min(span.width, span.height) < THINNEST:
        widened.append("the window")
    if padded != front:
        widened.append("the padding")
    return MapPanel(span.visible(), scene.add_scale_note(area, y, widened))


def add_output(scene: Scene, area: Area, conv: ConvShape, height_on_right: bool) -> MapPanel:
    rows, columns = conv.output_size
    top = scene.add_heading(area, "4  Output", "A map for each row of the product.")
    front, cell = _place(area, top, rows, columns, conv.filters, height_on_right)
    depth = blocks.depth_of(conv.filters)
    blocks.add_depth(scene, front, blocks.OUTPUT, conv.filters, conv.groups, depth)
    scene.add_box(front, Style(blocks.OUTPUT.front, EDGE), "output")
    scene.add_grid(front, rows, columns)

    corner = replace(front.corner, x_per_column=cell.width, y_per_row=cell.height)
    pixel = Box(corner, cell.width, cell.height).visible()
    blocks.add_shaft(scene, pixel, blocks.group_depth(conv.filters, conv.groups))
    scene.add_box(pixel, LIT_PIXEL, "lit-pixel")
    scene.targets.append(Target(front, pixel.point(0.5, 0.5), "output"))

    y = _add_sizes(scene, front, conv.filters, conv.output_size, height_on_right)
    y = _add_keys(scene, area, y, _group_keys(blocks.OUTPUT.side, conv.filters, conv.groups, "map"))
    widened = _stretched(cell)
    if min(cell.width, cell.height) < THINNEST:
        widened.append("the lit pixel")
    return MapPanel(pixel, scene.add_scale_note(area, y, widened))


def _place(
    area: Area, top: float, rows: int, columns: int, channels: int, height_on_right: bool
) -> tuple[Box, Cell]:
    """The front of a block, with room around it for its depth and its sizes."""
    depth = blocks.depth_of(channels)
    left = label_width(f"{channels:,}") + LABEL_GAP - depth / 2
    right = depth + THINNEST
    if height_on_right:
        right += label_width(f"{rows:,}") + LABEL_GAP
    else:
        left = max(left, label_width(f"{rows:,}") + LABEL_GAP)
    left = max(left, 0) + LABEL_GAP
    cell = Cell.fitting(rows, columns, area.width - left - right, area.tallest)
    corner = Point(area.left + left, top + max(depth, LINE_HEIGHT) + 12)
    return Box(corner, columns * cell.width, rows * cell.height), cell


def _with_visible_padding(front: Box, pixels: Box, conv: ConvShape) -> Box:
    def missing(pad: int, drawn: float) -> float:
        return max(THINNEST - drawn, 0) if pad else 0

    (above, before), (below, after) = conv.window.pad, conv.window.pad_after
    left = missing(before, pixels.left - front.left)
    top = missing(above, pixels.top - front.top)
    right = missing(after, front.right - pixels.right)
    bottom = missing(below, front.bottom - pixels.bottom)
    corner = front.corner.shifted(-left, -top)
    return Box(corner, left + front.width + right, top + front.height + bottom)


def _add_window(scene: Scene, front: Box, cell: Cell, conv: ConvShape) -> Box:
    """Gives the box that it spans."""
    window = conv.window
    down, across = window.stride
    corner = replace(front.corner, x_per_column=across * cell.width, y_per_row=down * cell.height)
    span = blocks.patch(corner, cell, (0, window.span[0]), (0, window.span[1]))
    blocks.add_shaft(scene, span.visible(), blocks.group_depth(conv.channels, conv.groups))
    row_runs, column_runs = map(blocks.runs_of_taps, window.kernel, window.dilation)
    taps = [
        blocks.patch(corner, cell, rows, columns).outline()
        for rows in row_runs
        for columns in column_runs
    ]
    scene.shapes.append(Shape(taps, TAPS, "taps"))
    scene.add_grid(span, *window.span)
    scene.add_box(span.visible(), Style(stroke=RED, stroke_width=1.5), "window")
    return span


def _add_sizes(
    scene: Scene, front: Box, channels: int, size: tuple[int, ...], height_on_right: bool
) -> float:
    height, width = size
    depth, middle = blocks.depth_of(channels), front.top + front.height / 2 + 5
    beside = Label(front.left - LABEL_GAP, middle, f"{height:,}", "right")
    if height_on_right:
        beside = Label(front.right + depth + LABEL_GAP, middle - depth, f"{height:,}")
    scene.labels += [
        Label(front.left + depth / 2 - LABEL_GAP, front.top - depth / 2, f"{channels:,}", "right"),
        beside,
        Label(front.left + front.width / 2, front.bottom + 17, f"{width:,}", "center"),
    ]
    return front.bottom + 24


def _group_keys(colour: str, count: int, groups: int, noun: str) -> list[tuple[str, str]]:
    if groups == 1:
        return []
    own = count // groups
    others = "the other group's" if groups == 2 else "the other groups'"
    return [
        (colour, f"this group's {plural(own, noun)}"),
        (blocks.OTHER_GROUPS, f"{others} {plural(count - own, noun)}"),
    ]


def _add_keys(scene: Scene, area: Area, y: float, keys: list[tuple[str, str]]) -> float:
    indent = SWATCH + LABEL_GAP
    beside = Area(area.left + indent, y, area.width - indent)
    for colour, meaning in keys:
        scene.add_box(Box(Point(area.left + 1, y + 3), SWATCH, SWATCH), Style(colour, EDGE, 0.6))
        y = scene.add_text(beside, y, meaning, MUTED)
    return y


def _stretched(cell: Cell) -> list[str]:
    return [] if cell.width == cell.height else ["the map's short side"]
