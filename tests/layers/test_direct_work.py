"""The types in `direct_cases.py`: their declared work against counts by hand, and refusals."""

import pytest

from layertime.errors import InputError
from tests.helpers import FORCE, plan_of
from tests.layers.direct_cases import DIRECT_CASES, MAPS, STEPS, net

N = 240  # the values in MAPS
# (FLOPs, values read or written) forward, and backward with every gradient.
COUNTS = {
    "TopK": ((N, N + 80 + 80), (0, 80 + 80 + N)),
    "DynamicGather": ((0, 3 + 180 + 180), (180, 3 + 180 + N)),
    "GatherElements": ((0, 3 * 80), (80, 2 * 80 + N)),
    "GatherND": ((0, 28 + 84 + 84), (84, 28 + 84 + N)),
    "ScatterND NONE": ((0, 2 * N + 14 + 210), (0, 2 * N + 14 + 210)),
    "ScatterND ADD": ((210, 2 * N + 14 + 210), (0, 2 * N + 14 + 210)),
    # 72 outputs from 4 pixels each. The grid has 36 values.
    "GridSample LINEAR": ((2 * 4 * 72, N + 36 + 72), (4 * 4 * 72, 72 + 2 * (N + 36))),
    # 180 outputs from 4 terms each.
    "Einsum": ((2 * 180 * 4, 24 + N + 180), (4 * 180 * 4, 180 + 2 * (24 + N))),
    # A product of 4 × 3 terms, and an outer one of 4 × 5, which backward has to sum over.
    "Einsum of three": ((2 * 12, 3 + 24 + 5 + 20), (4 * 20 + 2 * 12, 20 + 2 * 38)),
    # 280 scores, each from 6 terms and for 3 outputs. K has 168 values, V 84 and y 120.
    "Attention": ((2 * 280 * 9, N + 168 + 84 + 120), (4 * 280 * 9, 120 + 2 * (N + 168 + 84))),
    # y is 2×3×3×4 = 72 values, each from 36 terms.
    "DynamicConvolution": ((2 * 72 * 36, N + 111 + 72), (4 * 72 * 36, 72 + N + 108 + N + 111)),
    # 10 vectors meet W (12×3) and R (12×4). x has 30 values, y 40, a state 8 and the bias 24.
    "GRU": ((2 * 10 * 84, 30 + 8 + 108 + 48), (4 * 10 * 84, 48 + 40 + 30 + 8 + 84 + 38 + 108)),
    "SequenceLSTM": ((2 * 10 * 224, 30 + 288 + 80), (4 * 10 * 224, 160 + 30 + 224 + 30 + 288)),
}


@pytest.mark.parametrize("case", COUNTS)
def test_with_every_gradient(case):
    step = plan_of(FORCE + DIRECT_CASES[case]).steps[-1]
    passes = step.forward_work(), step.backward_work()
    assert tuple((work.flops, work.values) for work in passes) == COUNTS[case]


@pytest.mark.parametrize(
    ("case", "sizes"),
    [
        ("Einsum", [(3, 30, 4, 2)]),
        ("Attention", [(10, 7, 6, 4), (10, 3, 7, 4)]),
        ("GRU", [(12, 10, 3, 1), (8, 2, 4, 5), (4, 2, 4, 5)]),
        ("SequenceLSTM", [(16, 10, 3, 2), (16, 2, 4, 10)]),
    ],
)
def test_the_products_of_forward(case, sizes):
    gemms = plan_of(DIRECT_CASES[case]).steps[-1].forward_work().gemms
    assert [(gemm.m, gemm.n, gemm.k, gemm.count) for gemm in gemms] == sizes


def test_a_first_layer_needs_no_gradient_through_its_input_weights():
    assert plan_of(DIRECT_CASES["GRU"]).steps[-1].backward_work().flops == 2 * 10 * (84 + 48)


def test_places_that_floats_cannot_tell_apart_are_refused(make_net):
    with pytest.raises(InputError, match='Use precision="fp64"'):
        make_net(net("ArgMin", "axis: 1", (1, 2**24 + 2)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (net("TopK", "k: 7", MAPS, tops="y z"), "at most the 6 candidates"),
        (net("GatherElements", "", MAPS, (2, 5, 5, 6)), "does not fit"),
        (net("GatherND", "", MAPS, (3, 5)), "at least 5 axes"),
        (net("ScatterND", "", MAPS, (7, 2), (7, 5)), "must be 7×5×6"),
        (net("Einsum", 'equation: "a b?"', MAPS), "cannot be read"),
        (net("Einsum", 'equation: "ab"', MAPS), "does not have the axes ab"),
        (net("Einsum", 'equation: "abcd->e"', MAPS), "wrong letters"),
        (net("Attention", "heads: 2", STEPS, STEPS, STEPS), "cannot be parted into 2 heads"),
        (net("GRU", "num_output: 4 input: CELL", STEPS, (1, 2, 4)), "cannot take CELL"),
        (net("DynamicConvolution", "num_output: 3 kernel_size: 1", MAPS, MAPS), "takes 3 bottoms"),
    ],
    ids=lambda value: "" if "layer" in value else value,
)
def test_bad_settings_are_named_with_their_line(text, message):
    with pytest.raises(InputError, match=rf"net.prototxt:2:\d+: layer y: .*{message}"):
        plan_of(text)
