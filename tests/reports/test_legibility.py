"""Charts as a browser shows them, in a page of their own and several to a notebook's page."""

import re

import pytest

import layertime
from layertime.reports.formats import html
from layertime.reports.kinds import document_of, plots_of
from layertime.results.comparison import Comparison
from layertime.results.sweep import Point, Sweep
from tests.helpers import result_of
from tests.reports.chart_text import MEASURE, problems_in
from tests.reports.test_grid import run_on

NAMES = ["/backbone/stage4/block.12/WIDE_MAMMOTH/Conv_output_0", "$\\bad{$", "fc"]


def run_of(scale, names=NAMES):
    samples = {
        name: [scale * 30.0**place * drift for drift in (0.99, 1, 1.01)]
        for place, name in enumerate(names)
    }
    run = result_of(samples)
    first = run.layers[0]
    first.type, first.engine = "Convolution", "im2col"
    first.forward.stage_samples_ms = {
        stage: [scale / 4] * 3
        for stage in ("gemm", "col2im", "input_transform", "a plug-in's stage with a long name")
    }
    return run


def crowded_sweep():
    """Its values lie close together, and the lead changes at each of the last."""
    sweep = Sweep(net="one convolution", over="filters")
    for place, value in enumerate([16, 1000, 1024, 1100, 1200]):
        for label, scale in (("im2col", 2 + place % 2 * 2), ("winograd", 3)):
            sweep.points.append(Point(value=value, label=label, run=len(sweep.runs)))
            sweep.runs.append(run_of(scale * value, ["conv"]))
    return sweep


def html_of(record, in_notebook=True, most=None):
    return html.render(document_of(record), [], plots_of(record)[:most], in_notebook)


@pytest.fixture(scope="module")
def notebook():
    labels = ["baseline", "a rival with a very long label.onnx", "$x^2$"]
    runs = [run_of(1), run_of(0.02, [*NAMES[:2], "other"]), run_of(40)]
    return "".join(
        [
            html_of(run_of(100)),
            html_of(Comparison(labels=labels, runs=runs), most=1),
            html_of(crowded_sweep()),
        ]
    )


def test_charts_are_legible_in_a_cell_of_any_width(browser, notebook):
    page = browser.new_page(viewport={"width": 1400, "height": 800})
    page.set_content(f"<!DOCTYPE html><main>{notebook}</main><svg><path id=host /></svg>")
    collapsed = page.locator("details > summary").all()
    assert len(collapsed) == 8 - 3  # each report shows its main figure
    for summary in collapsed:
        summary.click()
    for width in (320, 360, 600, *range(740, 801, 10), 1140):
        page.evaluate(f"document.querySelector('main').style.width = '{width}px'")
        drawings = page.evaluate(MEASURE)
        assert len(drawings) == 8 and problems_in(drawings) == [], width
        assert max(text["px"] for each in drawings for text in each["texts"]) < 24, width
        assert page.evaluate("document.querySelector('main').scrollWidth") == width
    assert page.evaluate("getComputedStyle(host).strokeLinejoin") == "miter"


def test_a_grid_is_legible_at_any_width(browser):
    cards = [f"NVIDIA GeForce RTX {number} Ti Laptop GPU" for number in (3080, 4080)]
    runs = [run_on(card, ms, f"9.{ms}", watts=300) for card in cards for ms in (0.01, 0.02, 9)]
    runs[0].layers[0].engine = "im2col"  # its bar, the longest, gets a remark
    runs.append(run_on())
    for run in runs:
        run.net.name = NAMES[0]
    page = browser.new_page()
    page.set_content(html_of(layertime.report(runs, by="device,engine"), in_notebook=False))
    for width in (320, 760, 1140):
        page.set_viewport_size({"width": width, "height": 640})
        assert problems_in(page.evaluate(MEASURE)) == [], width


def test_no_drawing_leans_on_another(notebook):
    ids = re.findall(r' id="([^"]+)"', notebook)
    assert len(ids) == len(set(ids)) > 16
    for svg in re.findall(r"<svg.*?</svg>", notebook, re.DOTALL):
        used = set(re.findall(r'(?:url\(|href=")#(\w+)', svg))
        assert used and used <= set(re.findall(r' id="([^"]+)"', svg))


def test_a_report_shown_twice_shares_no_ids_but_a_page_is_always_the_same():
    first, again = (set(re.findall(r' id="\w+"', html_of(run_of(1), most=1))) for _ in range(2))
    assert first and not first & again
    assert len({html_of(run_of(1), in_notebook=False, most=1) for _ in range(2)}) == 1


def test_a_page_fits_a_phone_and_prints_wide(browser):
    page = browser.new_page(viewport={"width": 320, "height": 640})
    page.set_content(html_of(run_of(1), in_notebook=False, most=1))

    def passes_lie_side_by_side():
        [drawing] = page.evaluate(MEASURE)
        tops = {text["words"].split(",")[0]: text["box"]["top"] for text in drawing["texts"]}
        return tops["forward"] == tops["backward"]

    assert problems_in(page.evaluate(MEASURE)) == []
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    assert not passes_lie_side_by_side()
    page.emulate_media(media="print")
    assert passes_lie_side_by_side()


def test_a_flag_is_not_broken_at_its_hyphen_and_a_remark_stays_text(browser):
    run = run_of(1)
    run.warnings = ["<b>x</b> " + "raise -time-limit. " * 20]
    page = browser.new_page()
    page.set_content(html_of(run, in_notebook=False, most=0))
    assert page.locator(".remarks").inner_text().strip().endswith(run.warnings[0].strip())
    for width in range(320, 400, 10):
        page.set_viewport_size({"width": width, "height": 640})
        lines = page.locator(".flag").evaluate_all("all => all.map(x => x.getClientRects().length)")
        assert lines == [1] * 20


def test_a_bar_is_labelled_with_the_tables_time_though_its_stages_cover_less():
    run = result_of({"conv": [448.0] * 3})
    run.layers[0].forward.stage_samples_ms = {"gemm": [400.0] * 3}
    forward = run.plot("layers").axes[0]
    assert [text.get_text() for text in forward.texts] == ["448"]


def test_tables_keep_their_colours_under_a_dark_theme(browser):
    theme = """.output table { color: #fff } .output tbody tr:nth-child(odd) { background: #111 }
               .output tbody tr:nth-child(even), .output tbody tr:hover { background: #222 }"""
    page = browser.new_page()
    report = html_of(run_of(1), most=0)
    page.set_content(f"<!DOCTYPE html><div class=output>{report}</div><style>{theme}</style>")
    page.hover("tbody tr")
    colours = "(all, name) => all.map(each => getComputedStyle(each)[name])"
    assert set(page.locator("th, td").evaluate_all(colours, "color")) == {"rgb(34, 34, 34)"}
    rows = set(page.locator("tbody tr").evaluate_all(colours, "backgroundColor"))
    assert rows == {"rgba(0, 0, 0, 0)", "rgba(0, 0, 0, 0.043)"}
