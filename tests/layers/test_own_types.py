"""What layertime's own layer types and window settings compute, against loops and lists by hand."""

import math
import operator

import numpy as np
import pytest

from layertime.binding.filling import fill_net
from layertime.graph.layout import place_among_images
from layertime.layers.base import Strict
from layertime.layers.gates import erf
from layertime.measure.sampler import Sampler
from layertime.verify.reference import plain_reference
from tests.helpers import FORCE, assert_close, inputs, layer, plan_of
from tests.layers.cases import DIFFERENTIABLE, MAPS, one, own, widened


def run(text, *given, channels_last=False):
    """The last layer's arrays, after a forward and a backward in float64."""
    plan = plan_of(FORCE + text)
    if channels_last:
        place_among_images(plan.steps[-1])
        for edge in (*plan.steps[-1].bottoms, *plan.steps[-1].tops):
            edge.data.layout = edge.diff.layout = edge.layout
    net = plain_reference(plan)
    fill_net(net)
    Sampler(net)  # draws the outputs' gradients
    t = net.tensors[-1]
    for bottom, values in zip(t.bottoms, given, strict=False):
        bottom[...] = values
    if given:
        t.dy[...] = 1
    net.forward()
    net.backward()
    return t


def assert_same(got, want):
    assert_close(got, want, 1e-12)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 5e-7), (np.float64, 2e-14)])
def test_erf_has_a_small_relative_error_everywhere(dtype, tolerance):
    x = np.concatenate([np.linspace(-9, 9, 20000), np.geomspace(1e-30, 1e30, 200)]).astype(dtype)
    got = erf(np, x)
    assert got.dtype == dtype
    assert np.abs(got / [math.erf(value) for value in x] - 1).max() < tolerance
    ends = erf(np, np.array([-np.inf, 0, np.inf, np.nan], dtype))
    np.testing.assert_array_equal(ends, [-1, 0, 1, np.nan])


@pytest.mark.parametrize(
    ("kind", "settings", "function"),
    [
        ("HardSigmoid", "", lambda x: max(0, min(1, x / 5 + 0.5))),
        (
            "HardSigmoid",
            "hard_sigmoid_param { alpha: -2 beta: 1 }",
            lambda x: max(0, min(1, 1 - 2 * x)),
        ),
        ("HardSwish", "", lambda x: x * max(0, min(6, x + 3)) / 6),
        ("Erf", "", math.erf),
        ("GELU", "", lambda x: x * math.erfc(-x / 2**0.5) / 2),
        (
            "GELU",
            "gelu_param { approximate: true }",
            lambda x: x / 2 * (1 + math.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))),
        ),
    ],
)
def test_activations(kind, settings, function):
    t = run(widened(kind, settings))
    assert_same(t.y.ravel(), [function(x) for x in t.x.ravel()])


FUNCTIONS = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Pow": math.pow,
    "Max": max,
    "Min": min,
}


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_both_bottoms_broadcast(kind):
    t = run(one(kind, a=(3, 1), b=(2, 1, 4)))
    a, b = t.bottoms
    want = [FUNCTIONS[kind](a[j, 0], b[i, 0, k]) for i, j, k in np.ndindex(2, 3, 4)]
    assert_same(t.y, np.reshape(want, (2, 3, 4)))


@pytest.mark.parametrize("kind", ["Mul", "Div", "MatMul"])
@pytest.mark.parametrize("wanted", [0, 1])
def test_one_gradient_alone_is_the_same(kind, wanted):
    both = run(one(kind, a=(2, 3, 3), b=(3, 3)))
    flags = f"propagate_down: {[wanted == 0, wanted == 1]}"
    text = inputs(a=(2, 3, 3), b=(3, 3)) + layer("Bias", "a", "c") + layer(kind, "c b", "y", flags)
    net = plain_reference(plan_of(text))
    t = net.tensors[-1]
    for target, values in zip((*t.bottoms, t.dy), (*both.bottoms, both.dy), strict=True):
        target[...] = values
    net.kernels[-1].backward(t)
    assert t.bottom_diffs[1 - wanted] is None
    assert_same(t.bottom_diffs[wanted], both.bottom_diffs[wanted])


