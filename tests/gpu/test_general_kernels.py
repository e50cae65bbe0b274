"""The kernels that serve many layers each, against the plain versions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layertime.binding.memory import open_device
from layertime.graph.layout import place_among_images
from layertime.graph.plan import Layout
from layertime.layers.activation import Activation
from layertime.layers.base import Layer
from layertime.options.records import DeviceOptions
from tests.gpu import strided_layers as layers
from tests.gpu.helpers import STORAGE, assert_agrees, assert_step_agrees
from tests.helpers import FORCE, conv, inputs, layer, plan_of
from tests.layers.cases import one, own

FAMILIES = [
    layers.arithmetic,
    layers.reductions,
    layers.normalizations,
    layers.products,
    layers.transposes,
    layers.gathers,
    layers.sequences_and_clips,
]


@pytest.mark.parametrize("family", FAMILIES)
@given(data=st.data(), storage=STORAGE, sliced=st.booleans(), image_top=st.booleans())
@settings(max_examples=16)
def test_random_layers(gpu, family, data, storage, sliced, image_top):
    for text in data.draw(family()):
        plan = plan_of(FORCE + text)
        step = plan.steps[-1]
        step.is_view = False  # it was planned for other layouts
        place_among_images(step)
        if len(step.tops[0].shape) == 4 and image_top:
            step.tops[0].layout = Layout.IMAGES
        with pytest.MonkeyPatch.context() as patch:
            if sliced:
                patch.setattr("layertime.backends.cuda.base.GpuKernel.slices", lambda *_: 3)
            assert_step_agrees(plan, step, gpu=gpu, **storage)


RARE_PATHS = {
    "leaks summed in slices": one("PReLU", x=(2, 3, 40, 40)),
    "one leak, in slices": own("PReLU", "channel_shared: true", x=(2, 3, 40, 40)),
    "eps beside the deviation": own("MVN", "eps: 0.1"),
    "frames not counted": own(
        "Pooling", "pool: AVE kernel_size: 3 pad: 1 exclude_pad: true", x=(1, 2, 4, 5, 3)
    ),
}


@pytest.mark.parametrize("case", RARE_PATHS)
def test_rare_paths(gpu, case):
    assert_agrees(FORCE + RARE_PATHS[case], gpu=gpu)


@pytest.mark.parametrize(("kind", "config"), layers.ACTIVATIONS)
def test_activations(gpu, kind, config):
    text = FORCE + one(kind, config, x=(3, 8, 5, 7))
    assert_agrees(text, gpu=gpu, precision="fp64")
    assert_agrees(text, gpu=gpu, precision="fp16", layout="nhwc")


def test_every_activation_has_a_formula_and_a_test(gpu):
    from layertime.backends.cuda.kernels.activation import FORMULAS

    names = {name for name, kind in Layer.registry.items() if issubclass(kind, Activation)}
    assert {Layer.registry[name] for name in names} <= FORMULAS.keys()
    assert names <= {kind for kind, _ in layers.ACTIVATIONS}


def on_both_devices(make_net, gpu, text, **given):
    """The top and the first input's gradient: the CPU's in float64, and then the card's."""
    for options in ({"precision": "fp64"}, {"gpu": gpu}):
        net = make_net(FORCE + text, **options)
        download = net._bound.device.download
        y = np.array(download(net.forward(**given)["y"]))
        net.backward(y=np.ones(y.shape))
        yield y, download(net.blobs["x"].diff)


FAR = np.array([[-1e4, -100, -30, -7, -3, 0, 3, 7, 30, 100, 1e4]])
TIES = np.array([[1.0, 3, 3, -2, -2, 0], [0, 0, 0, 0, 0, 0]])
EDGES = [
    *((one(kind, x=FAR.shape), FAR) for kind in ("Sigmoid", "BNLL", "ELU", "Swish", "Mish")),
    *((one(kind, x=FAR.shape), FAR) for kind in ("HardSwish", "ReLU6", "Softmax", "LogSoftmax")),
    (own("GELU", "approximate: true", x=FAR.shape), FAR),
    *((own("Reduce", f"operation: {op} axis: 1", x=TIES.shape), TIES) for op in ("MAX", "L2")),
    (own("LayerNorm", "scale_term: false bias_term: false", x=(1, 6)), 4096 + TIES[:1] * 6),
    *(
        (inputs(x=TIES.shape) + layer("AbsVal", "x", "b") + layer(kind, "x b", "y"), TIES)
        for kind in ("Max", "Min")
    ),
]


