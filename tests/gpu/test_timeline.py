"""The profile on a card that loads kernels lazily and has a finite launch queue."""

from functools import partial

import pytest

import layertime
from layertime.backends.cuda.sensors import Sensors
from layertime.binding.memory import open_device
from layertime.measure.sampler import Sampler
from layertime.measure.setup import set_up
from layertime.options.records import DeviceOptions
from tests.fake_time import FakeClock
from tests.helpers import SMALL_CAFFENET, inputs, layer, plan_of
from tests.simulator import builds


@pytest.fixture
def device(card):
    opened = open_device(DeviceOptions(gpu=0))
    with opened.running():
        yield opened


@pytest.fixture
def host_clock(card, monkeypatch):
    clock = FakeClock()
    monkeypatch.setattr("layertime.backends.cuda.timeline.perf_counter", clock)
    return clock


def launch(card, count):
    for _ in range(count):
        card.queue.submit("work", seconds=1e-3 - card.queue.launch_s)


def test_the_simulated_card_stalls_at_a_first_launch_and_a_full_queue(card, device):
    first_launch = partial(card.queue.submit, "new", object())
    assert [device.profile([first_launch]).host_fell_behind for _ in range(2)] == [True, False]
    assert device.profile([partial(launch, card, card.queue.depth)]).host_fell_behind


@pytest.mark.parametrize("engine", ["im2col", "cudnn"])
def test_no_kernel_is_first_launched_inside_a_profile(card, engine):
    net = set_up(plan_of(SMALL_CAFFENET), DeviceOptions(gpu=0, conv=engine))
    card.queue.loaded.clear()
    assert not any(profile.host_fell_behind for profile in Sampler(net).sample())


@pytest.mark.parametrize("with_stages", [True, False])
def test_neither_many_layers_nor_many_stages_fill_the_queue(card, device, with_stages):
    def chunked():
        for _ in range(400):
            launch(card, 3)
            device.timeline.lap("gemm")

    profile = device.timeline.profile([*[partial(launch, card, 3)] * 400, chunked], with_stages)
    assert not profile.host_fell_behind and "full" not in dict(card.queue.stalls)
    assert profile.calls == pytest.approx([*[3e-3] * 400, 1.2])
    assert profile.stages[400] == pytest.approx({"gemm": 1.2} if with_stages else {})


def test_a_layers_time_does_not_depend_on_how_many_stages_it_has(card, make_net, monkeypatch):
    """Each of two layers runs six kernels of 10 µs. The events cost as much as a kernel."""
    from layertime.backends.cuda.kernels.activation import ActivationKernel
    from layertime.backends.cuda.timeline import spin

    def forward(kernel, t):
        for stage in "abcdef":
            spin(10e-6)
            if kernel.step.name == "staged":
                kernel.lap(stage)

    monkeypatch.setattr(card.queue, "event_s", 10e-6)
    monkeypatch.setattr(ActivationKernel, "forward", forward)
    text = inputs(x=(1, 2)) + layer("ReLU", "x", "staged") + layer("ReLU", "staged", "whole")
    result = layertime.time_net(make_net(text, gpu=0, backward="none"), iterations=2)
    nothing, staged, whole = (row.forward for row in result.layers)
    each_ms = 1e3 * (10e-6 + card.queue.launch_s)
    known = [0, 6 * each_ms, 6 * each_ms]
    assert [nothing.mean_ms, staged.mean_ms, whole.mean_ms] == pytest.approx(known, abs=1e-6)
    assert staged.stages_ms == pytest.approx(dict.fromkeys("abcdef", each_ms), abs=1e-6)


def test_no_event_is_recorded_inside_a_layer_while_layers_are_timed(card, device, monkeypatch):
    """On a card an event also keeps the next kernel from overlapping, which no empty span shows."""

    def staged():
        before = len(recorded)
        for _ in range(7):
            device.timeline.lap("gemm")
        inside.append(len(recorded) - before)

    recorded, inside, record = [], [], card.queue.record
    monkeypatch.setattr(card.queue, "record", lambda event: (recorded.append(event), record(event)))
    device.profile_calls([staged] * 20)
    assert inside == [0] * 20


