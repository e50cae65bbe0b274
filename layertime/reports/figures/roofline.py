"""The roofline: each layer's speed against its FLOPs a byte, under the device's ceilings."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.path import Path

from layertime.reports.figures import base as f
from layertime.reports.pages.timing import by_type
from layertime.results.result import Ceilings, LayerResult, Result
from layertime.support.units import listing

MOST_TYPES = len(f.COLOURS)
NARROW_HEIGHT = 4.4
MOST_LABELS, MOST_NARROW_LABELS = 12, 6
_LABEL_OFFSETS = [
    (dx, dy * side) for dy in (16, 30, 44, 58) for side in (1, -1) for dx in (8, -8, 36, -36)
]


def roofline_caption(result: Result) -> str:
    both = any(layer.backward for layer in result.layers)
    passes = "Forward and backward together" if both else "Forward"
    uncounted = [x.name for x in result.layers if x.flops and x.executed_flops is None]
    counted = "by the FLOPs really executed."
    if uncounted:
        counted = (
            f"by the FLOPs really executed where they are known. For {listing(uncounted)} they "
            "are not, so the direct algorithm's stand in, which can put a point above the roof."
        )
    return (
        f"{passes}, {counted} The roof is measured: memory on the slope, GEMM on the flat. A "
        "layer that fits in cache can lie above the slope."
    )


def draw_roofline(result: Result, ceilings: Ceilings, figure: Figure) -> None:
    is_narrow = f.is_narrow(figure)
    if is_narrow:
        figure.set_figheight(NARROW_HEIGHT)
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
    speeds = [low * bandwidth, *roofs.values(), *(p[1] for p in points)]
    bottom, top = min(speeds) / 2, max(speeds) * 3
    axes.set_ylim(bottom, top)
    peaks = " or ".join(f"{roof:,.0f}" for roof in roofs.values())
    space = "\n" if is_narrow else " "
    title = f"Ceilings: {peaks} GFLOP/s{space}and {bandwidth:,.1f} GB/s"
    axes.set_title(title, loc="left", size="medium")
    axes.grid()
    f.plain_log_ticks(axes.xaxis, most_decades=6 if is_narrow else 20)
    f.plain_log_ticks(axes.yaxis, subs=(1, 2, 5) if top / bottom < 300 else (1,))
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
    most = MOST_NARROW_LABELS if f.is_narrow(figure) else MOST_LABELS
    for x, y, layer in sorted(points, key=lambda point: -point[2].mean_ms)[:most]:
        centre = axes.transData.transform((x, y))
        for dx, dy in _LABEL_OFFSETS:
            style = {"textcoords": "offset points", "ha": "left" if dx > 0 else "right"}
            text = axes.annotate(
                f.label(layer.name, 20), (x, y), (dx, dy), size=f.SMALL_TEXT, va="center", **style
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


def _executed(layer: LayerResult) -> int:
    return layer.executed_flops or layer.flops
