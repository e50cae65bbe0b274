"""Figures in a user's hands, and the stages that they name."""

import io
from xml.etree import ElementTree

import matplotlib
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.image import imread

from layertime.reports.kinds import plot_named
from tests.helpers import result_of

NAMES = ["$x^2$", "$\\bad{$", "卷积层"]


def with_stages(forward, backward=None):
    result = result_of({name: [50.0] for name in NAMES})
    layer = result.layers[0]
    layer.forward.stage_samples_ms = {stage: [ms] for stage, ms in forward.items()}
    layer.backward.stage_samples_ms = {stage: [ms] for stage, ms in (backward or {}).items()}
    return result


@pytest.mark.filterwarnings("error")
def test_a_figure_looks_the_same_wherever_it_is_drawn():
    plot = plot_named(with_stages({"col2im": 30, "gemm": 20}))
    ours = imread(io.BytesIO(plot.file("png", "$\\bad{$")))
    figure, svg = plot.figure("$\\bad{$"), io.BytesIO()
    with matplotlib.rc_context({"font.size": 30, "hatch.linewidth": 4}):
        figure.set_dpi(160)
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        assert (ours * 255 == canvas.buffer_rgba()).all()
        figure.savefig(svg, format="svg", bbox_inches="tight")
    assert set(NAMES) <= {element.text for element in ElementTree.fromstring(svg.getvalue()).iter()}


def test_a_figure_shows_itself_in_a_notebook():
    figure = plot_named(with_stages({}), "samples").figure("net")
    assert imread(io.BytesIO(figure._repr_png_())).shape[1] == 1000


def test_the_rooflines_title_has_room():
    figure = plot_named(result_of({"a": [1.0]}), "roofline").figure("net")
    figure.draw_without_rendering()
    [title], [axes] = figure.texts, figure.axes
    assert title.get_window_extent().y0 >= axes.get_tightbbox().y1


def legend_and_bars(result):
    """The first layer's bars in each panel, by the name that the legend gives their style."""
    figure = plot_named(result).figure("net")
    [legend] = figure.legends
    keys = zip(legend.legend_handles, legend.texts, strict=True)
    names = {(key.get_facecolor(), key.get_hatch()): text.get_text() for key, text in keys}
    panels = [
        {
            names[bar.get_facecolor(), bar.get_hatch()]: bar.get_width()
            for bar in axes.patches
            if bar.get_y() < 0
        }
        for axes in figure.axes
    ]
    return [text.get_text() for text in legend.texts], panels


def test_the_costliest_of_a_plugins_stages_are_named():
    forward = {"a": 1, "b": 2, "_c": 11, "fft": 13, "gemm": 17, "other": 4}
    backward = {"fft": 19, "$\\bad{$": 23, "GEMM": 29}
    names, panels = legend_and_bars(with_stages(forward, backward))
    assert names == ["fft", "GEMM", "$\\bad{$", "_c", "GEMM", "other stages", "whole layer"]
    assert panels == [
        {"fft": 13, "_c": 11, "GEMM": 17, "other stages": 7},
        {"fft": 19, "$\\bad{$": 23, "GEMM": 29},
    ]


def test_named_stages_leave_no_other_stages():
    names, _ = legend_and_bars(with_stages({"fft": 0.1, "product": 0.2, "inverse": 0.3}))
    assert names == ["inverse", "product", "fft", "whole layer"]
