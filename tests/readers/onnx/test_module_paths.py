"""The module that each layer of an ONNX file belongs to, by the names of its nodes."""

import pytest
from onnx import TensorProto, helper, save

import layertime


@pytest.mark.parametrize(
    ("nodes", "modules"),
    [
        (
            ["/layer1/layer1.0/act/Relu", "/layer1/layer1.0/Tanh", "/Sigmoid"],
            ["layer1.0.act", "layer1.0", ""],
        ),
        (
            ["model/block1/act/Relu", "model/block1/Tanh", "model/head/Sigmoid"],
            ["block1.act", "block1", "head"],
        ),
        (["Relu_0", "squash", "Sigmoid_2"], ["", "squash", ""]),
    ],
    ids=["PyTorch", "Keras", "flat"],
)
def test_paths_come_from_scopes(nodes, modules):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, 4)) for name in "ad")
    chain = zip(("Relu", "Tanh", "Sigmoid"), "abc", "bcd", nodes, strict=True)
    protos = [helper.make_node(op, [old], [new], name) for op, old, new, name in chain]
    save(helper.make_model(helper.make_graph(protos, "net", [x], [y])), "net.onnx")
    assert [step.module for step in layertime.Net("net.onnx")._bound.plan.steps[1:]] == modules
