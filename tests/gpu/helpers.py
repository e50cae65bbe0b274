"""What the GPU's tests share."""

import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import strategies as st

from layertime.binding.bound import BoundNet
from layertime.graph.layout import place_among_images
from layertime.options.records import LAYOUTS, DeviceOptions
from layertime.verify.layer import layer_agreement
from tests.helpers import ROOT, plan_of

REAL_GPU = os.environ.get("LAYERTIME_TEST_GPU")
ROUND = {"gemm_flops_per_s": 2e8, "memory_bytes_per_s": 1e8, "call_overhead_s": 1e-5}
# A pack holds 4, 8 and 2 values.
STORAGE = st.fixed_dictionaries(
    {"precision": st.sampled_from(["fp32", "fp16", "fp64"]), "layout": st.sampled_from(LAYOUTS)}
)


def bytes_of_nan(device, count):
    """Other layers leave anything in the arena, so padding must be written before it is read."""
    memory = device.xp.empty(count, np.uint8)
    if count:
        memory.data.memset_async(0xFF, count)
    return memory


def assert_agrees(text, **options):
    plan = plan_of(text)
    place_among_images(plan.steps[-1])
    return assert_step_agrees(plan, plan.steps[-1], **options)


def assert_step_agrees(plan, step, **options):
    backward = BoundNet.backward

    def after_other_layers(net):
        for buffer in net.kernels[-1].buffers:
            if not buffer.kept and buffer.array.size and net.device.xp is not np:
                buffer.array.data.memset_async(0xFF, buffer.array.nbytes)
        backward(net)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("layertime.backends.cuda.device.Gpu.bytes", bytes_of_nan)
        patch.setattr(BoundNet, "backward", after_other_layers)
        found = layer_agreement(plan, step, DeviceOptions(**options))
    assert found.engine != "plain" and found.passed, found
    return found


def write(net, name, index, values):
    net._bound.device.upload(net.params[name][index].data, values)


def read(net, blob):
    return np.array(net._bound.device.download(blob.data))


def convolutions(result):
    return [layer for layer in result["layers"] if layer["type"] == "Convolution"]


def apart(module, line, **environment):
    command = [sys.executable, "-m", module, *line.split()]
    return subprocess.run(
        command, capture_output=True, text=True, cwd=ROOT, env=os.environ | environment
    )
