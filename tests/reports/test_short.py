"""What a report says unasked, and what it keeps for -details."""

import json
import re

import pytest

import layertime
from layertime.reports.document import Document, Table
from layertime.reports.formats import terminal
from layertime.results.comparison import Comparison
from layertime.results.result import Process
from layertime.saved.overwriting import check_replaceable
from layertime.support.streams import STDOUT
from tests.helpers import conv, inputs, layer, result_of
from tests.reports.test_views import rows_of

LEFT_OUT = ("Convolution stages", "By layer type", "The layers sum to", "ceilings", "p90")


@pytest.fixture
def window(monkeypatch):
    monkeypatch.setattr(type(STDOUT), "is_terminal", property(lambda stream: stream is STDOUT))
    return lambda columns: monkeypatch.setattr(type(STDOUT), "columns", columns)


def convolutional(**settings):
    """100 ms in all: 60 in a convolution, 30 in an inner product and 10 in a ReLU."""
    run = result_of({"c": [20.0] * 12, "f": [10.0] * 12, "r": [10 / 3] * 12}, **settings)
    first, second, _ = run.layers
    first.type, first.engine, second.type = "Convolution", "im2col", "InnerProduct"
    stages = (
        {"im2col": 5, "gemm": 14},
        {"im2col": 4, "weight_gemm": 15, "data_gemm": 13, "col2im": 7},
    )
    for timing, times in zip(first.timings, stages, strict=False):
        timing.stage_samples_ms = {name: [float(ms)] * 12 for name, ms in times.items()}
    return run


def test_a_run_that_stopped_early_says_how_to_get_the_full_count():
    run = convolutional()
    assert "Stopped" not in str(run)
    run.net.batch, run.processes = 128, [Process(iterations=12)]
    run.settings.iterations_planned, run.settings.stopped_by = 50, "time limit"
    assert "1536 / Tf" in str(run) and "-iterations 50 gives the full 6400." in str(run)


def test_caffenet_fits_in_42_lines_with_one_to_spare(cli, window):
    piped = cli("time -model caffenet -width 0.1 -batch 1 -iterations 12 -output run.json").out
    run = layertime.load_result("run.json")  # whatever the machine, and whatever else it is doing
    run.machine = {"device": "cpu", "name": "Some CPU", "blas": "openblas 0.3.31.188.0 Haswell"}
    run.totals.forward_samples_ms = [sum(x.forward.mean_ms for x in run.layers)] * 12
    run.totals.backward_samples_ms = [sum(x.backward.mean_ms for x in run.layers[1:])] * 12
    layertime.save_result(run, "run.json")
    window(80)
    for text in (piped, cli("report run.json").out):
        assert len(text.splitlines()) <= 41 and len(rows_of(text)) == 24
        assert re.search(r"Convolution \d+% \(.*im2col", text) and "(Tf + Tb)" in text


def test_one_line_says_where_the_time_goes():
    assert (
        "\nWhere the time goes: Convolution 60% (GEMM 42%, im2col 9%, col2im 7%), "
        "InnerProduct 30%, ReLU 10%; see -details\n"
    ) in str(convolutional())


def test_details_and_html_have_the_rest(cli, no_charts):
    layertime.save_result(run := convolutional(), "a.json")
    short = [cli("report a.json").out, cli("report a.json -format markdown").out, str(run)]
    whole = [cli("report a.json -details").out, cli("report a.json -details -format markdown").out]
    whole += [cli("report a.json -format html").out, run._repr_html_()]
    whole += [str(layertime.report("a.json", details=True))]
    run.details = True
    assert not any(part in text for text in short for part in LEFT_OUT)
    assert all(part in text for text in (*whole, str(run)) for part in LEFT_OUT)
    with pytest.raises(layertime.InputError, match="details must be True or False"):
        layertime.report("a.json", details="no")


def test_what_would_mislead_if_left_out_stays():
    run = convolutional(conv="dft")
    run.totals.forward_samples_ms = [ms + 100 for ms in run.totals.forward_samples_ms]
    assert "a gap of 100.000 ms (50.0%)" in str(run) and re.search("ran +im2col in c\n", str(run))


def test_inference_has_no_backward_column_but_its_csv_has(cli):
    run = convolutional(backward=0)
    run.details = True
    assert "backward ms" not in str(run) + run._repr_html_() and "skipped" not in str(run)
    assert run.records()[0]["backward_ms"] is None
    race = str(Comparison(labels=["a", "b"], runs=[run, run]))
    assert race.count("images/s") == 1 and "\nforward " not in race


def test_an_empty_column_goes_and_the_others_keep_their_sides():
    rows = [["a", "–", "", "1", "x"], ["b", "", "", "22", "yy"]]
    table = Table("", ["name", "none", "sum", "n", "word"], rows, (0, 4), [["", "", "3", "", ""]])
    lines = terminal.render(Document("", [], [table])).splitlines()
    assert lines[2::2] == ["name  sum   n  word", "a           1  x", "-" * 19]


