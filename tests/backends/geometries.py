"""Random layers, for property tests on either device."""

from hypothesis import strategies as st

from tests.helpers import FORCE, conv, inputs
from tests.layers.cases import one


def between(low, high):
    return st.integers(low, high)


def pair(name, values):
    return f"{name}_h: {values[0]} {name}_w: {values[1]}"


@st.composite
def convolutions(
    draw, most_stride=3, most_hole=2, most_kernel=5, most_pad=4, depthwise=False, kind="Convolution"
):
    kernel, stride, pad = (
        [draw(between(*span)) for _ in "hw"]
        for span in ((1, most_kernel), (1, most_stride), (0, most_pad))
    )
    hole, groups = draw(between(1, most_hole)), draw(between(2, 9) if depthwise else between(1, 3))
    channels, filters = (
        (1, 1) if depthwise else (draw(between(2, 6)), draw(between(1, 7) | st.just(40)))
    )
    end = [draw(between(0, most_pad + most_pad // 2)) for _ in "hw"] if draw(st.booleans()) else pad
    size = [
        max((k - 1) * hole + 1 - 2 * min(before, after), 1) + draw(between(0, 12) | between(30, 50))
        for k, before, after in zip(kernel, pad, end, strict=True)
    ]
    extra = [0, 0]
    if kind == "Deconvolution":
        size = [min(n, 9) for n in size]
        pad, end = (
            [min(p, (k - 1) // 2) for p, k in zip(pads, kernel, strict=True)] for pads in (pad, end)
        )
        extra = [draw(between(0, max(step, hole) - 1)) for step in stride]
    settings = (
        f"num_output: {groups * filters} group: {groups} dilation: {hole} bias_term: "
        f"{draw(st.booleans())} "
    )
    settings += f"{pair('kernel', kernel)} {pair('stride', stride)} {pair('pad', pad)}"
    settings += f" pad_end: {end} output_padding: {extra}"
    force = FORCE * draw(st.sampled_from([1, 1, 1, 0]))
    return (
        force
        + inputs(x=(draw(between(1, 5)), groups * channels, *size))
        + conv("x", "y", settings, kind=kind)
    )


MAPS = st.tuples(between(1, 5), between(1, 20), between(4, 24), between(4, 24))


@st.composite
def poolings(draw):
    kernel = [draw(between(1, 4)) for _ in "hw"]
    stride, pad = [draw(between(1, k)) for k in kernel], [draw(between(0, k - 1)) for k in kernel]
    settings = f"pool: {draw(st.sampled_from(['MAX', 'AVE']))} ceil_mode: {draw(st.booleans())} "
    settings += f"{pair('kernel', kernel)} {pair('stride', stride)} {pair('pad', pad)}"
    settings += f" exclude_pad: {draw(st.booleans())}"
    if draw(st.booleans()):
        settings += f" pad_end: {[draw(between(0, k - 1)) for k in kernel]}"
    return FORCE + one("Pooling", f"pooling_param {{ {settings} }}", x=draw(MAPS))


@st.composite
def other_layers(draw):
    shape, axis, flag = draw(MAPS), draw(between(0, 3)), draw(st.booleans())
    three = dict.fromkeys("abc", shape)
    choices = [
        one(
            "LRN",
            f"lrn_param {{ local_size: {2 * draw(between(0, 4)) + 1} beta: {0.75 if flag else 0.4} "
            f"}}",
            x=shape,
        ),
        one("ReLU", f"relu_param {{ negative_slope: {0.2 * flag} }}", x=shape),
        one("Dropout", x=shape),
        one(
            "BatchNorm",
            f"batch_norm_param {{ scale_bias: {flag} use_global_stats: {axis == 0} }}",
            x=shape,
        ),
        one("Scale", f"scale_param {{ bias_term: {flag} }}", x=shape),
        one(
            "InnerProduct",
            f"inner_product_param {{ num_output: 11 axis: {axis} transpose: {flag} }}",
            x=shape,
        ),
        one("Eltwise", f"eltwise_param {{ operation: {axis % 3} }}", **three),
        one("Concat", f"concat_param {{ axis: {axis} }}", **three),
        one("Slice", f"slice_param {{ axis: {2 + flag} slice_point: 3 }}", "y z", x=shape),
        one("Split", tops="y z", x=shape),
    ]
    return FORCE + draw(st.sampled_from(choices))
