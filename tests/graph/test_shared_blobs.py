"""Caffe's Reshape and its like call `ShareData`, so a layer in place on one blob changes others."""

import numpy as np
import pytest

import layertime
from tests.helpers import dense, inputs, layer, plan_of

X = inputs(x=(2, 3))
RESHAPE = layer("Reshape", "x", "a", "reshape_param { shape { dim: [0, -1, 1] } }")
RELU = layer("ReLU", "a", "a", name="relu")
SHARING = {
    "Reshape": RESHAPE,
    **{kind: layer(kind, "x", "a") for kind in ("Flatten", "Split", "Concat", "Slice", "Permute")},
    "two in a row": layer("Flatten", "x", "b") + layer("Flatten", "b", "a"),
}


@pytest.mark.parametrize("name", SHARING)
def test_a_later_reader_of_the_bottom_is_refused(name):
    text = X + SHARING[name] + RELU
    with pytest.raises(layertime.InputError, match=r"changes x.*layer late.*another name") as error:
        plan_of(text + dense("x", "late"))
    assert error.value.problems[0].place.line == text.count("\n")


@pytest.mark.parametrize("rest", [dense("b", "late"), ""], ids=["read", "an output"])
def test_so_is_a_splits_other_top(rest):
    with pytest.raises(layertime.InputError, match="changes b"):
        plan_of(X + layer("Split", "x", "a b") + RELU + rest)


HARMLESS = {
    "an earlier reader": dense("x", "early") + RESHAPE + RELU + dense("a", "late"),
    "two in place": RESHAPE + RELU + layer("TanH", "a", "a") + dense("a", "late"),
    "a top of its own": RESHAPE + layer("ReLU", "a", "b") + dense("x", "late"),
    "on a blob with two readers": RESHAPE + layer("ReLU", "x", "x") + dense("a", "late"),
    "a copy": layer("Concat", "x x", "a") + RELU + dense("x", "late"),
    "Dropout in TEST": RESHAPE + layer("Dropout", "a", "a") + dense("x", "late"),
    "Silence": RESHAPE + RELU + layer("Silence", "x", ""),
    "only the shape": layer("Flatten", "x", "a")
    + RELU
    + layer("Crop", "a x", "late", "crop_param { axis: 1 }"),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_change_that_no_layer_sees_is_allowed(name):
    assert plan_of(X + HARMLESS[name], phase="TEST").steps


def test_the_remedy_gives_the_later_reader_caffes_values():
    text = X + layer("ReLU", "x", "x") + RESHAPE + layer("Power", "x", "late")
    got = layertime.Net(text).forward(x=np.float32([[-1, 2, -3], [4, -5, 6]]))
    assert got["late"].tolist() == got["a"][..., 0].tolist() == [[0, 2, 0], [4, 0, 6]]
