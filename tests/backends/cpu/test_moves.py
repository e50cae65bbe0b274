"""The CPU's kernels that move and resize values, against the plain versions."""

import math

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from layertime.spec.schema import members
from tests.backends.geometries import between, pair
from tests.backends.strict import CUTS, LAYOUTS, assert_agrees
from tests.helpers import FORCE
from tests.layers.cases import one, own

SHAPES = st.lists(between(1, 7), min_size=1, max_size=5)
MAPS = st.tuples(between(1, 3), between(1, 9), between(2, 9), between(2, 9))


def axis_of(shape):
    return between(0, len(shape) - 1)


@st.composite
def permutations(draw):
    shape = draw(SHAPES)
    return own("Permute", f"order: {draw(st.permutations(range(len(shape))))}", x=shape)


@st.composite
def reshapes(draw):
    shape = draw(SHAPES)
    sizes = draw(st.permutations(shape))
    joined = draw(axis_of(shape))
    sizes = draw(st.sampled_from([sizes, [*sizes[:joined], math.prod(sizes[joined:])]]))
    return own("Reshape", f"shape {{ dim: {sizes} }}", x=shape)


@st.composite
def shuffles(draw):
    (n, c, h, w), side = draw(MAPS), draw(between(2, 3))
    deep, wide = (n, c * side**2, h, w), (n, c, h * side, w * side)
    blocks = f"block_size: {side} mode: {draw(st.sampled_from(['DCR', 'CRD']))}"
    choices = [
        own("ShuffleChannel", f"group: {side}", x=deep),
        own("DepthToSpace", blocks, x=deep),
        own("SpaceToDepth", blocks, x=wide),
        own("Reorg", f"stride: {side}", x=(n, c * side**2, h * side, w * side)),
        own("Reorg", f"stride: {side} reverse: true", x=deep),
        own("Reverse", f"axis: [{side}, 1]", x=deep),
    ]
    return draw(st.sampled_from(choices))


@given(permutations() | reshapes() | shuffles(), CUTS, LAYOUTS)
@settings(max_examples=120)
@example(own("Reshape", "shape { dim: [2, 5, 3, 4] }", x=(2, 3, 4, 5)), (2, 4096), (True, True))
@example(own("Reverse", "axis: [3, 1]", x=(2, 3, 4, 5)), (2, 4096), (True, True))
def test_transposes(text, cuts, layouts):
    assert_agrees(FORCE + text, cuts, layouts)


@st.composite
def selections(draw):
    shape = draw(SHAPES)
    axis = draw(axis_of(shape))
    start, step = draw(between(0, shape[axis] - 1)), draw(st.sampled_from([1, 2, -1, -3]))
    count = draw(between(1, len(range(shape[axis])[start::step])))
    like = [draw(between(1, n)) for n in shape]
    offsets = [draw(between(0, n - kept)) for n, kept in zip(shape, like, strict=True)]
    places = draw(st.lists(between(0, shape[axis] - 1), min_size=2, max_size=40))
    other = [*shape[:axis], count, *shape[axis + 1 :]]
    joined = [*shape[:axis], shape[axis] + count, *shape[axis + 1 :]]
    choices = [
        own("StridedSlice", f"axis: {axis} start: {start} count: {count} step: {step}", x=shape),
        own("Crop", f"axis: 0 offset: {offsets}", x=shape, like=like),
        own("Gather", f"axis: {axis} index: {start} shape {{ }}", x=shape),
        own("Gather", f"axis: {axis} index: {places}", x=shape),
        own("Concat", f"axis: {axis}", a=shape, b=other, c=shape),
        one("Slice", f"slice_param {{ axis: {axis} slice_point: {count} }}", "y z", x=joined),
        one("Silence", tops="", a=shape, b=other),
    ]
    return draw(st.sampled_from(choices))


@given(selections(), CUTS, LAYOUTS)
@settings(max_examples=120)
@example(own("Gather", "axis: 1 index: [2, 0, 1, 1, 0, 2]", x=(2, 3, 4)), (2, 4096), (False, False))
def test_selections(text, cuts, layouts):
    assert_agrees(FORCE + text, cuts, layouts)


@given(MAPS, st.data(), st.sampled_from(members("PadMode")), CUTS, LAYOUTS)
@settings(max_examples=60)
def test_padding(shape, data, mode, cuts, layouts):
    begin, end = ([0, *(data.draw(between(-1, 2)) for _ in "chw")] for _ in "be")
    assume(all(n + min(a, 0) + min(b, 0) > 0 for n, a, b in zip(shape, begin, end, strict=True)))
    text = own("Pad", f"mode: {mode} begin: {begin} end: {end} value: 1.5", x=shape)
    assert_agrees(FORCE + text, cuts, layouts)


def test_padding_that_repeats_the_map_many_times_is_left_to_the_plain_version():
    text = own("Pad", "mode: WRAP begin: [40, 40] end: [0, 0]", x=(2, 2))
    assert_agrees(FORCE + text, (1, 1), ran="plain")


@st.composite
def resizings(draw):
    shape, size = draw(MAPS), [draw(between(1, 8) | between(30, 45)) for _ in "hw"]
    axes = sorted(draw(st.sets(between(0, 3), min_size=1, max_size=3)))
    sizes = [shape[axis] + draw(st.sampled_from([1, 7, 33])) for axis in axes[:2]] + [2]
    mode = draw(st.sampled_from(["NEAREST", "LINEAR"]))
    choices = [
        own("Resize", f"axis: {axes} size: {sizes[: len(axes)]} mode: {mode}", x=shape),
        own("Resize", f"axis: 2 scale: 0.1 mode: {mode}", x=(*shape[:2], 50, 3)),
        own("Interp", f"height: {size[0]} width: {size[1]}", x=shape),
        own("Interp", f"height: {size[0]} width: {size[1]} pad_beg: -1", x=shape),
        own("Upsample", pair("scale", [draw(between(1, 3)) for _ in "hw"]), x=shape),
    ]
    return draw(st.sampled_from(choices))


@given(resizings(), CUTS, LAYOUTS)
@settings(max_examples=80)
def test_resizing(text, cuts, layouts):
    assert_agrees(FORCE + text, cuts, layouts)


@given(MAPS, st.sampled_from([1, 5]), CUTS)
@settings(max_examples=25)
def test_unpooling(shape, widening, cuts):
    """The masks are random, so many values go to the same place."""
    shape = (shape[0], shape[1] * widening, *shape[2:])
    assert_agrees(FORCE + own("Upsample", "scale: 2", x=shape, mask=shape), cuts)


@pytest.mark.parametrize("backward", ["full", "none"])
@given(MAPS, st.data(), CUTS)
@settings(max_examples=20)
def test_pooling_with_a_mask(backward, shape, data, cuts):
    kernel = [data.draw(between(1, min(n, 3))) for n in shape[2:]]
    stride = [data.draw(between(1, k)) for k in kernel]
    pad = [data.draw(between(0, k - 1)) for k in kernel]
    window = f"{pair('kernel', kernel)} {pair('stride', stride)} {pair('pad', pad)}"
    text = one("Pooling", f"pooling_param {{ {window} }}", "y mask", x=shape)
    assert_agrees(FORCE + text, cuts, backward=backward)
