"""Every activation's tuned formula against its plain version, far out and at the kinks too."""

import hypothesis
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from layertime.backends.cpu.kernels.formulas import Formula
from layertime.layers.activation import Activation
from layertime.layers.base import Layer
from layertime.measure.setup import set_up
from layertime.options.records import DeviceOptions
from layertime.verify.layer import layer_agreement
from layertime.verify.reference import plain_reference
from tests.backends.cpu.agreeing import CUTS, assert_agrees, shrunk
from tests.backends.geometries import MAPS
from tests.graph.fusable import KINKED, SMOOTH
from tests.helpers import FORCE, conv, inputs, layer, plan_of

ANY_INPUT = [
    *SMOOTH,
    *KINKED,
    ("ReLU", "relu_param { negative_slope: 1.5 }"),
    ("ReLU6", "relu6_param { negative_slope: 0.2 }"),
    ("Swish", ""),
    ("ELU", ""),
    ("Power", ""),
    ("Power", "power_param { power: 3 shift: 0.1 }"),
    ("Power", "power_param { power: 0 }"),
    ("Clip", "clip_param { min: 1 max: -1 }"),
    ("Threshold", "threshold_param { threshold: 0.5 }"),
]
SOME_INPUTS = [
    ("Exp", ""),
    ("Exp", "exp_param { base: 2 scale: 0.5 shift: 1 }"),
    ("Log", ""),
    ("Log", "log_param { base: 10 scale: 2 shift: 1 }"),
    ("Power", "power_param { power: 0.5 }"),
    ("Power", "power_param { power: -1.5 scale: 2 }"),
]
SIZES = [0, 1e-20, 1e-6, 0.5, 1, 3, 4.6, 6, 19, 21, 45, 90, 120, 1e4, 1e9]


def test_every_activation_has_a_formula_and_a_case():
    kinds = {kind for kind in Layer.registry.values() if issubclass(kind, Activation)}
    tested = {Layer.registry[name] for name, _ in ANY_INPUT + SOME_INPUTS}
    assert kinds < tested == set(Formula.by_layer)


@pytest.mark.parametrize(("kind", "settings"), ANY_INPUT + SOME_INPUTS)
@given(
    shape=MAPS, cuts=CUTS, precision=st.sampled_from(["fp32", "fp64"]), top=st.sampled_from("xy")
)
@hypothesis.settings(max_examples=6)
def test_on_random_blobs(kind, settings, shape, cuts, precision, top):
    beside = conv("x", "image") if kind == "PReLU" else ""  # which makes its channels lie last
    text = FORCE + inputs(x=shape) + beside + layer(kind, "x", top, settings, name="tested")
    assert_agrees(text, cuts, "tuned", precision=precision)


@given(
    shape=st.lists(st.integers(1, 7), min_size=2, max_size=6),
    cuts=CUTS,
    settings=st.sampled_from(["", "prelu_param { channel_shared: true }", "param { lr_mult: 0 }"]),
    force=st.sampled_from([FORCE, ""]),
    after_a_sum=st.booleans(),
    top=st.sampled_from("zy"),
)
@hypothesis.settings(max_examples=40)
def test_prelu_far_from_any_convolution(shape, cuts, settings, force, after_a_sum, top):
    before = layer("Eltwise", "a b", "z") if after_a_sum else layer("Power", "a", "z")
    text = force + inputs(a=shape, b=shape) + before + layer("PReLU", "z", top, settings)
    plan = plan_of(text, fuse=after_a_sum)
    with shrunk(cuts[1]):
        found = layer_agreement(plan, plan.steps[-1], DeviceOptions(threads=cuts[0]))
    assert found.engine == "tuned" and found.error <= 2e-5


@pytest.mark.parametrize(("kind", "settings"), ANY_INPUT)
def test_each_value_is_right_however_small_or_large(kind, settings):
    values = np.array([SIZES, np.negative(SIZES)], np.float32)
    plan = plan_of(FORCE + inputs(x=values.shape) + layer(kind, "x", "y", settings))
    nets = set_up(plan, DeviceOptions()), plain_reference(plan)
    ours, theirs = (net.tensors[-1] for net in nets)
    for net, t in zip(nets, (ours, theirs), strict=True):
        t.x[...] = values
        for array in (*t.params, *t.top_diffs):
            array[...] = 0.25
        net.forward()
        net.backward()
    scale = np.minimum(np.abs(values), 10)  # a tail that rounds to 0 is wrong by little
    assert (abs(ours.y - theirs.y) <= 2e-6 * abs(theirs.y) + 2e-7 * scale).all()
    if ours.dx is not None:
        assert (abs(ours.dx - theirs.dx) <= 2e-6 * abs(theirs.dx) + 1e-6).all()


@pytest.mark.parametrize(("kind", "settings"), [c for c in ANY_INPUT if c[0] != "Threshold"])
def test_nan_is_passed_on(kind, settings):
    net = set_up(plan_of(inputs(x=(1, 40)) + layer(kind, "x", "y", settings)), DeviceOptions())
    t = net.tensors[-1]
    t.x[...] = np.nan
    net.forward()
    assert np.isnan(t.y).all() != ("power: 0" in settings)
