"""Figures of one explained layer."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from layertime.reports.figures.base import Plot
from layertime.reports.figures.picture.layout import Picture, draw_still, interactive_html
from layertime.reports.figures.stages import stages_plot
from layertime.reports.figures.timing import samples_plot, timing_plots
from layertime.reports.pages.verdicts import wrong_mark
from layertime.results.explanation import Explanation
from layertime.results.result import Result

DRAWN_AXES = (1, 2)  # the picture uses depth for the channels


def explanation_plots(facts: Explanation) -> list[Plot]:
    """The main figure comes first."""
    samples = replace(
        samples_plot(facts.labels, facts.runs),
        caption="Each timed iteration of the layer alone. A trend or a step means that conditions "
        "changed.",
    )
    return [*_im2col(facts), stages_plot(facts.runs), *_roofline(facts.runs), samples]


def _im2col(facts: Explanation) -> list[Plot]:
    if facts.convolution is None or len(facts.convolution.size) not in DRAWN_AXES:
        return []
    picture = Picture(facts, facts.convolution.conv)
    plot = Plot(
        "im2col",
        "The convolution as a matrix product",
        " ".join(picture.notes),
        partial(draw_still, picture),
        interactive=partial(interactive_html, picture),
    )
    return [plot]


def _roofline(runs: list[Result]) -> list[Plot]:
    """A net's roofline, with a point for each engine in place of each layer."""
    points = []
    for run in runs:
        layer = run.layers[-1]
        if layer.flops and layer.bytes and layer.mean_ms:
            name = layer.engine + wrong_mark(run)
            points.append(replace(layer, name=name, type=name))
    if not points:
        return []
    plots = timing_plots(replace(runs[0], layers=points))
    return [plot for plot in plots if plot.name == "roofline"]
