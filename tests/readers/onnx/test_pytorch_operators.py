"""Modules that need the layers of `operators/direct.py`, through both of PyTorch's exporters."""

import importlib.util
import os

import numpy as np
import pytest

import layertime
from tests.helpers import assert_close
from tests.readers.onnx.graphs import types_of

if importlib.util.find_spec("torch") is None and not os.environ.get("LAYERTIME_TEST_ALL"):
    pytest.skip("needs PyTorch", allow_module_level=True)

import torch
from torch import nn
from torch.nn import functional


class Model(nn.Module):
    """A learned layer first, so that its gradient shows what the rest passed back."""

    def __init__(self, function, inner=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.function, self.inner = nn.Linear(6, 6), function, inner and inner()

    def forward(self, x):
        return self.function(self.inner, self.first(x))


def outputs(inner, x):
    return inner(x)[0]


def warped(_, x):
    return functional.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), align_corners=False)


def attended(_, x):
    return functional.scaled_dot_product_attention(x, x.tanh(), x.sigmoid(), is_causal=True)


def assigned(_, x):
    y = x.clone()
    y[:, 1:3] = x[:, :2].tanh()
    return y


def normed():
    return nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 3, 3))


STEPS, MAPS = (2, 5, 6), (2, 4, 5, 6)
# What makes each, its input's shape, and a type that it must have.
MODELS = {
    "LSTM": (
        outputs,
        lambda: nn.LSTM(6, 4, 2, batch_first=True, bidirectional=True),
        STEPS,
        "LSTM",
    ),
    "GRU": (outputs, lambda: nn.GRU(6, 4, batch_first=True), STEPS, "GRU"),
    "grid_sample": (warped, None, MAPS, "GridSample"),
    "einsum": (lambda _, x: torch.einsum("bchw,bdhw->bcd", x, x.tanh()), None, MAPS, "Einsum"),
    "attention": (attended, None, MAPS, "MatMul"),
    "weight norm": (lambda inner, x: inner(x), normed, MAPS, "Convolution"),
    "topk": (lambda _, x: x.tanh().gather(2, x.topk(2)[1]), None, STEPS, "GatherElements"),
    "assignment": (assigned, None, MAPS, "ScatterND"),
}


def check(name, batch, dynamo, opset=18):
    function, inner, shape, _ = MODELS[name]
    module, x = Model(function, inner).eval(), torch.randn(batch, *shape[1:])
    options = {"opset_version": opset, "dynamo": dynamo, "verbose": False}
    torch.onnx.export(module, (torch.randn(shape),), "model.onnx", **options)
    net = layertime.Net("model.onnx", layertime.TEST, batch=batch, threads=1)
    [(output, y)], wanted = net.forward(**{net.inputs[0]: x.numpy()}).items(), module(x)
    assert_close(y, wanted.detach(), 1e-4)
    dy = torch.randn(wanted.shape)
    net.backward(**{output: dy.numpy()})
    wanted.backward(dy)
    _, bias = next(iter(net.params.values()))
    assert_close(np.asarray(bias.diff), module.first.bias.grad, 1e-3)
    return types_of(net)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True], ids=["older", "newer"])
@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_are_pytorchs_at_another_batch(name, dynamo):
    assert MODELS[name][-1] in check(name, 3, dynamo)


@pytest.mark.filterwarnings("ignore")
def test_attention_as_one_operator():
    assert "Attention" in check("attention", 3, dynamo=True, opset=23)
