"""The first panel and the last: the input with its window, and the output with its pixel."""

from __future__ import annotations

from dataclasses import dataclass, replace

from layertime.layers.window import ConvShape
from layertime.reports.figures.base import RED
from layertime.reports.figures.picture.scene import (
    LINE_HEIGHT,
    MUTED,
    THINNEST,
    Area,
    Box,
    Label,
    Outline,
    Point,
    Scene,
    Shape,
    Style,
    Target,
    label_width,
)
from layertime.support.units import plural

LARGEST_CELL = 26
SHORTEST_SIDE = 16  # of a map, so that a pointer can find it
CHANNEL_DEPTH, DEEPEST = 7, 32
MOST_DILATED_TAPS = 16  # along an axis; more are drawn as one run
EDGE = "#5b6770"
SHAFT = Style("#fbc9a0", RED, 0.6, fill_opacity=0.7)
PADDING = "#fbeea6"
TAPS = Style("#ea7a22", fill_opacity=0.85)
LIT_PIXEL = Style(RED, RED, 1.5)
LABEL_GAP = 6
SWATCH = 12
OTHER_GROUPS = "#e2e2e2"


@dataclass(frozen=True)
class Colours:
    front: str
    side: str


INPUT = Colours("#bfe0f5", "#7dbde6")
OUTPUT = Colours("#bfe8d9", "#6cc7a8")


@dataclass(frozen=True)
class Cell:
    """The size at which one pixel is drawn."""

    width: float
    height: float

    @staticmethod
    def fitting(rows: int, columns: int, width: float, height: float) -> Cell:
        """Square, unless that would leave a mere line of the map."""
        side = min(width / columns, height / rows, LARGEST_CELL)
        return Cell(max(side, SHORTEST_SIDE / columns), max(side, SHORTEST_SIDE / rows))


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
    pixels = patch(front.corner, cell, (above, height), (before, width))
    padded = _with_visible_padding(front, pixels, conv)

    depth = depth_of(conv.channels)
    add_depth(scene, padded, INPUT, conv.channels, conv.groups, depth)
    if window.is_padded:
        scene.add_box(padded, Style(PADDING), "padding")
    scene.add_box(pixels, Style(INPUT.front), "input")
    scene.add_grid(front, rows, columns)
    scene.add_box(padded, Style(stroke=EDGE))
    span = _add_window(scene, front, cell, conv)
    scene.targets.append(Target(padded, span.point(0.5, 0.5), "input"))

    y = _add_sizes(scene, padded, conv.channels, conv.size, height_on_right=False)
    keys = _group_keys(INPUT.side, conv.channels, conv.groups, "channel")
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
    depth = depth_of(conv.filters)
    add_depth(scene, front, OUTPUT, conv.filters, conv.groups, depth)
    scene.add_box(front, Style(OUTPUT.front, EDGE), "output")
    scene.add_grid(front, rows, columns)

    corner = replace(front.corner, x_per_column=cell.width, y_per_row=cell.height)
    pixel = Box(corner, cell.width, cell.height).visible()
    add_shaft(scene, pixel, group_depth(conv.filters, conv.groups))
    scene.add_box(pixel, LIT_PIXEL, "lit-pixel")
    scene.targets.append(Target(front, pixel.point(0.5, 0.5), "output"))

    y = _add_sizes(scene, front, conv.filters, conv.output_size, height_on_right)
    y = _add_keys(scene, area, y, _group_keys(OUTPUT.side, conv.filters, conv.groups, "map"))
    widened = _stretched(cell)
    if min(cell.width, cell.height) < THINNEST:
        widened.append("the lit pixel")
    return MapPanel(pixel, scene.add_scale_note(area, y, widened))


def _place(
    area: Area, top: float, rows: int, columns: int, channels: int, height_on_right: bool
) -> tuple[Box, Cell]:
    """The front of a block, with room around it for its depth and its sizes."""
    depth = depth_of(channels)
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
    span = patch(corner, cell, (0, window.span[0]), (0, window.span[1]))
    add_shaft(scene, span.visible(), group_depth(conv.channels, conv.groups))
    row_runs, column_runs = map(runs_of_taps, window.kernel, window.dilation)
    taps = [
        patch(corner, cell, rows, columns).outline() for rows in row_runs for columns in column_runs
    ]
    scene.shapes.append(Shape(taps, TAPS, "taps"))
    scene.add_grid(span, *window.span)
    scene.add_box(span.visible(), Style(stroke=RED, stroke_width=1.5), "window")
    return span


def _add_sizes(
    scene: Scene, front: Box, channels: int, size: tuple[int, ...], height_on_right: bool
) -> float:
    height, width = size
    depth, middle = depth_of(channels), front.top + front.height / 2 + 5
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
        (OTHER_GROUPS, f"{others} {plural(count - own, noun)}"),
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


def depth_of(channels: int) -> float:
    return min(channels * CHANNEL_DEPTH, DEEPEST)


def group_depth(channels: int, groups: int) -> float:
    return max(depth_of(channels) / groups, THINNEST)


def add_depth(
    scene: Scene, front: Box, colours: Colours, channels: int, groups: int, depth: float
) -> None:
    """The first group's channels are in colour, and lie in front of the others."""
    own = max(depth / groups, THINNEST)
    if groups > 1:
        scene.shapes.append(Shape(_sides(front, own, depth), Style(OTHER_GROUPS, EDGE, 0.6)))
    scene.shapes.append(Shape(_sides(front, 0, own), Style(colours.side, EDGE, 0.6)))
    if channels > 1 and depth / channels >= THINNEST:
        rim = [front.point(0, 0), front.point(1, 0), front.point(1, 1)]
        depths = [depth * channel / channels for channel in range(1, channels)]
        lines = [[point.shifted(each, -each) for point in rim] for each in depths]
        scene.shapes.append(Shape(lines, Style(stroke=EDGE, stroke_width=0.6)))


def add_shaft(scene: Scene, front: Box, depth: float) -> None:
    """Shows that a lit patch goes through all of its group's channels."""
    scene.shapes.append(Shape(_sides(front, 0, depth), SHAFT))


def _sides(front: Box, near: float, far: float) -> list[Outline]:
    """The top and the right side of a block, between two depths."""
    sides = []
    for a, b in ((front.point(0, 0), front.point(1, 0)), (front.point(1, 0), front.point(1, 1))):
        corners = [(a, near), (b, near), (b, far), (a, far), (a, near)]
        sides.append([point.shifted(depth, -depth) for point, depth in corners])
    return sides


def runs_of_taps(taps: int, dilation: int) -> list[tuple[int, int]]:
    """Along one axis of a window, the first pixel and the length of each run that it reads."""
    if dilation == 1 or taps > MOST_DILATED_TAPS:
        return [(0, (taps - 1) * dilation + 1)]
    return [(tap * dilation, 1) for tap in range(taps)]


def patch(corner: Point, cell: Cell, rows: tuple[int, int], columns: tuple[int, int]) -> Box:
    """`rows` and `columns` are runs, counted from `corner`."""
    (first_row, height), (first_column, width) = rows, columns
    start = corner.shifted(first_column * cell.width, first_row * cell.height)
    return Box(start, width * cell.width, height * cell.height)
