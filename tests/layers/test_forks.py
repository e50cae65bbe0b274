"""The forks' layers, against their definitions written as loops, and their work counted by hand."""

import math

import numpy as np
import pytest

from layertime import InputError
from layertime.measure.setup import set_up
from layertime.options.records import DeviceOptions
from tests.helpers import FORCE, assert_close, conv, inputs, plan_of
from tests.layers.cases import C3D, CLIPS, MAPS, one


@pytest.fixture
def run(make_net):
    def inputs_and_outputs(text):
        net = make_net(text)
        outputs = net.forward()
        params = [blob.data for blob in net.params.get("y", [])]
        return [net.blobs[name].data for name in net.inputs] + params, outputs

    return inputs_and_outputs


def naive_pooling(x, size, method, kernel, stride, pad):
    """The pooled maps, and where in its map each maximum lies."""
    y, places = np.zeros((2, *x.shape[:2], *size))
    for n, c, *at in np.ndindex(y.shape):
        ranges, area = [], 1
        for i, k, s, p, length in zip(at, kernel, stride, pad, x.shape[2:], strict=True):
            start, stop = i * s - p, min(i * s - p + k, length + p)
            area *= stop - start
            ranges.append(range(max(start, 0), min(stop, length)))
        window = x[n, c][np.ix_(*ranges)]
        if window.size:
            y[(n, c, *at)] = window.max() if method == "MAX" else window.sum() / area
            places[(n, c, *at)] = (x[n, c] == window.max()).argmax()
    return y, places


SHAPES = (
    "kernel_shape { dim: [1, 3, 2] } stride_shape { dim: [1, 2, 2] } pad_shape { dim: [0,1,0] }"
)
LISTS = "kernel_size: [1, 3, 2] stride: [1, 2, 2] pad: [0, 1, 0]"
INTEL = "kernel_size_3d: [1, 3, 2] stride_3d: [1, 2, 2] pad_3d: [0, 1, 0]"
UNEVEN = ((1, 3, 2), (1, 2, 2), (0, 1, 0))


@pytest.mark.parametrize("method", ["MAX", "AVE"])
@pytest.mark.parametrize(
    ("kind", "settings", "shape", "size", "window"),
    [
        ("Pooling", "kernel_size: 3 stride: 2 pad: 1", (2, 3, 8), (5,), ((3,), (2,), (1,))),
        ("Pooling", "kernel_size: [2, 3] stride: [1, 2]", MAPS, (4, 3), ((2, 3), (1, 2), (0, 0))),
        ("Pooling", "kernel_size: 2 stride: 2", CLIPS, (2, 3, 3), ([2] * 3, [2] * 3, [0] * 3)),
        ("Pooling", "global_pooling: true", CLIPS, (1, 1, 1), (CLIPS[2:], [1] * 3, [0] * 3)),
        ("Pooling", LISTS, CLIPS, (4, 3, 3), UNEVEN),
        ("Pooling", INTEL, CLIPS, (4, 3, 3), UNEVEN),
        ("NdPooling", SHAPES, CLIPS, (4, 3, 3), UNEVEN),
        ("POOLING3D", C3D, CLIPS, (3, 3, 4), ((2, 3, 3), (1, 2, 2), (0, 1, 1))),
        (
            "Pooling3D",  # its last row of windows holds only padding, which Caffe would drop
            "kernel_size: 2 stride: 2 pad: 1 kernel_depth: 3 temporal_stride: 2",
            CLIPS,
            (2, 4, 4),
            ((3, 2, 2), (2, 2, 2), (0, 1, 1)),
        ),
    ],
)
def test_pooling_at_any_rank(run, method, kind, settings, shape, size, window):
    [x], outputs = run(one(kind, f"pooling_param {{ pool: {method} {settings} }}", x=shape))
    assert_close(outputs["y"], naive_pooling(x, size, method, *window)[0])


