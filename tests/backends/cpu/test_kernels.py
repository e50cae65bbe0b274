"""Tuned kernels against the plain versions in float64, over random geometries."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from layertime.backends.cpu.convolution import tiling
from layertime.backends.cpu.convolution.im2col_threaded import MirroredIm2col
from layertime.backends.cpu.convolution.winograd_rows import NarrowWinograd
from tests.backends.cpu.agreeing import CUTS, assert_agrees
from tests.backends.geometries import between, convolutions, other_layers, pair, poolings
from tests.helpers import FORCE, assert_close, conv, inputs, layer, plan_of
from tests.layers.cases import DIFFERENTIABLE, own


@given(convolutions() | convolutions(kind="Deconvolution") | convolutions(1, 1, 1), CUTS)
@settings(max_examples=120)
def test_im2col(text, cuts):
    assert_agrees(text, cuts, "im2col")


@given(
    st.tuples(between(1, 4), between(1, 3), between(2, 20), between(1, 20), between(1, 20)),
    st.tuples(*[st.sampled_from([1, 3, 5])] * 2).filter(lambda kernel: kernel != (1, 1)),
    between(1, 2),
    st.sampled_from(["", "bias_term: false"]),
    CUTS,
)
@settings(max_examples=60)
def test_im2col_of_the_gradient(sizes, kernel, hole, bias, cuts):
    batch, groups, channels, *size = sizes
    settings = f"num_output: {groups * channels} group: {groups} dilation: {hole} {bias} "
    settings += f"{pair('kernel', kernel)} {pair('pad', [hole * (k // 2) for k in kernel])}"
    text = FORCE + inputs(x=(batch, groups * channels, *size)) + conv("x", "y", settings)
    assert MirroredIm2col.supports(plan_of(text).steps[-1])
    assert_agrees(text, cuts, "im2col")


@given(
    convolutions(depthwise=True)
    | convolutions(most_stride=1, depthwise=True)
    | convolutions(kind="Deconvolution", depthwise=True),
    CUTS,
)
@settings(max_examples=250)
def test_depthwise(text, cuts):
    assert_agrees(text, cuts, "depthwise")


@given(convolutions(most_stride=1, most_hole=1, most_kernel=9, depthwise=True), CUTS)
@settings(max_examples=30)
def test_large_depthwise_kernels_by_dft(text, cuts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("layertime.backends.cpu.convolution.dft.LEAST_TAPS", 2)
        assume("kernel_h: 1 kernel_w: 1" not in text)
        assert_agrees(text, cuts, "dft", "dft")


@given(convolutions(most_stride=1, most_hole=1, most_pad=1), CUTS)
def test_winograd_down_the_rows(text, cuts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("layertime.backends.cpu.convolution.winograd_rows.SHORTEST_ROW", 1)
        assume(NarrowWinograd.supports(plan_of(text).steps[-1]))
        assert_agrees(text, cuts, "winograd", "winograd")


@pytest.mark.parametrize("engine", ["winograd", "dft"])
@given(
    convolutions(most_stride=1, most_hole=1, most_kernel=7),
    CUTS,
    st.sampled_from(["fp32", "fp32", "fp64"]),
)
@settings(max_examples=120)
def test_transformed(engine, text, cuts, precision):
    assume("kernel_h: 1 kernel_w: 1" not in text)
    assert_agrees(text, cuts, engine, engine, precision)


def test_a_wide_kernels_weight_gradient_keeps_within_the_tolerance():
    settings = "num_output: 80 group: 2 bias_term: false kernel_size: 6 pad_h: 0 pad_w: 1"
    text = FORCE + inputs(x=(2, 4, 37, 34)) + conv("x", "y", f"{settings} pad_end: [0, 1]")
    assert_agrees(text, (1, 1), "winograd", "winograd")


@pytest.mark.parametrize("engine", ["winograd", "dft"])
@given(convolutions(most_hole=1, most_kernel=7), CUTS)
def test_transformed_in_subgrids(engine, text, cuts):
    window = plan_of(text).steps[-1].layer.conv.window
    assume(any(k > stride for k, stride in zip(window.kernel, window.stride, strict=True)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiling, "LEAST_SAVING_FROM_SUBGRIDS", 0)
        tiling.best_tiling.cache_clear()
        assert_agrees(text, cuts, engine, engine)
    tiling.best_tiling.cache_clear()


@pytest.mark.parametrize("engine", ["winograd", "dft"])
@pytest.mark.parametrize(
    ("channels", "size", "kernel"), [(128, 28, 3), (48, 27, 5), (4, 34, 7), (256, 13, 3)]
)
def test_transformed_at_real_sizes(engine, channels, size, kernel):
    settings = f"num_output: 128 kernel_size: {kernel} pad: {kernel // 2}"
    assert_agrees(
        FORCE + inputs(x=(8, channels, size, size)) + conv("x", "y", settings),
        (2, 1),
        engine,
        engine,
    )


@pytest.mark.parametrize("engine", ["winograd", "dft"])
@pytest.mark.parametrize(
    "geometry", ["kernel_size: 1", "kernel_size: 3 dilation: 2", "kernel_size: 2 stride: 2"]
)
def test_what_an_engine_cannot_take_goes_to_im2col_by_name(engine, geometry):
    assert_agrees(
        inputs(x=(2, 3, 9, 9)) + conv("x", "y", f"num_output: 4 {geometry}"),
        (2, 1),
        "im2col",
        engine,
    )


@pytest.mark.parametrize(
    ("kind", "geometry", "engine"),
    [
        ("Deconvolution", "dilation: 4 output_padding: 3", "im2col"),
        ("Convolution", "group: 4 pad_end: 6", "depthwise"),
        ("Convolution", "pad_end: [4, 3]", "dft"),
    ],
)
@pytest.mark.parametrize("cuts", [(1, 1), (7, 1024)])
def test_more_padding_at_the_end_than_a_window_spans(kind, geometry, engine, cuts):
    text = own(kind, f"num_output: 4 kernel_size: 3 {geometry}", x=(2, 4, 9, 8))
    assert_agrees(FORCE + text, cuts, engine, "dft")


def test_dilated_pooling_is_left_to_the_plain_version():
    assert_agrees(FORCE + DIFFERENTIABLE["dilated pooling"], (1, 1), "plain")


@given(poolings() | other_layers(), CUTS)
@settings(max_examples=400)
def test_other_layers(text, cuts):
    assert_agrees(text, cuts, "tuned")


@pytest.mark.parametrize("engine", ["im2col", "winograd", "dft"])
@pytest.mark.filterwarnings("ignore:.*are broadcast")
def test_backward_can_be_repeated_without_a_forward(make_net, engine):
    net = make_net(FORCE + inputs(x=(2, 3, 9, 9)) + conv("x", "y"), conv=engine)
    net.backward(y=1)
    first = net.blobs["x"].diff.copy()
    net.backward(y=2)
    assert_close(net.blobs["x"].diff, 2 * first)


@pytest.mark.parametrize("stride", [1, 2])
def test_of_equal_maxima_the_first_gets_the_gradient(make_net, stride):
    settings = f"pooling_param {{ kernel_size: 2 stride: {stride} }}"
    net = make_net(FORCE + inputs(x=(3, 1, 2, 2)) + layer("Pooling", "x", "y", settings))
    net.forward(x=np.reshape([[0, 5, 5, 5], [5, 0, 0, 5], [0, 0, 5, 5]], (3, 1, 2, 2)))
    net.backward(y=np.ones((3, 1, 1, 1)))
    assert net.blobs["x"].diff.reshape(3, 4).tolist() == [[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0]]


def test_a_large_depthwise_kernel_with_a_stride_is_left_to_the_direct_kernel():
    settings = "num_output: 8 group: 8 kernel_size: 7 pad: 3 stride: 2"
    text = FORCE + inputs(x=(1, 8, 28, 28)) + conv("x", "y", settings)
    assert_agrees(text, (2, 1), "depthwise", "dft")


@pytest.mark.parametrize("engine", ["im2col", "winograd", "dft"])
@pytest.mark.parametrize("shape", [(2, 1, 28, 28), (2, 784, 1, 1)])
def test_an_image_that_is_a_view_of_a_flat_blob(make_net, engine, shape):
    convolution = conv("image", "y", "num_output: 16 kernel_size: 3 pad: 1")
    reshape = layer("Reshape", "x", "image", f"reshape_param {{ shape {{ dim: {list(shape)} }} }}")
    viewing = make_net(FORCE + inputs(x=(2, 784)) + reshape + convolution, conv=engine)
    direct = make_net(FORCE + inputs(image=shape) + convolution)
    for theirs, ours in zip(direct.params["y"], viewing.params["y"], strict=True):
        theirs.data[...] = ours.data
    y = viewing.forward()["y"]
    assert_close(y, direct.forward(image=viewing.blobs["image"].data)["y"], 1e-4)
    for net in (viewing, direct):
        net.backward(y=y)
    assert_close(viewing.blobs["x"].diff.reshape(shape), direct.blobs["image"].diff, 1e-4)


@pytest.mark.parametrize("engine", ["im2col", "winograd", "dft"])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_pass_keeps_no_memory_beyond_the_declared(make_net, engine, stride):
    settings = f"num_output: 40 kernel_size: 5 pad: 2 stride: {stride}"
    net = make_net(FORCE + inputs(x=(2, 40, 40, 40)) + conv("x", "y", settings), conv=engine)
    net.blobs["y"].diff[...] = net.blobs["x"].diff[...] = 1
    net.forward()
    tracemalloc.start()
    net.backward()
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < net.blobs["x"].data.nbytes / 4
