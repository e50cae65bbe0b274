"""Bars that are stacked by stage, and their legend."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from matplotlib.figure import Figure

from layertime.layers.work import WHOLE
from layertime.reports.figures import base as f
from layertime.results.result import Timing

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
