"""The figures of a comparison: speed-ups, and where the difference between two models lies."""

from __future__ import annotations

from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from layertime.reports.document import ms_text
from layertime.reports.figures import base as f
from layertime.reports.figures.base import Plot
from layertime.reports.figures.timing import samples_plot, timing_plots
from layertime.reports.pages import comparison_tables as tables
from layertime.reports.pages.verdicts import factor_text, wrong_mark
from layertime.reports.view import View
from layertime.results.comparison import Comparison, RivalComparison
from layertime.results.result import Result
from layertime.results.statistics import Speedup
from layertime.support.units import listing

_VERDICTS = {
    "faster": (f.BLUE, ">"),
    "slower": (f.RED, "<"),
    "same": (f.GREY, "o"),
    "unclear": (f.GREY, "D"),
    "unknown": (f.INK, "x"),
}
ACCOUNT_HEIGHT = 2.5
Rows = list[tuple[str, list[Speedup]]]  # a speed-up for each rival


def comparison_plots(comparison: Comparison) -> list[Plot]:
    pairs, plots = comparison.comparisons, []
    rows, most = _speedup_rows(comparison)
    if rows:
        noun = "modules" if comparison.depth else "layers"
        which = f"The {most} {noun} whose times differ most. " if most else ""
        caption = f"{which}Bars are 95% intervals; those of layers are widened for their number."
        if any(pair.fused_rows() for pair in pairs):
            caption += " A fused row stands against the sum of its layers."
        height = f.rows_height(len(rows), 0.11 + 0.16 * len(pairs))
        accounted = [pair for pair in pairs if pair.nets_differ and pair.accounts()]
        plots.append(
            Plot(
                "speedup",
                f"Speed-up of {listing([pair.rival for pair in pairs])} over {pairs[0].baseline}",
                caption,
                partial(_draw, pairs, rows, accounted, height),
                height + ACCOUNT_HEIGHT * len(accounted),
            )
        )
    for label, run in zip(comparison.labels, comparison.runs, strict=True):
        plots.append(run_plots(label, run, comparison.depth)[0])
    return [*plots, samples_plot(comparison.labels, comparison.runs)]


def run_plots(label: str, run: Result, depth: int | None) -> list[Plot]:
    """The figures of one of a comparison's runs. A page shows only the first."""
    run = copy(run)
    run.depth = depth
    return [
        replace(plot, name=f"{plot.name}:{label}", title=f"{plot.title}: {label}{wrong_mark(run)}")
        for plot in timing_plots(run)
    ]


def _speedup_rows(comparison: Comparison) -> tuple[Rows, int]:
    """And how many layers were kept, if not all."""
    pairs = comparison.comparisons
    lines = []
    for row in View(depth=comparison.depth).rows(tables.lines_of(comparison), tables.line_traits):
        line = {
            index: pair.summed(layers, row.name) if comparison.depth else layers[0]
            for index, pair in enumerate(pairs)
            if (layers := [each[index] for each in row.items if index in each])
        }
        if any(layer.speedup.speedup for layer in line.values()):
            lines.append((row.name, line))
    most = f.MOST_ROWS if len(pairs) == 1 else f.MOST_ROWS * 2 // 3
    is_cut = len(lines) > most
    if is_cut:
        lines.sort(key=lambda row: -max(abs(layer.saved_ms) for layer in row[1].values()))
    rows: Rows = [
        (name, [line[index].speedup if index in line else Speedup() for index in range(len(pairs))])
        for name, line in lines[:most]
    ]
    totals = [("all forward", [p.forward for p in pairs]), ("WHOLE NET", [p.total for p in pairs])]
    rows += [row for row in totals if any(each.speedup for each in row[1])]
    return rows, most if is_cut else 0


