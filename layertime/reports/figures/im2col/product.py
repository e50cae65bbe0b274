"""The third panel: the three matrices to one scale, placed so that like sides line up."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from layertime.layers.conv_products import ConvShape
from layertime.reports.figures.base import PINK
from layertime.reports.figures.im2col import blocks
from layertime.reports.figures.im2col.scene import (
    FINEST_GRID,
    LINE_HEIGHT,
    LIT,
    TEXT_SIZE,
    THINNEST,
    Area,
    Box,
    Label,
    Point,
    Scene,
    Style,
    Target,
    label_width,
)
from layertime.units import plural

GAP = 8  # between the matrices
LARGEST_SCALE = 18
LINK_ROOM = 22
LABEL_HEIGHT = 2 * LINE_HEIGHT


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
        (columns, (k, n), blocks.INPUT.side, "columns"),
        (product, (m, n), blocks.OUTPUT.side, "product"),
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
