import pytest

from layertime.options.engines import PRECISIONS
from tests.helpers import conv, inputs, layer

NET = (
    inputs(x=(2, 3, 8, 8))
    + conv("x", "a")
    + layer("ReLU", "a", "training", "include { phase: TRAIN }")
    + layer("ReLU", "a", "testing", "include { phase: TEST }")
)


@pytest.mark.parametrize(
    "flags", ["-inference", "-forward_only", "--forward_only=true", "-inference -phase test"]
)
def test_inference_runs_the_test_phase_forward(cli, write, flags):
    result = cli(f"time -iterations 1 -format json {flags} -model", write(NET)).json
    assert (result["settings"]["phase"], result["settings"]["backward"]) == ("TEST", "none")
    assert [row["name"] for row in result["layers"]][-2:] == ["a", "testing"]
    assert all(row["backward"] is None for row in result["layers"])


def test_inference_can_be_switched_off(cli, write):
    result = cli("time -iterations 1 -format json -forward_only=false -model", write(NET)).json
    assert (result["settings"]["phase"], result["settings"]["backward"]) == ("TRAIN", "full")


@pytest.mark.parametrize(
    "command",
    ["compare -iterations 2", "sweep -over batch=1,2 -iterations 1", "explain -iterations 1"],
)
def test_other_commands_take_it(cli, write, command):
    report = cli(f"{command} -inference -format json -model", write(NET))
    assert '"backward": "none"' in report.out and '"backward": "full"' not in report.out


def test_inspect_takes_it(cli, write):
    report = cli("inspect -inference -model", write(NET)).out
    assert "testing" in report and "training" not in report


@pytest.mark.parametrize("name, value", [("phase", "TRAIN"), ("backward", "full")])
def test_a_contradiction_is_refused(cli, write, name, value):
    done = cli(f"time -inference -{name} {value} -model", write(NET))
    assert done.status == 2 and f"but -{name} is {value}" in done.err


@pytest.mark.parametrize(
    "command",
    ["time", "inspect", "explain", "explain -layer conv1", "compare", "sweep -over batch=1"],
)
def test_int8_is_refused_on_the_cpu_and_with_a_backward_pass(cli, command, monkeypatch):
    """Both are mistakes in the flags, so no card is looked for."""
    monkeypatch.setattr("layertime.backends.cuda.startup.start_cupy", pytest.fail)
    line = f"{command} -model lenet -precision int8"
    done = cli(f"{line} -inference")
    assert done.status == 2 and "no fast int8 product. Add -gpu 0" in done.err
    done = cli(f"{line} -gpu 0")
    assert done.status == 2 and "no backward pass" in done.err and "-inference" in done.err


def test_the_help_names_every_precision(cli):
    said = cli("time -h").out
    assert [name for name in PRECISIONS["gpu"] if name not in said] == []