@pytest.mark.parametrize("text", [layer("MatMul", "x x", "y"), layer("ReLU", "x", "y")])
def test_an_inspection_that_has_lost_columns_may_still_be_replaced(cli, write, text):
    write(inputs(x=(1, 3, 4, 4)) + text)
    for name in ("a.txt", "a.md"):
        assert cli("inspect -model net.prototxt -output", name).status == 0
        check_replaceable(name)


def test_a_deep_net_fits_on_a_screen_and_says_how_to_see_the_rest(cli, window):
    run = result_of({f"l{i}": [1.0 + i] * 3 for i in range(100)})
    for index, each in enumerate(run.layers):
        each.shape = [10, 1 + index]
    layertime.save_result(run, "a.json")
    window(120)
    for line in ("report a.json", "compare a.json a.json", "inspect -model resnet50"):
        short = cli(line).out
        assert len(short.splitlines()) <= 45 and "-top all" in short
        for flag in ("-top all", "-details"):
            assert cli(f"{line} {flag}").out.count("\n") > 100
    rows = rows_of(str(run))
    assert rows[0][0] == "l99" and rows[-1][:3] == ["80 other layers", "–", "3240"]  # 1 + … + 80
    assert len(rows_of(str(layertime.report("a.json", top="all")))) == 100


def test_a_split_is_named_after_its_layer_except_for_programs(cli, write):
    fork = layer("Eltwise", "res_2a res_2a", "sum")
    write(
        inputs(x=(1, 3, 4, 4))
        + conv("x", "res_2a")
        + layer("ReLU", "res_2a", "res_2a", name="a_relu")
        + fork
    )
    out = cli("time -model net.prototxt -iterations 1 -output a.json -output a.csv -output a.log")
    for text in (out.out, cli("inspect -model net.prototxt").out, cli("compare a.json a.log").out):
        assert "a_relu split " in text and "_0_split" not in text
    for name in ("json", "csv", "caffe"):
        done = cli("report a.json -format", name)
        assert "res_2a_a_relu_0_split" in done.out + done.err


def test_a_split_does_not_take_a_name_that_is_in_use():
    names = ["a", "a split", "a_a_0_split", "b_a_1_split"]
    rows = rows_of(str(result_of(dict.fromkeys(names, (1.0,)))))
    assert [row[0] for row in rows] == ["a", "a split", "a_a_0_split", "a split 1"]


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
@pytest.mark.parametrize("columns", [None, 40, 60, 80])
def test_shortened_names_stay_distinct(columns, encoding):
    long = "backbone/encoder/" * 6
    names = [f"{long}{i}/{long}{j}/{long}" for i in range(4) for j in range(4)]
    table = Table("", ["layer", *names[:2]], [[name, "1", "2"] for name in names])
    header, _, *rows = terminal.render(Document("", [], [table]), encoding, columns).splitlines()[
        2:
    ]
    assert len({row.split("  ")[0] for row in rows[:16]}) == 16
    assert len(set(headers := re.split("  +", header))) == len(headers)
    assert max(map(len, rows)) <= (columns or 120)


def test_so_do_those_of_a_figure():
    names = [f"{'backbone/' * 5}block{i}/{'branch/' * 5}" for i in range(3)]
    ticks = result_of(dict.fromkeys(names, (1.0,))).plot().axes[0].get_yticklabels()
    assert [
        f"ock{i}" in tick.get_text() or f"k{i}" in tick.get_text() for i, tick in enumerate(ticks)
    ] == [True] * 3


def test_top_on_inspect_ranks_by_macs(cli):
    # For one image, LeNet's conv2 takes 8·8·50·500 MACs, ip1 800·500, conv1 24·24·20·25, ip2 5,000.
    out = cli("inspect -model lenet -batch 1 -top 2").out
    assert out.rstrip() == str(layertime.inspect("lenet", batch=1, top=2))
    assert [(row[0], row[-2]) for row in rows_of(out)] == [
        ("conv2", "1,600,000"),
        ("ip1", "400,000"),
        ("7 other layers", "293,000"),
    ]
    content = json.loads(cli("inspect -model lenet -top 2 -format json").out)
    assert len(content["layers"]) == 9 and "top" not in content


def test_top_on_explain_counts_layers_or_stages(cli, small):
    def slowest(flags):
        out = cli(f"report net.json {flags}").out.replace("\n\n", "\n--\n")
        return [row[0] for row in rows_of(out, "slowest layers")]

    cli("explain -model small.prototxt -iterations 1 -top 2 -output net.json")
    assert [len(slowest(flags)) for flags in ("", "-top 2", "-top all")] == [6, 3, 10]
    assert slowest("-top 2")[-1] == "8 other layers"
    assert "9 other layers" in str(layertime.explain(small, iterations=1, top=1))
    assert " other stages " in str(layertime.explain(small, "conv2", iterations=1, top=1))
