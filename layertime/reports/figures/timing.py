"""Figures of one net: its layers' times, shares and samples, or under `inspect` their counts."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from layertime.reports.document import ms_text
from layertime.reports.figures import base as f
from layertime.reports.figures.base import Plot
from layertime.reports.figures.roofline import draw_roofline, roofline_caption
from layertime.reports.figures.stages import (
    reserve_colours,
    stack_stages,
    stage_legend,
    stage_parts,
)
from layertime.reports.pages.net_explanation import Group, group_of, type_groups
from layertime.reports.pages.timing import by_type
from layertime.reports.pages.verdicts import wrong_mark
from layertime.reports.view import View, planned_layers, traits_of
from layertime.results.explanation import Inspection, PlannedLayer
from layertime.results.result import LayerResult, Result
from layertime.support.units import count_text, share_of_batch

MOST_TYPES = 8


def timing_plots(result: Result) -> list[Plot]:
    """The main figure comes first."""
    rows, ranked = _rows(result)
    sums = "" if result.depth else "; ×n sums layers of one shape"
    order = f"The slowest first{sums}." if ranked else "In the net's order."
    groups = _merged(type_groups(result), result)
    plots = [
        Plot(
            "layers",
            "Time by module" if result.depth else "Time by layer",
            f"Means of one iteration. {order} Convolutions are stacked by stage.",
            partial(_draw_layers, rows),
            f.rows_height(len(rows)),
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
            plots.append(
                Plot(
                    "roofline",
                    "Roofline",
                    roofline_caption(result),
                    partial(draw_roofline, result, result.ceilings),
                    5.6,
                )
            )
    return [*plots, samples_plot([result.net.name], [result])]


def _rows(result: Result) -> tuple[list[tuple[str, list[LayerResult]]], bool]:
    layers = [layer for layer in result.layers if layer.engine != "none"] or result.layers
    rows = View(depth=result.depth).layer_rows(layers)
    if len(rows) <= f.MOST_ROWS:
        return [(row.name, row.items) for row in rows], False
    if result.depth:
        rows = View(f.MOST_ROWS - 1, depth=result.depth).layer_rows(layers)
        return [(row.name, row.items) for row in rows], True
    alike = View(f.MOST_ROWS - MOST_TYPES, sums_alike=True).rows(layers, traits_of)
    slowest = [row.items for row in alike if not row.is_rest]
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
    return [*((row.name, row.items) for row in alike if not row.is_rest), *others], True


def _draw_layers(rows: list[tuple[str, list[LayerResult]]], figure: Figure) -> None:
    both = any(layer.backward for _, layers in rows for layer in layers)
    directions = ("forward", "backward") if both else ("forward",)
    is_narrow = f.is_narrow(figure)
    if is_narrow:
        figure.set_figheight(0.4 + len(directions) * (0.8 + 0.2 * len(rows)))
        panels = figure.subplots(len(directions), 1, squeeze=False)[:, 0]
    else:
        panels = figure.subplots(1, len(directions), sharex=True, sharey=True, squeeze=False)[0]
    handles: dict[str, Any] = {}
    timings = [timing for _, layers in rows for layer in layers for timing in layer.timings]
    reserve_colours(map(stage_parts, timings), handles)
    longest = 1e-9
    for axes, direction in zip(panels, directions, strict=True):
        passes = [[getattr(layer, direction) for layer in layers] for _, layers in rows]
        totals = stack_stages(axes.barh, [list(map(stage_parts, row)) for row in passes], handles)
        for index, (total, row) in enumerate(zip(totals, passes, strict=True)):
            ms = sum(timing.mean_ms for timing in row if timing)  # its stages may cover less
            f.write_after_bar(axes, ms_text(ms) if any(row) else "skipped", total, index)
        longest = max(longest, *totals)
        if is_narrow:  # the foot of a panel may be a screen away
            axes.set_title(direction, loc="left", weight="bold")
        axes.set_xlabel("ms" if is_narrow else f"{direction}, ms")
        f.name_rows(axes, [name for name, _ in rows])
    for axes in panels:
        axes.set_xlim(0, longest * (1.3 if is_narrow else 1.16))
        if both and not is_narrow:  # long names leave these panels little room
            axes.locator_params(axis="x", nbins=5, steps=[1, 2, 5, 10])
    stage_legend(figure, handles)


def _merged(groups: list[Group], result: Result) -> list[Group]:
    if len(groups) <= MOST_TYPES:
        return groups
    rest = [layer for group in groups[MOST_TYPES - 1 :] for layer in group.layers]
    return [*groups[: MOST_TYPES - 1], group_of("other types", rest, result)]


def _draw_shares(groups: list[Group], figure: Figure) -> None:
    axes, handles = figure.subplots(), []
    styles = {"time": (f.BLUE, ""), "flops": (f.ORANGE, "////"), "parameters": (f.GREEN, "xxxx")}
    for offset, (amount, (colour, hatch)) in zip((-0.28, 0, 0.28), styles.items(), strict=True):
        shares = [getattr(group, amount) for group in groups]
        places = [index + offset for index in range(len(groups))]
        handles.append(
            axes.barh(places, shares, 0.27, color=colour, hatch=hatch, edgecolor="white")
        )
        texts = [f"{share:.1%}" for share in shares]
        axes.bar_label(handles[-1], texts, padding=3, size=f.SMALL_TEXT)
    f.name_rows(axes, [group.name for group in groups])
    axes.set_xlim(0, 1.3 if f.is_narrow(figure) else 1.09)
    if f.is_narrow(figure):
        axes.set_xticks([0, 0.5, 1])
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    f.legend_below(figure, handles, ["share of time", "share of FLOPs", "share of parameters"])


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
        intervals = 5 if f.is_narrow(figure) else 10
        axes.xaxis.set_major_locator(MaxNLocator(intervals, integer=True, min_n_ticks=1))
        axes.grid(axis="y")
        if len(runs) > 1:
            names = [name + wrong_mark(run) for name, run in zip(labels, runs, strict=True)]
            f.legend_below(figure, handles, names)

    caption = (
        "Each timed iteration of the whole net. A trend or a step means that conditions changed."
    )
    return Plot("samples", "Samples over time", caption, draw, 3.0)


def inspection_plots(net: Inspection) -> list[Plot]:
    rows = planned_layers(net.layers, View(depth=net.depth))
    layers = [layer for layer in rows if layer.forward_macs or layer.parameters]
    if not layers:
        return []
    noun = "module" if net.depth else "layer"
    caption = f"Counted, not timed. {noun.title()}s that have neither are left out."
    if len(layers) > f.MOST_ROWS:
        caption = f"Counted, not timed. The {f.MOST_ROWS} {noun}s with the largest share of either."
        layers = _largest(layers, net)
    draw = partial(_draw_counts, layers, net.batch)
    return [
        Plot("layers", f"MACs and parameters by {noun}", caption, draw, f.rows_height(len(layers)))
    ]


def _largest(layers: list[PlannedLayer], net: Inspection) -> list[PlannedLayer]:
    """In the net's order."""

    def share(index: int) -> float:
        layer = layers[index]
        macs = layer.forward_macs / max(net.forward_macs, 1)
        return max(macs, layer.parameters / max(net.parameters, 1))

    ranked = sorted(range(len(layers)), key=share, reverse=True)
    return [layers[index] for index in sorted(ranked[: f.MOST_ROWS])]


def _draw_counts(layers: list[PlannedLayer], batch: int | None, figure: Figure) -> None:
    panels: dict[str, tuple[str, list[float]]] = {
        f"MACs {share_of_batch(batch)}": (
            f.ORANGE,
            [x.forward_macs / (batch or 1) for x in layers],
        ),
        "parameters": (f.GREEN, [layer.parameters for layer in layers]),
    }
    for axes, (title, (colour, counts)) in zip(
        figure.subplots(1, 2, sharey=True), panels.items(), strict=True
    ):
        axes.barh(range(len(layers)), counts, 0.75, color=colour)
        f.name_rows(axes, [layer.name for layer in layers])
        axes.set(xlabel=title, xlim=(0, max(*counts, 1) * 1.05))
        axes.xaxis.set_major_locator(MaxNLocator(2 if f.is_narrow(figure) else 5, integer=True))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda count, _: count_text(count)))
