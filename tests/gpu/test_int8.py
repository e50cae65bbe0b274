"""What int8 computes, and what it keeps to."""

import warnings

import numpy as np
import pytest
from hypothesis import given, settings

import layertime
from layertime.binding.memory import open_device
from layertime.measure.setup import set_up
from layertime.options.records import LAYOUTS, DeviceOptions
from tests.backends.geometries import convolutions
from tests.gpu.helpers import bytes_of_nan, read, write
from tests.helpers import SMALL_CAFFENET, assert_close, conv, dense, inputs, layer, plan_of

ENGINES = ["im2col", "cudnn"]
MAPS = inputs(x=(5, 6, 7, 5))
IMAGES = MAPS + layer("Pooling", "x", "p", "pooling_param { kernel_size: 1 }")
TWO_LAYERS = MAPS + conv("x", "a") + dense("a", "y", 9)


def inner_product(settings):
    return IMAGES + layer("InnerProduct", "p", "y", f"inner_product_param {{ {settings} }}")


LAYERS = {
    "odd groups": MAPS + conv("x", "y", "num_output: 10 group: 2 kernel_size: 3 pad: 1 stride: 2"),
    "whole packs": inputs(x=(5, 32, 4, 3)) + conv("x", "y", "num_output: 16 kernel_size: 2"),
    "1×1": inputs(x=(5, 40, 3, 3)) + conv("x", "y", "num_output: 6 group: 2 kernel_size: 1"),
    "narrow 1×1": MAPS + conv("x", "y", "num_output: 3 kernel_size: 1 bias_term: false"),
    "from images": inner_product("num_output: 7"),
    "transposed": inner_product("num_output: 8 transpose: true"),
    "from each map": inner_product("num_output: 5 axis: 2"),
}


@pytest.fixture
def int8_net(gpu, make_net, monkeypatch):
    monkeypatch.setattr("layertime.backends.cuda.device.Gpu.bytes", bytes_of_nan)
    return lambda text, **options: make_net(
        text, gpu=gpu, precision="int8", backward="none", **options
    )


def output(net, **given):
    net.forward(**given)
    return read(net, net.blobs["y"])


def assert_lossless(net, exact):
    """Whole numbers up to 127, times a power of two for each filter, lose nothing in int8."""
    random, w = np.random.default_rng(0), exact.params["y"][0].data
    x = random.integers(-127, 128, exact.blobs["x"].shape)
    x.flat[0] = -127
    by_filter = w.T if getattr(exact._bound.kernels[-1].layer, "transposed", False) else w
    for values in by_filter:
        values[...] = random.integers(-127, 128, values.shape)
        values.flat[-1] = 127
        values *= 2.0 ** random.integers(-18, -14)
    for index, param in enumerate(exact.params["y"]):
        write(net, "y", index, param.data)
    assert_close(output(net, x=x / 4), output(exact, x=x / 4), 1e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("case", LAYERS)
def test_values_that_int8_can_hold_come_out_as_in_fp64(int8_net, make_net, case, engine, layout):
    net = int8_net(LAYERS[case], conv=engine, layout=layout)
    kernel = net._bound.kernels[-1]
    assert kernel.precision == "int8" and not kernel.refusals
    assert_lossless(net, make_net(LAYERS[case], precision="fp64"))


@pytest.mark.parametrize(
    ("engine", "layout"), [("im2col", "nchw"), ("im2col", "nhwc"), ("cudnn", "nhwc")]
)
@given(convolutions() | convolutions(1, 1, 1))
@settings(max_examples=15)
def test_any_geometry_matches_the_reference(gpu, engine, layout, text):
    from layertime.verify.layer import layer_agreement

    plan = plan_of(text, backward="none")
    options = DeviceOptions(gpu=gpu, precision="int8", conv=engine, layout=layout)
    found = layer_agreement(plan, plan.steps[-1], options, scratch_budget=2**13)
    assert found.passed, found
    assert found.precision == "int8" or plan.steps[-1].layer.conv.is_depthwise


def test_inputs_round_to_even_and_are_clipped_at_the_first_forwards_range(int8_net):
    net = int8_net(inputs(x=(6, 1)) + dense("x", "y", 1))
    write(net, "y", 0, 127)
    write(net, "y", 1, 0)
    net.forward(x=np.full((6, 1), 127))
    y = output(net, x=np.array([[0.5], [1.5], [-2.5], [126.6], [200], [-200]]))
    assert (y.ravel() / 127).tolist() == [0, 2, -2, 127, 127, -127]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("name", "index"), [("a", 0), ("a", 1), ("y", 0)])
