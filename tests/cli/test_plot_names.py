"""-plot FILE:NAME"""

import pytest

import layertime
from layertime.reports.figures.base import Plot
from tests.helpers import DATA, result_of


@pytest.fixture
def titles(monkeypatch):
    """A figure's file holds just its title, since drawing is slow."""
    monkeypatch.setattr(Plot, "file", lambda plot, kind, subject: plot.title.encode())


def test_a_named_figure_is_drawn(cli, small, tmp_path):
    done = cli("time -model small.prototxt -iterations 1 -plot a=b.svg:roofline")
    assert done.status == 0 and "FLOPs a byte" in (tmp_path / "a=b.svg").read_text("utf-8")


@pytest.mark.parametrize(
    ("command", "kind", "name", "title"),
    [
        ("report", "result", "shares", "Time, FLOPs and parameters"),
        ("report", "sweep", "latency", "Time and memory"),
        ("report", "comparison", "samples", "Samples over time"),
        ("explain -model lenet -batch 1 -iterations 1", None, "roofline", "Roofline"),
        ("explain -input 1,2,4,4 -kernel 1 -filters 2 -iterations 1", None, "roofline", "Roofline"),
        ("sweep -model lenet -over batch=1,2 -iterations 1", None, "samples", "Samples over time"),
    ],
)
def test_each_result_has_its_names(cli, titles, tmp_path, command, kind, name, title):
    files = [DATA / f"{kind}-v1.json"] if kind else []
    assert cli(f"{command} -plot a.png:{name}", *files).status == 0
    assert (tmp_path / "a.png").read_text() == title


def test_a_runs_figure_is_named_by_its_label_or_number(cli, titles, tmp_path):
    for place, label in enumerate(["v1.0: old net", "lr=1", "1"]):
        result = result_of({"a": [1, 2, 3]})
        result.label = label
        layertime.save_result(result, tmp_path / f"{place}.json")
    wanted = {
        "a.png:roofline:v1.0: old net": "Roofline: v1.0: old net",
        "b.png:layers:2": "Time by layer: lr=1",
        "c.png:samples:1": "Samples over time: 1",
    }
    flags = [word for written in wanted for word in ("-plot", written)]
    assert cli("compare 0.json 1.json 2.json", *flags).status == 0
    assert [(tmp_path / f"{stem}.png").read_text() for stem in "abc"] == list(wanted.values())


@pytest.mark.parametrize(
    ("path", "title"),
    [
        ("batch=8.png", "Time by layer"),
        ("runs/a=b/x.png", "Time by layer"),
        ("layers=8.png", "Time by layer"),
        ("a.png:roofline.png", "Time by layer"),
        ("speedup.png", "Time by layer"),
        ("roofline=a.png", "Roofline"),
        ("runs/roofline.png", "Roofline"),
    ],
)
def test_a_file_gets_the_figure_of_its_name_or_the_main_one(
    cli, saved, titles, tmp_path, path, title
):
    if ":" in path and tmp_path.drive:
        pytest.skip("Windows has no such files")
    (tmp_path / "runs" / "a=b").mkdir(parents=True)
    done = cli("report old.json -plot", path)
    assert (done.status, done.err, (tmp_path / path).read_text()) == (0, "", title)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("time -plot a.png:speedup", "are layers, shares, roofline and samples."),
        ("time -plot a.png:roofline:dft", "time draws no figure named roofline:dft"),
        ("sweep -plot a.png:roofline", "are stages, throughput, latency and samples."),
        ("compare -plot a.png:roofline", "roofline:LABEL"),
        ("compare -plot a.png:roofline:", "roofline:LABEL"),
        ("explain -plot a.png:im2col", "explain, for a whole net, draws no"),
        ("explain -layer a -plot a.png:shares", "are im2col, stages, roofline and samples."),
        ("time -plot a.pdf:roofline", "-plot a.pdf:roofline must end in .png or .svg"),
        ("time -plot a.png:rofline", "Did you mean roofline?"),
        ("time -plot roofline", "give a file too"),
        ("time -plot a.png:roofline -plot ./a.png:shares", "already in use as an output"),
        ("time -plot a.png:roofline -output a.png", "already in use as an output"),
        ("time -weights w.png -plot w.png:roofline", "already in use as an input"),
    ],
)
def test_a_mistake_is_refused_before_the_model_is_read(cli, write, line, words):
    write("weights", "w.png")
    done = cli(f"{line} -model absent.prototxt")
    assert done.status == 2 and words in done.err


def test_an_unknown_run_is_refused_before_the_run(cli, small):
    done = cli("compare -model small.prototxt -conv im2col,dft -plot a.png:layers:dtf")
    assert (done.status, done.out) == (2, "") and "The runs are im2col and dft" in done.err


@pytest.mark.parametrize(
    ("files", "name", "words"),
    [
        ([DATA / "caffe-lenet.log"], "roofline", "ceilings, which the run lacks. Its figures are"),
        (["old.json"], "speedup", "never has it. Its figures are layers, shares, roofline and"),
        (["old.json", "new.json"], "roofline", "drawn for one run, as in roofline:old.json."),
        (["old.json", "new.json"], "layers:new.jsn", "Did you mean new.json?"),
    ],
)
def test_a_missing_figure_costs_nothing_else(cli, saved, titles, tmp_path, files, name, words):
    done = cli(f"report -plot a.png:{name} -plot b.png:samples -output c.csv", *files)
    assert done.status == 1 and "a.png is not written" in done.err and words in done.err
    assert "forward" in done.out.lower()
    assert {path.name for path in tmp_path.glob("?.*")} == {"b.png", "c.csv"}


def test_an_output_takes_a_figures_name_too(cli, saved, titles, tmp_path):
    assert cli("report old.json -output a.png:roofline").status == 0
    assert (tmp_path / "a.png").read_text() == "Roofline"
