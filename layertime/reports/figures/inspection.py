"""The figure of a net that has not run: where its MACs and its parameters sit."""

from __future__ import annotations

from functools import partial

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from layertime.reports.figures import base as f
from layertime.reports.figures.base import Plot
from layertime.results.inspection import Inspection, PlannedLayer
from layertime.units import count_text, share_of_batch


def inspection_plots(net: Inspection) -> list[Plot]:
    layers = [layer for layer in net.layers if layer.forward_macs or layer.parameters]
    if not layers:
        return []
    caption = "Counted, not timed. Layers that have neither are left out."
    if len(layers) > f.MOST_ROWS:
        caption = f"Counted, not timed. The {f.MOST_ROWS} layers with the largest share of either."
        layers = _largest(layers, net)
    draw = partial(_draw, layers, net.batch)
    return [
        Plot("layers", "MACs and parameters by layer", caption, draw, f.rows_height(len(layers)))
    ]


def _largest(layers: list[PlannedLayer], net: Inspection) -> list[PlannedLayer]:
    """In the net's order."""

    def share(index: int) -> float:
        layer = layers[index]
        macs = layer.forward_macs / max(net.forward_macs, 1)
        return max(macs, layer.parameters / max(net.parameters, 1))

    ranked = sorted(range(len(layers)), key=share, reverse=True)
    return [layers[index] for index in sorted(ranked[: f.MOST_ROWS])]


def _draw(layers: list[PlannedLayer], batch: int | None, figure: Figure) -> None:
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
