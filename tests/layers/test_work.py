"""Declared FLOPs and values, against counts by hand, for every family of layers."""

import numpy as np
import pytest

from layertime.binding.memory import open_device
from layertime.layers.work import Gemm
from layertime.options.records import DeviceOptions
from tests.helpers import FORCE, conv, dense, inputs, layer, plan_of
from tests.layers.cases import DIFFERENTIABLE, MAPS, SEQUENCE, one
from tests.layers.counted import CASES, N, X

FROZEN = "param { lr_mult: 0 }"
LEARNING = inputs(x=MAPS, b=(6,)) + layer("Bias", "x", "a")  # only `a` needs a gradient


def counts(work):
    return work.flops, work.values


@pytest.mark.parametrize("case", CASES)
def test_with_every_gradient(case):
    text, forward, backward = CASES[case]
    step = plan_of(FORCE + text).steps[-1]
    step.is_view = False  # these are the counts of a copy
    assert counts(step.forward_work()) == forward
    assert (counts(step.backward_work()) if step.runs_backward else None) == backward


@pytest.mark.parametrize(
    ("text", "backward"),
    [
        (X + dense("x", "y", 7), (2 * 14 * 120, 14 + N + 847)),
        (X + dense("x", "y", 7, more=FROZEN), (0, 14 + 7)),
        (X + dense("x", "a", 7) + dense("a", "y", 5, FROZEN * 2), (2 * 10 * 7, 10 + 35 + 14)),
        (one("Scale"), (2 * N, 2 * N + 4)),
        (X + layer("Bias", "x", "a") + layer("Scale", "a", "y", FROZEN), (N, 2 * N + 4)),
        (X + layer("Bias", "x", "a") + layer("Bias", "a", "a", FROZEN), (0, 0)),
        (
            inputs(x=MAPS, z=MAPS) + layer("Bias", "x", "a") + layer("Concat", "a z", "y"),
            (0, 2 * N),
        ),
        # A first layer needs dW, dU and the gradient through U, but not that through W.
        (CASES["LSTM"][0], (2 * 6 * (48 + 2 * 36), 18 + 6 + 24 + (36 + 18) + 96)),
        (LEARNING + layer("Mul", "b a", "y"), (N, N + 6 + N)),
        (LEARNING + layer("MatMul", "a b", "y"), (2 * N, 40 + 6 + N)),
        (one("LayerNorm"), (3 * N, 2 * N + 12)),
        (one("LayerNorm", FROZEN), (N, N + 6)),
    ],
    ids=[
        *("dW", "db", "dx", "dscale", "frozen scale", "frozen bias", "one part", "first LSTM"),
        *("one factor", "one matrix", "first norm", "norm's bias"),
    ],
)
def test_with_only_some_gradients(text, backward):
    assert counts(plan_of(text).steps[-1].backward_work()) == backward


@pytest.mark.parametrize(
    ("b", "sizes"),
    [
        ((4, 6, 3), [(5, 3, 6, 8), (5, 6, 3, 8), (6, 3, 5, 8)]),
        ((6, 3), [(40, 3, 6, 1), (40, 6, 3, 1), (6, 3, 40, 1)]),
    ],
    ids=["a stack", "one tall matrix"],
)
def test_the_products_of_matmul(b, sizes):
    step = plan_of(FORCE + one("MatMul", a=MAPS, b=b)).steps[-1]
    gemms = step.forward_work().gemms + step.backward_work().gemms
    assert [(gemm.m, gemm.n, gemm.k, gemm.count) for gemm in gemms] == sizes
    assert step.layer.macs == 720


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("uneven pads", "3×3 windows, stride 2, pad 0 before and 2×1 after"),
        ("output padding", "3×3 windows, stride 2, pad 0×1, output padding 1×1"),
        ("dilated pooling", "stride 1, pad 1 before and 0×2 after, dilation 2×3"),
        ("average without padding", "pad 0 before and 2 after, padding not counted"),
    ],
)
def test_a_window_is_described_as_written(case, words):
    assert plan_of(DIFFERENTIABLE[case]).steps[-1].layer.geometry().endswith(words)


class Counting(np.ndarray):
    """An array that counts the multiply-adds of the matrix products it takes part in."""

    macs = 0

    def __array_ufunc__(self, ufunc, method, *operands, **keywords):
        operands = [np.asarray(x) if isinstance(x, Counting) else x for x in operands]
        if "out" in keywords:
            keywords["out"] = tuple(map(np.asarray, keywords["out"]))
        result = getattr(ufunc, method)(*operands, **keywords)
        if ufunc is np.matmul:
            Counting.macs += result.size * operands[0].shape[-1]
        return result.view(Counting) if isinstance(result, np.ndarray) else result


