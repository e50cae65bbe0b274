"""The panel of measured stages, with the times and shares that the table of stages has."""

from __future__ import annotations

from layertime.reports.document import ms_text, ratio, share_text
from layertime.reports.figures.base import RED, label
from layertime.reports.figures.im2col.scene import (
    MUTED,
    Area,
    Box,
    Label,
    Point,
    Scene,
    Shape,
    Style,
)
from layertime.reports.figures.stages import stage_colour
from layertime.reports.pages.im2col_picture import kernel_name
from layertime.reports.pages.measured_stages import measured_stages
from layertime.results.explanation import Explanation
from layertime.results.limits import judge

ROW_HEIGHT, BASELINE, BAR_HEIGHT = 23, 15, 4
SHARE_WIDTH = 52
LONGEST_NAME = 17
TRACK = Style("#f0f0f0")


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

    for direction, timing in zip(("forward", "backward"), layer.timings, strict=False):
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
