"""Sets a net against the PyTorch module that it was made of. Importing it skips without PyTorch."""

import importlib.util
import os

import numpy as np
import pytest

import layertime
from tests.helpers import assert_close

if importlib.util.find_spec("torch") is None and not os.environ.get("LAYERTIME_TEST_ALL"):
    pytest.skip("needs PyTorch", allow_module_level=True)

import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode


class Model(nn.Module):
    """Named parts, and a forward that is a function of the model and its inputs."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if isinstance(part, nn.Module | nn.Parameter):
                setattr(self, name, part)
            else:
                self.register_buffer(name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def conv(channels, filters, kernel=3, **settings):
    return nn.Conv2d(channels, filters, kernel, padding=kernel // 2, **settings)


def learned(*shape):
    return nn.Parameter(torch.randn(shape))


def images(batch=2):
    return torch.randn(batch, 4, 6, 6)


def steps_of(net):
    return net._bound.plan.steps


def forward(net, *tensors):
    """The outputs, in the order in which the module returns them."""
    found = net.forward(**{n: x.detach().numpy() for n, x in zip(net.inputs, tensors, strict=True)})
    return [np.array(found[f"output{number or ''}"]) for number in range(len(found))]


def assert_faithful(net, module, *tensors):
    """The same outputs, parameters and gradients, and exactly the same products both ways."""
    module.zero_grad()
    with sdpa_kernel(SDPBackend.MATH):
        with FlopCounterMode(display=False) as there:
            outputs = module(*tensors)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        diffs = [torch.randn(output.shape) for output in outputs]
        with FlopCounterMode(display=False) as back:
            sum((y * dy).sum() for y, dy in zip(outputs, diffs, strict=True)).backward()
    for got, wanted in zip(forward(net, *tensors), outputs, strict=True):
        assert_close(got, wanted.detach(), 1e-4)
    steps = steps_of(net)
    gemms = [gemm for step in steps if step.runs_backward for gemm in step.backward_work().gemms]
    assert 2 * sum(step.layer.macs for step in steps) == there.get_total_flops()
    assert 2 * sum(gemm.macs for gemm in gemms) == back.get_total_flops()
    count = sum(parameter.numel() for parameter in module.parameters())
    assert layertime.inspect(net).parameters == count
    net.backward(**{f"output{number or ''}": diff.numpy() for number, diff in enumerate(diffs)})
    _assert_same_gradients(net, module)


def _assert_same_gradients(net, module):
    """Each of the net's parameters is found by its values."""
    blobs = [blob for blobs in net.params.values() for blob in blobs]
    for name, parameter in module.named_parameters():
        values = parameter.detach().numpy().ravel()
        blob = next(each for each in blobs if np.array_equal(each.data.ravel(), values))
        if parameter.grad is None:
            assert not blob.diff.any(), name
        else:
            assert np.allclose(blob.diff.ravel(), parameter.grad.ravel(), 1e-3, 1e-3), name
