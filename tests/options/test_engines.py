"""The registry is the one place that knows the engines."""

import ast
import re

import pytest

from layertime.backends.cpu.convolution.im2col_threaded import Im2col
from layertime.backends.kernel import Kernel
from layertime.options import engines
from layertime.options.engines import Engine
from tests.helpers import ROOT


class Newcomer(Im2col):
    """All that a new engine's own file must hold is a kernel."""


@pytest.fixture
def newcomer(monkeypatch):
    engine = Engine("newcomer", {"cpu": [f"{__name__}:Newcomer"]}, precisions=["fp32"])
    monkeypatch.setitem(engines.ENGINES, engine.name, engine)


def engines_in(runs):
    return [layer["engine"] for run in runs for layer in run["layers"] if layer["name"] == "conv2"]


def test_one_registration_reaches_every_command(newcomer, cli, small, monkeypatch):
    quick = "-model small.prototxt -iterations 1 -format json"
    everyone = list(engines.engine_names("cpu", "fp32"))
    assert everyone[0] == "im2col" and everyone[-1] == "newcomer"
    assert engines_in([cli(f"time {quick} -conv newcomer").json]) == ["newcomer"]
    assert engines_in(cli(f"compare {quick}").json["runs"]) == everyone
    assert engines_in(cli(f"explain {quick} -layer conv2").json["runs"]) == everyone
    assert "newcomer" in cli("time --help").out
    checks = cli("check -conv newcomer -format json").json["checks"]
    assert {c["precision"] for c in checks if c["engine"] == "newcomer"} == {"fp32"}
    monkeypatch.setattr("layertime.measure.setup.fastest", lambda _, passes: list(passes)[-1])
    assert engines_in([cli(f"time {quick} -conv auto").json]) == ["newcomer"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "-precision fp64",
            "-conv newcomer does not compute in fp64. Use im2col, winograd or dft.",
        ),
        ("-gpu 0", "-conv newcomer runs on the CPU. With -gpu, use im2col or cudnn."),
    ],
)
def test_an_engine_is_refused_where_its_record_says(newcomer, cli, flags, message):
    done = cli(f"time -model lenet -conv newcomer {flags}")
    assert done.status == 2 and message in done.err


def test_no_other_file_holds_an_engines_name_as_a_value():
    """The default's name is left out, because a stage and a layer share it."""
    name = re.compile("|".join(engines.ENGINES.keys() - {engines.DEFAULT_ENGINE}))
    holders = {
        path.relative_to(ROOT / "layertime").as_posix()
        for path in (ROOT / "layertime").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and name.fullmatch(str(node.value))
    }
    # "cudnn" is also the key under which a result records that library's version.
    versions = {"reports/pages/header.py", "results/grid.py", "results/matching.py"}
    assert {name for name in holders - versions if "cuda/" not in name} == {"options/engines.py"}


def test_an_engine_that_declares_no_stages_is_shown_no_gemms(newcomer, cli, small, monkeypatch):
    for stages in ("forward_stages", "backward_stages"):
        monkeypatch.setattr(Newcomer, stages, getattr(Kernel, stages))
    text = cli("explain -model small.prototxt -layer conv2 -conv newcomer -iterations 1").out
    assert "(M×K)" not in text and re.search(r"^forward +all .* of the \w+ ceiling", text, re.M)
