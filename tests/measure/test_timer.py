"""Every layer, pass, iteration, stage and worker has a time of its own, so that a mix-up fails."""

import threading
from collections import Counter

import numpy as np
import pytest

import layertime
from layertime.backends.cpu import threads
from layertime.backends.cpu.convolution.im2col_threaded import Im2col
from layertime.backends.cpu.device import Cpu
from layertime.backends.cpu.threads import ThreadPool
from layertime.backends.device import Profile
from layertime.measure.sampler import Sampler
from layertime.measure.setup import set_up
from layertime.options.records import DeviceOptions
from layertime.saved.json_form import to_json
from tests.fake_time import exactly, fix_ceilings, install_clock
from tests.helpers import FORCE, conv, dense, inputs, layer, plan_of

# Backward skips the input, the frozen layer and the ArgMax, so calls and layers do not line up.
NET = (
    inputs(x=(2, 3, 6, 6))
    + conv("x", "frozen", more="param { lr_mult: 0 } param { lr_mult: 0 }")
    + conv("frozen", "conv")
    + layer("ReLU", "conv", "relu")
    + dense("relu", "fc")
    + layer("ArgMax", "fc", "best")
)
FORWARD_MS = {"in": 1, "frozen": 2, "conv": 3, "relu": 5, "fc": 7, "best": 11}
BACKWARD_MS = {"conv": 13, "relu": 17, "fc": 19}


@pytest.fixture
def clock(monkeypatch):
    fix_ceilings(monkeypatch)
    return install_clock(monkeypatch)


def slow_down(net, clock):
    """Each call takes its own time, multiplied by how often it has been made."""
    made = Counter()

    def timed(call, ms):
        def run():
            made[call] += 1
            clock.spend(ms * made[call])
            call()

        return run

    bound = net._bound
    for calls, times in ((bound.forward_calls, FORWARD_MS), (bound.backward_calls, BACKWARD_MS)):
        for step, call in calls.items():
            calls[step] = timed(call, times[step.name])


def test_each_time_reaches_its_own_layer_pass_and_iteration(clock, make_net):
    net = make_net(NET, threads=1)
    slow_down(net, clock)
    result = layertime.time_net(net, iterations=3, warmup=2, epoch_size=60)
    for row in result.layers:
        assert row.forward.samples_ms == exactly([FORWARD_MS[row.name] * n for n in (3, 4, 5)])
        if row.name in BACKWARD_MS:
            assert row.backward.samples_ms == exactly(
                [BACKWARD_MS[row.name] * n for n in (3, 4, 5)]
            )
        else:
            assert row.backward is None
    assert result.totals.forward_samples_ms == exactly([87, 116, 145])
    assert result.totals.backward_samples_ms == exactly([147, 196, 245])
    assert (result.forward_s, result.backward_s) == exactly((0.348, 0.588))
    assert (result.forward_images_per_s, result.images_per_s) == exactly((6 / 0.348, 6 / 0.936))
    assert result.epoch_s == exactly(9.36)


def test_each_stage_gets_its_own_time_in_a_real_kernel(clock, make_net, monkeypatch):
    """The clock moves inside the very operations that the stages are named after."""

    def spending(owner, name, ms_of):
        real = getattr(owner, name)

        def slow(*arguments, **keywords):
            clock.spend(ms_of(*arguments))
            return real(*arguments, **keywords)

        monkeypatch.setattr(owner, name, slow)

    net = make_net(FORCE + inputs(x=(2, 3, 6, 6)) + conv("x", "y"), threads=1)
    # 72 windows of 27 values, and 4 filters: the left operand's shape tells the products apart.
    products = {(1, 72, 27): 2, (1, 27, 72): 3, (1, 72, 4): 5, (72,): 7}
    spending(np, "matmul", lambda left, *_: products[left.shape])
    spending(Im2col, "im2col", lambda *_: 11)
    spending(Im2col, "col2im", lambda *_: 13)
    _, timed = layertime.time_net(net, iterations=2).layers
    assert timed.forward.stages_ms == exactly({"im2col": 11, "gemm": 2, "bias": 0})
    assert timed.backward.stages_ms == exactly(
        {"bias": 7, "im2col": 11, "weight_gemm": 3, "data_gemm": 5, "col2im": 13}
    )
    assert (timed.forward.mean_ms, timed.backward.mean_ms) == exactly((13, 39))


def test_a_stage_is_the_mean_over_the_workers_and_the_rest_is_waiting(monkeypatch):
    own = threading.local()  # each thread has its own clock
    monkeypatch.setattr(threads, "perf_counter", lambda: getattr(own, "now", 0.0))
    seconds = [{"im2col": 10, "gemm": 50}, {"im2col": 2, "gemm": 19}, {"im2col": 6, "gemm": 3}]
    together = threading.Barrier(3, timeout=30)

    def task(worker, piece):
        together.wait()
        for stage, spent in seconds[worker.index].items():
            own.now = getattr(own, "now", 0.0) + spent
            worker.lap(stage)

    crew = ThreadPool(3)
    crew.run(task, range(3))
    assert crew.stages == exactly({"im2col": 18 / 3, "gemm": 72 / 3, "wait": (0 + 39 + 51) / 3})


def test_a_device_that_profiling_disturbs_gets_totals_from_passes_of_their_own(monkeypatch):
    net = set_up(plan_of(NET), DeviceOptions())
    monkeypatch.setattr(Cpu, "profiling_disturbs", True)
    monkeypatch.setattr(Cpu, "profile", lambda self, calls: Profile(99, [1] * len(calls), []))
    monkeypatch.setattr(Cpu, "wall_time", lambda self, calls: len(calls))
    assert [profile.total for profile in Sampler(net).sample()] == [6, 3]


def test_counts_and_shares_of_the_roofline_by_hand(clock, make_net):
    net = make_net(NET, threads=1, precision="fp64")
    slow_down(net, clock)
    rows = to_json(layertime.time_net(net, iterations=1, warmup=0))["layers"]
    forward, backward = rows[2]["forward"], rows[2]["backward"]
    # 2 × 36 pixels × 4 filters × 36 terms. x and y hold 288 values, the parameters 148.
    assert (forward["flops"], backward["flops"]) == (20_736, 20_736)
    assert (forward["bytes"], backward["bytes"]) == (8 * 724, 8 * 724)
    assert forward["roofline_share"] == exactly(8 * 724 / 1e10 / 3e-3)
    assert backward["roofline_share"] == exactly(8 * 724 / 1e10 / 13e-3)
    assert (rows[3]["forward"]["bytes"], rows[3]["backward"]["bytes"]) == (8 * 576, 8 * 864)
    assert [row["gradients"] for row in rows[1:5]] == [
        [],
        ["parameters"],
        ["data"],
        ["data", "parameters"],
    ]
