"""Layers that exporters take apart come back whole, and look-alikes stay what they are."""

import numpy as np
import pytest
from onnx import TensorProto

import layertime
from tests.helpers import assert_close
from tests.readers.onnx.graphs import Graph, agreeing_net, parameter_shapes, steps_of, types_of
from tests.readers.onnx.taken_apart import CASES, X, corrected_norm


@pytest.mark.parametrize(("types", "params", "spell"), CASES, ids=[case[0] for case in CASES])
def test_rows_and_values(types, params, spell):
    g = Graph(x=(2, 4, 6, 5))
    net = agreeing_net(g.save(spell(g)))
    assert (types_of(net), parameter_shapes(net)) == (types, params)


def test_the_variance_of_something_else_or_another_gain_makes_no_layer_norm():
    for build in (
        lambda g: corrected_norm(g, 3, [5], variance_of=g.Tanh(X)),
        lambda g: corrected_norm(g, 3, [6, 1]),
    ):
        g = Graph(x=(2, 4, 6, 5))
        assert "LayerNorm" not in types_of(agreeing_net(g.save(build(g))))


def test_a_hard_sigmoid_whose_sixth_is_rounded_to_half_precision():
    g = Graph(element=TensorProto.FLOAT16, x=(2, 5))
    net = layertime.Net(g.save(g.Mul(g.Clip(g.Add(X, 3), 0, 6), 1 / 6)))
    assert types_of(net) == "HardSigmoid"


def test_an_inner_value_that_is_an_output_keeps_its_layer_and_stays_an_output():
    g = Graph(x=(2, 5))
    product = g.MatMul(X, g.weights(5, 3))
    net = agreeing_net(g.save(product, g.Relu(g.Add(product, g.weights(3))), g.Identity(X)))
    assert types_of(net) == "InnerProduct Bias ReLU"


def test_weights_that_two_nodes_read_are_one_parameter_but_equal_fresh_biases_are_not():
    g = Graph(x=(2, 5))
    w, zeros = g.weights(5, 5), g.store(np.zeros(5))
    net = agreeing_net(g.save(g.Gemm(g.Gemm(X, w, zeros), w, zeros)))
    first, second = (step.weights for step in steps_of(net))
    assert first[0] is second[0] and first[1] is not second[1]


def test_a_branch_on_shapes_is_no_control_flow():
    g = Graph(x=(2, 5))
    branches = {}
    for name, op in (("then_branch", "Relu"), ("else_branch", "Tanh")):
        branch = Graph()
        branches[name] = branch.model(getattr(branch, op)(X, out=name)).graph
    is_wide = g.Greater(g.Size(X), np.int64(99))
    assert types_of(agreeing_net(g.save(g.If(is_wide, **branches)))) == "TanH"


def scoped(g, *scopes):
    entry = g.nodes[-1].metadata_props.add(key="pkg.torch.onnx.name_scopes")
    entry.value = str(["", *scopes, "op"])


def traced(g):
    y = g.Conv(X, g.weights(4, 4, 1, 1), name="/layer1/layer1.0/conv/Conv")
    y = g.Mul(y, g.Sigmoid(y, name="/layer1/layer1.0/act/Sigmoid"), name="/layer1/layer1.0/act/Mul")
    g.Flatten(g.Add(y, X, name="/layer1/layer1.0/Add"), name="/Flatten")


def dynamo(g):
    y = g.Conv(X, g.weights(4, 4, 1, 1, name="block.conv.weight"), name="node_Conv_9")
    scoped(g, "block", "block.bn")
    for _ in range(2):
        y = g.Relu(y)
        scoped(g, "block", "block.relu")
    g.Add(y, g.weights(6, 5, name="pos_embed"))
    scoped(g)


def keras(g):
    y = g.Conv(X, g.weights(4, 4, 1, 1, name="model/stem/convolution/merged:0"), name="Conv__7")
    g.Mul(g.Relu(y, name="model/re_lu/Relu"), g.weights(4, 1, 1), name="model/bn/batchnorm/mul_1")


def paddle(g):
    y = g.Conv(X, g.weights(4, 4, 1, 1, name="conv2d_3.w_0"), name="p2o.Conv.0")
    y = g.Tanh(g.Tanh(g.Sigmoid(g.Relu(y, name="p2o.Relu.0"), name="gate")))
    g.Softplus(g.Abs(y))


@pytest.mark.parametrize(
    ("export", "names"),
    [
        (traced, "layer1.0.conv layer1.0.act layer1.0/add flatten"),
        (dynamo, "block.conv block.relu block.relu_1 pos_embed"),
        (keras, "stem re_lu bn"),
        (paddle, "conv2d_3 p2o.Relu.0 gate tanh tanh_1 abs softplus"),
    ],
)
def test_layers_are_named_after_modules(export, names):
    g = Graph(x=(2, 4, 6, 5))
    export(g)
    assert [step.name for step in steps_of(agreeing_net(g.save()))] == names.split()


@pytest.mark.parametrize("mode", [{"parts": 5}, {"parts": 3, "training_mode": 1}])
def test_standardized_weights_are_folded(mode):
    g = Graph(17 if "training_mode" in mode else 13, x=(1, 2, 6, 5))
    raw, gain, zeros = np.array([[[1.0, 5], [9, 3]]]), np.array([2.0, 3]), np.zeros(2)
    weights = g.BatchNormalization(raw, gain, zeros, zeros, np.ones(2), **mode)[0]
    net = layertime.Net(g.save(g.Conv(X, g.Reshape(weights, [2, 2, 1, 1]), name="conv")))
    assert_close(net.params["conv"][0].data[..., 0, 0], [[-2, 2], [3, -3]])


def test_a_convolution_of_constants_is_folded():
    g = Graph(x=(2, 4, 48, 48))
    positions = g.Conv(g.Sin(g.weights(1, 16, 48, 48)), g.weights(4, 16, 1, 1))
    assert types_of(agreeing_net(g.save(g.Add(X, positions)))) == "Bias"


def test_a_long_chain_that_can_spell_no_activation_is_not_probed(monkeypatch):
    monkeypatch.setattr("layertime.readers.onnx.patterns.activations._evaluate", None)
    g, y = Graph(x=(2, 5)), X
    for _ in range(3):
        y = g.Mul(g.Tanh(y), 1.1)
    assert types_of(agreeing_net(g.save(y))) == "TanH Power TanH Power TanH Power"
