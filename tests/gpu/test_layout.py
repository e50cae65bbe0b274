"""`-layout`: the flag, and the layers that need care when images lie channels-last."""

import json

import numpy as np
import pytest

import layertime
from layertime.binding.memory import open_device
from layertime.graph.layout import place_among_images
from layertime.options.records import LAYOUTS, DeviceOptions
from layertime.verify.layer import layer_agreement
from tests.gpu.helpers import assert_agrees
from tests.helpers import FORCE, conv, inputs, layer, plan_of
from tests.layers.cases import one

SMALL = inputs(x=(2, 8, 6, 5)) + conv("x", "y", "num_output: 16 kernel_size: 3")
MAPS = (3, 8, 5, 4)
BRIEF = "-iterations 3"
pytestmark = pytest.mark.usefixtures("quick")


def test_arrays_keep_their_shapes_and_change_their_strides(gpu, write):
    x = np.random.default_rng(0).normal(size=(2, 8, 6, 5))
    nets = [layertime.Net(write(SMALL), gpu=gpu, layout=layout) for layout in LAYOUTS]
    first, second = (net._bound.device.download(net.forward(x=x)["y"]) for net in nets)
    assert first.shape == second.shape == (2, 16, 4, 3)
    assert np.abs(first - second).max() < 1e-4 < np.abs(first).max()
    assert [net.blobs["y"].data.strides for net in nets] == [(768, 48, 12, 4), (768, 4, 192, 64)]
    [filters, _], *_ = nets[1].params.values()
    assert (filters.shape, filters.data.strides) == ((16, 8, 3, 3), (288, 4, 96, 32))


def test_no_layer_transposes_but_the_first_inner_product(card):
    net = layertime.Net("lenet", gpu=0, batch=2, layout="nhwc")
    card.log.clear()
    net.forward()
    net.backward()
    copies = [name for name in card.logged("launch") if name == "transpose" or "matrix" in name]
    assert copies == ["transpose", "transpose"] and card.logged("foreign") == []


@pytest.mark.parametrize("engine", ["im2col", "cudnn"])
def test_results_record_the_layout(gpu, cli, write, engine):
    command = f"time -model {write(SMALL)} -gpu {gpu} -conv {engine} {BRIEF}"
    result = cli(f"{command} -layout nhwc -format json").json
    assert result["settings"]["layout"] == "nhwc" and result["layers"][-1]["engine"] == engine
    assert not [warning for warning in result["warnings"] if "is wrong in" in warning]
    assert cli(f"{command} -format json").json["settings"]["layout"] == "nchw"
    assert f"{engine}, fp32, nhwc" in cli(f"{command} -layout nhwc").out


@pytest.mark.parametrize(
    ("text", "flags", "suggests"),
    [
        (SMALL, "-precision fp16", True),
        (SMALL, "-precision tf32", True),
        (SMALL, "-precision fp32", False),
        (SMALL, "-precision fp16 -layout nhwc", False),
        (SMALL, "-precision fp16 -layout nchw", False),
        (one("ReLU", x=MAPS), "-precision fp16", False),
    ],
)
def test_a_note_suggests_channels_last_for_tensor_cores(gpu, cli, write, text, flags, suggests):
    result = cli(f"time -model {write(text)} -gpu {gpu} {BRIEF} {flags} -format json").json
    assert any("-layout nhwc" in note for note in result["notes"]) == suggests


def test_compare_and_sweep_take_a_list(gpu, cli, write):
    common = f"-model {write(SMALL)} {BRIEF} -layout nchw,nhwc -format json"
    found = cli(f"compare {common} -gpu {gpu} -precision fp16").json
    assert found["labels"] == [run["settings"]["layout"] for run in found["runs"]] == list(LAYOUTS)
    assert 0 <= found["output_differences"][1][-1] < 1e-2
    found = cli(f"compare {common} -devices cpu,{gpu}").json
    assert found["labels"] == ["cpu", f"gpu {gpu} nchw", f"gpu {gpu} nhwc"]
    assert [run["settings"]["layout"] for run in found["runs"]] == [None, *LAYOUTS]
    swept = json.dumps(cli(f"sweep {common} -gpu {gpu} -over batch=1,2").json)
    assert swept.count('"layout": "nchw"') == swept.count('"layout": "nhwc"') == 2


def test_saved_runs_are_told_apart_and_older_ones_still_open(gpu, cli, write, tmp_path):
    files = [tmp_path / f"{name}.json" for name in ("a", "b")]
    for layout, file in zip(LAYOUTS, files, strict=True):
        cli(f"time -model {write(SMALL)} -gpu {gpu} {BRIEF} -layout {layout} -output {file}")
    assert "layout: nchw → nhwc" in " ".join(cli(f"compare {files[0]} {files[1]}").out.split())
    older = json.loads(files[0].read_text())
    del older["settings"]["layout"]
    files[0].write_text(json.dumps(older))
    done = cli(f"compare {files[0]} {files[1]}")
    assert done.status == 0 and "layout:" not in done.out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("time -layout nhwc", "needs a GPU"),
        ("compare -layout nchw,nhwc", "needs a GPU"),
        ("time -gpu 0 -layout channels_last", "Did you mean nhwc?"),
        ("time -gpu 0 -layout nchw,nhwc", "layertime compare"),
    ],
)
def test_refusals(cli, command, message):
    done = cli(f"{command} -model lenet")
    assert done.status == 2 and message in " ".join(done.err.split())


