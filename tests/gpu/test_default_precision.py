"""A card runs a file in the precision that the file has."""

import pytest
from onnx import TensorProto

from tests.helpers import conv, inputs
from tests.readers.onnx.graphs import Graph

NET = inputs(x=(1, 4, 4, 4)) + conv("x", "y")


@pytest.fixture
def models(write, tmp_path):
    write(NET, "single.prototxt")
    write(f"default_forward_type: FLOAT16\n{NET}", "half.prototxt")
    g = Graph(x=(1, 4, 4, 4), element=TensorProto.FLOAT16)
    g.save(g.Conv("x", g.weights(4, 4, 3, 3)), path=tmp_path / "half.onnx")


@pytest.mark.parametrize(
    ("flags", "precision"),
    [
        ("-model half.onnx", "fp16"),
        ("-model half.prototxt", "fp16"),
        ("-model half.onnx -precision fp32", "fp32"),
        ("-model half.prototxt -precision fp32", "fp32"),
        ("-model half.onnx -precision int8", "int8"),
    ],
)
def test_a_stated_precision_wins_over_the_files(cli, gpu, models, flags, precision):
    net = cli(f"inspect -gpu {gpu} -format json {flags}").json
    assert net["layers"][-1]["precision"] == precision and not net["notes"]


@pytest.mark.parametrize(
    ("command", "more"),
    [
        ("compare -gpu {gpu}", "-model single.prototxt"),
        ("sweep -devices {gpu},cpu", "-over batch=1"),
    ],
)
def test_rivals_that_differ_in_it_say_so(cli, gpu, models, command, more):
    line = f"{command.format(gpu=gpu)} -model half.onnx {more} -iterations 1 -format json"
    race = cli(line).json
    labels = race.get("labels") or [point["label"] for point in race["points"]]
    precisions = [run["settings"]["precision"] for run in race["runs"]]
    assert [label.split()[-1] for label in labels] == precisions == ["fp16", "fp32"]
