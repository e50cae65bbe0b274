"""What `compare` and `sweep` must not leave unsaid, or say without grounds."""

import re

import pytest

from layertime.reports.document import Table, Text
from layertime.reports.pages.comparison import comparison_document
from layertime.reports.pages.sweep import sweep_document
from layertime.reports.view import View
from layertime.results.comparison import Comparison
from layertime.results.result import OUT_OF_TIME, SETTLED
from layertime.results.sweep import Point, Sweep
from tests.helpers import conv, inputs, layer, result_of


def compared(*runs, **more):
    race = Comparison(labels=["a", "b"], runs=list(runs), interleaved=True, **more)
    return comparison_document(race, View())


def swept(*runs):
    points = [Point(value=1 + i // 2, label="ab"[i % 2], run=i) for i in range(len(runs))]
    return sweep_document(Sweep(net="net", over="batch", points=points, runs=list(runs)))


def said(page, start):
    lines = [line for block in page.blocks if isinstance(block, Text) for line in block.lines]
    return [line for line in lines if line.startswith(start)]


def stopped(count, why=""):
    return result_of({"x": [1.0] * count}, iterations_planned=50 if why else None, stopped_by=why)


def test_an_early_stop_is_said_once():
    settled, late, whole = stopped(10, SETTLED), stopped(7, OUT_OF_TIME), stopped(50)
    assert said(compared(settled, settled), "Stopped") == [
        "Stopped once settled, after 10 iterations; -iterations 50 runs on."
    ]
    assert said(swept(settled, settled, late, late, whole, whole), "4 of") == [
        "4 of 6 runs stopped once settled or at -time-limit, after 7 to 10 iterations; "
        "-iterations 50 runs on."
    ]
    assert "runs on" not in repr([compared(whole, whole), swept(whole, whole)])


def under(asked, *engines):
    run = result_of({f"c{i}": [1.0] * 3 for i in range(len(engines))}, conv=asked)
    for each, engine in zip(run.layers, engines, strict=True):
        each.engine = engine
    return run


def test_an_engine_that_took_only_some_convolutions_is_said_to():
    def ran(page):
        return [text for name, text in page.facts if name == "ran"]

    base, some = under("im2col", "im2col", "im2col"), under("dft", "dft", "im2col")
    every, text = under("dft", "dft", "dft"), "dft in c0; im2col in c1"
    assert ran(compared(base, some)) == ran(swept(base, some, base, some)) == [f"b: {text}"]
    assert ran(swept(base, every, base, some)) == [f"b at batch 2: {text}"]
    assert ran(compared(base, every)) == ran(compared(base, under("auto", "dft", "im2col"))) == []


def test_the_column_of_output_errors_cannot_be_taken_for_a_time():
    page = compared(stopped(3), stopped(3), output_differences=[[0.0], [1e-6]])
    table = [block for block in page.blocks if isinstance(block, Table)][1]
    assert table.headers[-1] == "values differ" and "values differ" in table.drop_order


@pytest.mark.parametrize(
    ("third", "ending"),
    [
        ({"z": [1.0] * 6}, ", but no single layer's change is clear."),
        ({"z": [2.0] * 6}, ", 11% of it in z (3.00 ms)."),
        ({"z": [1.0] * 6, "added": [1.0] * 6}, ", 11% of it in added (3.00 ms)."),
    ],
)
def test_only_layers_with_a_clear_change_are_blamed(third, ending):
    old = result_of({"x": [10.0] * 6, "y": [10.0] * 6, "z": [1.0] * 6})
    new = result_of({"x": [4.0, 24.0] * 3, "y": [24.0, 4.0] * 3, **third})
    [line] = said(compared(old, new), "The layers lose")
    assert line.endswith(ending)


def test_a_split_has_one_name_in_tables_sentences_and_explain(cli, write):
    plain = inputs(x=(2, 3, 8, 8)) + conv("x", "c") + layer("ReLU", "c", "c", name="c/relu")
    forked = write(plain + conv("c", "left") + conv("c", "right"), "forked.prototxt")
    text = cli("compare -iterations 1 -model", write(plain), "-model", forked).out
    assert re.search(r"the nets differ in\s+c/relu split", text) and "_0_split" not in text
    for name in ("c/relu split", "c_c/relu_0_split"):
        assert cli("explain -iterations 1 -model", forked, "-layer", name).status == 0
    assert "c/relu split" in cli("explain -model", forked, "-layer", "c/relu splt").err