def scale(settings, **shapes):
    return one("Scale", f"scale_param {{ {settings} }}", x=MAPS, **shapes)


AMONG_IMAGES = {
    **{f"softmax {a}": one("Softmax", f"softmax_param {{ axis: {a} }}", x=MAPS) for a in range(4)},
    **{f"scale {a}": scale(f"axis: {a} bias_term: true") for a in range(4)},
    "scale by channel and pixel": scale("num_axes: -1 bias_term: true"),
    "scale by a number": scale("num_axes: 0"),
    "scale by pixel": scale("axis: 2 num_axes: 2"),
    "scale by image and channel": scale("axis: 0 bias_term: true", s=MAPS[:2]),
    "scale by image and odd channel": one(
        "Scale", "scale_param { axis: 0 }", x=(3, 5, 4, 4), s=(3, 5)
    ),
    "scale by value": scale("axis: 0", s=MAPS),
    "loss by pixel": one("SoftmaxWithLoss", x=MAPS, label=(3, 1, 5, 4)),
    "many classes by pixel": one("SoftmaxWithLoss", x=(2, 70, 3, 2), label=(2, 3, 2)),
    "large maps averaged": one(
        "Pooling", "pooling_param { pool: AVE global_pooling: true }", x=(3, 37, 12, 13)
    ),
    "pointwise groups": inputs(x=(2, 16, 5, 3))
    + conv("x", "y", "num_output: 6 kernel_size: 1 group: 2"),
}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("case", AMONG_IMAGES)
def test_layers_along_any_axis(gpu, case, precision):
    assert_agrees(FORCE + AMONG_IMAGES[case], gpu=gpu, layout="nhwc", precision=precision)


SHARED = 'param { name: "w" share_mode: PERMISSIVE }'
OUT_OF_ORDER = {
    "reorg as Darknet has it": one("Reorg", "reorg_param { stride: 2 }", x=(2, 8, 6, 6)),
    "loss along rows": one("SoftmaxWithLoss", "softmax_param { axis: 2 }", x=MAPS, l=(3, 8, 4)),
    "labels in maps": one("SoftmaxWithLoss", x=MAPS, label=(3, 2, 5, 2)),
    "filters shared with a matrix": inputs(x=(2, 2, 3, 3))
    + f"""layer {{ name: "fc" type: "InnerProduct" bottom: "x" top: "z" {SHARED}
                   inner_product_param {{ num_output: 4 }} }}
          layer {{ name: "c" type: "Convolution" bottom: "x" top: "y" {SHARED}
                   convolution_param {{ num_output: 4 kernel_size: 3 }} }}""",
}


@pytest.mark.parametrize("case", OUT_OF_ORDER)
def test_operands_in_another_order_go_to_the_plain_version(gpu, case):
    step = plan_of(OUT_OF_ORDER[case]).steps[-1]
    place_among_images(step)
    devices = [open_device(DeviceOptions(gpu=gpu, layout=layout)) for layout in LAYOUTS]
    assert [device.kernel(step, "im2col").engine == "plain" for device in devices] == [False, True]


def test_both_layouts_drop_the_same_values(gpu, write):
    text = SMALL + 'layer { name: "drop" type: "Dropout" bottom: "y" top: "z" }'
    nets = [layertime.Net(write(text), gpu=gpu, layout=layout) for layout in LAYOUTS]
    first, second = (net._bound.device.download(net.forward()["z"]) == 0 for net in nets)
    assert np.array_equal(first, second) and 0.3 < first.mean() < 0.7


@pytest.mark.filterwarnings("ignore:.*plain is wrong")  # CuPy's kernels do not run here
def test_gradients_of_two_orders_are_not_added_as_flat_lists(card, write):
    """The convolution's share lies channels-last, and the sum does not. CuPy must add that one."""
    text = OUT_OF_ORDER["filters shared with a matrix"]
    for layout, flat_sums in (("nchw", 2), ("nhwc", 1)):
        net = layertime.Net(write(text), gpu=0, layout=layout)
        card.log.clear()
        net.backward()
        assert card.logged("launch").count("weighted_sum") == flat_sums


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_sums_of_a_few_channels_fill_a_large_card(card, precision):
    device = open_device(DeviceOptions(gpu=0, layout="nhwc", precision=precision))
    device.multiprocessors = 132
    plan = plan_of(
        inputs(x=(32, 3, 112, 112))
        + conv("x", "a", "num_output: 64 kernel_size: 1")
        + layer("BatchNorm", "a", "y")
    )
    sums = device.kernel(plan.steps[-1], None).channels
    assert sums.blocks * sums.slices >= 8 * 132 and sums.shares == 1


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("fuse", [False, True])
def test_sums_in_two_steps(card, monkeypatch, layout, fuse):
    monkeypatch.setattr("layertime.backends.cuda.base.BLOCKS_TO_FILL_A_MULTIPROCESSOR", 100)
    text = FORCE + inputs(x=(5, 11, 64, 64)) + layer("BatchNorm", "x", "y")
    text += layer("Scale", "y", "s") + layer("PReLU", "s", "z") if fuse else ""
    plan = plan_of(text, fuse=fuse)
    place_among_images(plan.steps[-1])
    assert layer_agreement(plan, plan.steps[-1], DeviceOptions(gpu=0, layout=layout)).passed
    assert "join_slices" in card.logged("launch")
