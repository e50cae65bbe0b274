"""Valid graphs that are easy to misread, or to call damaged. ONNX Runtime has the right values."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, TensorProto, helper, numpy_helper

import layertime
from tests.helpers import assert_close
from tests.readers.onnx.graphs import Graph, agreeing_net, runtime_outputs, small_cnn

MAPS = (2, 4, 5, 6)


def with_function(g, output):
    """`Leaky` has a slope of 0.4, unless its caller gives one."""
    node = helper.make_node("LeakyRelu", ["a"], ["b"])
    node.attribute.add(name="alpha", ref_attr_name="alpha", type=AttributeProto.FLOAT)
    model, default = g.model(output), helper.make_attribute("alpha", 0.4)
    opsets = model.opset_import[:1]
    model.functions.append(
        helper.make_function("local", "Leaky", ["a"], ["b"], [node], opsets, None, [default])
    )
    return model


@pytest.mark.parametrize("given", [{}, {"alpha": 0.1}])
def test_a_functions_attribute_has_its_default(given):
    g = Graph(x=(2, 6))
    onnx.save(with_function(g, g.Leaky("x", domain="local", **given)), "model.onnx")
    agreeing_net("model.onnx")


def branch(g):
    output = helper.make_tensor_value_info(g.nodes[-1].output[0], TensorProto.FLOAT, None)
    return helper.make_graph(g.nodes, "branch", [], [output], g.stored)


@pytest.mark.parametrize("turned", [False, True])
def test_each_branch_has_names_of_its_own(turned):
    g, y = Graph(x=(2, 6)), "x"
    for step in range(2):
        then, other = Graph(), Graph()
        w = then.store(g.random.uniform(-1, 1, (6, 6)), "w")
        then.MatMul(y, then.Neg(w, out="negated") if turned else w, out="product")
        other.Identity(y, out="product")
        is_taken = g.Equal(g.Size("x", out=f"size{step}"), np.int64(12), out=f"taken{step}")
        y = g.If(is_taken, then_branch=branch(then), else_branch=branch(other), out=f"y{step}")
    first, second = agreeing_net(g.save()).params.values()
    assert not np.array_equal(first[0].data, second[0].data)


def old_resize(g, x, mode="nearest"):
    return g.Resize(x, np.float32([1, 1, 0.6, 1.5]), mode=mode)


def batch_norm(g, x, shape=(4,), **attributes):
    variance = g.random.uniform(0.2, 3, shape)
    return g.BatchNormalization(x, *(g.weights(*shape) for _ in range(3)), variance, **attributes)


# Each is tried on a computed tensor, and on a constant.
FORMS = {
    "Resize, nearest": (10, old_resize),
    "Resize, linear": (10, lambda g, x: old_resize(g, x, "linear")),
    "Upsample": (7, lambda g, x: g.Upsample(x, scales=[1.0, 1.0, 1.5, 2.5])),
    "Softmax": (11, lambda g, x: g.Softmax(x)),
    "LogSoftmax": (9, lambda g, x: g.LogSoftmax(x, axis=2)),
    "BatchNormalization 7": (7, batch_norm),
    "BatchNormalization 9": (9, lambda g, x: batch_norm(g, x, momentum=0.5)),
    "GroupNormalization": (
        18,
        lambda g, x: g.GroupNormalization(x, g.weights(2), g.weights(2), num_groups=2),
    ),
    "Unsqueeze": (11, lambda g, x: g.Unsqueeze(x, axes=[2, 0])),
    "Squeeze": (9, lambda g, x: g.Squeeze(g.Unsqueeze(x, axes=[-1, 0]), axes=[5, 0])),
    "Concat": (9, lambda g, x: g.Concat(x, x, axis=-1)),
    "Slice": (13, lambda g, x: g.Slice(x, [-99], [-999], [2], [-1])),
    "MaxPool": (
        12,
        lambda g, x: g.MaxPool(x, kernel_shape=[2, 3], strides=[2, 2], auto_pad="SAME_LOWER"),
    ),
    "ConvTranspose": (11, lambda g, x: g.ConvTranspose(x, g.weights(4, 3, 2, 3), group=2)),
}
ONLY_ON_CONSTANTS = {
    "Hardmax": (11, lambda g, x: g.Hardmax(x, axis=2)),
    "BatchNormalization by pixel": (7, lambda g, x: batch_norm(g, x, MAPS[1:], spatial=0)),
    "OneHot": (11, lambda g, x: g.OneHot(g.Abs(g.Mul(x, 5)), np.float32([3]), np.float32([2, 5]))),
}


@pytest.mark.parametrize("form", FORMS)
def test_an_old_or_rare_form(form):
    opset, build = FORMS[form]
    g = Graph(opset, x=MAPS)
    agreeing_net(g.save(build(g, "x")))


@pytest.mark.parametrize("form", FORMS | ONLY_ON_CONSTANTS)
def test_the_same_on_a_constant(form):
    opset, build = (FORMS | ONLY_ON_CONSTANTS)[form]
    g = Graph(opset, x=(1,))
    agreeing_net(g.save(g.Mul("x", build(g, g.weights(*MAPS)))))


def test_a_split_of_opset_18_without_its_count_is_read_as_before():
    old, new = (Graph(opset, x=MAPS) for opset in (17, 18))
    paths = [
        g.save(g.Sub(*g.Split("x", axis=1, parts=2)), path=f"{g.opset}.onnx") for g in (old, new)
    ]
    x = old.random.standard_normal(MAPS, np.float32)
    [wanted] = runtime_outputs(paths[0], {"x": x}).values()
    assert_close(*layertime.Net(paths[1]).forward(x=x).values(), wanted)


def test_a_negative_index_counts_from_the_end_of_a_table():
    g = Graph(ids=(2, 3))
    g.types["ids"] = TensorProto.INT64
    path, ids = (
        g.save(g.Gather(g.weights(7, 4), "ids", out="y")),
        np.array([[0, -1, 3], [-4, 2, -7]]),
    )
    net = layertime.Net(path)
    assert_close(net.forward(ids=ids)["y"], runtime_outputs(path, {"ids": ids})["y"])
    net.backward(y=np.ones((2, 3, 4)))
    [[table]] = net.params.values()
    assert table.diff[:, 0].tolist() == [2, 0, 1, 2, 0, 0, 1]


@pytest.mark.parametrize("element", [TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE])
def test_external_data_need_not_state_its_length(element):
    path = small_cnn(element=element).save(save_as_external_data=True, size_threshold=0)
    wanted = [blob.data for blobs in layertime.Net(path).params.values() for blob in blobs]
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        assert tensor.external_data.pop().key == "length"
    Path(path).write_bytes(model.SerializeToString())
    got = [blob.data for blobs in layertime.Net(path).params.values() for blob in blobs]
    assert len(got) == 4 and all(map(np.array_equal, got, wanted))


def sparse(places, shape=(2, 3, 3, 3)):
    values = numpy_helper.from_array(np.float32([0.3, -1.2, 0.7]), "w")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(places)), shape)


@pytest.mark.parametrize("places", [[0, 13, 53], [[0, 0, 0, 1], [0, 2, 1, 0], [1, 2, 2, 2]]])
@pytest.mark.parametrize("held_by", ["initializer", "node"])
def test_a_sparse_tensor(places, held_by):
    g = Graph(x=(1, 3, 6, 6))
    if held_by == "node":
        g.Constant(sparse_value=sparse(places), out="w")
        model = g.model(g.Conv("x", "w"))
    else:
        model = with_function(g, g.Leaky(g.Conv("x", "w"), domain="local"))
        model.graph.sparse_initializer.append(sparse(places))
    onnx.save(model, "model.onnx")
    agreeing_net("model.onnx")


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [(sparse([0, 1, 54]), "do not fit"), (sparse([0, 1, 2], (2**20, 2**20)), "may have from 0")],
    ids=["index", "size"],
)
def test_a_damaged_sparse_tensor(tensor, cause):
    g = Graph(x=(1, 3, 6, 6))
    with pytest.raises(layertime.InputError, match=cause):
        layertime.Net(g.save(g.Conv("x", g.Constant(sparse_value=tensor))))


@pytest.mark.parametrize("domains", [[], ["ai.onnx.ml"]])
def test_a_file_without_an_opset_is_refused_for_that(domains):
    model = small_cnn().model()
    del model.opset_import[:]
    model.opset_import.extend(helper.make_opsetid(domain, 1) for domain in domains)
    onnx.save(model, "model.onnx")
    with pytest.raises(layertime.InputError, match="names no opset"):
        layertime.Net("model.onnx")
