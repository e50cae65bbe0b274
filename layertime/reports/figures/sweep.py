"""The figures of a sweep: its curves, and a lone convolution's stages."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from layertime.options.engines import ENGINES
from layertime.reports.figures import base as f
from layertime.reports.figures.base import Plot
from layertime.reports.figures.stages import (
    Parts,
    reserve_colours,
    stack_stages,
    stage_legend,
    stage_parts,
)
from layertime.reports.figures.timing import samples_plot
from layertime.reports.pages.sweep import lone_convolutions
from layertime.reports.pages.verdicts import wrong_mark
from layertime.results.result import LayerResult
from layertime.results.sweep import Sweep, throughput

Y_AXIS_WIDTH = 1.2  # inches of a panel that its labels and margins take
TEXT_GAP = 0.08


@dataclass
class StagePanel:
    title: str
    ticks: list[str]
    bars: list[list[Parts]]

    def upright_width(self) -> float:
        """The inches that its texts need if its bars stand side by side."""
        tick = max(map(f.text_width, self.ticks), default=0)
        title = 1.2 * f.text_width(self.title)  # titles are that much larger
        return max(len(self.ticks) * (tick + TEXT_GAP), title)


def sweep_plots(sweep: Sweep) -> list[Plot]:
    if not sweep.runs:
        return []
    caption = "A dashed line lies between two values at which different runs are clearly ahead."
    rates = partial(_draw_curves, sweep, ["images/s"])
    has_memory = all(run.net.memory_bytes for run in sweep.runs)  # a runtime's is not known
    costs = partial(_draw_curves, sweep, ["ms", "MiB"] if has_memory else ["ms"])
    time = "Latency" if sweep.is_forward_only else "Time"
    plots = [Plot("latency", time + " and memory" * has_memory, "Of one iteration.", costs)]
    if sweep.has_rates:
        plots.insert(0, Plot("throughput", f"Throughput over {sweep.over}", caption, rates, 4.8))
    if layers := lone_convolutions(sweep):
        caption = "Means of one iteration, stacked by stage."
        draw = partial(_draw_stages, sweep, layers)
        plots.insert(0, Plot("stages", f"Stages over {sweep.over}", caption, draw, 4.8))
    if len(sweep.runs) <= len(f.COLOURS):
        plots.append(samples_plot(sweep.rival_labels(), sweep.runs))
    return plots


def _draw_curves(sweep: Sweep, units: list[str], figure: Figure) -> None:
    if f.is_narrow(figure):
        figure.set_figheight(1.2 + 2.2 * len(units))
        panels = figure.subplots(len(units), 1, squeeze=False)[:, 0]
        width = figure.get_figwidth() - Y_AXIS_WIDTH
    else:
        panels = figure.subplots(1, len(units), squeeze=False)[0]
        width = figure.get_figwidth() / len(units) - Y_AXIS_WIDTH
    values = sorted({point.value for point in sweep.points})
    for axes, unit in zip(panels, units, strict=True):
        handles = []
        for index, name in enumerate(sweep.labels):
            own = [(point.value, run) for point, run in sweep.measured() if point.label == name]
            ys = [
                {
                    "images/s": throughput(run) or 0,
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
        ticks = _spaced({value: f"{value:.10g}" for value in values}, values, width)
        axes.set_xticks(list(ticks), list(ticks.values()))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
        axes.grid()
        crossovers = _crossovers(sweep) if unit == "images/s" else []
        for value in crossovers:
            axes.axvline(value, color=f.INK, linestyle="--", linewidth=1)
        for value, text in _spaced(dict.fromkeys(crossovers, "crossover"), values, width).items():
            axes.annotate(text, (value, 1.01), xycoords=("data", "axes fraction"), ha="center")
    f.legend_below(figure, handles, [_name(sweep, name) for name in sweep.labels])


def _crossovers(sweep: Sweep) -> list[float]:
    clear = [lead for lead in sweep.leads() if lead.label]
    return [
        (before.last * after.first) ** 0.5
        for before, after in pairwise(clear)
        if before.label != after.label
    ]


def _spaced(texts: dict[float, str], values: list[float], width: float) -> dict[float, str]:
    """Those texts that do not touch, on a logarithmic axis of `values` that is `width` long."""
    span = math.log(values[-1] / values[0]) or 1
    kept, free_from = {}, -math.inf
    for value, text in sorted(texts.items()):
        middle, half = width * math.log(value) / span, f.text_width(text) / 2
        if middle - half >= free_from:
            kept[value] = text
            free_from = middle + half + TEXT_GAP
    return kept


def _draw_stages(sweep: Sweep, layers: list[LayerResult], figure: Figure) -> None:
    """A panel for each rival: side by side if their texts fit, or else one below the other."""
    panels = [_stage_panel(sweep, layers, label) for label in sweep.labels]
    handles: dict[str, Any] = {}
    reserve_colours((part for p in panels for bar in p.bars for part in bar), handles)
    longest = 1.08 * max(layer.mean_ms for layer in layers) or 1
    width = (figure.get_figwidth() - Y_AXIS_WIDTH) / len(panels)
    if not f.is_narrow(figure) and all(panel.upright_width() <= width for panel in panels):
        _draw_upright(figure, panels, sweep.over, longest, handles)
    else:
        _draw_lying(figure, panels, sweep.over, longest, handles)
    stage_legend(figure, handles)


def _stage_panel(sweep: Sweep, layers: list[LayerResult], label: str) -> StagePanel:
    panel = StagePanel(f.label(_name(sweep, label), f.LONGEST_KEY), [], [])
    for (point, _), layer in zip(sweep.measured(), layers, strict=True):
        if point.label == label:
            panel.bars.append([stage_parts(timing) for timing in layer.timings])
            tick = f"{point.value:.10g}"
            if label in ENGINES and layer.engine != label:  # it left this size to another
                tick += f"\n{f.label(layer.engine)}"
            panel.ticks.append(tick)
    return panel


def _draw_upright(
    figure: Figure, panels: list[StagePanel], over: str, longest: float, handles: dict[str, Any]
) -> None:
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, panel in zip(row, panels, strict=True):
        stack_stages(axes.bar, panel.bars, handles)
        axes.set_xticks(range(len(panel.ticks)), panel.ticks)
        axes.set(xlabel=over, title=panel.title)
        axes.grid(axis="y")
    row[0].set(ylabel="ms", ylim=(0, longest))


def _draw_lying(
    figure: Figure, panels: list[StagePanel], over: str, longest: float, handles: dict[str, Any]
) -> None:
    heights = [0.25 * max(len(panel.bars), 2) for panel in panels]
    figure.set_figheight(0.6 + 0.8 * len(panels) + sum(heights))
    column = figure.subplots(len(panels), height_ratios=heights, squeeze=False)[:, 0]
    for axes, panel in zip(column, panels, strict=True):
        stack_stages(axes.barh, panel.bars, handles)
        f.name_rows(axes, [tick.replace("\n", ", ") for tick in panel.ticks])
        axes.set(xlabel="ms", ylabel=over, xlim=(0, longest))
        title = f.fitted(panel.title, figure.get_figwidth() / 2, 60)
        axes.set_title(title, loc="left", weight="bold")


def _name(sweep: Sweep, label: str) -> str:
    own = [run for point, run in sweep.measured() if point.label == label]
    return label + wrong_mark(*own)
