"""The figures of a sweep: its curves, and a lone convolution's stages."""

from __future__ import annotations

from functools import partial
from itertools import pairwise
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from layertime.engines import ENGINES
from layertime.reports.figures import base as f
from layertime.reports.figures.base import Plot
from layertime.reports.figures.timing import samples_plot, stack_stages, stage_legend, stage_parts
from layertime.reports.pages.sweep import lone_convolutions
from layertime.reports.pages.wrong_results import wrong_mark
from layertime.results.result import LayerResult
from layertime.results.sweep import Sweep, throughput


def sweep_plots(sweep: Sweep) -> list[Plot]:
    if not sweep.runs:
        return []
    names = [f"{point.label}, {sweep.over} {point.value:.10g}" for point, _ in sweep.measured()]
    caption = "A dashed line lies between two values at which different runs are clearly ahead."
    rates = partial(_draw_curves, sweep, ["images/s"])
    costs = partial(_draw_curves, sweep, ["ms", "MiB"])
    plots = [
        Plot("throughput", f"Throughput over {sweep.over}", caption, rates, 4.8),
        Plot("latency", "Latency and memory", "Of one iteration.", costs),
    ]
    if layers := lone_convolutions(sweep):
        caption = "Means of one iteration, stacked by stage."
        draw = partial(_draw_stages, sweep, layers)
        plots.insert(0, Plot("stages", f"Stages over {sweep.over}", caption, draw, 4.8))
    if len(sweep.runs) <= len(f.COLOURS):
        plots.append(samples_plot(names, sweep.runs))
    return plots


def _draw_curves(sweep: Sweep, units: list[str], figure: Figure) -> None:
    values = sorted({point.value for point in sweep.points})
    for axes, unit in zip(figure.subplots(1, len(units), squeeze=False)[0], units, strict=True):
        handles = []
        for index, name in enumerate(sweep.labels):
            own = [(point.value, run) for point, run in sweep.measured() if point.label == name]
            ys = [
                {
                    "images/s": throughput(run),
                    "ms": run.mean_ms,
                    "MiB": (run.net.memory_bytes or 0) / 2**20,
                }[unit]
                for _, run in own
            ]
            style = index % len(f.COLOURS)
            handles += axes.plot(
                [x for x, _ in own], ys, color=f.COLOURS[style], marker=f.MARKERS[style]
            )
        axes.set(xscale="log", xlabel=sweep.over, ylabel=unit)
        shown = values[:: 1 + len(values) * len(units) // 17]
        axes.set_xticks(shown, [f"{value:.10g}" for value in shown])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
        axes.grid()
        clear = [lead for lead in sweep.leads() if lead.label] if unit == "images/s" else []
        for before, after in pairwise(clear):
            if before.label != after.label:
                middle = (before.last * after.first) ** 0.5
                axes.axvline(middle, color=f.INK, linestyle="--", linewidth=1)
                axes.annotate(
                    "crossover", (middle, 1.01), xycoords=("data", "axes fraction"), ha="center"
                )
    f.legend_below(figure, handles, [_name(sweep, name) for name in sweep.labels])


def _draw_stages(sweep: Sweep, layers: list[LayerResult], figure: Figure) -> None:
    panels = figure.subplots(1, len(sweep.labels), sharey=True, squeeze=False)[0]
    handles: dict[str, Any] = {}
    for axes, label in zip(panels, sweep.labels, strict=True):
        pairs = zip(sweep.measured(), layers, strict=True)
        own = [(point.value, layer) for (point, _), layer in pairs if point.label == label]
        parts = [[stage_parts(timing) for timing in layer.timings] for _, layer in own]
        stack_stages(axes.bar, parts, handles)
        # An engine may leave a size to another.
        ticks = [
            f"{v:.10g}" + (f"\n{x.engine}" if label in ENGINES and x.engine != label else "")
            for v, x in own
        ]
        axes.set_xticks(range(len(own)), ticks)
        axes.set(xlabel=sweep.over, title=_name(sweep, label))
        axes.grid(axis="y")
    panels[0].set_ylabel("ms")
    panels[0].set_ylim(0, 1.08 * max(layer.mean_ms for layer in layers) or 1)
    stage_legend(figure, handles)


def _name(sweep: Sweep, label: str) -> str:
    own = [run for point, run in sweep.measured() if point.label == label]
    return f.label(label) + wrong_mark(*own)