@pytest.mark.parametrize(
    ("text", "given", "gradients"),
    [
        (one("Max", a=(2,), b=(2,)), [[1, 1], [1, 2]], [[1, 0], [0, 1]]),
        (one("Min", a=(2,), b=(2,)), [[1, 2], [1, 1]], [[1, 0], [0, 1]]),
        (one("Pow", a=(3,), b=(3,)), [[0, 0, -3], [0, 2, 2]], [[0, 0, -6], [0, 0, 0]]),
        (own("Reduce", "operation: MAX", x=(3,)), [[2, 1, 2]], [[0.5, 0, 0.5]]),
        (own("Reduce", "operation: L2", x=(2,)), [[0, 0]], [[0, 0]]),
    ],
    ids=["Max", "Min", "Pow", "Reduce MAX", "Reduce L2"],
)
def test_gradients_where_there_is_no_slope(text, given, gradients):
    assert [diff.tolist() for diff in run(text, *given).bottom_diffs] == gradients


@pytest.mark.parametrize(
    ("a", "b", "sum_"),
    [
        ((2, 1, 3, 4), (5, 4, 6), "mxik,nkj->mnij"),
        ((2, 3, 4), (1, 1, 4, 5), "nik,xykj->xnij"),
        ((3, 4), (2, 4, 5), "ik,nkj->nij"),
        ((4,), (2, 4, 5), "k,nkj->nj"),
        ((2, 3, 4), (4,), "nik,k->ni"),
        ((4,), (4,), "k,k->"),
    ],
)
def test_matmul(a, b, sum_):
    t = run(one("MatMul", a=a, b=b))
    assert_same(t.y, np.einsum(sum_, *t.bottoms))


@pytest.mark.parametrize(
    ("operation", "function"),
    [
        ("SUM", sum),
        ("MEAN", lambda values: sum(values) / 24),
        ("MAX", max),
        ("MIN", min),
        ("L2", lambda values: math.hypot(*values)),
    ],
)
def test_reduce(operation, function):
    t = run(own("Reduce", f"operation: {operation} axis: [-1, 1]"))
    assert_same(t.y, [[function(t.x[n, :, h].ravel()) for h in range(5)] for n in range(2)])
    assert run(own("Reduce", "axis: [-1, 1] keep_dims: true")).y.shape == (2, 1, 5, 1)


def test_log_softmax_does_not_overflow():
    t = run(one("LogSoftmax", x=(1, 3)), [1000, 1000 + math.log(3), 0])
    assert_same(t.y, [[math.log(1 / 4), math.log(3 / 4), -1000 - math.log(4)]])


@pytest.mark.parametrize(
    ("kind", "settings", "peers", "place"),
    [
        ("LayerNorm", "", lambda n, c, h, w: (n, c, h), lambda c, h, w: w),
        ("LayerNorm", "axis: 2", lambda n, c, h, w: (n, c), lambda c, h, w: (h, w)),
        ("LayerNorm", "axis: 1 num_axes: 1", lambda n, c, h, w: (n, ..., h, w), lambda c, h, w: c),
        ("GroupNorm", "group: 2", lambda n, c, h, w: (n, [c & 2, c | 1]), lambda c, h, w: c),
        ("InstanceNorm", "", lambda n, c, h, w: (n, c), lambda c, h, w: c),
    ],
)
def test_norms(kind, settings, peers, place):
    t, want = run(own(kind, f"{settings} eps: 0.25")), np.zeros(MAPS)
    for at in np.ndindex(MAPS):
        values, (scale, bias) = t.x[peers(*at)], (param[place(*at[1:])] for param in t.params)
        want[at] = (t.x[at] - values.mean()) / math.sqrt(values.var() + 0.25) * scale + bias
    assert_same(t.y, want)


