"""The CPU's kernels that broadcast, reduce and normalise, against the plain versions."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layertime.backends.cpu import grid
from layertime.spec.schema import members
from tests.backends.cpu import test_kernels
from tests.backends.geometries import between
from tests.backends.strict import CUTS, LAYOUTS, assert_agrees
from tests.helpers import FORCE, assert_close, inputs, layer
from tests.layers.cases import BINARY, one, own

SHAPES = st.lists(between(1, 7), min_size=1, max_size=5)
SETS = st.lists(between(3, 6), min_size=2, max_size=5)  # two values would normalise to just ±1
BACKWARD = st.sampled_from(["full", "full", "full", "none"])


def axis_of(shape):
    return between(0, len(shape) - 1)


@st.composite
def narrowed(draw, shape):
    """A shape that broadcasts to this one."""
    sizes = [draw(st.sampled_from([n, 1])) for n in shape]
    return sizes[draw(st.just(0) | axis_of(shape)) :]


@pytest.mark.parametrize("kind", BINARY)
@given(SHAPES, st.data(), CUTS, LAYOUTS)
@settings(max_examples=15)
def test_two_operands(kind, shape, data, cuts, layouts):
    a, b = data.draw(st.just(shape) | narrowed(shape)), data.draw(narrowed(shape))
    a, b = data.draw(st.permutations([a, b]))
    assert_agrees(FORCE + one(kind, a=a, b=b), cuts, layouts)


@st.composite
def scalings(draw):
    shape = draw(SHAPES)
    axis = draw(axis_of(shape))
    axes = draw(between(1, len(shape) - axis))
    kind, bias = draw(st.sampled_from([("Scale", ""), ("Scale", "bias_term: true"), ("Bias", "")]))
    block = f"{kind.lower()}_param {{ axis: {axis} num_axes: {axes} {bias} }}"
    blobs = {"x": shape} | draw(st.sampled_from([{}, {"s": shape[axis : axis + axes]}]))
    in_place = layer("Power", "x", "p") + layer(kind, " ".join(["p", *blobs][::2]), "p", block, "y")
    maps = [*shape, 3]
    choices = [
        one(kind, block, **blobs),
        inputs(**blobs) + in_place,
        one("Axpy", a=maps[:2], x=maps, b=maps),
        own("Tile", f"axis: {axis} tiles: {axes + 1}", x=shape),
        own("Expand", f"shape {{ dim: {shape} }}", x=draw(narrowed(shape))),
    ]
    return draw(st.sampled_from(choices))


@given(scalings(), CUTS, LAYOUTS)
@settings(max_examples=100)
def test_scaling_and_repeating(text, cuts, layouts):
    assert_agrees(FORCE + text, cuts, layouts)


@st.composite
def reductions(draw):
    shape = draw(SHAPES)
    axes = sorted(draw(st.sets(axis_of(shape), min_size=1)))
    if draw(st.booleans()):
        how = draw(st.sampled_from(["SUM", "ASUM", "SUMSQ", "MEAN"]))
        return own("Reduction", f"operation: {how} axis: {axes[0]} coeff: -2", x=shape)
    how = draw(st.sampled_from(members("ReduceOp")))
    return own("Reduce", f"operation: {how} axis: {axes} keep_dims: {draw(st.booleans())}", x=shape)


@given(reductions(), CUTS, LAYOUTS)
@settings(max_examples=100)
def test_reductions(text, cuts, layouts):
    assert_agrees(FORCE + text, cuts, layouts)


@pytest.mark.filterwarnings("ignore:.*are broadcast")
def test_equal_maxima_share_the_gradient(make_net):
    net = make_net(FORCE + own("Reduce", "operation: MAX axis: 1", x=(2, 3)))
    net.forward(x=np.array([[4, 1, 4], [0, 2, 1]]))
    net.backward(y=6)
    assert_close(net.blobs["x"].diff, [[3, 0, 3], [0, 6, 0]])


@st.composite
def softmaxes(draw):
    shape = draw(SHAPES)
    axis = draw(axis_of(shape))
    shape[axis] = draw(between(2, 5) | st.just(30))
    kind = draw(st.sampled_from(["Softmax", "LogSoftmax", "SoftmaxWithLoss"]))
    if kind != "SoftmaxWithLoss":
        return own(kind, f"axis: {axis}", x=shape)
    loss = draw(st.sampled_from(["", "ignore_label: 1", "ignore_label: 0 normalization: FULL"]))
    fields = f"softmax_param {{ axis: {axis} }} loss_param {{ {loss} }} loss_weight: 0.7"
    return one(kind, fields, x=shape, label=[math.prod(shape) // shape[axis]])


@given(softmaxes(), CUTS, LAYOUTS)
@settings(max_examples=80)
def test_softmax(text, cuts, layouts):
    assert_agrees(FORCE + text, cuts, layouts)


@pytest.mark.parametrize("scores", [[200, 201, 150], [-200, -199, -250], [0, 1, -math.inf]])
def test_softmax_of_scores_whose_exponentials_are_out_of_range(make_net, scores):
    net = make_net(one("Softmax", x=(2, 3)))
    y = net.forward(x=np.array([scores, scores[::-1]]))["y"]
    assert_close(y * (1 + math.e), [[1, math.e, 0], [0, math.e, 1]])


@pytest.mark.filterwarnings("ignore:.*are broadcast")
def test_a_label_that_is_no_class_adds_no_loss(make_net):
    net = make_net(FORCE + one("SoftmaxWithLoss", x=(3, 2), label=(3,)))
    loss = net.forward(x=np.zeros((3, 2)), label=np.array([-1, 1, 255]))["y"]
    net.backward()
    assert_close(loss, math.log(2) / 3)
    assert_close(net.blobs["x"].diff, np.array([[0, 0], [0.5, -0.5], [0, 0]]) / 3)


@st.composite
def normalizations(draw):
    shape, flag, other = draw(SETS), draw(st.booleans()), draw(st.booleans())
    axis = draw(axis_of(shape))
    axes = draw(between(1, len(shape) - axis))
    terms, maps = f"scale_term: {flag} bias_term: {other}", [*shape[:4], 3]
    grouped = [shape[0], 2 * shape[1], *shape[2:]]
    choices = [
        own("LayerNorm", f"axis: {axis} num_axes: {axes} {terms}", x=shape),
        own("GroupNorm", f"group: 2 {terms}", x=grouped),
        own("InstanceNorm", terms, x=maps),
        own("MVN", f"across_channels: {flag}", x=maps),
        own("Normalize", f"across_spatial: {flag} channel_shared: {other}", x=shape),
        one("Normalize", f'normalize_param {{ normalize_type: "L{1 + flag}" }}', x=shape),
    ]
    text = draw(st.sampled_from(choices))
    if 'Norm"' in text and draw(st.booleans()):  # in place
        source, norm = text.splitlines(keepends=True)
        return source + layer("Power", "x", "y", name="p") + norm.replace("['x']", "['y']")
    return text


@given(normalizations(), CUTS, LAYOUTS, BACKWARD)
@settings(max_examples=140)
def test_normalization(text, cuts, layouts, backward):
    assert_agrees(FORCE + text, cuts, layouts, backward=backward)


@given(st.lists(between(1, 9), min_size=4, max_size=4), between(1, 3), st.booleans(), CUTS)
@settings(max_examples=25)
def test_lrn_within_a_channel(shape, reach, usual, cuts):
    fields = f"local_size: {2 * reach + 1} alpha: 2 beta: {0.75 if usual else 0.4}"
    assert_agrees(FORCE + own("LRN", f"norm_region: WITHIN_CHANNEL {fields}", x=shape), cuts)


@st.composite
def products(draw):
    stack = draw(st.lists(between(1, 4), max_size=3))
    rows, depth, columns = (draw(between(1, 12)) for _ in range(3))
    second = draw(st.sampled_from([[*stack, depth, columns]] * 3 + [[depth, columns], [depth]]))
    return one("MatMul", a=[*stack, rows, depth], b=second)


@given(products(), CUTS, LAYOUTS)
@settings(max_examples=50)
def test_matrix_products(text, cuts, layouts):
    assert_agrees(FORCE + text, cuts, layouts)


@pytest.mark.parametrize(("backward", "ran"), [("none", "tuned"), ("full", "plain")])
def test_stacks_that_broadcast(backward, ran):
    text = FORCE + one("MatMul", a=(5, 1, 6, 4), b=(3, 4, 7))
    assert_agrees(text, (2, 32768), ran=ran, backward=backward)


@pytest.mark.parametrize(
    "text",
    [
        own("InstanceNorm", "", x=(1, 4, 300, 300)),
        own("LayerNorm", "axis: 1", x=(2, 200_000)),
        own("Reduction", "operation: SUMSQ", x=(500_000,)),
        one("SoftmaxWithLoss", x=(1, 5, 300, 300), label=(1, 1, 300, 300)),
    ],
    ids=["InstanceNorm", "LayerNorm", "Reduction", "SoftmaxWithLoss"],
)
def test_long_sums_in_single_precision(text):
    test_kernels.assert_agrees(FORCE + text, (2, 1), "tuned")


@given(between(1, 3), between(20, 99), between(2, 9), st.booleans(), st.booleans())
@settings(max_examples=40)
def test_widened_rows(images, rows, length, shared, swapped):
    random = np.random.default_rng(0)
    operands = [random.random((images, rows, length)), random.random((images, 1, length))]
    operands[1] = operands[1][:1] if shared else operands[1]
    a, b = reversed(operands) if swapped else operands
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grid, "LEAST_SHARED", 0)
        got = grid.combine(np.subtract, a, b, np.full(operands[0].shape, np.nan))
    assert_close(got, a - b)
