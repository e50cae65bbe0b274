"""Threads that a plug-in leaves spinning are not billed to its rival."""

import os
import subprocess
import sys

import numpy as np
import pytest

import layertime
from layertime.backends.cpu import spinning
from layertime.measure.sampler import Sampler
from tests.helpers import ROOT, conv, inputs

NET = inputs(x=(2, 3, 4, 4)) + conv("x", "y", "num_output: 2 kernel_size: 1")
NOTE = "stayed busy after an iteration"


class Process:
    """Clocks that advance a millisecond at each look, with a second thread that spins on demand."""

    def __init__(self):
        self.now = self.others = self.busy_until = 0.0

    @property
    def is_busy(self):
        return self.now < self.busy_until

    def perf_counter(self):
        self.others += 0.001 * self.is_busy
        self.now += 0.001
        return self.now


@pytest.fixture
def process(monkeypatch):
    fake = Process()
    monkeypatch.setattr(spinning, "perf_counter", fake.perf_counter)
    monkeypatch.setattr(spinning, "thread_time", lambda: fake.now)
    monkeypatch.setattr(spinning, "process_time", lambda: fake.now + fake.others)
    return fake


def register(process, spins_for):
    def forward(x, w, conv):
        process.busy_until = process.now + spins_for
        return np.einsum("nchw,fc->nfhw", x, w[:, :, 0, 0])

    layertime.register_engine("mine", forward)


def race(**more):
    return layertime.compare(NET, conv=["im2col", "mine"], inference=True, iterations=4, **more)


def test_no_rival_starts_while_they_spin(process, monkeypatch):
    register(process, spins_for=0.1)
    starts, sample = [], Sampler.sample
    monkeypatch.setattr(Sampler, "sample", lambda s: starts.append(process.is_busy) or sample(s))
    baseline, mine = race(threads=2).runs
    assert starts == [False] * 8
    assert NOTE in " ".join(mine.notes) and NOTE not in " ".join(baseline.notes)


@pytest.mark.parametrize(("spins_for", "threads"), [(0, 2), (0.1, 1)])
def test_no_note_unless_it_had_threads_and_they_spin(process, spins_for, threads):
    register(process, spins_for)
    assert NOTE not in str(race(threads=threads))


def test_a_lone_run_waits_only_once(process):
    register(process, spins_for=0.1)
    net = layertime.Net(NET, conv="mine", threads=2, backward="none")
    assert NOTE in " ".join(layertime.time_net(net, 20, warmup=0).notes)
    assert 0.1 < process.now < 0.2


def test_a_thread_that_never_stops_is_given_up_on(process):
    process.busy_until = 1000
    assert spinning.wait_for_other_threads()
    assert 0.3 <= process.now < 0.35


@pytest.mark.parametrize(("given", "seen"), [(None, "20"), ("26", "26")])
def test_a_command_shortens_the_spin_before_numpy_loads(given, seen):
    program = """
import os, sys
from layertime.cli import main
main.run = lambda _: print(os.environ["OPENBLAS_THREAD_TIMEOUT"], "numpy" in sys.modules)
main.main()
"""
    variables = {k: v for k, v in os.environ.items() if k != "OPENBLAS_THREAD_TIMEOUT"}
    variables |= {"OPENBLAS_THREAD_TIMEOUT": given} if given else {}
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=variables)
    assert printed.split() == [seen.encode(), b"False"]
