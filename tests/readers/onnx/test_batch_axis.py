"""Which axis of an ONNX model's input counts its images."""

import numpy as np
import pytest

import layertime
from tests.helpers import assert_close
from tests.readers.onnx.graphs import Graph, random_feeds, runtime_outputs


def chw(g):
    return g.Conv(g.Unsqueeze("x", [0]), g.weights(4, 3, 3, 3))


def hwc(g):
    return g.Conv(g.Unsqueeze(g.Transpose("x", perm=[2, 0, 1]), [0]), g.weights(4, 3, 3, 3))


def series(g):
    return g.Conv(g.Transpose("x", perm=[1, 2, 0]), g.weights(4, 6, 3))


def attention(g):
    """Over steps that come first."""
    x = g.Transpose(g.MatMul("x", g.weights(6, 6)), perm=[1, 0, 2])
    return g.MatMul(g.Softmax(g.MatMul(x, g.Transpose(x, perm=[0, 2, 1]))), x)


def each_token(g):
    return g.MatMul("x", g.weights(6, 3))


def averaged_frames(g):
    return g.ReduceMean(g.Conv("x", g.weights(4, 3, 3, 3)), axes=[0])


def pooled_points(g):
    return g.ReduceMax(g.MatMul("x", g.weights(3, 4)), axes=[0])


def saved(build, shape):
    g = Graph(x=shape)
    return g.save(g.Identity(build(g), out="y"))


@pytest.mark.parametrize(
    ("build", "shape", "batch", "axis"),
    [
        (chw, (3, 8, 8), 1, None),
        (hwc, (8, 8, 3), 1, None),
        (series, (20, 2, 6), 2, 1),
        (series, (20, "count", 6), 1, 1),
        (attention, (10, 3, 6), 3, 1),
        (each_token, (5, 7, 6), 5, 0),
        (each_token, (5, "batch", 6), 1, 1),
        (averaged_frames, (5, 3, 8, 8), 5, 0),
        (pooled_points, (9, 3), None, None),
    ],
)
def test_the_graph_shows_the_batch(build, shape, batch, axis):
    net = layertime.inspect(saved(build, shape))
    assert (net.batch, net.batch_axis) == (batch, axis)


@pytest.mark.parametrize("build", [series, attention])
@pytest.mark.parametrize(
    ("shape", "given"), [((10, 2, 6), {}), (("steps", "count", 6), {"x": (10, 2, 6)})]
)
def test_batch_changes_that_axis(build, shape, given):
    net = layertime.Net(saved(build, shape), layertime.TEST, batch=4, shape=given)
    feeds = random_feeds(net)
    assert_close(net.forward(**feeds)["y"], runtime_outputs(saved(build, (10, 4, 6)), feeds)["y"])


@pytest.mark.parametrize(
    ("build", "shape"), [(attention, ("steps", 2, 6)), (each_token, (1, "steps", 6))]
)
def test_only_a_batch_is_one_for_want_of_a_size(build, shape):
    with pytest.raises(layertime.InputError, match=r'Pass shape=\{"x"'):
        layertime.inspect(saved(build, shape))


@pytest.mark.filterwarnings("ignore")
def test_an_unsupported_recurrent_node_still_shows_its_batch():
    g = Graph(x=(7, 2, 6))
    y = g.RNN("x", g.weights(1, 4, 6), g.weights(1, 4, 4), hidden_size=4)
    net = layertime.inspect(g.save(g.MatMul(y, g.weights(4, 3))), skip_unsupported=True, batch=5)
    assert net.batch == 5 and net.blobs["x"] == [7, 5, 6]


def test_one_image_takes_no_other_batch(cli):
    done = cli("inspect -batch 4 -model", saved(chw, (3, 8, 8)))
    assert done.status == 2 and "is one image" in done.err


@pytest.mark.parametrize(("stated", "batch"), [("0", 9), ("none", 1)])
def test_a_stated_axis_wins(cli, stated, batch):
    line = f"inspect -format json -batch-axis {stated} -model"
    assert cli(line, saved(pooled_points, (9, 3))).json["batch"] == batch


@pytest.mark.parametrize("stated", ["2", "-1", "first"])
def test_a_stated_axis_must_exist(cli, stated):
    done = cli(f"inspect -batch-axis {stated} -model", saved(pooled_points, (9, 3)))
    assert done.status == 2 and "-batch-axis" in done.err


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda g, y: g.Softmax(g.Reshape(y, [1, -1])), (144,)),
        (lambda g, y: g.Relu(g.Reshape(y, [1, -1, 4])), (36, 4)),
        (lambda g, y: g.Relu(g.Reshape(y, [2, -1])), (144,)),
        (lambda g, y: g.Relu(g.Resize(y, "", "", [1, 4, 9, 9])), (4, 9, 9)),
    ],
)
def test_a_batch_baked_into_a_dynamic_model_follows(build, shape):
    g = Graph(x=("N", 3, 8, 8))
    path = g.save(g.Identity(build(g, g.Conv("x", g.weights(4, 3, 3, 3))), out="y"))
    assert layertime.inspect(path, batch=4).blobs["y"] == [4, *shape]


def test_a_baked_batch_that_cannot_follow_is_refused():
    g = Graph(x=("N", 3, 8, 8))
    rows = g.Reshape(g.Conv("x", g.weights(4, 3, 3, 3)), [1, -1])
    path = g.save(g.Gemm(rows, rows, transB=1))
    with pytest.raises(layertime.InputError, match="cannot change from 1 to 4"):
        layertime.inspect(path, batch=4)


def test_a_dynamic_model_may_mix_its_images():
    net = layertime.Net(saved(averaged_frames, ("N", 3, 8, 8)), batch=4)
    assert np.shape(net.forward()["y"]) == (1, 4, 6, 6)


def after_a_time_step(batch):
    g = Graph(t=(1,), x=(batch, 3, 6, 6))
    return g.save(g.Mul(g.Conv("x", g.weights(4, 3, 3, 3)), "t"))


def after_prompts(batch):
    g = Graph(prompts=(7, 5), x=(batch, 3, 6, 6))
    pictures = g.MatMul(g.Flatten("x"), g.weights(108, 5))
    return g.save(g.MatMul(pictures, g.Transpose("prompts")))


@pytest.mark.parametrize("save", [after_a_time_step, after_prompts])
@pytest.mark.parametrize("own", [2, "images"])
def test_the_pictures_count_though_another_input_comes_first(save, own):
    assert layertime.time(save(own), iterations=1).net.batch == (2 if own == 2 else 1)
    net = layertime.Net(save(own), layertime.TEST, batch=3)
    feeds = random_feeds(net)
    [got], [wanted] = net.forward(**feeds).values(), runtime_outputs(save(3), feeds).values()
    assert len(got) == 3
    assert_close(got, wanted, 1e-5)