def test_a_norm_with_only_a_bias():
    t = run(own("LayerNorm", "scale_term: false eps: 0", x=(1, 2)), [3, 7])
    assert_same(t.y, [t.params[0] + [-1, 1]])


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pad_crops_and_then_pads_as_numpy_does(mode):
    t = run(own("Pad", f"mode: {mode.upper()} begin: [-1, -1, 2, 13] end: [2, 0, -2, 3] value: 7"))
    value = {"constant_values": 7} if mode == "constant" else {}
    assert_same(t.y, np.pad(t.x[1:, 1:, :3], [(0, 2), (0, 0), (2, 0), (13, 3)], mode, **value))


ROWS = np.arange(10).reshape(2, 5)


@pytest.mark.parametrize(
    ("kind", "settings", "want"),
    [
        ("StridedSlice", "axis: 1 start: 1 count: 2", [[1, 2], [6, 7]]),
        ("StridedSlice", "axis: [-1, 0] start: [4, 1] count: [3, 1] step: [-2, 9]", [[9, 7, 5]]),
        ("Gather", "index: [1, 0]", [[5, 6, 7, 8, 9], [0, 1, 2, 3, 4]]),
        ("Gather", "axis: 1 index: -2 shape { }", [3, 8]),
        ("Gather", "axis: 1 index: [4, 4] shape { dim: [2, 1] }", [[[4], [4]], [[9], [9]]]),
        ("Expand", "shape { dim: [2, 1, 1] }", [ROWS, ROWS]),
    ],
)
def test_selecting(kind, settings, want):
    assert_same(run(own(kind, settings, x=(2, 5)), ROWS).y, want)


def test_expand_borrows_sizes_and_gives_the_lender_no_gradient():
    t = run(own("Expand", "shape { dim: [0, 1, 0] }", x=(1, 7, 1), like=MAPS))
    assert t.y.shape == (2, 7, 5) and t.bottom_diffs[1] is None


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        ("scale: 2", [0, 0, 10, 10, 20, 20, 30, 30]),
        ("size: 2", [0, 20]),  # at 0.5 and 2.5
        ("size: 2 rounding: ROUND_PREFER_CEIL", [10, 30]),
        ("size: 6 coordinates: ASYMMETRIC rounding: FLOOR", [0, 0, 10, 20, 20, 30]),
        ("size: 6 coordinates: ASYMMETRIC rounding: CEIL", [0, 10, 20, 20, 30, 30]),
        ("size: 2 coordinates: TF_HALF_PIXEL_FOR_NN rounding: FLOOR", [10, 30]),
        # On a ramp, a linear Resize gives each output's coordinate, times 10.
        ("mode: LINEAR scale: 2", [0, 2.5, 7.5, 12.5, 17.5, 22.5, 27.5, 30]),
        ("mode: LINEAR scale: 0.625", [3, 19]),  # the scale counts, not 2 / 4
        ("mode: LINEAR scale: 0.625 coordinates: HALF_PIXEL_SYMMETRIC", [7, 23]),
        ("mode: LINEAR size: 1", [15]),
        ("mode: LINEAR size: 1 coordinates: PYTORCH_HALF_PIXEL", [0]),
        ("mode: LINEAR size: 2 coordinates: PYTORCH_HALF_PIXEL", [5, 25]),
        ("mode: LINEAR size: 6 coordinates: ALIGN_CORNERS", [0, 6, 12, 18, 24, 30]),
        ("mode: LINEAR size: 5 coordinates: ASYMMETRIC", [0, 8, 16, 24, 30]),
    ],
)
def test_resize_along_one_axis(settings, want):
    ramp = np.array([0, 10, 20, 30])
    t = run(own("Resize", f"axis: -1 {settings}", x=(1, 4)), ramp + 1)
    assert_close(t.y, np.array([want]) + 1, 1e-6)


