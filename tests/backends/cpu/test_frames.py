"""The CPU's kernels for 1-D and 3-D maps, against the plain versions."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from layertime.backends.cpu.convolution import frames
from layertime.graph.plan import Layout
from layertime.measure.sampler import Sampler
from layertime.measure.setup import set_up
from layertime.options.records import DeviceOptions
from tests.backends.geometries import between
from tests.backends.strict import CUTS, assert_agrees
from tests.helpers import FORCE, assert_close, conv, inputs, layer, plan_of
from tests.layers.cases import one, own

AXES = st.sampled_from([3, 3, 1])
FORCING = st.sampled_from([FORCE, FORCE, ""])


@st.composite
def convolutions(draw, depthwise=False):
    axes, groups = draw(AXES), draw(between(1, 2)) + depthwise
    channels, filters = (1, 1) if depthwise else (draw(between(2, 3)), draw(between(2, 4)))
    kernel, stride, hole = ([draw(between(1, n)) for _ in range(axes)] for n in (3, 3, 2))
    kind = "Convolution" if depthwise or draw(st.booleans()) else "Deconvolution"
    fields = f"kernel_size: {kernel} stride: {stride} dilation: {hole} group: {groups} "
    fields += f"num_output: {groups * filters} bias_term: {draw(st.booleans())} "
    if kind == "Convolution":
        pad, end = ([draw(between(0, 3)) for _ in kernel] for _ in "be")
        size = [(k - 1) * d + draw(between(1, 5)) for k, d in zip(kernel, hole, strict=True)]
    else:
        pad, end = ([draw(between(0, (k - 1) // 2)) for k in kernel] for _ in "be")
        size = [draw(between(1, 4)) for _ in kernel]
        extra = [draw(between(0, max(both) - 1)) for both in zip(stride, hole, strict=True)]
        fields += f"output_padding: {extra} "
    shape = (draw(between(1, 4)), groups * channels, *size)
    return draw(FORCING) + own(kind, f"{fields} pad: {pad} pad_end: {end}", x=shape)


@pytest.mark.parametrize("ran", ["im2col", "depthwise"])
@given(st.data(), CUTS, st.sampled_from([1, 3000, 2**24]))
@settings(max_examples=70)
def test_convolution(ran, data, cuts, most_stacked):
    text = data.draw(convolutions(depthwise=ran == "depthwise"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(frames, "MOST_STACKED", most_stacked)
        assert_agrees(text, cuts, ran=ran)


@pytest.mark.parametrize("engine", ["winograd", "dft"])
@pytest.mark.parametrize("size", [(20,), (4, 7, 6)])
def test_other_engines(engine, size, monkeypatch):
    monkeypatch.setattr(frames, "MOST_STACKED", 1)
    text = FORCE + inputs(x=(2, 3, *size)) + conv("x", "y")
    assert_agrees(text, (2, 512), ran=engine, engine=engine)


@pytest.mark.parametrize(
    ("kind", "fields", "engine"),
    [
        ("Convolution", "kernel_size: 3", "im2col"),
        ("Convolution", "kernel_size: [3, 1, 1]", "im2col"),
        ("Convolution", "kernel_size: 3", "winograd"),
        ("Convolution", "kernel_size: 3 group: 4", "im2col"),
        ("Deconvolution", "kernel_size: 3", "im2col"),
    ],
)
def test_the_stages_that_are_timed_are_those_declared(kind, fields, engine, monkeypatch):
    monkeypatch.setattr(frames, "MOST_STACKED", 1)
    plan = plan_of(FORCE + own(kind, f"num_output: 4 {fields}", x=(3, 4, 5, 6, 7)))
    net = set_up(plan, DeviceOptions(conv=engine, threads=1))
    kernel, (forward, backward) = net.kernels[-1], Sampler(net).sample()
    assert forward.stages[-1].keys() == kernel.forward_stages().keys()
    assert backward.stages[0].keys() == kernel.backward_stages().keys()
    if engine == "im2col":
        flops = sum(work.flops for work in kernel.forward_stages().values())
        assert flops == 2 * kernel.layer.macs


@pytest.mark.parametrize("shape", [(2, 3, 4, 7, 6), (3, 4, 30)])
@pytest.mark.parametrize("is_wrong", [False, True])
def test_auto_takes_a_faster_engine_only_if_it_is_right(make_net, monkeypatch, shape, is_wrong):
    monkeypatch.setattr("layertime.measure.setup.fastest", lambda _, passes: list(passes)[-1])
    if is_wrong:
        wrong = "layertime.backends.cpu.convolution.dft.DftConvolution.summed_over_tiles"
        monkeypatch.setattr(wrong, lambda _, v, dm, du: du.fill(1))
    net = make_net(FORCE + inputs(x=shape) + conv("x", "y"), conv="auto")
    assert net._bound.kernels[-1].engine == ("winograd" if is_wrong else "dft")


@given(AXES, st.data(), st.sampled_from(["MAX", "AVE"]), CUTS)
@settings(max_examples=60)
def test_pooling(axes, data, method, cuts):
    kernel = [data.draw(between(1, 3)) for _ in range(axes)]
    stride = [data.draw(between(1, 3)) for _ in kernel]
    pad = [data.draw(between(0, k - 1)) for k in kernel]
    shape = [data.draw(between(1, 3)), 3, *(k + data.draw(between(0, 5)) for k in kernel)]
    fields = f"pool: {method} kernel_size: {kernel} stride: {stride} pad: {pad} "
    fields += f"ceil_mode: {data.draw(st.booleans())} exclude_pad: {data.draw(st.booleans())}"
    text = FORCE + own("Pooling", fields, x=shape)
    assume(not plan_of(text).steps[-1].layer.pool.has_empty_windows)
    assert_agrees(text, cuts)


@pytest.mark.parametrize("shape", [(3, 4, 5), (2, 4, 3, 5, 2)])
@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("BatchNorm", ""),
        ("Scale", "scale_param { bias_term: true }"),
        ("PReLU", ""),
        ("InnerProduct", "inner_product_param { num_output: 5 }"),
        ("InnerProduct", "inner_product_param { num_output: 5 axis: 2 }"),
    ],
)
def test_the_layers_in_between(kind, fields, shape):
    assert_agrees(FORCE + one(kind, fields, x=shape), (2, 4096), layouts=(True, True))


@pytest.mark.parametrize("size", [(9,), (4, 5, 6)])
def test_only_the_maps_of_a_window_lie_channels_last(size):
    text = inputs(x=(2, 3, *size), tokens=(2, 3, *size)) + conv("x", "c")
    plan = plan_of(text + layer("ReLU", "c", "r") + layer("ReLU", "tokens", "t"))
    layouts = [plan.blobs[name].layout for name in ("x", "r", "t")]
    assert layouts == [Layout.SERIES, Layout.SERIES, Layout.ROW_MAJOR]


@pytest.mark.filterwarnings("ignore:.*are broadcast")
def test_fusing_a_3d_net_changes_nothing(make_net):
    text = FORCE + inputs(x=(2, 3, 4, 5, 6)) + conv("x", "c") + layer("BatchNorm", "c", "n")
    text += layer("Scale", "n", "s") + layer("PReLU", "s", "y")
    found = []
    for fuse in (False, True):
        net = make_net(text, fuse=fuse)
        y = net.forward()["y"].copy()
        net.backward(y=y)
        found.append((y, net.blobs["x"].diff))
    for fused, unfused in zip(*found, strict=True):
        assert_close(fused, unfused, 1e-4)
