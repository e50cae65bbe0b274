"""No input is written over, and every output that is asked for is written."""

import json
import os
import shutil

import pytest

from layertime.cli import output
from layertime.cli.help import COMMANDS
from layertime.errors import RunError
from layertime.options.table import options_of
from tests.helpers import ROOT, SMALL_CAFFENET

QUICK = "time -model small.prototxt -iterations 1"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def inputs(write, small, saved):
    for name in ("nets/train.prototxt", "nets/test.prototxt", "net.svg"):
        write(SMALL_CAFFENET, name)
    for name in ("w1", "w2", "w3", "w.png", "caffe.log"):
        write(name, name)
    solver = 'train_net: "train.prototxt" test_net: "nets/test.prototxt" weights: "w2,w3"'
    write(solver, "nets/solver.prototxt")


@pytest.mark.parametrize(
    "line",
    [
        "time -model nets/solver.prototxt -output nets/train.prototxt",
        "time -model nets/solver.prototxt -output nets/test.prototxt",
        "time -model nets/solver.prototxt -output nets/solver.prototxt",
        "time -model nets/solver.prototxt -output w3",
        "inspect -model nets/solver.prototxt -phase TEST -output nets/train.prototxt",
        "explain -model nets/solver.prototxt -output nets/train.prototxt",
        "compare -model nets/solver.prototxt -output a.json -output nets/train.prototxt",
        "sweep -model nets/solver.prototxt -over batch=1,2 -output nets/../nets/train.prototxt",
        f"{QUICK} -weights w1 -output w1",
        f"{QUICK} -weights w1,w2 -output ./w2",
        f"{QUICK} -weights w1 -weights w2 -output w1",
        f"{QUICK} -weights w.png -plot w.png",
        "time -model net.svg -output net.svg",
        "compare old.json new.json -output new.json",
        "report caffe.log -output caffe.log",
    ],
)
def test_an_input_is_never_written_over(cli, inputs, tmp_path, line):
    before = contents(tmp_path)
    done = cli(f"{line} -format csv")
    assert done.status == 2 and line.split()[-1] in done.err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("flag", ["-output", "-plot"])
def test_a_link_to_an_input_is_that_input(cli, saved, tmp_path, link, flag):
    link(tmp_path / "old.json", tmp_path / "alias.svg")
    done = cli(f"report old.json {flag} alias.svg")
    assert done.status == 2 and "input" in done.err and "old.json" in done.err


@pytest.mark.parametrize("line", ["models", "models lenet", "convert -model lenet"])
def test_a_bundled_net_is_an_input_too(cli, tmp_path, monkeypatch, line):
    (tmp_path / "prototxt").mkdir()
    shutil.copy(ROOT / "prototxt" / "lenet.prototxt", tmp_path / "prototxt")
    monkeypatch.setattr("layertime.readers.files.resources.files", lambda package: tmp_path)
    asked = "-format table" if line == "models" else ""
    done = cli(f"{line} {asked} -output prototxt/lenet.prototxt")
    assert done.status == 2 and "an input" in done.err


def test_every_output_and_plot_is_written(cli, saved, tmp_path):
    starts = {"a.json": b"{", "b.csv": b"layer,", "c.png": b"\x89PNG", "d.svg": b"<?xml"}
    done = cli(
        "report old.json -output a.json -output b.csv -plot c.png -plot d.svg -output a.json"
    )
    assert (done.status, done.err, done.out.count("Where the time goes")) == (0, "", 1)
    for name, start in starts.items():
        assert (tmp_path / name).read_bytes().startswith(start)


def test_a_bundled_net_goes_to_every_output(cli, tmp_path):
    done = cli("models lenet -output a.prototxt -output b.pt")
    assert (tmp_path / "a.prototxt").read_text() == (tmp_path / "b.pt").read_text() != ""
    assert done.err == ""


