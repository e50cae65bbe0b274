"""A refusal advises only what has been found to help."""

import pytest

from layertime import InputError
from tests.helpers import conv, dense, inputs, layer, plan_of
from tests.layers.cases import MAPS

X = inputs(x=MAPS)
TOO_WIDE = conv("x", "wide", "num_output: 1 kernel_size: 9")
FIXED = layer("Reshape", "x", "flat", "reshape_param { shape { dim: [2, 120] } }")
ONLY_TEST = "include { phase: TEST }"


def refusal(text, **options):
    with pytest.raises(InputError) as caught:
        plan_of(text, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("text", "blamed"),
    [
        (X + TOO_WIDE, False),
        (X + conv("missing", "y"), False),
        (layer("Data", "", "x") + conv("x", "y"), False),
        (X + layer("Mystery", "x", "y"), False),
        (X + FIXED, True),
        (X + TOO_WIDE + FIXED, True),
    ],
)
def test_the_batch_is_blamed_only_if_it_is_at_fault(text, blamed):
    assert ("This is with -batch 1" in refusal(text, batch=1)) == blamed


def data(rule):
    return layer("Input", "", "x", f"input_param {{ shape {{ dim: {list(MAPS)} }} }} {rule}")


@pytest.mark.parametrize(
    "text",
    [
        data(ONLY_TEST) + conv("x", "y"),
        data("exclude { phase: TRAIN }") + conv("x", "y"),
        data(ONLY_TEST) + conv("x", "y", more=ONLY_TEST),
        layer("Data", "", "x", "include { phase: TRAIN }") + data(ONLY_TEST) + conv("x", "y"),
        X + conv("x", "y") + layer("MysteryLoss", "y x", "loss", "include { phase: TRAIN }"),
    ],
)
def test_a_net_that_works_in_the_other_phase_is_told_so(text):
    assert refusal(text).endswith("Pass -phase TEST.")
    assert plan_of(text, phase="TEST").blobs["y"].shape == MAPS


def test_either_phase_may_be_advised():
    text = data("include { phase: TRAIN }") + conv("x", "y")
    assert refusal(text, phase="TEST").endswith("Pass -phase TRAIN.")


@pytest.mark.parametrize(
    "text",
    [
        data(ONLY_TEST) + TOO_WIDE,
        X + conv("x", "y", "num_output: 1 kernel_size: 9", "include { phase: TRAIN }"),
    ],
    ids=["it fails too", "it computes nothing"],
)
def test_a_phase_that_is_no_better_is_not_advised(text):
    assert "-phase" not in refusal(text)


def test_a_long_list_of_unknown_types_is_counted_rightly():
    lines = refusal(X + "".join(layer(f"T{i}", "x", f"y{i}") for i in range(499))).splitlines()
    assert sum("unknown layer type" in line for line in lines) == 100
    assert lines[100] == "... and 399 more" and "-skip-unsupported" in lines[101]


def test_layers_out_of_order_are_told_so():
    assert "A later layer makes it" in refusal(X + conv("a", "b") + conv("x", "a"))


@pytest.mark.parametrize(
    "text",
    [
        layer("InnerProduct", "x", "a", "inner_product_param { }") + dense("a", "y"),
        layer("InnerProduct", "x", "a", "inner_product_param { }")
        + layer("InnerProduct", "a", "y"),
        layer("InnerProduct", "x", "y", "inner_product_param { units: 5 }"),
        layer("InnerProduct", "x", "y", "fc_param { num_output: 5 }"),
        layer("InnerProduct", "x", "y", "convolution_param { num_output: 5 }"),
    ],
    ids=["hidden", "before a bare one", "another name", "unknown block", "wrong block"],
)
def test_num_output_is_assumed_only_for_a_classifier(text):
    assert "num_output is missing" in refusal(X + text)


@pytest.mark.parametrize("settings", ["", "inner_product_param { }"])
def test_a_classifier_needs_no_block_of_settings(settings):
    plan = plan_of(inputs(x=(2, 3)) + layer("InnerProduct", "x", "y", settings))
    assert plan.blobs["y"].shape == (2, 10) and "assuming num_output is 10" in plan.notes[0].cause


def test_skipping_alone_is_advised_only_if_something_would_remain():
    lost = X + layer("Mystery", "x x", "m") + conv("m", "y")
    assert "add -skip-unsupported and give its top a -shape" in refusal(lost)
    assert "Add -skip-unsupported to time the rest" in refusal(lost + conv("x", "z"))


def test_a_missing_label_is_not_offered_an_images_shape():
    text = X + dense("x", "scores") + layer("SoftmaxWithLoss", "scores truth", "loss")
    assert "-shape truth=N (or N,1,H,W" in refusal(text)
