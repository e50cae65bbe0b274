"""Stages as bars: stacked in the figures of a net or a sweep, and in rows for one layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from layertime.layers.work import WHOLE
from layertime.reports.document import ms_text
from layertime.reports.figures import base as f
from layertime.reports.figures.base import Plot
from layertime.reports.pages.stages import about_stand_in, measured_stages
from layertime.results.result import Result, Timing
from layertime.results.verdicts import WRONG

STAGE_KINDS = {
    "GEMM": (f.BLUE, "", ("gemm",)),
    "weight gradient": (f.SKY, "", ("weight_gemm", "weight_gradient")),
    "data gradient": (f.BLUE, "////", ("data_gemm", "data_gradient")),
    "convolution": (f.GREEN, "", ("direct", "convolution")),
    "im2col, padding": (f.ORANGE, "", ("im2col", "pad", "reorder")),
    "col2im": (f.RED, "\\\\\\\\", ("col2im",)),
    "input transform": (f.PINK, "", ("input_transform",)),
    "weight transform": (f.YELLOW, "", ("weight_transform",)),
    "output transform": (f.PINK, "xxxx", ("output_transform",)),
    "epilogue": (f.YELLOW, "////", ("epilogue",)),
    "bias, waiting": (f.INK, "", ("bias", "wait")),
    "other stages": (f.GREEN, "++++", ("other",)),
    "whole layer": (f.GREY, "", (WHOLE,)),
}
_KNOWN_STAGES = {stage for _, _, stages in STAGE_KINDS.values() for stage in stages}
# For stages that are not listed above, such as a plug-in's. The colours are Paul Tol's.
_OWN_STYLES = (("#332288", ""), ("#999933", "||||"), ("#882255", "----"), ("#44AA99", "xx"))
_OWN = "own:"  # before such a stage's name in `handles`, since it too may be "GEMM"
ROW_HEIGHT = 0.26
AXIS_HEIGHT = 0.75
LONGEST_NAME, LONGEST_ENGINE = 24, 18
WHOLE_PASS = "#555555"

Parts = dict[str, float]  # milliseconds by stage


def stage_parts(timing: Timing | None) -> Parts:
    if timing is None:
        return {}
    return timing.stages_ms or {WHOLE: timing.mean_ms}


def reserve_colours(parts: Iterable[Parts], handles: dict[str, Any]) -> None:
    """Gives the colours that are left to the costliest stages that have none.

    A figure of several panels calls this first, or its first panel may take them all.
    """
    costs: dict[str, float] = defaultdict(float)
    for part in parts:
        for stage, ms in part.items():
            if ms and stage not in _KNOWN_STAGES:
                costs[stage] += ms
    for stage in sorted(costs, key=lambda stage: -costs[stage]):
        if len(_own_stages(handles)) < len(_OWN_STYLES):
            handles.setdefault(_OWN + stage, None)


def stack_stages(draw_bars: Any, parts: list[list[Parts]], handles: dict[str, Any]) -> list[float]:
    """A bar for each list of `stage_parts`. Adds to `handles`, and gives the totals."""
    every_part = [part for bar in parts for part in bar]
    reserve_colours(every_part, handles)
    own = _own_stages(handles)
    unnamed = {stage for part in every_part for stage in part} - _KNOWN_STAGES - set(own)
    kinds: dict[str, tuple[str, str, tuple[str, ...]]] = {}
    for stage, (colour, hatch) in zip(own, _OWN_STYLES, strict=False):
        kinds[_OWN + stage] = (colour, hatch, (stage,))
    kinds |= STAGE_KINDS
    totals = [0.0] * len(parts)
    for name, (colour, hatch, stages) in kinds.items():
        if name == "other stages":
            stages += tuple(sorted(unnamed))
        sizes = [sum(part.get(s, 0) for part in bar for s in stages) for bar in parts]
        # Most layers have few of the stages, and an empty bar is as slow to draw as any.
        if places := [place for place, size in enumerate(sizes) if size]:
            style = {"color": colour, "hatch": hatch, "edgecolor": "white", "linewidth": 0.4}
            lengths, starts = [sizes[p] for p in places], [totals[p] for p in places]
            handles[name] = draw_bars(places, lengths, 0.75, starts, **style)
            totals = [start + size for start, size in zip(totals, sizes, strict=True)]
    return totals


def stage_legend(figure: Figure, handles: dict[str, Any]) -> None:
    keys = [_OWN + stage for stage in _own_stages(handles)]
    keys += [name for name in STAGE_KINDS if name in handles]
    names = [f.label(key.removeprefix(_OWN), 24) for key in keys]
    f.legend_below(figure, [handles[key] for key in keys], names)


def _own_stages(handles: dict[str, Any]) -> list[str]:
    return [key.removeprefix(_OWN) for key in handles if key.startswith(_OWN)]


@dataclass(frozen=True)
class _Row:
    name: str = ""  # a row without one is a gap
    start: float = 0
    ms: float | None = None  # a row without a time is a remark
    colour: str = WHOLE_PASS
    is_total: bool = False
    is_wrong: bool = False


def stage_colour(key: str) -> str:
    return next((colour for colour, _, keys in STAGE_KINDS.values() if key in keys), f.GREEN)


def stages_plot(runs: Sequence[Result]) -> Plot:
    layers = [run.layers[-1] for run in runs]
    caption = "Means of one iteration."
    if any(timing.stage_samples_ms for layer in layers for timing in layer.timings):
        caption += " Under each total are its stages, laid end to end."
    else:
        caption += " No stages are timed inside this layer, so each pass is one bar."
    caption = " ".join([caption, *(note for layer in layers for note in about_stand_in(layer))])
    return Plot("stages", "Stages by engine", caption, partial(_draw, runs))


def _rows_of(run: Result, timing: Timing | None) -> list[_Row]:
    if timing is None:
        return []
    is_wrong = bool(run.wrong_layers)
    name = f"{f.label(run.layers[-1].engine, LONGEST_ENGINE)} total"
    rows = [_Row(name, ms=timing.mean_ms, is_total=True, is_wrong=is_wrong)]
    if is_wrong:
        rows.append(_Row(f"({WRONG})", is_total=True, is_wrong=True))
    start = 0.0
    for stage in measured_stages(timing):
        rows.append(_Row(stage.name, start, stage.ms, stage_colour(stage.key), is_wrong=is_wrong))
        start += stage.ms
    return rows


def _rows_by_pass(runs: Sequence[Result], side_by_side: bool) -> dict[str, list[_Row]]:
    forward: list[_Row] = []
    backward: list[_Row] = []
    for run in runs:
        if forward:
            forward.append(_Row())
            backward.append(_Row())
        forward += _rows_of(run, run.layers[-1].forward)
        backward += _rows_of(run, run.layers[-1].backward)
        if side_by_side:  # an engine starts at the same height in both
            count = max(len(forward), len(backward))
            forward += [_Row()] * (count - len(forward))
            backward += [_Row()] * (count - len(backward))
    if any(row.is_total for row in backward):
        return {"forward": forward, "backward": backward}
    return {"forward": forward}


def _draw(runs: Sequence[Result], figure: Figure) -> None:
    side_by_side = not f.is_narrow(figure)
    passes = _rows_by_pass(runs, side_by_side)
    counts = [len(rows) + 0.5 for rows in passes.values()]
    heights = [AXIS_HEIGHT + ROW_HEIGHT * count for count in counts]
    if side_by_side:
        figure.set_figheight(f.TITLE_HEIGHT + max(heights))
        panels = figure.subplots(1, len(passes), squeeze=False)
    else:
        figure.set_figheight(f.TITLE_HEIGHT + sum(heights))
        panels = figure.subplots(len(passes), 1, squeeze=False, height_ratios=counts)
    longest = max(row.start + (row.ms or 0) for rows in passes.values() for row in rows) or 1
    for axes, (direction, rows) in zip(panels.flat, passes.items(), strict=True):
        _draw_rows(axes, rows)
        axes.set(xlabel=f"{direction}, ms", xlim=(0, longest * (1.2 if side_by_side else 1.32)))
        axes.xaxis.set_major_locator(MaxNLocator(5 if side_by_side else 3, steps=[1, 2, 5, 10]))


def _draw_rows(axes: Any, rows: list[_Row]) -> None:
    shown = {place: row for place, row in enumerate(rows) if row.name}
    axes.set_yticks(list(shown), [f.label(row.name, LONGEST_NAME) for row in shown.values()])
    for (place, row), name in zip(shown.items(), axes.get_yticklabels(), strict=True):
        text = {"weight": "bold" if row.is_total else "normal", "color": f.INK}
        if row.is_total and row.is_wrong:
            text["color"] = f.RED
        name.set(**text)
        if row.ms is None:
            continue
        hatch = "xxxx" if row.is_wrong else ""
        style = {"color": row.colour, "hatch": hatch, "edgecolor": "white", "linewidth": 0}
        axes.barh(place, row.ms, 0.72, row.start, **style)
        end = (row.start + row.ms, place)
        axes.annotate(ms_text(row.ms), end, (3, 0), textcoords="offset points", va="center", **text)
    axes.set_ylim(len(rows) - 0.3, -0.8)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")
