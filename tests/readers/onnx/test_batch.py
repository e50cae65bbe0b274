"""Another batch, and other sizes, than a model was exported with."""

import numpy as np
import pytest

import layertime
from tests.helpers import assert_close
from tests.readers.onnx.graphs import (
    Graph,
    parameter_shapes,
    random_feeds,
    runtime_outputs,
    small_cnn,
    without_modules,
)


def flattened(g, n):
    return g.Gemm(g.Reshape("x", [n, 96]), g.weights(96, 3))


def heads(g, n):
    """Tokens first and batch × heads, as torch.nn.MultiheadAttention has them."""
    tokens = g.Transpose(g.Reshape("x", [n, 4, 24]), perm=[1, 0, 2])
    q, k, v = (g.Reshape(g.MatMul(tokens, g.weights(24, 6)), [4, n * 2, 3]) for _ in range(3))
    scores = g.MatMul(g.Transpose(q, perm=[1, 0, 2]), g.Transpose(k, perm=[1, 2, 0]))
    bias = g.Tile(g.weights(2, 4, 4), [n, 1, 1])
    mixed = g.MatMul(g.Softmax(g.Add(scores, bias)), g.Transpose(v, perm=[1, 0, 2]))
    rows = g.Gemm(g.Reshape(g.Transpose(mixed, perm=[1, 0, 2]), [4 * n, 6]), g.weights(6, 5))
    return g.Transpose(g.Reshape(rows, [4, n, 5]), perm=[1, 0, 2])


def windows(g, n):
    cut = g.Transpose(g.Reshape("x", [n, 4, 2, 2, 2, 3]), perm=[0, 2, 4, 3, 5, 1])
    mask = np.tile(-100.0 * (np.arange(24).reshape(4, 6, 1) % 5 == 0), (n, 1, 1))
    mixed = g.Softmax(g.Add(g.Reshape(cut, [n * 4, 6, 4]), mask), axis=1)
    return g.Reshape(mixed, [n, -1])


def class_token(g, n):
    token = g.Expand(g.weights(1, 1, 24), [n, 1, 24])
    tokens = g.Concat(token, g.Reshape("x", [n, 4, 24]), axis=1)
    return g.ReduceMean(g.Add(tokens, g.weights(1, 5, 24)), axes=[1], keepdims=0)


def stacked(g, n):
    pair = g.Concat(g.Unsqueeze("x", [0]), g.Unsqueeze(g.Relu("x"), [0]), axis=0)
    return g.ReduceMax(pair, axes=[0], keepdims=0)


def steps_first(g, n):
    return g.Unsqueeze(g.Relu("x"), [0])


def restacked(g, n):
    """At batch 1, each Squeeze and Unsqueeze together keep the shape, but move the batch."""
    parts = [g.Unsqueeze(g.Squeeze(part, [1]), [0]) for part in g.Split("x", parts=4, axis=1)]
    return g.ReduceMax(g.Concat(*parts, axis=0), axes=[0], keepdims=0)


def siamese(g, n):
    both = g.Conv(g.Concat("x", g.Neg("x"), g.Relu("x"), axis=0), g.weights(2, 4, 3, 3))
    return g.Mul(g.Slice(both, [0], [n], [0]), g.Slice(both, [2 * n], [3 * n], [0]))


def resized(g, n):
    return g.Resize("x", "", "", [n, 4, 8, 9], mode="linear")


BAKED = [flattened, heads, windows, class_token, stacked, steps_first, restacked, siamese, resized]


def exported(build, batch, path):
    g = Graph(x=(batch, 4, 4, 6))
    g.Identity(build(g, batch), out="y")
    return g.save(path=path)


@pytest.mark.parametrize(("old", "new"), [(1, 3), (2, 3), (4, 1)])
@pytest.mark.parametrize("build", BAKED)
def test_a_baked_batch_changes_as_if_exported_again(build, old, new):
    net = layertime.Net(exported(build, old, "old.onnx"), layertime.TEST, batch=new)
    feeds = random_feeds(net)
    wanted = runtime_outputs(exported(build, new, "new.onnx"), feeds)
    assert_close(net.forward(**feeds)["y"], wanted["y"], 2e-5)
    single = layertime.Net(exported(build, 1, "one.onnx"))
    assert sum(map(np.prod, parameter_shapes(net))) == sum(map(np.prod, parameter_shapes(single)))