def test_resize_along_two_axes():
    settings = "axis: [1, 0] size: [3, 2] mode: LINEAR coordinates: ALIGN_CORNERS"
    t = run(own("Resize", settings, x=(3, 2)), [[0, 2], [50, 50], [4, 8]])
    assert_same(t.y, [[0, 1, 2], [4, 6, 8]])


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_blocks_of_pixels(mode):
    t = run(own("DepthToSpace", f"block_size: 2 mode: {mode}", x=(2, 12, 2, 3)))
    assert t.y.shape == (2, 3, 4, 6)
    for n, c, h, w in np.ndindex(t.y.shape):
        place = h % 2 * 2 + w % 2
        channel = place * 3 + c if mode == "DCR" else c * 4 + place
        assert t.y[n, c, h, w] == t.x[n, channel, h // 2, w // 2]
    assert_same(run(own("SpaceToDepth", f"block_size: 2 mode: {mode}", x=t.y.shape), t.y).y, t.x)


def test_a_convolution_with_uneven_pads():
    t = run(
        own("Convolution", "num_output: 3 kernel_size: 3 stride: 2 pad: [0, 2] pad_end: [2, 0]")
    )
    x, want = np.pad(t.x, [(0, 0), (0, 0), (0, 2), (2, 0)]), np.zeros((2, 3, 3, 3))
    for n, f, i, j in np.ndindex(want.shape):
        want[n, f, i, j] = (x[n, :, 2 * i : 2 * i + 3, 2 * j : 2 * j + 3] * t.w[f]).sum() + t.b[f]
    assert_same(t.y, want)


@pytest.mark.parametrize(
    ("stride", "gap", "settings", "kept"),
    [
        (2, 1, "pad: 1 output_padding: 1", slice(1, 9)),
        (2, 1, "pad_end: 2", slice(0, 7)),
        (3, 1, "pad: 2 pad_end: 0 output_padding: 2", slice(2, 14)),
        (1, 3, "output_padding: 2", slice(0, 12)),
    ],
)
def test_a_deconvolution_crops_and_extends_its_output(stride, gap, settings, kept):
    window = f"kernel_size: 3 stride: {stride} dilation: {gap}"
    t = run(own("Deconvolution", f"num_output: 1 {window} {settings}", x=(1, 1, 4)))
    want = np.full(20, t.b[0])
    for pixel, tap in np.ndindex(4, 3):
        want[pixel * stride + tap * gap] += t.x[0, 0, pixel] * t.w[0, 0, tap]
    assert_same(t.y[0, 0], want[kept])


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        ("kernel_size: 2 dilation: 2", [3, 6, 12]),
        ("kernel_size: 2 stride: 2 pad_end: 1 round_mode: FLOOR", [6, 0, 12]),
        ("kernel_size: 1 stride: 3 pad_end: 0", [3, 0]),  # without pad_end, a third starts at 6
        ("pool: AVE kernel_size: 3 stride: 2 pad_end: 2", [2, 3, 4]),
        ("pool: AVE kernel_size: 3 stride: 2 pad_end: 1", [2, 3, 6]),  # the last one overhangs
        ("pool: AVE kernel_size: 3 stride: 2 pad: 1 exclude_pad: true", [4.5, 1, 6]),
        ("pool: AVE kernel_size: 2 dilation: 3 pad: 1 exclude_pad: true", [-3, 1.5, 9, -3]),
        ("pool: AVE kernel_size: 2 dilation: 3 pad: 1", [-1.5, 1.5, 9, -1.5]),
    ],
)
def test_pooling_windows(settings, want):
    assert_same(run(own("Pooling", settings, x=(1, 1, 5)), [3, 6, -3, 0, 12]).y, [[want]])


def test_a_dilated_poolings_mask_names_pixels():
    text = one("Pooling", "pooling_param { kernel_size: 2 dilation: 2 }", "y mask", x=(1, 1, 5))
    assert run(text, [3, 6, -3, 0, 12]).tops[1].tolist() == [[[0, 1, 4]]]


def is_own_type_on_maps(text):
    *before, step = plan_of(text).steps
    return isinstance(step.layer, Strict) and len(before) == 1 and len(step.layer.bottoms[0]) == 4


@pytest.mark.parametrize("case", [c for c, t in DIFFERENTIABLE.items() if is_own_type_on_maps(t)])
def test_the_layout_changes_no_value(case):
    plain, last = run(DIFFERENTIABLE[case]), run(DIFFERENTIABLE[case], channels_last=True)
    assert plain.x.flags.c_contiguous and last.x.transpose(0, 2, 3, 1).flags.c_contiguous
    for got, want in zip((last.y, *last.gradients), (plain.y, *plain.gradients), strict=True):
        assert_same(got, want)
