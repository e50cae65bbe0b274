"""A user's layer type."""

import numpy as np
import pytest

import layertime
from tests.helpers import FORCE, assert_close, conv, dense, inputs, layer

NET = inputs(x=(2, 3, 4, 5)) + conv("x", "a") + layer("Mine", "a", "y")


def test_outputs_and_gradients_are_the_functions(make_net):
    layertime.register_layer("Mine", lambda x: x * x, lambda x, dy: 2 * x * dy)
    net = make_net(NET)
    a = net.blobs["a"].data
    assert_close(net.forward()["y"], a * a)
    net.backward(y=a)
    assert_close(net.blobs["a"].diff, 2 * a * a)


def test_several_bottoms_and_tops_of_other_shapes(make_net):
    def forward(a, b):
        return (a * b).sum(1), a[:, :1]

    def backward(a, b, dsum, dfirst):
        da = dsum[:, None] * b
        da[:, :1] += dfirst
        return da, dsum[:, None] * a

    layertime.register_layer("Mine", forward, backward)
    net = make_net(FORCE + inputs(a=(2, 3), b=(2, 3)) + layer("Mine", "a b", "sum first"))
    assert {name: top.shape for name, top in net.forward().items()} == {
        "sum": (2,),
        "first": (2, 1),
    }
    assert not layertime.time_net(net, iterations=1).wrong_layers
    assert not net._findings.warnings


@pytest.mark.parametrize(
    ("forward", "backward", "is_right"),
    [
        (lambda x: x * x, lambda x, dy: x * dy, False),
        (lambda x: x * x, lambda x, dy: 2 * x * dy[::-1], False),
        (lambda x: x.clip(0, 6), lambda x, dy: dy * (x > 0), False),
        (np.tanh, lambda x, dy: dy * np.nan, False),
        (lambda x: np.maximum(x, 0), lambda x, dy: dy * (x > 0), True),
        (lambda x: np.tanh(x.astype("f")), lambda x, dy: dy / np.cosh(x) ** 2, True),
        (lambda x: np.sqrt(x + 0.5), lambda x, dy: dy / np.sqrt(x + 0.5) / 2, True),
    ],
)
@pytest.mark.filterwarnings("ignore:.*is wrong in")
def test_its_backward_must_be_its_forwards_slope(make_net, forward, backward, is_right):
    layertime.register_layer("Mine", forward, backward)
    result = layertime.time_net(make_net(NET), iterations=1)
    assert any("is wrong in y" in warning for warning in result.warnings) != is_right
    assert not result.wrong_layers  # every rival would share it, so none is to blame


def picked(x, label):
    return x[np.arange(len(x)), label.astype(int)]


def one_hot(x, label, dy):
    return dy[:, None] * (np.arange(x.shape[1]) == label[:, None])


LABELLED = inputs(a=(40, 5), label=(40,)) + dense("a", "x", 3) + layer("Mine", "x label", "y")


@pytest.mark.parametrize("force", ["", FORCE])
def test_a_label_takes_no_gradient(make_net, force):
    layertime.register_layer("Mine", picked, lambda *arrays: (one_hot(*arrays), None))
    net = make_net(force + LABELLED)
    assert not net._findings.warnings
    net.forward(label=np.full(40, 2))
    if force:
        net.blobs["label"].diff[...] = 5
    net.backward(y=np.full(40, 7))
    assert net.blobs["x"].diff.tolist() == [[0, 0, 7]] * 40
    assert not force or not net.blobs["label"].diff.any()


def test_a_label_may_get_zeros_and_the_other_gradient_is_still_checked(make_net):
    layertime.register_layer("Mine", picked, lambda x, k, dy: (2 * one_hot(x, k, dy), 0 * k))
    with pytest.warns(UserWarning, match="the data gradient of y is off by"):
        make_net(LABELLED)


@pytest.mark.parametrize("term", [lambda b: b, lambda b: np.maximum(b, 3), np.sqrt])
def test_none_is_wrong_where_a_slope_is_needed(make_net, term):
    layertime.register_layer("Mine", lambda a, b: a + term(b), lambda a, b, dy: (dy, None))
    text = inputs(x=(8, 4), b=(8, 4)) + dense("x", "a") + layer("Mine", "a b", "y")
    assert not make_net(text)._findings.warnings
    with pytest.warns(UserWarning, match="the gradient dx2 of y is None, but its slope is not 0"):
        make_net(FORCE + text)


def test_a_backward_that_forgets_to_return_is_still_told(make_net):
    layertime.register_layer("Mine", lambda x: x, lambda x, dy: None)
    with pytest.raises(layertime.RunError, match=r"returned nothing\. It must return dx"):
        make_net(NET)


@pytest.mark.parametrize("forward", [lambda x: x * np.random.rand(), lambda x: x.astype("e")])
def test_a_random_or_coarse_one_is_not_called_wrong(make_net, forward):
    layertime.register_layer("Mine", forward, lambda x, dy: dy)
    with pytest.warns(UserWarning, match="could not be checked in y"):
        assert len(make_net(NET)._findings.warnings) == 1


def test_a_straight_through_estimator_only_gets_a_warning(cli, write):
    layertime.register_layer("Mine", np.sign, lambda x, dy: dy)
    done = cli("time -iterations 1 -model", write(NET))
    assert done.status == 0 and "is wrong in y" in done.err


def test_what_is_said_of_it(cli, write):
    write("import layertime\nlayertime.register_layer('Mine', lambda x: x + 1)", "mine.py")
    write(NET)
    assert "unknown layer type Mine" in cli("inspect -model net.prototxt").err
    run = "-model net.prototxt -plugin mine.py -iterations 2"
    result = cli(f"time {run} -format json").json
    assert result["layers"][-1]["engine"] == "plugin"
    assert any("FLOPs are not counted, and it has no backward" in n for n in result["notes"])
    text = cli(f"explain {run} -layer y").out
    assert "Its FLOPs are not known" in text and "no arithmetic" not in text


@pytest.mark.parametrize("name", ["ReLU", "INNER_PRODUCT"])
def test_built_in_types_are_refused(name):
    with pytest.raises(layertime.InputError, match="is a built-in layer type"):
        layertime.register_layer(name, abs)


def test_a_model_imports_nothing(cli, write, tmp_path):
    write("open('imported', 'w').close()", "mine.py")
    settings = 'python_param { module: "mine" layer: "Mine" }'
    write(inputs(x=(2, 3)) + layer("Python", "x", "y", settings))
    assert cli("time -model net.prototxt").status == 2 and not (tmp_path / "imported").exists()


def test_rivals_that_share_a_layer_which_overflows_do_not_look_alike(cli, write):
    write("import layertime\nlayertime.register_layer('Mine', lambda x: x / 0)", "mine.py")
    write(NET)
    cli("compare -model net.prototxt -plugin mine.py -conv im2col,dft -iterations 1 -output c.json")
    report = cli("report c.json -format json").json
    assert report["not_finite"] == [[2], [2]]
    assert report["comparisons"][0]["largest_difference"] is None
