"""`from_torch`, against PyTorch's own outputs and gradients."""

import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest

import layertime
from tests.helpers import assert_close
from tests.readers.onnx.graphs import agreeing_net, parameter_shapes, types_of

if importlib.util.find_spec("torch") is None and not os.environ.get("LAYERTIME_TEST_ALL"):
    pytest.skip("needs PyTorch", allow_module_level=True)

import torch
from torch import nn


class Hybrid(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(
            nn.ReLU(inplace=True), nn.Conv2d(3, 8, 3, 2, bias=False), nn.BatchNorm2d(8), nn.SiLU()
        )
        self.group = nn.GroupNorm(2, 8)
        self.token = nn.Parameter(torch.randn(1, 1, 8))
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.head = nn.Sequential(nn.LayerNorm(8), nn.GELU(), nn.Dropout(dropout), nn.Linear(8, 4))

    def forward(self, x):
        tokens = self.group(self.stem(x)).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.token.expand(x.shape[0], -1, -1), tokens], 1)
        return self.head(tokens + self.attention(tokens, tokens, tokens)[0]).mean(1)


def images(batch):
    return torch.randn(batch, 3, 9, 9, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("phase", [layertime.TRAIN, layertime.TEST])
def test_outputs_and_gradients_are_pytorchs_at_another_batch(phase):
    module, x = Hybrid(), images(3)
    net = layertime.from_torch(module, images(1), phase, batch=3)
    [(name, y)] = net.forward(input=x.numpy()).items()
    wanted = module.train(phase == layertime.TRAIN)(x)
    assert_close(y, wanted.detach(), 1e-4)
    net.backward(**{name: np.ones(y.shape)})
    wanted.sum().backward()
    assert_close(net.params["stem.1"][0].diff, module.stem[1].weight.grad, 1e-3)
    assert_close(net.params["stem.2"][3].diff, module.stem[2].weight.grad, 1e-3)
    assert_close(net.params["head.0"][1].diff, module.head[0].bias.grad, 1e-3)
    assert types_of(net).startswith("ReLU Convolution BatchNorm Swish GroupNorm")
    assert len(net.params["stem.1"]) == 1


def test_what_cannot_be_exported_is_an_input_error():
    module = Hybrid().train()
    with pytest.raises(layertime.InputError, match=r"cannot export Hybrid: .*3 channels.*\. Check"):
        layertime.from_torch(module, torch.ones(1, 5, 9, 9))
    assert module.stem[2].training
    with pytest.raises(layertime.InputError, match="must be a tensor"):
        layertime.from_torch(module, np.ones((1, 3, 9, 9)))
    with pytest.raises(layertime.InputError, match=r"torch\.nn\.Module"):
        layertime.from_torch("model.pt", images(1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("opset", "dynamo"), [(13, False), (20, False), (20, True)])
def test_files_from_both_exporters(opset, dynamo):
    module, options = Hybrid().eval(), {"opset_version": opset, "dynamo": dynamo}
    module.stem[0].inplace = False
    torch.onnx.export(module, (images(2),), "model.onnx", verbose=False, **options)
    net = agreeing_net("model.onnx")
    assert "LayerNorm GELU InnerProduct" in types_of(net)
    modules = {step.name: step.module for step in net._bound.plan.steps}
    assert (modules["stem.1"], modules["head.3"]) == ("stem.1", "head.3")
    assert {path.split(".")[0] for path in modules.values()} - {"", "input"} == {
        *("stem", "group", "attention", "head")
    }


def test_nothing_else_imports_torch():
    script = "import sys, layertime; layertime.Net('lenet'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_matrix_that_is_used_again_is_one_parameter_with_the_whole_gradient():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(9, 9)

        def forward(self, x):
            return self.fc(self.fc(x).tanh()).tanh() @ self.fc.weight

    module, x = Tied(), images(2)
    net = layertime.from_torch(module, x)
    net.backward(output=np.ones(net.forward(input=x.numpy())["output"].shape))
    module(x).sum().backward()
    assert len(net.params) == 3
    for weights, *_ in net.params.values():
        assert_close(weights.diff, module.fc.weight.grad, 1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_module_in_half_precision(dtype):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.MaxPool2d(2))
    net = layertime.from_torch(module.to(dtype), images(2).to(dtype), layertime.TEST)
    assert types_of(net) == "Convolution BatchNorm GELU Pooling"
    wanted = module.float().eval()(images(2)).detach()
    assert_close(net.forward(input=images(2).numpy())["output"], wanted, 1e-4)


def test_tensors_that_forward_makes_are_no_parameters():
    class WithCoordinates(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(6, 2, 1)
            self.gain = nn.Parameter(torch.ones(2, 1, 1))

        def forward(self, x):
            ramp = torch.linspace(-1, 1, 9)
            return self.conv(torch.cat([x + ramp, torch.zeros_like(x)], 1)) * self.gain

    module, x = WithCoordinates(), images(2)
    net = layertime.from_torch(module, x)
    assert parameter_shapes(net) == [(2, 6, 1, 1), (2,), (2,)]
    assert_close(net.forward(input=x.numpy())["output"], module(x).detach(), 1e-4)


@pytest.mark.filterwarnings("ignore:Lazy")
@pytest.mark.parametrize("lazy", [lambda: nn.LazyConv2d(2, 1), nn.LazyBatchNorm2d])
def test_a_lazy_module_is_refused_and_stays_lazy(lazy):
    module = nn.Sequential(lazy())
    with pytest.raises(layertime.InputError, match="Run it once"):
        layertime.from_torch(module, images(2))
    assert module[0].has_uninitialized_params()
