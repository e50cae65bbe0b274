"""Which rows the tables show, and the table and figure of several runs."""

import re

import pytest

import layertime
from layertime.support.streams import STDOUT
from tests.helpers import result_of


def rows_of(text, header="layer "):
    """The first such table's rows, without its footer."""
    lines = text.splitlines()
    start = next(index for index, line in enumerate(lines) if line.startswith(header)) + 2
    stop = next(index for index in range(start, len(lines)) if lines[index].startswith("--"))
    return [re.split(r"\s{2,}", line) for line in lines[start:stop]]


@pytest.fixture
def deep(tmp_path):
    """90 layers of three shapes, which take 1, 2 and 3 ms forward. b is twice as fast; c half."""
    for name, factor in {"a": 1, "b": 0.5, "c": 2}.items():
        run = result_of({f"l{i}": [factor * (1 + i % 3)] * 3 for i in range(90)})
        for index, layer in enumerate(run.layers):
            layer.shape = [10, index % 3]
        layertime.save_result(run, tmp_path / f"{name}.json")


def test_top_keeps_the_costliest_and_sums_the_rest(cli, deep):
    rows = rows_of(cli("report a.json -top 2").out)
    assert [row[0] for row in rows] == ["l2", "l5", "88 other layers"]
    assert rows[-1][2:4] == ["174", "348"]
    rows = rows_of(cli("compare a.json b.json -top 1").out)
    assert rows[-1][:4] == ["89 other layers", "531", "266", "2.00×"]
    assert len(cli("report a.json -top 2 -format json").json["layers"]) == 90
    assert len(cli("report a.json -top 2 -format csv").out.splitlines()) == 91


def test_top_also_shortens_the_tables_of_stages_and_engines(cli, small):
    out = cli("time -model small.prototxt -iterations 1 -conv dft -top 1 -details").out
    assert out.count("1 other layer") == 3


@pytest.mark.parametrize("written", ["0", "-3", "some", "²"])
def test_a_bad_top(cli, deep, written):
    assert "not a count of rows" in cli("report a.json -top", written).err


def test_only_a_terminal_sums_a_deep_nets_layers(cli, deep, monkeypatch, tmp_path):
    assert len(rows_of(cli("report a.json").out)) == 90
    monkeypatch.setattr(type(STDOUT), "is_terminal", property(lambda stream: stream is STDOUT))
    out = cli("report a.json -output a.txt").out
    assert [(row[0], row[3]) for row in rows_of(out)] == [
        ("l2 (×30)", "90.0"),
        ("l1 (×30)", "60.0"),
        ("l0 (×30)", "30.0"),
    ]
    assert out.splitlines()[-1].startswith("Forward + backward:")
    assert len(rows_of((tmp_path / "a.txt").read_text(encoding="utf-8"))) == 90
    assert len(rows_of(cli("report a.json -top all").out)) == 90
    assert len(rows_of(cli("compare a.json b.json").out)) == 3


def test_three_runs_make_one_table_and_one_figure(cli, deep, tmp_path):
    out = cli("compare a.json b.json c.json -plot all.svg").out
    assert out.count("\nlayer ") == 1 and len(rows_of(out)) == 90
    assert rows_of(out)[1][:3] == ["l1", "ReLU", "6.00"]
    assert re.search(r"\ntotal +540 +270 \(2.00×\) +1080 \(0.50×\)", out)
    figure = (tmp_path / "all.svg").read_text(encoding="utf-8")
    assert all(f">{text}<" in figure for text in ("b.json", "c.json", "2.00×", "0.50×"))
    comment = cli("compare a.json b.json c.json -format markdown").out
    assert "l2 (×30)" in comment and len(comment.splitlines()) < 50


def test_a_run_without_backward_is_not_made_to_look_faster_beside_others(cli, tmp_path):
    runs = {"a": {}, "b": {}, "c": {"backward": 0, "gradients": "none"}}
    for name, settings in runs.items():
        run = result_of({"l": [4.0 if name != "c" else 1.0] * 3}, **settings)
        layertime.save_result(run, tmp_path / name)
    assert rows_of(cli("compare a b c").out) == [
        ["l", "ReLU", "12.0", "12.0", "1.00 (forward 4.00×)"]
    ]


def test_an_endless_interval_is_not_printed_as_numbers(cli, tmp_path):
    for name, samples in {"a": [1.0, 1.0, 900.0], "b": [900.0, 1.0, 1.0]}.items():
        layertime.save_result(result_of({f"l{i}": samples for i in range(40)}), tmp_path / name)
    assert "0–∞" in cli("compare a b").out
