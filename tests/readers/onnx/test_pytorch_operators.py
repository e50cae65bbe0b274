"""Modules that need the layers of `operators/direct.py`, through both of PyTorch's exporters."""

import numpy as np
import pytest

import layertime
from tests.helpers import assert_close
from tests.readers.onnx.graphs import types_of
from tests.readers.pytorch_peer import Model, nn, torch

F = nn.functional
pytestmark = pytest.mark.filterwarnings("ignore")


def attended(m, x):
    return (F.scaled_dot_product_attention(x, x.tanh(), x.sigmoid(), is_causal=True),)


def everything(m, x):
    """An export is slow, so each operator is one output of a single module."""
    steps, assigned = x[:, 0], x.clone()
    assigned[:, 1:3] = x[:, :2].tanh()
    return (
        m.lstm(steps)[0],
        m.gru(steps)[0],
        F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), align_corners=False),
        torch.einsum("bchw,bdhw->bcd", x, x.tanh()),
        *attended(m, x),
        m.normed(x),
        steps.tanh().gather(2, steps.topk(2)[1]),
        assigned,
    )


def check(function, **options):
    """A learned layer comes first, so that its gradient shows what the rest passed back."""
    torch.manual_seed(0)
    module = Model(
        lambda m, x: function(m, m.first(x)),
        first=nn.Linear(6, 6),
        lstm=nn.LSTM(6, 4, 2, batch_first=True, bidirectional=True),
        gru=nn.GRU(6, 4, batch_first=True),
        normed=nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 3, 3)),
    ).eval()
    x = torch.randn(3, 4, 5, 6)
    wanted = {f"y{number}": y for number, y in enumerate(module(x))}
    torch.onnx.export(module, (x[:2],), "m.onnx", output_names=[*wanted], verbose=False, **options)
    net = layertime.Net("m.onnx", layertime.TEST, batch=3, threads=1)
    _, bias = next(iter(net.params.values()))
    zeros = {name: np.zeros(y.shape) for name, y in wanted.items()}
    for name, y in wanted.items():
        assert_close(net.forward(**{net.inputs[0]: x.numpy()})[name], y.detach(), 1e-4)
        dy = torch.randn(y.shape)
        net.backward(**zeros | {name: dy.numpy()})
        [gradient] = torch.autograd.grad(y, module.first.bias, dy, retain_graph=True)
        assert_close(np.asarray(bias.diff), gradient, 1e-3)
    return types_of(net)


@pytest.mark.parametrize("dynamo", [False, True], ids=["older", "newer"])
def test_outputs_and_gradients_are_pytorchs_at_another_batch(dynamo):
    types = str(check(everything, dynamo=dynamo, opset_version=18))
    wanted = ("LSTM", "GRU", "GridSample", "Einsum", "Convolution", "GatherElements", "ScatterND")
    assert [name for name in wanted if name not in types] == []


def test_attention_as_one_operator():
    assert "Attention" in check(attended, dynamo=True, opset_version=23)
