import csv
import io
import json
import re
from xml.etree import ElementTree

import pytest
from wcwidth import wcswidth

from layertime.reports.kinds import plots_of, render
from layertime.results.comparison import Comparison
from tests.helpers import result_of

HOSTILE = [
    "<script>alert(1)</script>",
    "$\\frac{$",
    "=cmd|'/c'!A1",
    "\x1b[2Jwipe\nline",
    "a|b [x](y) *z*",
    "卷积层",
]


@pytest.fixture
def hostile():
    result = result_of({name: [1.0, 2.0, 3.0] for name in HOSTILE})
    result.net.name, result.warnings = HOSTILE[0], [HOSTILE[0]]
    for layer in result.layers:
        layer.type = layer.name
    return result


def test_the_table_shows_the_formula_in_the_runs_numbers():
    result = result_of(
        {"a": [1098.0] * 50, "b": [366.0] * 50}, batch=128, backward=149.8 / 73.2, epoch_size=6400
    )
    text = render(result, "table")
    assert "6400 / Tf = 6400 / 73.2 s = 87.4 images/s" in text
    assert "6400 / (Tf + Tb) = 6400 / (73.2 s + 149.8 s) = 28.7 images/s" in text
    assert "6,400 images take 223.0 s" in text
    assert re.search(r"^a +ReLU +128×8 +1098 +2247 +0% +75.0% +████████ +0.12 +0%$", text, re.M)


def test_a_backward_that_did_not_run_is_skipped_not_zero():
    result = result_of({"a": [1.0]}, backward=None)
    assert "backward ms" not in render(result, "table") and "Tb" not in render(result, "table")
    frozen = result_of({"a": [1.0], "b": [1.0]})
    frozen.layers[0].backward = None
    assert re.search(r"^a .* 1.00 +skipped", render(frozen, "table"), re.M)
    content = json.loads(render(result, "json"))
    assert (
        content["layers"][0]["backward"]
        is content["totals"]["backward_s"]
        is content["totals"]["images_per_s"]
        is None
    )


@pytest.mark.parametrize("name", ["table", "markdown", "csv", "caffe", "html", "trace"])
def test_a_partial_net_is_marked(no_charts, name):
    whole, partial = result_of({"a": [1.0]}), result_of({"a": [1.0]})
    partial.net.skipped = ["b"]
    mark = "True" if name == "csv" else "artial net"
    assert mark in render(partial, name) and mark not in render(whole, name)


@pytest.mark.parametrize("encoding", ["utf-8", "ascii", "cp1252", "gbk"])
def test_tables_fit_any_terminal(hostile, encoding):
    hostile.layers[0].name = "很长的名字/" * 40
    for record in (hostile, Comparison(labels=["x" * 200, "y"], runs=[hostile, hostile])):
        lines = render(record, "table", encoding).encode(encoding).decode(encoding).split("\n")
        assert max(map(wcswidth, lines)) <= 120 and all(line.isprintable() for line in lines)
        assert any(
            ("卷积层" if encoding in ("utf-8", "gbk") else r"\u5377") in line for line in lines
        )


def test_names_stay_text_in_markdown(hostile):
    text = render(hostile, "markdown")
    assert "<script" not in text and r"a\|b \[x\](y) \*z\*" in text and r"\$\\frac{\$" in text


def test_names_stay_text_in_csv(hostile):
    rows = list(csv.DictReader(io.StringIO(render(hostile, "csv"))))
    assert rows[2]["layer"] == "'" + HOSTILE[2] and rows[5]["layer"] == "卷积层"
    assert [float(row["backward_ms"]) for row in rows] == [4] * len(HOSTILE)


def test_names_stay_text_in_figures_and_pages(hostile):
    drawing = ElementTree.fromstring(plots_of(hostile)[0].file("svg", "title"))
    assert {HOSTILE[0], HOSTILE[1]} <= {element.text for element in drawing.iter()}
    assert render(hostile, "html").count("<script>") == 1


def test_the_caffe_log_has_the_lines_that_scripts_parse():
    lines = render(result_of({"conv1": [1e-5, 1e-5]}), "caffe").splitlines()
    assert all(
        re.match(r"I\d{4} \d\d:\d\d:\d\d\.\d{6} +\d+ (caffe|net)\.cpp:\d+\] ", line)
        for line in lines
    )
    assert {
        "     conv1\tforward: 0.000010 ms.",
        "     conv1\tbackward: 0.000020 ms.",
        "Iteration: 2 forward-backward time: 0.000030 ms.",
        "Average Forward pass: 0.000010 ms.",
        "Average Backward pass: 0.000020 ms.",
        "Average Forward-Backward: 0.000030 ms.",
        "Total Time: 0.000060 ms.",
        "Memory required for data: 320",
    } <= {line.split("] ", 1)[1] for line in lines}


def test_a_trace_nests_stages_in_layers_in_passes():
    result = result_of({"a": [1.0], "b": [2.0]})
    result.layers[1].forward.stage_samples_ms = {"im2col": [0.5], "gemm": [1.6]}
    events = [e for e in json.loads(render(result, "trace"))["traceEvents"] if e["ph"] == "X"]
    assert [(e["name"], e["ts"], e["dur"]) for e in events] == [
        ("forward 1", 0, 3000),
        ("a", 0, 1000),
        ("b", 1000, 2000),
        ("im2col", 1000, 500),
        ("gemm", 1500, 1500),
        ("backward 1", 3000, 6000),
        ("b", 3000, 4000),
        ("a", 7000, 2000),
    ]


def test_a_deep_nets_figure_sums_layers_of_one_shape():
    result = result_of({f"block{index}": [1.0] for index in range(100)})
    texts = {
        element.text
        for element in ElementTree.fromstring(plots_of(result)[0].file("svg", "")).iter()
    }
    assert {"block0 (×100)", "100", "200"} <= texts
