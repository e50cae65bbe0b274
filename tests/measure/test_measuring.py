"""Timing with an injected clock, so that every figure is known exactly."""

import itertools
import math

import numpy as np
import pytest

from layertime.backends.cpu.device import Cpu
from layertime.backends.cpu.kernels.elementwise import ActivationKernel
from layertime.backends.device import Profile
from layertime.measure.schedule import Schedule
from layertime.measure.setup import set_up
from layertime.measure.timing import time_bound
from layertime.options.records import DeviceOptions
from layertime.verify.net import Findings
from layertime.verify.reference import relative_error
from tests.helpers import SMALL_CAFFENET, plan_of


@pytest.fixture
def clock(monkeypatch):
    """Each pass takes the seconds that `clock.seconds(device)` says. The first warm-up has none."""

    class Clock:
        now, passes = 0.0, 0
        order = []  # noqa: RUF012

        def seconds(self, device):
            return 1.0

    fake = Clock()

    def profile(self, calls):
        fake.passes += 1
        fake.batch = len(calls[0].args[0].y)
        fake.order.append(self.options.conv)
        total = fake.seconds(self)
        fake.now += total
        return Profile(total, [total / len(calls)] * len(calls), [{} for _ in calls])

    monkeypatch.setattr(Cpu, "profile", profile)
    ceilings = {"gemm_flops_per_s": 1e11, "memory_bytes_per_s": 1e10, "call_overhead_s": 1e-6}
    monkeypatch.setattr(Cpu, "ceilings", lambda self, borrowed: ceilings)
    return fake


def timed(clock, **schedule):
    return time_bound(
        set_up(plan_of(SMALL_CAFFENET), DeviceOptions()),
        Findings(),
        Schedule(**schedule, clock=lambda: clock.now),
    )


def interrupt_at(clock, passes):
    def seconds(device):
        if clock.passes > passes:
            raise KeyboardInterrupt
        return 1.0

    clock.seconds = seconds


def test_warm_up_is_not_counted(clock):
    clock.seconds = lambda device: 100 if clock.passes <= 4 else 2 - clock.passes % 2
    result = timed(clock, iterations=5, warmup=3, epoch_size=1000)
    assert (result.forward_s, result.backward_s) == (5, 10)
    assert (result.forward_images_per_s, result.images_per_s, result.epoch_s) == (4, 20 / 15, 750)
    assert result.warnings == []


def test_auto_stops_when_certain_or_out_of_time(clock):
    assert timed(clock, iterations="auto").settings.iterations == 5
    noise = itertools.cycle([1, 1, 1.1, 1.1])
    clock.seconds = lambda device: next(noise)
    # The spread is 4.8%, and t · 4.8% / √n first falls below 2% at n = 26.
    assert timed(clock, iterations="auto", time_limit=1000).settings.iterations == 26
    result = timed(clock, iterations="auto", time_limit=20)
    assert result.settings.iterations == 10 and "-time-limit" in result.notes[0]


def test_more_time_is_no_remedy_once_auto_has_taken_its_most(clock):
    noise = itertools.cycle([1, 1, 9, 9])
    clock.seconds = lambda device: next(noise)
    result = timed(clock, iterations="auto", time_limit=10**6)
    assert result.settings.iterations == 1000 and "give -iterations" in result.notes[0]


def test_noise_and_impossible_rates_give_warnings(clock):
    noise = itertools.cycle([1e-9, 1e-9, 2e-9, 2e-9])
    clock.seconds = lambda device: next(noise)
    noisy, too_fast = timed(clock, iterations=4).warnings
    assert "vary by 38%" in noisy and "above the measured ceiling of 100" in too_fast


def test_ctrl_c_reports_the_finished_iterations(clock, cli, small):
    interrupt_at(clock, 7)
    done = cli("time -model small.prototxt")
    assert done.status == 130 and "12 / (Tf + Tb) = 12 / (3.00 s + 3.00 s)" in done.out
    assert "Interrupted after 3 iterations" in done.err


def test_ctrl_c_before_any_iteration_leaves_a_file_alone(clock, cli, small, write):
    interrupt_at(clock, 1)
    old = write(report := '{"format": "layertime-result"}', "old.json")
    assert cli("time -model small.prototxt -output old.json").status == 130
    assert old.read_text() == report


def test_ctrl_c_keeps_a_sweeps_finished_points(clock, cli, small):
    interrupt_at(clock, 9)
    done = cli("sweep -model small.prototxt -over batch=1,2,3,4 -iterations 2 -format csv")
    assert done.status == 130 and [line[0] for line in done.out.splitlines()[1:]] == ["1", "2"]


def test_rivals_take_turns_and_get_exact_verdicts(clock, cli, small):
    clock.seconds = lambda device: {"im2col": 1, "winograd": 2, "dft": 0.25}[device.options.conv]
    report = cli("compare -model small.prototxt -iterations 3 -warmup 0 -format json").json
    assert [name[0] for name in clock.order[::2]] == list("iwdwdidiw")
    assert [(c["low"], c["speedup"], c["high"], c["verdict"]) for c in report["comparisons"]] == [
        (0.5, 0.5, 0.5, "slower"),
        (4, 4, 4, "faster"),
    ]
    assert all(0 < c["largest_difference"] < 1e-4 for c in report["comparisons"])


def test_rivals_that_do_not_fit_together_alternate_in_blocks(clock, cli, small):
    cap = (
        cli("inspect -model small.prototxt -conv dft -format json").json["memory_bytes"] * 11 // 10
    )
    report = cli(
        "compare -model small.prototxt -conv im2col,dft -iterations 6 -warmup 0 -format json "
        "-memory",
        cap,
    ).json
    assert "".join(name[0] for name in clock.order[::2]) == "iiddddiiiidd"
    assert not report["interleaved"] and [
        run["settings"]["iterations"] for run in report["runs"]
    ] == [6, 6]


def test_a_sweep_finds_the_crossover_and_goes_past_what_does_not_fit(clock, cli, small):
    clock.seconds = lambda d: 6 + 0.1 * clock.batch if d.options.conv == "dft" else clock.batch
    done = cli(
        "sweep -model small.prototxt -over batch=1,4,8,16,100000 -conv im2col,dft -iterations 3 "
        "-memory 50MiB"
    )
    assert "im2col is faster up to batch 4, dft from batch 8." in done.out
    assert (
        done.status == 0
        and len([line for line in done.out.splitlines() if line.startswith("100000")]) == 2
    )


@pytest.mark.parametrize(
    ("got", "want"), [([math.nan], [1]), ([1], [math.nan]), ([math.inf], [math.inf]), ([1], [0])]
)
def test_no_nan_passes_for_agreement(got, want):
    assert relative_error(np.array(got), np.array(want)) == math.inf


def test_check_passes_here(cli):
    checks = cli("check -format json").json["checks"]
    assert {check["engine"] for check in checks} == {
        "im2col",
        "winograd",
        "dft",
        "depthwise",
        "tuned",
    }
    assert all(check["error"] <= 2e-5 for check in checks)


@pytest.mark.parametrize("value", [math.nan, 1.0])
def test_check_catches_a_broken_kernel(cli, monkeypatch, value):
    monkeypatch.setattr(ActivationKernel, "backward", lambda self, t: t.dx.fill(value))
    done = cli("check -precision fp32 -conv im2col")
    wrong = {line.split()[0] for line in done.out.splitlines() if "MISMATCH" in line}
    assert done.status == 1 and wrong >= {"ReLU", "ReLU6"} and "Pooling" not in wrong