def test_a_mask_at_any_rank(run):
    [x], outputs = run(one("Pooling", f"pooling_param {{ {LISTS} }}", "y mask", x=CLIPS))
    assert (outputs["mask"] == naive_pooling(x, (4, 3, 3), "MAX", *UNEVEN)[1]).all()


@pytest.mark.parametrize(
    ("shape", "engine"),
    [(MAPS, "tuned"), (CLIPS, "tuned"), ((2, 3, 8), "tuned"), ((2, *CLIPS), "plain")],
)
def test_pooling_on_up_to_three_axes_reaches_the_tuned_kernels(shape, engine):
    plan = plan_of(one("Pooling", "pooling_param { kernel_size: 2 }", x=shape))
    assert set_up(plan, DeviceOptions()).kernels[1].engine == engine


C3D_WINDOW = "kernel_size: 3 kernel_depth: 1 stride: 2 temporal_pad: 1"


@pytest.mark.parametrize("at_once", [1, 10**6], ids=["image by image", "whole batch"])
@pytest.mark.parametrize(
    ("kind", "block", "settings", "window"),
    [
        ("NdConvolution", "convolution_param", SHAPES, UNEVEN),
        ("CONVOLUTION3D", "convolution_param", C3D_WINDOW, ((1, 3, 3), (1, 2, 2), (1, 0, 0))),
        (
            "Convolution3D",
            "convolution3d_param",
            f"{C3D} temporal_stride: 2 group: 2",
            ((2, 3, 3), (2, 2, 2), (0, 1, 1)),
        ),
    ],
)
def test_3d_convolutions(run, monkeypatch, at_once, kind, block, settings, window):
    monkeypatch.setattr("layertime.layers.convolution.MOST_COLUMN_VALUES", at_once)
    [x, w, b], outputs = run(one(kind, f"{block} {{ num_output: 4 {settings} }}", x=CLIPS))
    kernel, stride, pad = window
    x = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in pad)])
    size = [(n - k) // s + 1 for n, k, s in zip(x.shape[2:], kernel, stride, strict=True)]
    y = np.zeros((2, 4, *size))
    for n, k, *at in np.ndindex(y.shape):
        box = [slice(i * s, i * s + reach) for i, s, reach in zip(at, stride, kernel, strict=True)]
        y[(n, k, *at)] = b[k] + (w[k] * x[(n, slice(None), *box)]).sum()
    assert_close(outputs["y"], y)


def test_gradients_do_not_depend_on_how_the_batch_is_cut(make_net, monkeypatch):
    def gradients():
        net = make_net(FORCE + inputs(x=(5, 2, 3, 3, 3)) + conv("x", "y"))
        net.backward(y=net.forward()["y"].copy())
        return net.blobs["x"].diff, net.params["y"][0].diff

    whole = gradients()
    monkeypatch.setattr("layertime.layers.convolution.MOST_COLUMN_VALUES", 2 * 2 * 27 * 27)
    for got, want in zip(gradients(), whole, strict=True):
        assert_close(got, want)


def test_3d_deconvolution(run):
    text = one("Deconvolution3D", f"convolution3d_param {{ num_output: 3 {C3D} }}", x=CLIPS)
    [x, w, b], outputs = run(text)
    y = np.zeros((2, 3, 5, 11, 13)) + b[:, None, None, None]
    for n, c, f, i, j in np.ndindex(CLIPS):
        y[n, :, f : f + 2, 2 * i : 2 * i + 3, 2 * j : 2 * j + 3] += x[n, c, f, i, j] * w[c]
    assert_close(outputs["y"], y[..., 1:-1, 1:-1])


@pytest.mark.parametrize("reverse", [False, True])
def test_reorg_orders_its_values_as_darknet_does(run, reverse):
    shape = batch, channels, height, width = (2, 8, 4, 6)
    [x], outputs = run(one("Reorg", f"reorg_param {{ stride: 2 reverse: {reverse} }}", x=shape))
    x, y = x.ravel(), np.zeros(x.size)
    for deep, (n, c, i, j) in enumerate(np.ndindex(shape)):
        block, channel = divmod(c, channels // 4)
        at = (n, channel, 2 * i + block // 2, 2 * j + block % 2)
        wide = np.ravel_multi_index(at, (batch, channels // 4, 2 * height, 2 * width))
        if reverse:
            y[wide] = x[deep]
        else:
            y[deep] = x[wide]
    assert_close(outputs["y"], y.reshape((2, 2, 8, 12) if reverse else (2, 32, 2, 3)))


def test_reorg_of_a_colour_image(run):
    [x], outputs = run(one("Reorg", "reorg_param { stride: 2 }", x=(2, 3, 4, 6)))
    blocks = [x[:, :, i::2, j::2] for i, j in np.ndindex(2, 2)]
    assert_close(outputs["y"], np.concatenate(blocks, 1))


@pytest.mark.parametrize(
    ("kind", "settings", "target"),
    [
        ("Transpose", "transpose_param { dim: [3, 2, 0, 1] }", lambda n, c, i, j: (j, i, n, c)),
        ("Reverse", "", lambda n, c, i, j: (1 - n, c, i, j)),
        ("Reverse", "reverse_param { axis: [1, -1] }", lambda n, c, i, j: (n, 3 - c, i, 5 - j)),
        ("Flip", "", lambda n, c, i, j: (n, c, i, 5 - j)),
        (
            "Flip",
            "flip_param { flip_width: false flip_height: true }",
            lambda n, c, i, j: (n, c, 4 - i, j),
        ),
    ],
)
def test_layers_that_move_values(run, kind, settings, target):
    [x], outputs = run(one(kind, settings))
    assert all(outputs["y"][target(*at)] == x[at] for at in np.ndindex(MAPS))


def test_l1_loss(run):
    [a, b], outputs = run(one("L1Loss", a=MAPS, b=MAPS))
    assert_close(outputs["y"], sum(abs(d) for d in (a - b).flat) / 2)
    [x], outputs = run(one("L1Loss", "l1_loss_param { plateau: 1 normalize_by_num_entries: true }"))
    assert_close(outputs["y"], sum(abs(d) for d in x.flat if abs(d) >= 1) / (2 * 30))


def test_l1_loss_by_pixel(run):
    settings = "l1_loss_param { l2_per_location: true l2_prescale_by_channels: true plateau: 1.2 }"
    [a, b], outputs = run(one("L1Loss", settings, a=MAPS, b=MAPS))
    total = 0
    for n, i, j in np.ndindex(2, 5, 6):
        squared = sum((a[n, c, i, j] - b[n, c, i, j]) ** 2 for c in range(4)) / 4
        total += math.sqrt((squared if squared >= 1.2**2 else 0) + 0.01)
    assert_close(outputs["y"], total / 2)


@pytest.mark.parametrize("bottoms", ["ab", "abc", "abcd"])
def test_smooth_l1_loss(run, bottoms):
    shapes = dict.fromkeys(bottoms, MAPS)
    blobs, outputs = run(one("SmoothL1Loss", "smooth_l1_loss_param { sigma: 2 }", **shapes))
    a, b, inner, outer = [*blobs, np.ones(MAPS), np.ones(MAPS)][:4]
    total = 0
    for at in np.ndindex(MAPS):
        d = inner[at] * (a[at] - b[at])
        total += outer[at] * (2 * d * d if abs(d) < 1 / 4 else abs(d) - 1 / 8)
    assert_close(outputs["y"], total / 2)


@pytest.mark.parametrize("size", [(9, 4), (1, 13), (3, 1)])
def test_interp_mixes_four_neighbours(run, size):
    [x], outputs = run(one("Interp", f"interp_param {{ height: {size[0]} width: {size[1]} }}"))
    for i, j in np.ndindex(size):
        row, column = i * 4 / max(size[0] - 1, 1), j * 5 / max(size[1] - 1, 1)
        want = sum(
            x[:, :, r, c] * max(1 - abs(r - row), 0) * max(1 - abs(c - column), 0)
            for r, c in np.ndindex(5, 6)
        )
        assert_close(outputs["y"][:, :, i, j], want)


CUBE = (2, 3, 4, 4, 4)  # 384 values
PAIR = {"a": MAPS, "b": MAPS}  # 240 values each
COPY = (0, 480)


@pytest.mark.parametrize(
    ("text", "forward", "backward"),
    [
        # 48 windows of 8; backward reads dy and the winners, and writes dx
        (
            one("Pooling", "pooling_param { kernel_size: 2 stride: 2 }", x=CUBE),
            (384, 432),
            (48, 480),
        ),
        (
            one("Pooling3D", "pooling_param { pool: AVE kernel_size: 4 kernel_depth: 2 }", x=CUBE),
            (18 * 32, 384 + 18),
            (18 * 32, 18 + 384),
        ),
        (  # 120 outputs of 3 × 18 inputs; 270 weights and 5 biases
            one(
                "Convolution3D",
                "convolution_param { num_output: 5 kernel_size: 3 kernel_depth: 2 }",
                x=CUBE,
            ),
            (2 * 120 * 54, 384 + 275 + 120),
            (4 * 120 * 54, (120 + 384 + 270) + (384 + 275)),
        ),
        (one("L1Loss", **PAIR), (3 * 240, 481), (3 * 240, 481 + 480)),
        (one("SmoothL1Loss", **PAIR), (8 * 240, 481), (5 * 240, 481 + 480)),
        (one("SmoothL1Loss", **PAIR, c=MAPS, d=MAPS), (10 * 240, 961), (8 * 240, 961 + 480)),
        (one("Reorg", "reorg_param { stride: 2 reverse: true }"), COPY, COPY),
        (one("Transpose", "transpose_param { dim: [3, 2, 0, 1] }"), COPY, COPY),
        (one("Reverse"), COPY, COPY),
        (one("Flip"), COPY, COPY),
    ],
)
def test_flops_and_values_moved(text, forward, backward):
    step = plan_of(FORCE + text).steps[1]
    counted = [(work.flops, work.values) for work in (step.forward_work(), step.backward_work())]
    assert counted == [forward, backward]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (one("Pooling", "pooling_param { kernel_size: [2, 2] }", x=CLIPS), "has 2 values"),
        (one("Pooling", "pooling_param { kernel_h: 2 kernel_w: 2 }", x=CLIPS), "needs a 2-D map"),
        (one("Pooling", "pooling_param { kernel_size: 1 }", x=(2, 3)), "at least 3 axes"),
        (one("NdPooling", f"pooling_param {{ kernel_size: 2 {SHAPES} }}", x=CLIPS), "not both"),
        (one("NdPooling", "pooling_param { kernel_shape { dim: -1 } }"), "kernel_shape is -1"),
        (one("Pooling3D", f"pooling_param {{ {C3D} }}"), "must have five axes"),
        (one("Pooling3D", "pooling_param { kernel_size: 2 }", x=CLIPS), "kernel_depth is missing"),
        (one("Pooling3D", f"pooling_param {{ {C3D} temporal_stride: 0 }}", x=CLIPS), "stride is 0"),
        (one("Reorg", "reorg_param { stride: 2 }"), "does not divide into blocks"),
        (one("Reorg", "reorg_param { stride: 3 reverse: true }"), "4 channels do not divide"),
        (one("Transpose", "transpose_param { dim: [1, 0] }"), "must name every axis"),
        (one("Reverse", "reverse_param { axis: 4 }"), "axis 4 is not an axis"),
        (one("SmoothL1Loss", "smooth_l1_loss_param { sigma: 0 }", **PAIR), "sigma is 0"),
    ],
)
def test_bad_settings_are_refused_at_their_place(text, message):
    with pytest.raises(InputError, match=rf"^net\.prototxt:2:\d+: layer y: .*{message}"):
        plan_of(text)