@pytest.mark.parametrize("force", ["", FORCE], ids=["first layer", "all gradients"])
@pytest.mark.parametrize("frozen", ["", FROZEN], ids=["learning", "frozen"])
@pytest.mark.parametrize("kind", ["LSTM", "RNN"])
def test_a_recurrent_layer_declares_the_products_that_it_makes(make_net, kind, frozen, force):
    config = "recurrent_param { num_output: 5 }" + frozen
    kernel, t = make_net(force + one(kind, config, **SEQUENCE, static=(2, 7)))._bound.layers()[-1]
    for part in ("bottoms", "params", "top_diffs"):
        setattr(t, part, [array.view(Counting) for array in getattr(t, part)])
    t.__post_init__()
    passes = {kernel.forward: kernel.forward_work(), kernel.backward: kernel.backward_work()}
    for run, work in passes.items():
        Counting.macs = 0
        run(t)
        t.saved["fed"] = t.saved["fed"].view(Counting)
        assert work.flops == 2 * Counting.macs > 0


def stages(text, engine):
    kernel = open_device(DeviceOptions()).kernel(plan_of(FORCE + text).steps[-1], engine)
    return [
        {name: counts(work) for name, work in each.items()}
        for each in (kernel.forward_stages(), kernel.backward_stages())
    ], kernel


def test_im2col_stages():
    (forward, backward), _ = stages(CASES["Convolution"][0], "im2col")
    columns = 2 * 12 * 4 * 9  # images × windows × channels × taps
    copy, product = (0, N + columns), (2 * 144 * 18, columns + 108 + 144)
    assert forward == {"im2col": copy, "gemm": product, "bias": (0, 2 * 144 + 6)}
    assert backward == {
        "bias": (0, 144 + 6),
        "im2col": copy,
        "weight_gemm": product,
        "data_gemm": product,
        "col2im": (0, N + 3 * columns),  # with so few channels, they are first copied tap by tap
    }


def test_a_deconvolution_copies_in_the_other_direction():
    (forward, backward), kernel = stages(CASES["Deconvolution"][0], "im2col")
    assert list(forward) == ["gemm", "col2im", "bias"] and forward["col2im"] == (0, 720 + 720)
    assert backward["im2col"] == (0, 2 * (720 + 720)), "once for each gradient"
    assert kernel.forward_stages()["gemm"].gemms == (Gemm("forward", 12, 30, 4, count=2),)


def test_winograd_stages():
    text = inputs(x=(50, 64, 4, 4)) + conv("x", "y", "num_output: 96 kernel_size: 3")
    (forward, _), kernel = stages(text, "winograd")
    assert kernel.details == {"tiles": "F(2×2, 3×3)"}  # one tile an image, and 16 planes
    assert kernel.forward_stages()["gemm"].gemms == (Gemm("forward", 96, 50, 64, count=16),)
    ins, outs, pairs = 50 * 64, 50 * 96, 64 * 96
    # A transform is a matrix down the tile, then one across it.
    assert forward == {
        "input_transform": (ins * 2 * (4 * 4 * 4 + 4 * 4 * 4), ins * (16 + 16)),
        "weight_transform": (pairs * 2 * 16 * 9, pairs * (9 + 16)),
        "gemm": (2 * 16 * 50 * pairs, 16 * (ins + pairs + outs)),
        "output_transform": (outs * 2 * (4 * 2 * 2 + 4 * 4 * 2), outs * (16 + 4)),
    }


def test_depthwise_stages():
    (forward, backward), _ = stages(X + conv("x", "y", kind="ConvolutionDepthwise"), "im2col")
    pad, direct = N + 2 * 4 * 7 * 8, 2 * N + 36
    assert forward == {"pad": (0, pad), "direct": (2 * N * 9, direct), "bias": (0, 2 * N + 4)}
    assert backward == {"pad": (0, 2 * pad), "direct": (4 * N * 9, 2 * direct)}


def test_the_cpus_max_pooling_also_reads_its_input():
    (_, backward), _ = stages(CASES["max pooling"][0], None)
    assert backward == {"all": (72, N + 72 + 72 + N)}
