"""Figures of one run: time by layer, shares, the roofline, and the samples."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.path import Path
from matplotlib.ticker import MaxNLocator, PercentFormatter

from layertime.layers.work import WHOLE
from layertime.reports.document import ms_text
from layertime.reports.figures import base as f
from layertime.reports.figures.base import Plot
from layertime.reports.pages.net_explanation import Group, group_of, type_groups
from layertime.reports.pages.timing import by_type
from layertime.reports.view import shape_of
from layertime.results.result import Ceilings, LayerResult, Result, Timing

STAGE_KINDS = {
    "GEMM": (f.BLUE, "", ("gemm",)),
    "weight gradient": (f.SKY, "", ("weight_gemm", "weight_gradient")),
    "data gradient": (f.BLUE, "////", ("data_gemm", "data_gradient")),
    "direct or cuDNN": (f.GREEN, "", ("direct", "convolution")),
    "im2col, padding": (f.ORANGE, "", ("im2col", "pad", "reorder")),
    "col2im": (f.RED, "\\\\\\\\", ("col2im",)),
    "input transform": (f.PINK, "", ("input_transform",)),
    "weight transform": (f.YELLOW, "", ("weight_transform",)),
    "output transform": (f.PINK, "xxxx", ("output_transform",)),
    "epilogue": (f.YELLOW, "////", ("epilogue",)),
    "bias, waiting": (f.INK, "", ("bias", "wait")),
    "other stages": (f.GREEN, "....", ("other",)),
    "whole layer": (f.GREY, "", (WHOLE,)),
}
_KNOWN_STAGES = {stage for _, _, stages in STAGE_KINDS.values() for stage in stages}
MOST_TYPES = 8
MOST_LABELS = 12
_LABEL_OFFSETS = [
    (dx, dy * side) for dy in (16, 30, 44, 58) for side in (1, -1) for dx in (8, -8, 36, -36)
]


def timing_plots(result: Result) -> list[Plot]:
    """The main figure comes first."""
    rows, ranked = _rows(result)
    order = "The slowest first; ×n sums layers of one shape." if ranked else "In the net's order."
    groups = _merged(type_groups(result), result)
    plots = [
        Plot(
            "layers",
            "Time by layer",
            f"Means of one iteration. {order} Convolutions are stacked by stage.",
            partial(_draw_layers, rows),
            f.rows_height(len(rows)) + 0.3,
        )
    ]
    if any(layer.flops for layer in result.layers):
        caption = (
            "Where a type's bars differ in length, counting FLOPs or parameters would mislead."
        )
        height = f.rows_height(len(groups), 0.62)
        plots.append(
            Plot(
                "shares",
                "Time, FLOPs and parameters",
                caption,
                partial(_draw_shares, groups),
                height,
            )
        )
        if result.ceilings:
            caption = (
                "Forward and backward together, by the FLOPs really executed. The roof is "
                "measured: memory on the slope, GEMM on the flat. A layer that fits in cache can "
                "lie above the slope."
            )
            plots.append(
                Plot(
                    "roofline",
                    "Roofline",
                    caption,
                    partial(_draw_roofline, result, result.ceilings),
                    5.6,
                )
            )
    return [*plots, samples_plot([result.net.name], [result])]


def _rows(result: Result) -> tuple[list[tuple[str, list[LayerResult]]], bool]:
    layers = [layer for layer in result.layers if layer.engine != "none"] or result.layers
    if len(layers) <= f.MOST_ROWS:
        return [(layer.name, [layer]) for layer in layers], False
    alike: dict[object, list[LayerResult]] = {}
    for layer in layers:
        alike.setdefault(shape_of(layer), []).append(layer)
    ranked = sorted(alike.values(), key=lambda group: -sum(layer.mean_ms for layer in group))
    slowest = ranked[: f.MOST_ROWS - MOST_TYPES]
    shown = {id(layer) for group in slowest for layer in group}
    rest = [
        (name, [x for x in group if id(x) not in shown]) for name, group in by_type(result).items()
    ]
    rest = [(name, group) for name, group in rest if any(x.engine != "none" for x in group)]
    noun = "steps" if any(layer.members for layer in layers) else "layers"
    if len(rest) > MOST_TYPES:
        rest[MOST_TYPES - 1 :] = [(noun, [x for _, group in rest[MOST_TYPES - 1 :] for x in group])]
    repeated = {noun, *(group[0].type for group in slowest)}
    others = [
        (f"{len(group)} other {name}" if name in repeated else f"{len(group)} {name}", group)
        for name, group in rest
    ]
    names = [f.label(g[0].name, 24) + (f" (×{len(g)})" if len(g) > 1 else "") for g in slowest]
    return [*zip(names, slowest, strict=True), *others], True


def stage_parts(timing: Timing | None) -> dict[str, float]:
    if timing is None:
        return {}
    parts = timing.stages_ms or {WHOLE: timing.mean_ms}
    unknown = sum(ms for stage, ms in parts.items() if stage not in _KNOWN_STAGES)
    return parts | {"other": parts.get("other", 0) + unknown}


def stack_stages(
    draw_bars: Any, parts: list[list[dict[str, float]]], handles: dict[str, Any]
) -> list[float]:
    """A bar for each list of `stage_parts`. Adds to `handles`, and gives the totals."""
    totals = [0.0] * len(parts)
    for name, (colour, hatch, stages) in STAGE_KINDS.items():
        sizes = [sum(part.get(s, 0) for part in bar for s in stages) for bar in parts]
        if any(sizes):
            style = {"color": colour, "hatch": hatch, "edgecolor": "white", "linewidth": 0.4}
            handles[name] = draw_bars(range(len(parts)), sizes, 0.75, totals, **style)
            totals = [start + size for start, size in zip(totals, sizes, strict=True)]
    return totals


def stage_legend(figure: Figure, handles: dict[str, Any]) -> None:
    names = [name for name in STAGE_KINDS if name in handles]
    f.legend_below(figure, [handles[name] for name in names], names)


def _draw_layers(rows: list[tuple[str, list[LayerResult]]], figure: Figure) -> None:
    both = any(layer.backward for _, layers in rows for layer in layers)
    directions = ("forward", "backward") if both else ("forward",)
    panels = figure.subplots(1, len(directions), sharex=True, sharey=True, squeeze=False)[0]
    handles: dict[str, Any] = {}
    longest = 1e-9
    for axes, direction in zip(panels, directions, strict=True):
        parts = [[stage_parts(getattr(layer, direction)) for layer in layers] for _, layers in rows]
        left = stack_stages(axes.barh, parts, handles)
        for index, (total, row) in enumerate(zip(left, parts, strict=True)):
            text = ms_text(total) if any(row) else "skipped"
            axes.annotate(
                text, (total, index), (3, 0), textcoords="offset points", va="center", size=9.5
            )
        longest = max(longest, *left)
        axes.set_xlabel(f"{direction}, ms")
        f.name_rows(axes, [name for name, _ in rows])
    panels[0].set_xlim(0, longest * 1.16)
    stage_legend(figure, handles)


def _merged(groups: list[Group], result: Result) -> list[Group]:
    if len(groups) <= MOST_TYPES:
        return groups
    rest = [layer for group in groups[MOST_TYPES - 1 :] for layer in group.layers]
    return [*groups[: MOST_TYPES - 1], group_of("other types", rest, result)]


def _draw_shares(groups: list[Group], figure: Figure) -> None:
    axes, handles = figure.subplots(), []
    styles = {"time": (f.BLUE, ""), "flops": (f.ORANGE, "////"), "parameters": (f.GREEN, "....")}
    for offset, (amount, (colour, hatch)) in zip((-0.28, 0, 0.28), styles.items(), strict=True):
        shares = [getattr(group, amount) for group in groups]
        places = [index + offset for index in range(len(groups))]
        handles.append(
            axes.barh(places, shares, 0.27, color=colour, hatch=hatch, edgecolor="white")
        )
        axes.bar_label(handles[-1], [f"{share:.1%}" for share in shares], padding=3, size=9.5)
    f.name_rows(axes, [group.name for group in groups])
    axes.set_xlim(0, 1.09)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    f.legend_below(figure, handles, ["share of time", "share of FLOPs", "share of parameters"])


def _executed(layer: LayerResult) -> int:
    return layer.executed_flops or layer.flops


def _draw_roofline(result: Result, ceilings: Ceilings, figure: Figure) -> None:
    axes = figure.subplots()
    peak, bandwidth = ceilings.gemm_flops_per_s / 1e9, ceilings.memory_bytes_per_s / 1e9
    points = []
    handles: list[Any] = []
    names: list[str] = []
    for kind, layers in by_type(result).items():
        drawn = [
            (_executed(x) / x.bytes, _executed(x) / x.mean_ms / 1e6, x)
            for x in layers
            if _executed(x) and x.bytes and x.mean_ms
        ]
        if drawn:
            style = min(len(names), MOST_TYPES - 1)
            xs, ys, _ = zip(*drawn, strict=True)
            marks = axes.scatter(
                xs, ys, 48, f.COLOURS[style], marker=f.MARKERS[style], edgecolors="white", zorder=3
            )
            if len(names) < MOST_TYPES:
                handles.append(marks)
                names.append(f.label(kind, 22))
            else:
                names[-1] = "other types"
            points += drawn
    roofs = {"ceiling": peak}
    if ceilings.fp32_gemm_flops_per_s:
        roofs = {"int8 ceiling": peak, "fp32 ceiling": ceilings.fp32_gemm_flops_per_s / 1e9}
    shown = [*(roof / bandwidth for roof in roofs.values()), *(p[0] for p in points)]
    low, high = min(shown) / 3, max(shown) * 6
    for roof, line in zip(roofs.values(), ("-", "--"), strict=False):
        corners = ([low, roof / bandwidth, high], [low * bandwidth, roof, roof])
        handles += axes.plot(*corners, line, color=f.INK)
    axes.set(xscale="log", yscale="log", xlim=(low, high), xlabel="FLOPs a byte", ylabel="GFLOP/s")
    axes.set_ylim(top=max([*roofs.values(), *(p[1] for p in points)]) * 4)
    peaks = " or ".join(f"{roof:,.0f}" for roof in roofs.values())
    axes.set_title(f"Ceilings: {peaks} GFLOP/s and {bandwidth:,.1f} GB/s", loc="left", size=11.5)
    axes.grid()
    for axis in (axes.xaxis, axes.yaxis):
        f.plain_log_ticks(axis)
    f.legend_below(figure, handles, [*names, *roofs])
    _label_points(figure, axes, points)


def _label_points(
    figure: Figure, axes: Any, points: list[tuple[float, float, LayerResult]]
) -> None:
    """Name the slowest layers, each at the nearest spot that covers no point and no other name."""
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    centres = axes.transData.transform([point[:2] for point in points]) if points else []
    boxes: list[Any] = []
    lines = [roof.get_path().transformed(axes.transData) for roof in axes.lines]
    for x, y, layer in sorted(points, key=lambda point: -point[2].mean_ms)[:MOST_LABELS]:
        centre = axes.transData.transform((x, y))
        for dx, dy in _LABEL_OFFSETS:
            style = {"textcoords": "offset points", "ha": "left" if dx > 0 else "right"}
            text = axes.annotate(
                f.label(layer.name, 20), (x, y), (dx, dy), size=9.5, va="center", **style
            )
            box = text.get_window_extent().padded(2)
            leader = Path([centre, centre + figure.dpi / 72 * np.array([dx, dy])])
            if (
                all(axes.bbox.contains(*corner) for corner in box.corners())
                and not box.count_overlaps(boxes)
                and not box.padded(4).count_contains(centres)
                and not any(line.intersects_bbox(box, filled=False) for line in lines)
                and not any(leader.intersects_bbox(other, filled=False) for other in boxes)
            ):
                boxes.append(box)
                lines.append(leader)
                arrow = {"arrowstyle": "-", "color": f.GREY, "linewidth": 0.7, "shrinkA": 0}
                axes.annotate("", (x, y), (dx, dy), textcoords="offset points", arrowprops=arrow)
                break
            text.remove()


def samples_plot(labels: Sequence[str], runs: Sequence[Result]) -> Plot:
    def draw(figure: Figure) -> None:
        axes, handles = figure.subplots(), []
        for index, run in enumerate(runs):
            samples, style = run.samples_ms, index % len(f.COLOURS)
            marker = f.MARKERS[style] if len(samples) <= 100 else ""
            handles += axes.plot(
                range(1, len(samples) + 1), samples, color=f.COLOURS[style], marker=marker, ms=5
            )
        axes.set(
            xlabel="iteration",
            ylabel="ms",
            ylim=(0, 1.15 * max(max(run.samples_ms) for run in runs)),
        )
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(axis="y")
        if len(runs) > 1:
            f.legend_below(figure, handles, [f.label(name) for name in labels])

    caption = (
        "Each timed iteration of the whole net. A trend or a step means that conditions changed."
    )
    return Plot("samples", "Samples over time", caption, draw, 3.0 + 0.25 * (len(runs) // 3))
