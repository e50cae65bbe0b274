"""A drawing as plain data, in units of about a pixel, with y downwards.

Whatever follows the window moves in proportion to the window's row and column. So a point carries
its steps, and neither matplotlib nor the page's script needs to know what a convolution is.
"""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from layertime.reports.figures.base import INK, RED
from layertime.support.units import listing

TEXT_SIZE, HEADING_SIZE, LINE_HEIGHT = 14, 16, 19
CHARACTER_WIDTH = 0.56 * TEXT_SIZE  # of prose in DejaVu Sans, the widest of the usual fonts
DIGIT_WIDTH = 0.68 * TEXT_SIZE  # in its bold, with a comma now and then
THINNEST = 3  # anything thinner is widened to this
FINEST_GRID = 4
MUTED = "#555555"
ARROW_LENGTH, ARROW_HALF_WIDTH, ARROW_CLEARANCE = 9, 4.5, 2
NO_BREAK = "\N{NO-BREAK SPACE}"


class Position(NamedTuple):
    """Of the window, which is also the place of its output."""

    row: int
    column: int


@dataclass(frozen=True)
class Point:
    """`x` and `y` are where it is for the first window."""

    x: float
    y: float
    x_per_row: float = 0
    x_per_column: float = 0
    y_per_row: float = 0

    @property
    def moves(self) -> bool:
        return bool(self.x_per_row or self.x_per_column or self.y_per_row)

    def at(self, position: Position) -> tuple[float, float]:
        x = self.x + position.row * self.x_per_row + position.column * self.x_per_column
        return x, self.y + position.row * self.y_per_row

    def shifted(self, right: float, down: float) -> Point:
        return replace(self, x=self.x + right, y=self.y + down)

    def with_x(self, x: float) -> Point:
        """The point that stays level with this one, on a vertical line."""
        return Point(x, self.y, y_per_row=self.y_per_row)

    def with_y(self, y: float) -> Point:
        return replace(self, y=y, y_per_row=0)


Outline = list[Point]


@dataclass(frozen=True)
class Box:
    corner: Point  # the top left one
    width: float
    height: float

    @property
    def left(self) -> float:
        return self.corner.x

    @property
    def top(self) -> float:
        return self.corner.y

    @property
    def right(self) -> float:
        return self.left + self.width

    @property
    def bottom(self) -> float:
        return self.top + self.height

    def point(self, across: float, down: float) -> Point:
        """By shares of its width and height: (0.5, 0.5) is the centre."""
        return self.corner.shifted(across * self.width, down * self.height)

    def outline(self) -> Outline:
        return [self.point(*shares) for shares in ((0, 0), (1, 0), (1, 1), (0, 1), (0, 0))]

    def visible(self) -> Box:
        """Widened about its centre, if it is too thin to see."""
        width, height = max(self.width, THINNEST), max(self.height, THINNEST)
        return Box(self.point(0.5, 0.5).shifted(-width / 2, -height / 2), width, height)


@dataclass(frozen=True)
class Style:
    fill: str = "none"
    stroke: str = "none"
    stroke_width: float = 1
    fill_opacity: float = 1
    is_dashed: bool = False


LIT = Style(fill=RED)
LINK = Style(stroke=RED, stroke_width=1.5)
GRID = Style(stroke="#ffffff", stroke_width=0.7)


@dataclass(frozen=True)
class Shape:
    outlines: list[Outline]
    style: Style
    part: str = ""  # its name in a page, if it is one of the main parts


@dataclass(frozen=True)
class Label:
    x: float
    y: float  # of the baseline
    text: str
    align: Literal["left", "center", "right"] = "left"
    colour: str = INK
    is_bold: bool = False
    size: float = TEXT_SIZE


@dataclass(frozen=True)
class Target:
    """Where a pointer moves the window: to the place that brings `mark` nearest to it."""

    box: Box
    mark: Point
    kind: Literal["input", "matrix", "output"]


@dataclass(frozen=True)
class Area:
    """The room for a panel. It takes as much height as it needs, and `tallest` limits its art."""

    left: float
    top: float
    width: float
    tallest: float = 0


@dataclass
class Scene:
    width: float
    height: float = 0
    shapes: list[Shape] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)  # in front of all the shapes
    targets: list[Target] = field(default_factory=list)

    def add_box(self, box: Box, style: Style, part: str = "") -> None:
        self.shapes.append(Shape([box.outline()], style, part))

    def add_grid(self, box: Box, rows: int, columns: int) -> None:
        """The lines between cells, along each axis on which they can be told apart."""
        lines = []
        if box.height / rows >= FINEST_GRID:
            lines += [[box.point(0, i / rows), box.point(1, i / rows)] for i in range(1, rows)]
        if box.width / columns >= FINEST_GRID:
            shares = [i / columns for i in range(1, columns)]
            lines += [[box.point(share, 0), box.point(share, 1)] for share in shares]
        if lines:
            self.shapes.append(Shape(lines, GRID))

    def add_arrow(self, route: Outline, heading: Literal["left", "right", "down"]) -> None:
        dx, dy = {"left": (-1, 0), "right": (1, 0), "down": (0, 1)}[heading]
        tip = route[-1].shifted(-dx * ARROW_CLEARANCE, -dy * ARROW_CLEARANCE)
        neck = tip.shifted(-dx * ARROW_LENGTH, -dy * ARROW_LENGTH)
        barbs = [
            neck.shifted(dy * side, dx * side) for side in (ARROW_HALF_WIDTH, -ARROW_HALF_WIDTH)
        ]
        self.shapes += [Shape([[*route[:-1], neck]], LINK), Shape([[tip, *barbs, tip]], LIT)]

    def add_heading(self, area: Area, title: str, *paragraphs: str) -> float:
        """Gives the y below it, as `add_text` does."""
        baseline = area.top + HEADING_SIZE
        self.labels.append(Label(area.left, baseline, title, is_bold=True, size=HEADING_SIZE))
        y = baseline + 6
        for paragraph in paragraphs:
            y = self.add_text(area, y, paragraph)
        return y

    def add_text(self, area: Area, top: float, text: str, colour: str = MUTED) -> float:
        for line in _wrapped(text, int(area.width / CHARACTER_WIDTH)):
            self.labels.append(Label(area.left, top + TEXT_SIZE, line, colour=colour))
            top += LINE_HEIGHT
        return top

    def add_scale_note(self, area: Area, top: float, widened: Sequence[str]) -> float:
        if not widened:
            return top
        verb = "is" if len(widened) == 1 else "are"
        note = f"Not to scale: {listing(widened)} {verb} widened."
        return self.add_text(area, top + 4, note, colour=INK)


def _wrapped(text: str, characters: int) -> list[str]:
    """At commas and colons if it can, so that `N = 729 windows` stays on one line."""
    clauses = [
        clause.replace(" ", NO_BREAK) if len(clause) <= characters else clause
        for clause in re.split("(?<=[,:]) ", text)
    ]
    lines = textwrap.wrap(" ".join(clauses), characters, break_on_hyphens=False)
    return [line.replace(NO_BREAK, " ") for line in lines]


def label_width(*lines: str) -> float:
    """Enough for the longest of some lines of digits."""
    return max(map(len, lines)) * DIGIT_WIDTH
