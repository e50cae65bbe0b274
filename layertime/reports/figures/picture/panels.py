"""The panels between the maps: a window as a column, the product, and the measured stages."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from layertime.layers.window import ConvShape
from layertime.reports.document import ms_text, ratio, share_text
from layertime.reports.figures.base import INK, PINK, RED, label
from layertime.reports.figures.picture import maps
from layertime.reports.figures.picture.maps import EDGE, Cell
from layertime.reports.figures.picture.scene import (
    FINEST_GRID,
    LINE_HEIGHT,
    LIT,
    MUTED,
    TEXT_SIZE,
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
from layertime.reports.figures.stages import stage_colour
from layertime.reports.pages.stages import kernel_name, measured_stages
from layertime.results.explanation import Explanation
from layertime.results.limits import judge
from layertime.support.units import plural, shape_text

# The window and its column.
DEEPEST = 14
COLUMN_WIDTH = 22
ARROW_ROOM = 36
MOST_CHANNELS = 3  # drawn in the column; a gap stands for the rest
GAP_HEIGHT = 24
MOST_SHADES = 16
PALEST = 0.35
# The product.
GAP = 8  # between the matrices
LARGEST_SCALE = 18
LINK_ROOM = 22
LABEL_HEIGHT = 2 * LINE_HEIGHT
# The list of stages.
ROW_HEIGHT, BASELINE, BAR_HEIGHT = 23, 15, 4
SHARE_WIDTH = 52
LONGEST_NAME = 17
TRACK = Style("#f0f0f0")


@dataclass(frozen=True)
class UnrollingPanel:
    window: Box
    column: Box
    art_top: float
    bottom: float


def add_unrolling(scene: Scene, area: Area, conv: ConvShape) -> UnrollingPanel:
    names = label_width(f"channel {conv.group_channels - 1:,}")
    room = max(area.width - names - COLUMN_WIDTH - ARROW_ROOM - DEEPEST, maps.SHORTEST_SIDE)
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
    if any(taps > maps.MOST_DILATED_TAPS and dilation > 1 for taps, dilation in axes):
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
    front = maps.patch(corner, cell, (0, rows), (0, columns + step))
    depth = min(maps.depth_of(conv.group_channels), DEEPEST)
    maps.add_depth(scene, front, maps.INPUT, conv.group_channels, 1, depth)
    scene.add_box(front, Style(maps.INPUT.front, EDGE, 0.6))

    row_runs, column_runs = map(maps.runs_of_taps, window.kernel, window.dilation)
    if window.kernel[0] <= MOST_SHADES:
        row_runs = [(tap * window.dilation[0], 1) for tap in range(window.kernel[0])]
    for row, run in enumerate(row_runs):
        taps = [maps.patch(corner, cell, run, across).visible() for across in column_runs]
        _add_shaded(scene, taps, row, len(row_runs))
    scene.add_grid(front, rows, columns + step)
    scene.add_box(maps.patch(corner, cell, (0, rows), (0, columns)), Style("none", RED, 2))
    if step:
        following = maps.patch(corner, cell, (0, rows), (step, columns))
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


@dataclass(frozen=True)
class ProductPanel:
    lit_column: Box
    product: Box
    art_top: float
    bottom: float


def add_product(
    scene: Scene, area: Area, conv: ConvShape, how_often: str, text_width: float
) -> ProductPanel:
    m, k, n = conv.group_filters, conv.depth, conv.pixels
    art_top = 10 + scene.add_heading(
        replace(area, width=text_width),
        "3  One GEMM does every window",
        f"M = {plural(m, 'filter')}, K = {plural(k, 'value')}, N = {plural(n, 'window')}.",
        how_often,
    )
    weights_name = ("weights, M×K", f"{m:,}×{k:,}")
    columns_name = ("columns, K×N", f"{k:,}×{n:,}")
    product_name = ("output, M×N", f"{m:,}×{n:,}")
    left_room = label_width(*weights_name, *columns_name)
    right_room = label_width(*product_name)
    width, height = area.width - GAP, area.tallest - GAP
    fits = [width / (k + n), (width - left_room) / n, (width - right_room) / k, height / (k + m)]
    scale = max(min(*fits, LARGEST_SCALE), 0)
    m_side, k_side, n_side = (max(count * scale, THINNEST) for count in (m, k, n))

    left_width = max(k_side, left_room)
    spare = width - left_width - max(n_side, right_room)
    x = area.left + spare / 2 + left_width + GAP
    y = art_top + max(LINK_ROOM + k_side, LABEL_HEIGHT + GAP) + GAP  # the product's corner is x, y
    weights = Box(Point(x - GAP - k_side, y), k_side, m_side)
    columns = Box(Point(x, y - GAP - k_side), n_side, k_side)
    product = Box(Point(x, y), n_side, m_side)
    for box, shape, colour, part in (
        (weights, (m, k), PINK, "weights"),
        (columns, (k, n), maps.INPUT.side, "columns"),
        (product, (m, n), maps.OUTPUT.side, "product"),
    ):
        scene.add_box(box, Style(colour), part)
        if scale >= FINEST_GRID:
            scene.add_grid(box, *shape)
    lit_column = _column_of(columns, conv)
    scene.add_box(lit_column, LIT, "lit-column")
    scene.add_box(_column_of(product, conv), LIT, "lit-product")
    both = Box(columns.corner.shifted(0, -GAP), n_side, product.bottom - columns.top + 2 * GAP)
    scene.targets.append(Target(both, lit_column.point(0.5, 0.5), "matrix"))

    beside_columns = min(columns.top + (k_side - LABEL_HEIGHT) / 2, y - LABEL_HEIGHT - 2)
    _add_name(scene, weights.right, beside_columns, columns_name, "right")
    _add_name(scene, weights.right, product.bottom + 5, weights_name, "right")
    _add_name(scene, product.left + 4, product.bottom + 5, product_name, "left")
    bottom = product.bottom + LABEL_HEIGHT + 8
    widened = [name for name, count in (("M", m), ("K", k), ("N", n)) if count * scale < THINNEST]
    if widened:
        bottom = scene.add_scale_note(area, bottom, widened)
    elif scale < THINNEST:
        bottom = scene.add_text(area, bottom + 4, "To one scale, but for the lit column.")
    else:
        bottom = scene.add_text(area, bottom + 4, "To one scale.")
    return ProductPanel(lit_column, product, art_top, bottom)


def _column_of(matrix: Box, conv: ConvShape) -> Box:
    """The windows go into the matrix row by row."""
    width = matrix.width / conv.pixels
    corner = replace(matrix.corner, x_per_row=conv.output_size[1] * width, x_per_column=width)
    return Box(corner, width, matrix.height).visible()


def _add_name(
    scene: Scene, x: float, top: float, lines: tuple[str, str], align: Literal["left", "right"]
) -> None:
    name, size = lines
    scene.labels.append(Label(x, top + TEXT_SIZE, name, align))
    scene.labels.append(Label(x, top + TEXT_SIZE + LINE_HEIGHT, size, align, is_bold=True))


def add_stage_list(scene: Scene, area: Area, facts: Explanation) -> float:
    """Gives the y below it."""
    layer, run = facts.layer, facts.runs[0]
    y = scene.add_heading(area, "Measured stages", f"The {kernel_name(facts)} kernel, for a batch.")
    if run.wrong_layers:
        y = scene.add_text(area, y, "It computes wrong results.", RED)
    whole_ms = judge([layer], run).ms
    right = area.left + area.width

    def add_row(name: str, ms: float, is_pass: bool) -> None:
        baseline = y + BASELINE
        share = share_text(ratio(ms, whole_ms))
        scene.labels += [
            Label(area.left, baseline, label(name, LONGEST_NAME), is_bold=is_pass),
            Label(right - SHARE_WIDTH, baseline, f"{ms_text(ms)} ms", "right", is_bold=is_pass),
            Label(right, baseline, share, "right", is_bold=is_pass),
        ]

    for direction, timing in layer.passes:
        y += 8
        add_row(direction, timing.mean_ms, is_pass=True)
        y += ROW_HEIGHT
        rule = [Point(area.left, y - 2), Point(right, y - 2)]
        scene.shapes.append(Shape([rule], Style(stroke=MUTED, stroke_width=0.8)))
        for stage in measured_stages(timing):
            share = min(ratio(stage.ms, whole_ms) or 0, 1)
            corner = Point(area.left, y + ROW_HEIGHT - BAR_HEIGHT)
            scene.add_box(Box(corner, area.width, BAR_HEIGHT), TRACK)
            scene.add_box(
                Box(corner, area.width * share, BAR_HEIGHT), Style(stage_colour(stage.key))
            )
            add_row(stage.name, stage.ms, is_pass=False)
            y += ROW_HEIGHT
    return y