def test_new_parameters_are_never_ignored(int8_net, make_net, engine, name, index):
    """A larger bias in one layer also needs a new input scale in the next."""
    net, exact = int8_net(TWO_LAYERS, conv=engine), make_net(TWO_LAYERS, backward="none")
    before = output(net)
    assert_close(before, output(exact), 0.03)
    exact.params[name][index].data[...] *= -200
    write(net, name, index, exact.params[name][index].data)
    assert_close(output(net), output(exact), 0.03)


def test_weights_that_only_change_places_are_noticed(int8_net):
    net = int8_net(TWO_LAYERS)
    before = output(net)
    for index, param in enumerate(net.params["y"]):
        write(net, "y", index, read(net, param)[::-1])
    assert_close(output(net), before[:, ::-1], 1e-6)


def test_time_net_uses_new_weights_and_reports_their_error(int8_net, make_net, monkeypatch):
    monkeypatch.setattr("layertime.backends.cuda.sensors.MEASURING_S", 0.01)
    net, exact = int8_net(TWO_LAYERS), make_net(TWO_LAYERS, backward="none")
    net.forward()
    exact.params["a"][0].data[...] **= 3
    write(net, "a", 0, exact.params["a"][0].data)
    result, errors = layertime.time_net(net, 1), {}
    exact.forward()
    for name in ("a", "y"):
        got, want = read(net, net.blobs[name]), exact.blobs[name].data
        errors[name] = pytest.approx(np.abs(got - want).max() / np.abs(want).max(), rel=1e-2)
        assert_close(got, want, 0.03)
    assert [x.error_against_fp32 for x in result.layers] == [None, errors["a"], errors["y"]]
    assert result.output_errors == {"y": errors["y"]}


@pytest.mark.parametrize("factor", [100, 0.001, np.nan])
def test_inputs_far_from_the_calibrated_range_get_a_warning(int8_net, factor):
    net = int8_net(TWO_LAYERS)
    x = 255 * read(net, net.blobs["x"])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        net.forward(x=x)
        net.forward(x=1.2 * x)
    with pytest.warns(UserWarning, match="The inputs of a .*do not suit the int8 scales"):
        net.forward(x=factor * x)


def test_calibrating_leaves_running_statistics_alone_and_is_done_once(int8_net, make_net):
    text = MAPS + layer("BatchNorm", "x", "n") + conv("n", "y")
    net, exact = int8_net(text), make_net(text, backward="none")
    for index, param in enumerate(exact.params["n"]):
        write(net, "n", index, param.data)
    x = exact.blobs["x"].data.copy()
    ranges = []
    for values in (x, x**3):
        net.forward(x=values)
        exact.forward(x=values)
        ranges.append(net._bound.kernels[-1].input_range)
    for ours, theirs in zip(net.params["n"], exact.params["n"], strict=True):
        assert_close(read(net, ours), theirs.data)
    assert ranges[0] == ranges[1]


def test_the_error_is_not_that_of_another_dropout_mask(gpu):
    plan = plan_of(MAPS + layer("Dropout", "x", "d") + conv("d", "y"), backward="none")
    [pair] = set_up(plan, DeviceOptions(gpu=gpu, precision="int8")).samples.values()
    assert_close(*pair, 0.03)


def test_backward_is_refused(int8_net):
    net = int8_net(TWO_LAYERS)
    net.forward()
    with pytest.raises(layertime.InputError, match="no backward pass"):
        net.backward()


def test_a_net_with_nothing_to_quantize_runs(int8_net):
    net = int8_net(MAPS + layer("ReLU", "x", "y"))
    assert output(net, x=np.full((5, 6, 7, 5), 2)).min() == 2


