"""The figure of `report -by`: for each grid, a group of bars for each of its rows."""

from __future__ import annotations

import textwrap
from functools import partial
from typing import Any

from matplotlib.figure import Figure

from layertime.reports.document import printable
from layertime.reports.figures import base as f
from layertime.reports.figures.base import Plot
from layertime.reports.pages.grid import cell_text, measure_text, work_text
from layertime.results.grid import Grid, Panel

HATCHES = ("", "////", "xxxx", "\\\\\\\\", "||||")  # fewer than the colours, so that pairs differ
ROW_GAP = 0.6  # in bars
BAR_HEIGHT, AROUND_A_PANEL = 0.22, 1.2
MOST_PANELS = 12


def grid_plots(grid: Grid) -> list[Plot]:
    panels = grid.panels[:MOST_PANELS]
    caption = f"A bar for each {grid.by[1]}. Each panel has its own scale."
    title = "Throughput"
    if len(panels) < len(grid.panels):
        title += f", in the first {len(panels)} of {len(grid.panels)} grids"
    height = 0.4 + sum(AROUND_A_PANEL + _height(panel) for panel in panels)
    return [Plot("grid", title, caption, partial(_draw, grid, panels), height)]


def _height(panel: Panel) -> float:
    return BAR_HEIGHT * (len(panel.cells) + ROW_GAP * len(panel.rows))


def _draw(grid: Grid, panels: list[Panel], figure: Figure) -> None:
    is_narrow = f.is_narrow(figure)
    figure.set_layout_engine("constrained", h_pad=0.1)
    if is_narrow:  # for titles of several lines
        figure.set_figheight(figure.get_figheight() + 0.3 * len(panels))
    columns = list(dict.fromkeys(column for panel in panels for column in panel.columns))
    handles: dict[str, Any] = {}
    stack = figure.subplots(len(panels), height_ratios=list(map(_height, panels)), squeeze=False)
    for axes, panel in zip(stack[:, 0], panels, strict=True):
        place, middles = 0.0, []
        for row in panel.rows:
            own = [column for column in panel.columns if (row, column) in panel.cells]
            middles.append(place + (len(own) - 1) / 2)
            for column in own:
                entry, style = panel.cells[row, column], columns.index(column)
                handles[column] = axes.barh(
                    place,
                    panel.value(entry),
                    0.9,
                    color=f.COLOURS[style % len(f.COLOURS)],
                    hatch=HATCHES[style % len(HATCHES)],
                    edgecolor="white",
                )
                f.write_after_bar(axes, cell_text(grid, panel, entry), panel.value(entry), place)
                place += 1
            place += ROW_GAP
        f.name_rows(axes, panel.rows, middles)
        longest = max(map(panel.value, panel.cells.values()))
        axes.set(xlim=(0, longest * (1.3 if is_narrow else 1.12)), ylim=(place - 0.8, -0.8))
        lines = [measure_text(panel), printable(work_text(panel))]
        lines = [x for line in lines for x in textwrap.wrap(line, 25 if is_narrow else 68)[:3]]
        axes.set_title("\n".join(lines), loc="left", size="medium", weight="bold")
    f.legend_below(figure, [handles[column] for column in columns], columns)