@pytest.mark.parametrize("build", [flattened, class_token, stacked, resized])
def test_a_converted_net_takes_another_batch_too(build, cli):
    cli("convert -output net.prototxt -model", exported(build, 1, "model.onnx"))
    direct, converted = (
        without_modules(cli("inspect -phase TRAIN -batch 5 -format json -model", path))
        for path in ("model.onnx", "net.prototxt")
    )
    assert direct == converted


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda g, n: g.Softmax("x", axis=0), "works along axis 0 of x, which holds the batch"),
        (lambda g, n: g.Add("x", g.weights(2, 1, 1, 6)), "other values for each image in stored0"),
        (lambda g, n: g.Slice("x", [0], [1], [0]), "picks images out of the batch"),
        (lambda g, n: g.Gemm(g.Reshape("x", [1, 192]), g.weights(192, 2)), "holds the batch"),
        (lambda g, n: g.Gemm(rows := g.Flatten("x"), rows, transB=1), "each image with others"),
        (lambda g, n: g.Reshape("x", [3, 64]), "spreads it over several axes of 3×64"),
    ],
)
def test_where_the_batch_cannot_change_the_node_and_the_reason_are_given(build, reason, cli):
    path = exported(build, 2, "model.onnx")
    assert cli("inspect -batch 2 -model", path).status == 0
    done = cli("inspect -batch 4 -model", path)
    assert done.status == 2 and "cannot change from 2 to 4: node v" in done.err
    assert reason in done.err


@pytest.mark.filterwarnings("ignore:these figures leave out")
def test_a_single_number_from_an_unsupported_node_does_not_pin_the_batch():
    g = Graph(x=(1, 5))
    _, scale, _ = g.DynamicQuantizeLinear("x", parts=3)
    net = layertime.Net(g.save(g.Mul("x", scale, out="y")), batch=3, skip_unsupported=True)
    assert net.blobs["y"].shape == (3, 5)


def test_a_dynamic_batch_is_one_with_a_note(cli):
    small_cnn(("batch", 3, 8, 8)).save()
    done = cli("inspect -model model.onnx -format json")
    assert done.json["batch"] == 1 and "the batch of x is dynamic; using 1" in done.err
    done = cli("inspect -model model.onnx -format json -batch 7")
    assert done.json["batch"] == 7 and "dynamic" not in done.err


def test_a_dynamic_batch_that_is_baked_in_after_all():
    g = Graph(x=("batch", 4, 4, 6))
    net = layertime.Net(g.save(flattened(g, 1)), batch=3)
    assert net.blobs[net.outputs[0]].shape == (3, 3)


@pytest.mark.parametrize(
    ("dims", "flag"),
    [(("n", 3, "h", "w"), "x=1,3,H,W"), ((None, None, None, 3), "x=1,H,W,3"), (None, "x=N,C,H,W")],
)
def test_other_dynamic_axes_get_the_flag_to_type(dims, flag, cli):
    done = cli("inspect -model", small_cnn(dims).save())
    assert done.status == 2 and f"-shape {flag}" in done.err


def test_shape_changes_sizes_that_the_file_fixes_if_the_graph_allows(cli):
    assert layertime.Net(small_cnn().save(), shape={"x": (2, 3, 9, 7)}).blobs["y"].shape == (2, 5)
    done = cli("inspect -shape x=1,4,5,6 -model", exported(flattened, 1, "model.onnx"))
    assert done.status == 2 and "the file fixes other sizes" in done.err
    assert "Did you mean x?" in cli("inspect -shape X=1,4,5,6 -model model.onnx").err


def test_inputs_share_their_named_sizes():
    g = Graph(a=("n", "width"), b=("n", "width"), gain=(1, 1))
    net = layertime.Net(g.save(g.Mul(g.Add("a", "b"), "gain")), shape={"a": (1, 5)}, batch=3)
    assert [net.blobs[name].shape for name in net.inputs] == [(3, 5), (3, 5), (1, 1)]
