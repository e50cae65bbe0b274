"""Maps as blocks: a grid of pixels in front, and the channels as depth."""

from __future__ import annotations

from dataclasses import dataclass

from layertime.reports.figures.base import RED
from layertime.reports.figures.im2col.scene import (
    THINNEST,
    Box,
    Outline,
    Point,
    Scene,
    Shape,
    Style,
)

LARGEST_CELL = 26
SHORTEST_SIDE = 16  # of a map, so that a pointer can find it
CHANNEL_DEPTH, DEEPEST = 7, 32
MOST_DILATED_TAPS = 16  # along an axis; more are drawn as one run
EDGE = "#5b6770"
SHAFT = Style("#fbc9a0", RED, 0.6, fill_opacity=0.7)


@dataclass(frozen=True)
class Colours:
    front: str
    side: str


INPUT = Colours("#bfe0f5", "#7dbde6")
OUTPUT = Colours("#bfe8d9", "#6cc7a8")
OTHER_GROUPS = "#e2e2e2"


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


def depth_of(channels: int) -> float:
    return min(channels * CHANNEL_DEPTH, DEEPEST)


def group_depth(channels: int, groups: int) -> float:
    return max(depth_of(channels) / groups, THINNEST)


def _sides(front: Box, near: float, far: float) -> list[Outline]:
    """The top and the right side of a block, between two depths."""
    sides = []
    for a, b in ((front.point(0, 0), front.point(1, 0)), (front.point(1, 0), front.point(1, 1))):
        corners = [(a, near), (b, near), (b, far), (a, far), (a, near)]
        sides.append([point.shifted(depth, -depth) for point, depth in corners])
    return sides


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
