"""Accesses of 16 bytes: by our kernels, and by cuBLAS."""

import numpy as np
import pytest

from layertime.binding.memory import open_device
from layertime.graph.planner import make_plan
from layertime.measure.sampler import Sampler
from layertime.measure.setup import set_up
from layertime.options.records import LAYOUTS, DeviceOptions, NetOptions
from layertime.readers.loading import load_spec
from tests.helpers import FORCE, conv, inputs, plan_of

ITEM_BYTES = {0: 4, 1: 8, 2: 2}  # by cudaDataType


def relu_of_views(gpu, precision, count, x_start, y_start):
    """ReLU from one view into another. Gives the whole target, and what it should hold."""
    from layertime.backends.cuda.kernels.activation import Formula
    from layertime.backends.cuda.launcher import Launcher

    device = open_device(DeviceOptions(gpu=gpu, precision=precision))
    values = np.resize([3, -1, 4, 1, -5, 9, 2], count + 16).astype(device.dtype)
    want = np.full_like(values, 7)
    with device.running():
        x, y = device.xp.asarray(values), device.xp.asarray(want)
        x_view, y_view = x[x_start : x_start + count], y[y_start : y_start + count]
        relu = Formula("RELU", 0, np.inf).arguments()
        Launcher(device.dtype).each("activate", count, x_view, None, y_view, *relu)
        want[y_start : y_start + count] = values[x_start : x_start + count].clip(0)
        return y.get(), want


@pytest.mark.parametrize("precision", ["fp16", "fp32", "fp64"])
@pytest.mark.parametrize("starts", [(0, 0), (8, 8), (1, 0), (0, 3)])
def test_odd_sizes_and_unaligned_views(gpu, precision, starts):
    for count in (1, 7, 8, 9, 4103):
        got, want = relu_of_views(gpu, precision, count, *starts)
        assert np.array_equal(got, want)


@pytest.mark.parametrize("starts", [(1, 0), (0, 2)])
def test_the_simulator_faults_on_a_misaligned_pack(card, monkeypatch, starts):
    monkeypatch.setattr("layertime.backends.cuda.launcher.Launcher._lanes", lambda *_: 4)
    relu_of_views(0, "fp32", 16, *starts)
    assert "activate: misaligned address" in card.faults.pop()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("precision", ["fp16", "tf32"])
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((3, 3, 35, 35), "kernel_size: 11 stride: 4"),  # a depth of 363
        ((3, 16, 7, 7), "kernel_size: 1"),
        ((3, 16, 14, 14), "kernel_size: 1"),
        ((3, 6, 8, 8), "kernel_size: 1"),
        ((5, 6, 23, 23), "kernel_size: 3 group: 2"),  # sliced weight gradients
    ],
)
def test_every_gemm_keeps_the_rule_of_tensor_cores(
    card, monkeypatch, layout, precision, shape, settings
):
    """The conditions in the section "Tensor Core Usage" of cuBLAS's manual."""
    text = FORCE + inputs(x=shape) + conv("x", "y", f"num_output: 16 {settings}")
    net = set_up(plan_of(text), DeviceOptions(gpu=0, precision=precision, layout=layout))
    calls = []
    monkeypatch.setattr(card.cublas, "gemm", lambda *given: calls.append(given))
    net.run(Sampler(net).calls())
    assert len(calls) >= 3
    for _, a_transposed, b_transposed, m, n, k, _, *rest in calls:
        operands = (rest[:4], rest[4:8], rest[9:13])
        lengths = (k if a_transposed else m, n if b_transposed else k, m)
        for (address, kind, pitch, step), length in zip(operands, lengths, strict=True):
            distances = [address, *(ITEM_BYTES[kind] * count for count in (length, pitch, step))]
            assert [distance % 16 for distance in distances] == [0, 0, 0, 0]


def test_chunks_of_odd_images_start_on_16_bytes(gpu, monkeypatch):
    text = inputs(x=(30, 3, 5, 5)) + conv("x", "y", "num_output: 8 kernel_size: 3")
    monkeypatch.setattr(
        "layertime.backends.cuda.convolution.im2col_cublas.MOST_CHUNK_VALUES", 21 * 9 * (32 + 8)
    )
    device = open_device(DeviceOptions(gpu=gpu, precision="fp16"))
    assert device.kernel(plan_of(text).steps[-1], "im2col").chunk == 16


@pytest.mark.parametrize(("gibibytes", "chunks"), [(2, [2, 2]), (80, [1, 1])])
def test_a_large_card_takes_caffenets_batch_in_one_chunk(card, monkeypatch, gibibytes, chunks):
    monkeypatch.setattr(card, "memory", gibibytes << 30)
    device = open_device(DeviceOptions(gpu=0))
    steps = [s for s in make_plan(load_spec("caffenet"), NetOptions()).steps if s.layer.macs]
    assert [128 // device.kernel(step, "im2col").chunk for step in steps[:2]] == chunks