@pytest.mark.parametrize("engine", ENGINES)
def test_timed_passes_neither_calibrate_nor_allocate_nor_wait(card, engine):
    plan = plan_of(SMALL_CAFFENET, backward="none")
    net = set_up(plan, DeviceOptions(gpu=0, precision="int8", conv=engine))
    card.log.clear()
    net.run(list(net.forward_calls.values()))
    assert card.logged("malloc", "copy", "sync", "foreign") == []
    assert set(card.logged("gemm")) == {72} and "survey" not in card.logged("launch")


@pytest.mark.parametrize(("depth", "precision"), [(133_144, "int8"), (133_145, "fp32")])
def test_no_sum_can_overflow(int8_net, depth, precision):
    """133,144 × 127² is the last such multiple below 2³¹."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        net = int8_net(inputs(x=(1, depth)) + dense("x", "y", 1))
    write(net, "y", 0, 1)
    write(net, "y", 1, 0)
    assert output(net, x=np.ones((1, depth))).item() == pytest.approx(depth)
    assert net._bound.kernels[-1].precision == precision
    assert any("could overflow" in str(each.message) for each in said) == (precision == "fp32")


def test_declared_bytes_by_hand(gpu):
    text = inputs(x=(2, 4, 6, 6)) + conv("x", "y", "num_output: 8 kernel_size: 3")
    step = plan_of(text, backward="none").steps[-1]
    device = open_device(DeviceOptions(gpu=gpu, precision="int8"))
    x, columns, w, y = 288, 1152, 288, 256
    ends = {"quantize": 4 * x + x, "dequantize": 4 * (y + y + 8 + 8)}
    products = {
        "im2col": {"im2col": x + columns, "gemm": columns + w + 4 * y},
        "cudnn": {"convolution": x + w + 4 * y},
    }
    for engine, product in products.items():
        kernel = device.kernel(step, engine)
        stages = kernel.forward_stages()
        assert {name: 4 * work.values for name, work in stages.items()} == ends | product
        assert sum(work.flops for work in stages.values()) == 2 * y * 36
        assert 4 * kernel.forward_work().values == 4 * x + w + 4 * (8 + 8 + y)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({}, None),
        ({"transposed": False}, "along both"),
        ({"pitch": 18}, "leading dimensions"),
        ({"offset": 2}, "aligned to 4"),
        ({"sizes": (3, 6, 16)}, "m and k"),
        ({"sizes": (3, 8, 15)}, "m and k"),
    ],
)
def test_the_simulated_cublas_enforces_its_rules(card, change, fault):
    from layertime.backends.cuda.blas import Matrices

    device, change = open_device(DeviceOptions(gpu=0, precision="int8")), dict(change)
    sizes = change.pop("sizes", (3, 8, 16))
    with device.running():
        a = Matrices(device.xp.asarray(np.full(512, -2, np.int8)), 16)
        out = Matrices(device.xp.zeros(24, np.int32), 8)
        device.int8_blas.gemm(a, a.T._replace(**change), out, sizes)
        if fault:
            assert fault in card.faults.pop()
        else:
            assert out.array.get().tolist() == [64] * 24


@pytest.mark.parametrize(
    ("channels", "filters", "channels_last", "direction", "is_taken"),
    [
        (4, 4, True, "forward", True),
        (3, 4, True, "forward", False),
        (4, 6, True, "forward", False),
        (4, 4, False, "forward", False),
        (4, 4, True, "data_gradient", False),
    ],
)
def test_the_simulated_cudnn_enforces_its_rules(
    card, channels, filters, channels_last, direction, is_taken
):
    from layertime.backends.cuda.convolution.cudnn import Descriptors, handle_for

    text = inputs(x=(1, channels, 5, 5)) + conv("x", "y", f"num_output: {filters} kernel_size: 3")
    shape = plan_of(text).steps[-1].layer.conv
    described = Descriptors(handle_for(0), None, shape, "int8", channels_last)
    assert bool(described.offers(direction, 2**30)) == is_taken
