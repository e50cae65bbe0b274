import re
import tracemalloc

import numpy as np
import pytest

import layertime
from layertime.graph.planner import make_plan
from layertime.measure import setup
from layertime.measure.sampler import Sampler
from layertime.measure.setup import set_up
from layertime.options.records import DeviceOptions, NetOptions
from layertime.readers.loading import load_spec
from layertime.verify.values import about_values
from tests.helpers import FORCE, SMALL_CAFFENET, assert_close, conv, inputs, layer, plan_of


def test_the_python_api(small, tmp_path):
    net = layertime.Net(small, layertime.TEST, batch=2)
    assert (net.inputs, net.outputs) == (["data"], ["prob"])
    assert [blob.data.shape for blob in net.params["conv2"]] == [(12, 4, 3, 3), (12,)]
    net.params["fc4"][0].data[...] = net.params["fc4"][1].data[...] = 0
    assert_close(net.forward(data=np.ones((2, 3, 35, 35)))["prob"], np.full((2, 10), 0.1))
    result = layertime.time_net(net, iterations=3, epoch_size=100)
    assert result.images_per_s == pytest.approx(6 / (result.forward_s + result.backward_s))
    assert not net.params["fc4"][0].data.any(), "timing must keep the user's weights"
    layertime.save_result(result, tmp_path / "run.json")
    assert layertime.load_result(tmp_path / "run.json") == result
    with pytest.raises(layertime.InputError, match="Did you mean winograd"):
        layertime.Net(small, conv="winnograd")


def test_an_input_changed_in_place_is_also_the_output(make_net):
    net = make_net(
        inputs(x=(2, 3)) + layer("Power", "x", "x", "power_param { scale: 2 }", name="double")
    )
    net.blobs["x"].data[...] = 3
    assert net.forward()["x"].tolist() == [[6] * 3] * 2


def test_the_seed_decides_the_data(small):
    first, again, other = (
        layertime.Net(small, seed=seed).params["conv2"][0].data for seed in (0, 0, 1)
    )
    assert (first == again).all() and (first != other).any()


def test_iterations_do_not_compound_through_in_place_layers():
    triple = "power_param { scale: 3 }"
    text = (
        inputs(x=(2, 2, 4, 4))
        + layer("Power", "x", "x", triple, "a")
        + conv("x", "y")
        + layer("Power", "y", "y", triple, "b")
    )
    net = set_up(plan_of(FORCE + text), DeviceOptions())
    sampler, seen = Sampler(net), []
    for _ in range(3):
        sampler.sample()
        seen.append(np.concatenate([net.tensors[-1].y.ravel(), net.tensors[1].dx.ravel()]))
    assert seen[0].all() and (seen[0] == seen[2]).all()


def test_a_very_deep_residual_net_stays_in_range():
    text = inputs(x0=(2, 8, 6, 6))
    for i in range(300):
        text += conv(f"x{i}", f"c{i}", "num_output: 8 kernel_size: 3 pad: 1")
        text += layer("Eltwise", f"x{i} c{i}", f"x{i + 1}") + layer(
            "ReLU", f"x{i + 1}", f"x{i + 1}"
        )
    net = set_up(plan_of(text), DeviceOptions())
    assert about_values(Sampler(net)) == [] and 0.1 < net.tensors[-1].y.std() < 1000


@pytest.mark.parametrize(("scale", "flaw"), [("1e30", "not finite"), ("1e-20", "denormal")])
def test_values_out_of_range_give_a_warning(make_net, scale, flaw):
    settings = f"power_param {{ scale: {scale} }}"
    net = make_net(
        inputs(x=(4, 9)) + layer("Power", "x", "a", settings) + layer("Power", "a", "b", settings)
    )
    warnings = layertime.time_net(net, iterations=1).warnings
    assert any(f"in the output of b are {flaw}" in warning for warning in warnings)


@pytest.mark.parametrize("engine", ["im2col", "dft"])
def test_the_estimate_is_what_gets_allocated(engine):
    settings = DeviceOptions(conv=engine, threads=2)
    plan = make_plan(load_spec("resnet20"), NetOptions(batch=16))
    tracemalloc.start()
    net = set_up(plan, settings)
    Sampler(net).sample()
    allocated = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert net.memory_bytes == pytest.approx(allocated, rel=0.08)


def test_a_net_that_is_too_large_is_refused_with_the_batch_that_fits(cli):
    done = cli("time -model caffenet -batch 100000 -memory 1GiB")
    batch = int(re.search(r"pass -batch (\d+)", done.err)[1])
    assert done.status == 1
    fits, overflows = (
        cli("inspect -model caffenet -format json -batch", n).json for n in (batch, batch + 1)
    )
    assert fits["memory_bytes"] <= 2**30 < overflows["memory_bytes"]


@pytest.mark.parametrize(
    ("seconds", "chosen"),
    [((1, 0.97, 2), "im2col"), ((1, 0.8, 0.9), "winograd"), ((1, 0.9, 0.3), "dft")],
)
def test_auto_leaves_im2col_only_for_a_clear_gain(monkeypatch, seconds, chosen):
    times, trials = dict(zip(("im2col", "winograd", "dft"), seconds, strict=True)), []

    def wall_time(self, calls):
        trials.append(calls[0].func.__self__.engine)
        return times[trials[-1]]

    monkeypatch.setattr("layertime.backends.cpu.device.Cpu.wall_time", wall_time)
    text = FORCE + inputs(x=(2, 4, 9, 9)) + conv("x", "a") + conv("a", "b")
    net = set_up(plan_of(text), DeviceOptions(conv="auto"))
    assert [kernel.engine for kernel in net.kernels[1:]] == [chosen] * 2
    assert len(trials) <= 3 * (setup.ROUNDS + 1), "layers of one shape share a search"


def test_auto_stays_within_the_memory_cap(monkeypatch):
    monkeypatch.setattr(setup, "fastest", lambda device, passes: list(passes)[-1])
    plan = plan_of(SMALL_CAFFENET, batch=64)
    cap = set_up(plan, DeviceOptions()).memory_bytes + 1000
    assert set_up(plan, DeviceOptions(conv="auto")).memory_bytes > cap
    assert set_up(plan, DeviceOptions(conv="auto", memory=cap)).memory_bytes <= cap