def test_two_formats_cannot_share_a_file(cli, saved, tmp_path):
    (tmp_path / "b.csv").symlink_to("a.json")
    done = cli("report old.json -output a.json -output b.csv")
    assert done.status == 2 and "an output" in done.err


def test_one_failed_file_costs_nothing_else(cli, saved, tmp_path, monkeypatch):
    write_file = output.write_file

    def fail_on_json(path, content):
        if path == "a.json":
            raise RunError("cannot write a.json.")
        write_file(path, content)

    monkeypatch.setattr(output, "write_file", fail_on_json)
    done = cli("report old.json -output a.json -output b.csv")
    assert (done.status, done.err) == (1, "error: cannot write a.json.\n")
    assert json.loads(done.out)["net"]["batch"] == 10 and (tmp_path / "b.csv").exists()


def test_an_output_named_as_a_figure_is_the_figure(cli, saved, tmp_path):
    assert "images/s" in cli("report old.json -output fig.PNG").out
    assert (tmp_path / "fig.PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{QUICK} -output a.pdf", "writes no .pdf files"),
        (f"{QUICK} -output a.JPG", "for a figure, .png or .svg"),
        (f"{QUICK} -output a.json.gz", "writes no .gz files"),
        (f"{QUICK} -output a.yaml", "writes no .yaml files"),
        (f"{QUICK} -output a.py", "writes no .py files"),
        ("convert -model lenet -output a.onnx", "this command writes a prototxt"),
        ("models lenet -output a.json", "this command writes a prototxt"),
        ("models -output a.xlsx", "writes no .xlsx files"),
        ("inspect -model lenet -output a.png", "this command draws none"),
    ],
)
def test_nothing_is_written_under_another_formats_name(cli, small, tmp_path, line, message):
    done = cli(line)
    assert done.status == 2 and message in done.err and list(tmp_path.iterdir()) == [small]


@pytest.mark.parametrize(
    ("flags", "warned"),
    [
        ("-format json -output a.html", True),
        ("-format csv -output a.xls", True),
        ("-format trace -output a.json", False),
        ("-format table -output a.log", False),
        ("-format json -output a.txt", False),
    ],
)
def test_a_misleading_name_gets_a_warning(cli, saved, flags, warned):
    done = cli(f"report old.json {flags}")
    assert done.status == 0 and done.err.startswith("warning:") == warned


def test_the_last_of_a_repeated_flag_wins_and_says_so(cli):
    done = cli("inspect -model lenet -batch 2 --batch=3 -format json")
    assert done.json["batch"] == 3
    assert done.err == "warning: -batch is given 2 times; only the last is used: 3.\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_single_valued_flag_reports_a_repeat(cli, command):
    flags = [option.flag for option in options_of(command).values() if option.name != "plugin"]
    done = cli(command, *(f"{flag}={value}" for flag in flags for value in "01"), "-help")
    warned = {line.split()[1] for line in done.err.splitlines()}
    repeatable = {"-output", "-plot", "-stage", *["-model"] * (command == "compare")}
    assert warned == set(flags) - repeatable


def test_a_switch_can_be_turned_off_again(cli, write):
    write(SMALL_CAFFENET + 'layer { name: "odd" type: "Odd" bottom: "prob" top: "odd" }')
    line = "inspect -model net.prototxt -skip-unsupported"
    assert (cli(line).status, cli(f"{line} -skip_unsupported=false").status) == (0, 2)


def test_a_repeated_shape_for_one_blob_says_so(cli):
    done = cli("inspect -model lenet -shape data=1,1,28,28 -shape data=5,1,28,28 -format json")
    assert done.json["batch"] == 5 and done.err.startswith("warning: -shape data")


@pytest.mark.parametrize("line", ["time -conv fft", "time -conv FFT", "compare -conv im2col,fft"])
def test_fft_points_to_dft(cli, line):
    done = cli(f"{line} -model lenet")
    assert done.status == 2 and done.err.endswith("Did you mean dft?\n")
