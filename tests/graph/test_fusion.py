"""A fused net against the same net unfused, in its plain versions and float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import layertime
from layertime.backends.plain import Plain
from layertime.measure.setup import set_up
from layertime.options.records import DeviceOptions
from layertime.verify.layer import layer_agreement
from tests.backends.cpu.agreeing import CUTS, shrunk
from tests.graph.fusable import (
    BLOCK,
    INFERENCE,
    MODES,
    assert_equal_to_the_plain_net,
    fusable_nets,
    results_of,
)
from tests.helpers import FORCE, assert_close, conv, inputs, layer, plan_of


@given(fusable_nets(), MODES, st.booleans(), st.sampled_from(["im2col", "winograd", "dft"]), CUTS)
@settings(max_examples=150)
def test_outputs_gradients_and_statistics_are_those_of_the_plain_net(
    text, mode, force, engine, cuts
):
    text = FORCE + text if force else text
    options = DeviceOptions(precision="fp64", conv=engine, threads=cuts[0])
    with shrunk(cuts[1]):
        fused = set_up(plan_of(text, fuse=True, **mode), options)
        got = results_of(fused)
    assert not any(isinstance(kernel, Plain) for kernel in fused.kernels)
    assert_equal_to_the_plain_net(got, text, mode)


@given(fusable_nets(most_blocks=1), MODES)
def test_each_fused_kernel_agrees_with_its_plain_version_in_fp32(text, mode):
    plan = plan_of(FORCE + text, fuse=True, **mode)
    for step in plan.steps:
        if step.members:
            assert layer_agreement(plan, step, DeviceOptions()).error < 1e-4


def rows(text, **mode):
    return [step.name for step in plan_of(text, fuse=True, **mode).steps if step.type != "Split"]


def test_what_is_fused_in_training_and_in_inference():
    assert rows(BLOCK) == ["in", "a", "bn+scale+relu", "b", "bn2", "sum+relu2"]
    assert rows(BLOCK, **INFERENCE) == ["in", "a+bn+scale+relu", "b+bn2+sum+relu2"]
    assert rows(BLOCK, phase="TEST") == rows(BLOCK)  # gradients need the layers apart
    assert rows(BLOCK, backward="none") == ["in", "a", "bn+scale+relu", "b", "bn2", "sum+relu2"]


@pytest.mark.parametrize(
    "tail",
    [
        layer("ReLU", "b", "c") + layer("TanH", "b", "d"),
        layer("ReLU", "b", "c", "propagate_down: false"),
        layer("Threshold", "b", "c"),
        layer("Scale", "b", "c", "scale_param { axis: 2 }"),
    ],
)
def test_what_must_stay_apart(tail):
    text = inputs(x=(2, 4, 6, 6)) + conv("x", "a") + layer("BatchNorm", "a", "b") + tail
    assert not any("+" in name for name in rows(text, backward="caffe"))


def test_a_sum_joins_only_the_convolution_that_runs_last():
    text = inputs(x=(2, 4, 6, 6)) + conv("x", "a") + conv("x", "b") + layer("Eltwise", "b a", "c")
    assert rows(text, **INFERENCE) == ["in", "a", "b+c"]


@pytest.mark.parametrize("engine", ["im2col", "winograd"])
def test_a_net_folds_the_parameters_that_it_holds_now(make_net, engine):
    outputs = []
    for fuse in (False, True):
        net = make_net(BLOCK, layertime.TEST, backward="none", fuse=fuse, conv=engine)
        before = net.forward()["sum"].copy()
        net.params["a"][0].data[...] *= -1
        net.params["bn"][0].data[...] = 0.3
        net.params["scale"][1].data[...] = 0.5
        outputs.append(net.forward()["sum"])
        assert np.abs(outputs[-1] - before).max() > 0.1
    assert_close(*outputs)
