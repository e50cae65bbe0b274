"""Fused nets on the card, against the same nets unfused."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import layertime
from layertime.binding.filling import fill_net
from layertime.binding.memory import open_device
from layertime.measure.sampler import Sampler
from layertime.measure.setup import set_up
from layertime.options.records import LAYOUTS, DeviceOptions
from layertime.verify.layer import layer_agreement
from layertime.verify.net import verify_net
from tests.gpu.helpers import STORAGE, assert_step_agrees, read, write
from tests.graph.fusable import (
    BLOCK,
    INFERENCE,
    MODES,
    assert_equal_to_the_plain_net,
    fusable_nets,
    results_of,
)
from tests.helpers import FORCE, assert_close, conv, inputs, layer, plan_of

ENGINES = ["im2col", "cudnn"]


@given(fusable_nets(), MODES, st.booleans(), st.sampled_from(LAYOUTS))
@settings(max_examples=40)
def test_outputs_gradients_and_statistics_are_those_of_the_plain_net(
    gpu, text, mode, force, layout
):
    text = FORCE + text if force else text
    options = DeviceOptions(gpu=gpu, precision="fp64", conv="im2col", layout=layout)
    fused = set_up(plan_of(text, fuse=True, **mode), options)
    assert (
        "plain" not in {kernel.engine for kernel in fused.kernels} and not verify_net(fused).wrong
    )
    fill_net(fused)  # verifying has moved the running statistics
    with fused.running():
        got = [fused.device.download(array) for array in results_of(fused)]
    assert_equal_to_the_plain_net(got, text, mode)


@given(fusable_nets(most_blocks=1), MODES, STORAGE, st.sampled_from(ENGINES))
@settings(max_examples=40)
def test_each_fused_kernel_agrees_with_its_plain_version(gpu, text, mode, storage, engine):
    plan = plan_of(FORCE + text, fuse=True, **mode)
    for step in plan.steps:
        if step.members:
            assert_step_agrees(plan, step, gpu=gpu, conv=engine, **storage)


@pytest.mark.parametrize("kind", ["ReLU", "Mish", "PReLU"])
def test_a_sum_of_four(gpu, kind):
    text = inputs(**dict.fromkeys("abcd", (2, 4, 3, 5))) + layer("Eltwise", "a b c d", "s")
    plan = plan_of(FORCE + text + layer(kind, "s", "y"), fuse=True)
    assert_step_agrees(plan, plan.steps[-1], gpu=gpu)


ODD = inputs(x=(2, 3, 6, 6)) + conv("x", "a") + conv("x", "b")
ODD += layer("BatchNorm", "b", "b", name="bn") + layer("Eltwise", "a b", "sum")
ODD += layer("ReLU", "sum", "y")


@pytest.mark.parametrize(
    ("options", "launches", "stages"),
    [
        ({"conv": "im2col"}, ["im2row"], ["im2col", "gemm"]),
        (
            {"conv": "cudnn", "precision": "int8"},
            ["quantize", "dequantize_floats"],
            ["quantize", "convolution", "dequantize"],
        ),
    ],
)
def test_one_launch_follows_the_products_and_no_filter_is_padded(card, options, launches, stages):
    net = set_up(
        plan_of(ODD, fuse=True, **INFERENCE), DeviceOptions(gpu=0, layout="nhwc", **options)
    )
    with net.running():
        card.log.clear()
        profile = net.device.profile(Sampler(net).calls()[-1:])
    assert card.logged("launch", "foreign", "malloc", "copy") == [*launches, "chain_forward"]
    declared = net.kernels[-1].forward_stages()
    assert list(profile.stages[0]) == list(declared) == [*stages, "epilogue"]
    outputs, biases = 2 * 4 * 6 * 6, 0 if "precision" in options else 4
    assert declared["epilogue"].values == 3 * outputs + biases


def fused_by_cudnn(card, text, **options):
    """The last step's stages, once its values have matched the unfused net's on the CPU."""
    plan = plan_of(text, fuse=True, **INFERENCE)
    net = set_up(plan, DeviceOptions(gpu=0, conv="cudnn", **options))
    assert not verify_net(net).warnings
    unfused = set_up(plan_of(text, **INFERENCE), DeviceOptions(precision="fp64"), gains=net.gains)
    with net.running():
        card.log.clear()
        [stages] = net.device.profile(Sampler(net).calls()[-1:]).stages
    assert list(stages) == list(net.kernels[-1].forward_stages())
    assert bool(card.logged("launch")) == (len(stages) > 1)
    tolerance = 5e-3 if options.get("precision") == "fp16" else 1e-5
    assert_close(net.device.download(net.tensors[-1].y), unfused.tensors[-1].y, tolerance)
    return list(stages)


X = inputs(x=(2, 4, 6, 6))
NO_BIAS = "num_output: 4 kernel_size: 3 pad: 1 bias_term: false"


@pytest.mark.parametrize("options", [{}, {"layout": "nhwc", "precision": "fp16"}])
@pytest.mark.parametrize(
    ("text", "is_one_call"),
    [
        (ODD, True),
        (X + conv("x", "y"), True),
        (X + conv("x", "a") + layer("ReLU", "a", "y"), True),
        (X + conv("x", "a", NO_BIAS) + layer("ReLU", "a", "y"), True),
        (X + conv("x", "a", NO_BIAS) + layer("BatchNorm", "a", "y"), True),
        (X + conv("x", "a") + layer("ReLU", "a", "y", "relu_param { negative_slope: 0.1 }"), False),
        (X + conv("x", "a") + layer("PReLU", "a", "y"), False),
        (X + conv("x", "a") + layer("ReLU6", "a", "y"), False),
        (X + conv("x", "a") + layer("Eltwise", "a x", "y"), False),  # x may not be z too
    ],
)
def test_cudnn_adds_the_bias_and_rectifies_where_it_can(card, text, is_one_call, options):
    stages = fused_by_cudnn(card, text, **options)
    assert stages == (["convolution"] if is_one_call else ["convolution", "epilogue"])


def test_our_epilogue_follows_if_cudnn_refuses_its_own(card, monkeypatch):
    monkeypatch.setenv("STAND_IN_FAILS", "Fused")
    monkeypatch.setenv("STAND_IN_STATUS", "3000")
    assert fused_by_cudnn(card, ODD) == ["convolution", "epilogue"]


def test_check_tries_cudnns_own_epilogue_even_if_it_is_slower(card, monkeypatch):
    monkeypatch.setattr(card, "cudnn_seconds", {1: 1.0})
    plan = plan_of(X + conv("x", "a") + layer("Scale", "a", "y"), fuse=True, **INFERENCE)
    assert layer_agreement(plan, plan.steps[-1], DeviceOptions(gpu=0, conv="cudnn")).passed
    assert [entry for entry in card.log if entry[0] in ("cudnn", "launch")][-1] == ("cudnn", 1)


def test_a_bias_is_not_worth_a_slower_algorithm(card, monkeypatch):
    monkeypatch.setattr(card, "cudnn_seconds", {1: 1.0})  # the only one that takes no activation
    assert fused_by_cudnn(card, X + conv("x", "y")) == ["convolution", "bias"]


def test_a_fused_normalization_declares_only_what_it_reads(gpu):
    step = plan_of(FORCE + BLOCK, fuse=True).steps[-4]
    kernel = open_device(DeviceOptions(gpu=gpu)).kernel(step, None)
    assert step.name == "bn+scale+relu"
    assert kernel.backward_work().values // (2 * 4 * 6 * 6) == 3  # x, dy and dx


@pytest.mark.filterwarnings("ignore:.*runs in fp32")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("int8", 0.03)])
def test_a_net_folds_and_quantizes_the_parameters_that_it_holds_now(
    gpu, make_net, layout, precision, tolerance
):
    depthwise = conv("y", "d", "num_output: 4 group: 4 kernel_size: 1") + layer("Scale", "d", "z")
    outputs = []
    for fuse in (False, True):
        options = {"precision": precision if fuse else "fp32", "layout": layout, "fuse": fuse}
        net = make_net(ODD + depthwise, layertime.TEST, gpu=gpu, backward="none", **options)
        net.forward()
        before = read(net, net.blobs["z"])
        write(net, "a", 0, -read(net, net.params["a"][0]))
        write(net, "bn", 1, np.array([0.1, 1, 4, 0.5]))
        net.forward()
        outputs.append(read(net, net.blobs["z"]))
        assert np.abs(outputs[-1] - before).max() > 0.1
    assert_close(*outputs, tolerance)


@pytest.mark.parametrize("engine", ENGINES)
def test_int8_reports_fused_rows(quick, gpu, cli, tmp_path, engine):
    (tmp_path / "n.prototxt").write_text(BLOCK)
    line = f"time -model n.prototxt -gpu {gpu} -inference -fuse -precision int8 -conv {engine}"
    result = cli(f"{line} -iterations 1 -format json").json
    rows = [row for row in result["layers"] if row["engine"] == engine]
    assert [row["precision"] for row in rows] == ["int8", "int8"]
    assert all(0 < row["error_against_fp32"] < 0.05 for row in rows)
    assert not [warning for warning in result["warnings"] if "is wrong in" in warning]