@pytest.mark.parametrize(("text", "x"), EDGES, ids=range(len(EDGES)))
def test_far_values_and_ties(gpu, make_net, text, x):
    for want, got in zip(*on_both_devices(make_net, gpu, text, x=x), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, equal_nan=False)


@pytest.mark.parametrize("kind", ["PReLU", "Bias", "LayerNorm", "Sigmoid", "Power"])
def test_in_place(gpu, kind):
    plan = plan_of(
        FORCE + inputs(x=(2, 4, 3, 5)) + conv("x", "y") + layer(kind, "y", "y", name="last")
    )
    assert_step_agrees(plan, plan.steps[-1], gpu=gpu)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_transpose_goes_through_tiles_that_overhang(gpu, precision):
    plan = plan_of(FORCE + own("Permute", "order: [2, 3, 0, 1]", x=(3, 13, 2, 35)))
    assert_step_agrees(plan, plan.steps[-1], gpu=gpu, precision=precision)
    plan = plan_of(FORCE + own("Permute", "order: [2, 0, 3, 1]", x=(2, 40, 3, 35)))
    assert_step_agrees(plan, plan.steps[-1], gpu=gpu, precision=precision)
    assert open_device(DeviceOptions(gpu=gpu)).kernel(plan.steps[-1], None).there.tiles


def test_one_large_map_is_shared_among_blocks_and_attention_is_not(gpu):
    device = open_device(DeviceOptions(gpu=gpu, layout="nhwc"))
    large = plan_of(one("InstanceNorm", x=(1, 32, 256, 256))).steps[-1]
    place_among_images(large)
    attention = plan_of(own("Softmax", "axis: 3", x=(8, 12, 197, 197))).steps[-1]
    assert device.kernel(large, None).thread_groups.slices > 1
    assert device.kernel(attention, None).thread_groups.slices == 1


def test_narrow_groups_slice_their_weight_gradient(gpu, monkeypatch):
    monkeypatch.setattr("layertime.backends.cuda.convolution.im2col_cublas.SHORTEST_SLICE", 8)
    text = (
        FORCE + inputs(x=(2, 12, 9, 9)) + conv("x", "y", "num_output: 12 group: 6 kernel_size: 3")
    )
    device = open_device(DeviceOptions(gpu=gpu))
    device.multiprocessors = 6
    assert device.kernel(plan_of(text).steps[-1], "im2col").sum_slices == 12


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_depthwise_deconvolution_is_direct(gpu, layout):
    window = "num_output: 8 group: 8 kernel_size: 4 stride: 2 pad: 1"
    text = FORCE + inputs(x=(2, 8, 5, 6)) + conv("x", "y", window, kind="Deconvolution")
    assert assert_agrees(text, gpu=gpu, layout=layout).engine == "depthwise"


BEYOND_THE_KERNELS = [
    own("Resize", f"axis: 0 size: {2**24 + 1}", x=(2,)),
    own("Reverse", "axis: [0, 2, 4]", x=(2,) * 6),
    own("Permute", "order: [6, 5, 4, 3, 2, 1, 0]", x=(2,) * 7),
]


@pytest.mark.parametrize("text", BEYOND_THE_KERNELS, ids=["long", "six tables", "seven axes"])
def test_too_many_axes_or_too_long_a_one_go_to_the_plain_version(gpu, text):
    step = plan_of(text).steps[-1]
    assert open_device(DeviceOptions(gpu=gpu)).kernel(step, None).engine == "plain"