def _draw(
    pairs: list[RivalComparison],
    rows: Rows,
    accounted: list[RivalComparison],
    height: float,
    figure: Figure,
) -> None:
    heights = [ACCOUNT_HEIGHT - 0.6] * len(accounted) + [height - 1.2]
    *above, axes = figure.subplots(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    for panel, pair in zip(above, accounted, strict=True):
        _draw_accounts(panel, pair)
    handles = _draw_speedups(axes, rows, [pair.rival for pair in pairs])
    f.legend_below(figure, list(handles.values()), list(handles))


def _draw_speedups(axes: Any, rows: Rows, rivals: list[str]) -> dict[str, Line2D]:
    """The marker shows the verdict. With several rivals, the colour shows the rival."""
    handles: dict[str, Line2D] = {}
    values = [1.0]
    written: list[tuple[str, float]] = []
    for rival, name in enumerate(rivals):
        own = f.COLOURS[rival % len(f.COLOURS)] if len(rivals) > 1 else ""
        shift = 0.8 * ((rival + 0.5) / len(rivals) - 0.5)
        for index, (_, speedups) in enumerate(rows):
            if not (value := (speedup := speedups[rival]).speedup):
                continue
            colour, marker = _VERDICTS[speedup.verdict_text]
            ends, y = [speedup.low or value, speedup.high or value], index + shift
            [bar] = axes.plot(ends, [y, y], color=own or colour, linewidth=2)
            axes.plot(value, y, marker, color=own or colour, markersize=7)
            written.append((f"{factor_text(value)}×", y))
            key = Line2D([], [], marker=marker, color=f.INK if own else colour, linestyle="")
            handles |= {name: bar} if own else {}
            handles[speedup.verdict_text] = key
            values.append(value)
    axes.axvline(1, color=f.INK, linewidth=1)
    low, high = min(values) / 1.5, max(values) * 1.5
    axes.set(xscale="log", xlim=(low, high), xlabel="speed-up")
    _set_speedup_ticks(axes, high / low)
    _write_beside(axes, written, f.SMALL_TEXT if len(rivals) > 1 else "medium")
    f.name_rows(axes, [name for name, _ in rows])
    return dict(sorted(handles.items(), key=lambda item: item[0] in _VERDICTS))


def _set_speedup_ticks(axes: Any, span: float) -> None:
    """`span` is the axis's highest value over its lowest."""
    if not f.is_narrow(axes.get_figure()):
        f.plain_log_ticks(axes.xaxis, (1, 1.5, 2, 3, 5, 7) if span < 30 else (1, 3))
    elif span < 4:
        f.plain_log_ticks(axes.xaxis, (1, 1.5, 2, 3, 5, 7))
    elif span < 25:
        f.plain_log_ticks(axes.xaxis, (1, 2, 5))
    else:
        f.plain_log_ticks(axes.xaxis, most_decades=4)


def _write_beside(axes: Any, texts: list[tuple[str, float]], size: float | str) -> None:
    """A column to the right of the axes, with each text at its own height."""
    offset = (4 + 72 * max(f.text_width(text) for text, _ in texts), 0)
    place = {"xycoords": ("axes fraction", "data"), "textcoords": "offset points"}
    for text, y in texts:
        axes.annotate(text, (1, y), offset, size=size, ha="right", va="center", **place)


def _draw_accounts(axes: Any, pair: RivalComparison) -> None:
    """A waterfall from the baseline's time to the rival's."""
    old, new = pair.whole_ms(pair.scope)
    bars, level = [(pair.baseline, 0.0, old, f.GREY, ms_text(old))], old
    for change, account in pair.accounts().items():
        name = tables.CHANGE_NAMES[change]
        name = name if change == "outside" else f"{account.layers} {name}"
        colour = f.BLUE if account.saved_ms > 0 else f.RED
        text = tables.difference_ms_text(account.saved_ms)
        bars.append((name, level, level - account.saved_ms, colour, text))
        level -= account.saved_ms
    bars.append((pair.rival, 0.0, new, f.GREY, ms_text(new)))
    for index, (_, start, stop, colour, text) in enumerate(bars):
        axes.barh(index, stop - start, 0.75, start, color=colour)
        f.write_after_bar(axes, text, max(start, stop), index)
    f.name_rows(axes, [bar[0] for bar in bars])
    passes = "" if pair.scope == "both" else "forward, "
    unit = f"a batch of {pair.noise.a.net.batch}" if pair.noise.a.net.batch else "a pass"
    longest = max(max(start, stop) for _, start, stop, _, _ in bars)
    axes.set(xlim=(0, 1.12 * longest), xlabel=f"{passes}ms for {unit}")