def test_a_sample_takes_its_layers_times_from_the_pass_without_stages(card, monkeypatch):
    """Here a stage's event also holds its kernel up, as on a card."""
    from layertime.backends.cuda.kernels.activation import ActivationKernel
    from layertime.backends.cuda.timeline import spin

    def forward(kernel, t):
        before = len(recorded)
        kernel.lap("a")
        spin(1e-3 + 1e-3 * (len(recorded) - before))

    recorded, record = [], card.queue.record
    monkeypatch.setattr(card.queue, "record", lambda event: (recorded.append(event), record(event)))
    monkeypatch.setattr(ActivationKernel, "forward", forward)
    plan = plan_of(inputs(x=(1, 2)) + layer("ReLU", "x", "y"), backward="none")
    forward_pass, _ = Sampler(set_up(plan, DeviceOptions(gpu=0))).sample()
    assert forward_pass.calls[-1] == pytest.approx(1e-3, rel=0.05)


def delays(card, device, calls, count):
    card.log.clear()
    for _ in range(count):
        device.profile(calls)
    return [round(1e3 * seconds, 3) for seconds in card.logged("spin")]


def test_the_delay_follows_the_latest_queuing_time(card, device, host_clock):
    queuing_ms = iter([30, 400, 2, 0.1, 0.1])
    calls = [lambda: host_clock.spend(next(queuing_ms))]
    assert delays(card, device, calls, 5) == [10, 60, 100, 4, 1]


def test_a_layer_that_waits_for_the_card_does_not_keep_the_longest_delay(card, device, host_clock):
    def waiting():
        host_clock.spend(1e3 * card.logged("spin")[-1] + 1)
        card.queue.finish()

    assert delays(card, device, [waiting], 7) == [10, 22, 46, 94, 100, 2, 2]


def test_waiting_between_stretches_is_not_launch_time(card, device, host_clock, monkeypatch):
    monkeypatch.setattr("layertime.backends.cuda.timeline.STRETCH", 2)
    finish = card.queue.finish
    monkeypatch.setattr(card.queue, "finish", lambda: (host_clock.spend(500), finish()))

    def staged():
        for _ in range(5):
            host_clock.spend(1)
            device.timeline.lap("gemm")

    assert device.profile([staged]).launches == pytest.approx([5e-3])


@pytest.mark.parametrize(("profiled_mhz", "warnings"), [(1800, 1), (1420, 0), (None, 0)])
def test_burst_clocks_during_the_profile_are_reported(device, monkeypatch, profiled_mhz, warnings):
    clock, readings = FakeClock(), {"ClockInfo": profiled_mhz, "PowerUsage": 100_000}
    monkeypatch.setattr(Sensors, "_read", lambda self, what, *_: readings.get(what))
    monkeypatch.setattr(device._sensors, "_clock", clock)
    with device.watching():
        device.profile_calls([lambda: None])
    readings["ClockInfo"] = 1400
    found = device.measure_energy([partial(clock.spend, 250)], images=1).warnings
    assert len(found) == warnings
    assert all("1800 MHz while its layers were timed, but at 1400" in each for each in found)


def test_throttling_during_the_profile_is_reported_once(card, cli, small, monkeypatch):
    readings = {"CurrentClocksEventReasons": 0x20, "PowerUsage": 100_000}
    monkeypatch.setattr(Sensors, "_read", lambda self, what, *_: readings.get(what))
    monkeypatch.setattr("layertime.backends.cuda.sensors.SETTLING_S", 0)
    monkeypatch.setattr("layertime.backends.cuda.sensors.MEASURING_S", 0.1)
    result = cli("time -model small.prototxt -iterations 1 -gpu 0 -format json").json
    assert sum("throttled by heat" in warning for warning in result["warnings"]) == 1


@pytest.mark.parametrize("architecture", ["75", "90"])
def test_the_spin_kernel_compiles_and_reads_the_cards_timer(card, architecture):
    from cupy_backends.cuda.libs import nvrtc

    from layertime.backends.cuda.timeline import _spin_kernel

    program = nvrtc.createProgram(_spin_kernel().code, "spin.cu", [], [])
    nvrtc.compileProgram(program, [f"-arch=sm_{architecture}", *builds.cudnn_includes()])
    assert "warning" not in nvrtc.getProgramLog(program)
    assert b"%globaltimer" in nvrtc.getPTX(program) and b"spin" in nvrtc.getCUBIN(program)
