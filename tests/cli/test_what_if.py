"""-width, sweeps over size, kernel and filters, and what the default phase leaves out."""

import pytest

import layertime
from tests.helpers import conv, dense, inputs, layer
from tests.readers.onnx.graphs import Graph

NET = inputs(x=(2, 3, 8, 8)) + conv("x", "a") + conv("a", "b") + dense("b", "fc", 5)
LONE = "sweep -input 2,4,9,9 -iterations 1"


def shapes(runs, index):
    return [run["layers"][index]["shape"] for run in runs]


def test_width_works_wherever_batch_does(cli, write):
    write(NET)
    half = "-model net.prototxt -width 0.5"
    quick = f"{half} -iterations 1 -format json"
    assert cli(f"inspect {half} -format json").json["blobs"]["a"] == [2, 2, 8, 8]
    assert cli(f"explain {quick} -layer a").json["outputs"] == [[2, 2, 8, 8]]
    runs = [cli(f"time {quick}").json, *cli(f"compare {quick} -conv im2col,dft").json["runs"]]
    runs += cli(f"sweep {quick} -over threads=1").json["runs"]
    assert shapes(runs, 1) == [[2, 2, 8, 8]] * 4 and shapes(runs, 3) == [[2, 5]] * 4
    assert runs[0]["settings"]["width"] == 0.5
    cli(f"convert {half} -output half.prototxt")
    for net in (layertime.Net("half.prototxt"), layertime.Net("net.prototxt", width=0.5)):
        assert net.blobs["b"].shape == (2, 2, 8, 8)


def test_a_width_that_is_bad_or_idle_says_so(cli, write):
    write(inputs(x=(2, 3)) + dense("x", "fc"))
    assert cli("inspect -model net.prototxt -width 0").status == 2
    assert "width 2 changes no layer" in cli("inspect -model net.prototxt -width 2").err


def test_a_sweep_over_size(cli, write):
    write(NET)
    line = "sweep -model net.prototxt -iterations 1 -batch 3 -over size=12,5 -format json"
    assert shapes(cli(line).json["runs"], 1) == [[3, 4, 5, 5], [3, 4, 12, 12]]
    done = cli("sweep -model lenet -over size=4,28")
    assert done.status == 2 and "size 4" in done.err


def test_size_finds_the_axes_of_a_channels_last_input(cli):
    g = Graph(x=(1, 8, 8, 3))
    g.save(g.Conv(g.Transpose("x", perm=[0, 3, 1, 2]), g.weights(2, 3, 1, 1)))
    line = "sweep -model model.onnx -iterations 1 -over size=6 -format json"
    assert shapes(cli(line).json["runs"], 0) == [[1, 6, 6, 3]]


def test_sweeps_of_a_lone_convolution_stack_their_stages(cli, tmp_path):
    done = cli(f"{LONE} -filters 6 -over kernel=1,3,5 -output k.json -plot k.svg")
    runs = cli("report k.json -format json").json["runs"]
    assert [run["layers"][1]["forward"]["flops"] for run in runs] == [
        2 * 2 * 6 * 4 * (kernel * (10 - kernel)) ** 2 for kernel in (1, 3, 5)
    ]
    assert "Stages in ms" in done.out and "col2im" in done.out
    assert ">col2im<" in (tmp_path / "k.svg").read_text(encoding="utf-8")
    runs = cli(f"{LONE} -kernel 3 -pad 1 -over filters=2,8 -format json").json["runs"]
    assert shapes(runs, 1) == [[2, 2, 9, 9], [2, 8, 9, 9]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sweep -model lenet -over kernel=1,3", "is for a lone convolution"),
        (f"{LONE} -over filters=1,3", "Give -input N,C,H,W and -kernel"),
        (f"{LONE} -filters 2 -over kernel=3,11", "larger than its input"),
        (f"{LONE} -filters 2 -kernel 1 -over size=0", "Sizes start at 1"),
    ],
)
def test_a_sweep_that_cannot_be(cli, line, message):
    done = cli(line)
    assert done.status == 2 and message in done.err


def test_the_default_phase_names_the_layers_that_it_leaves_out(cli, write):
    write(NET + layer("Softmax", "fc", "detect", "include { phase: TEST }"))
    result = cli("time -model net.prototxt -iterations 1 -format json").json
    assert "TRAIN" in result["notes"][0] and "detect" in result["notes"][0]
    for flag in ("-inference", "-phase TRAIN"):
        assert "leaves out" not in cli(f"inspect -model net.prototxt {flag}").err


def test_a_net_that_a_width_breaks_says_that_it_is_the_width(cli, write):
    parts = layer("Slice", "a", "p q", "slice_param { slice_point: 3 }")
    write(inputs(x=(2, 3, 8, 8)) + conv("x", "a") + parts + conv("p", "b"))
    assert "width 0.5" in cli("inspect -model net.prototxt -width 0.5").err
