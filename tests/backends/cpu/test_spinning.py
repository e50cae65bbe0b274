"""Threads that a plug-in leaves spinning slow neither its own run nor its rival."""

import os
import subprocess
import sys

import numpy as np
import pytest

import layertime
from layertime.backends.cpu import blas_threads
from layertime.backends.cpu.convolution.base import ConvolutionBias
from layertime.backends.cpu.symbols import private_uint32
from layertime.measure.sampler import Sampler
from tests.helpers import ROOT, conv, inputs

pytestmark = pytest.mark.usefixtures("plugins")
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
    monkeypatch.setattr(blas_threads, "perf_counter", fake.perf_counter)
    monkeypatch.setattr(blas_threads, "thread_time", lambda: fake.now)
    monkeypatch.setattr(blas_threads, "process_time", lambda: fake.now + fake.others)
    return fake


def register(process, spins_for):
    def forward(x, w, conv):
        process.busy_until = process.now + spins_for
        return np.einsum("nchw,fc->nfhw", x, w[:, :, 0, 0])

    layertime.register_engine("mine", forward)


def race(**more):
    return layertime.compare(NET, conv=["im2col", "mine"], inference=True, iterations=4, **more)


@pytest.fixture
def openblas():
    """The file of the one in NumPy's wheels."""
    files = [each.filepath for each in blas_threads.controller().lib_controllers]
    bundled = [file for file in files if "numpy.libs/libscipy_openblas" in file]
    if sys.platform != "linux" or not bundled:
        pytest.skip("needs a NumPy wheel for Linux")
    return bundled[0]


def test_openblas_spins_only_inside_the_plug_in_and_gets_its_limit_back(openblas, monkeypatch):
    cycles = blas_threads.spin_cycles(openblas)
    [library] = blas_threads.controller().select(filepath=openblas).lib_controllers
    hosts, inside, after = cycles.value, set(), set()
    assert hosts == 2 ** int(os.environ.get("OPENBLAS_THREAD_TIMEOUT", 28))

    def forward(x, w, conv):
        inside.add((library.num_threads, cycles.value))
        return np.einsum("nchw,fc->nfhw", x, w[:, :, 0, 0])

    def add_bias(kernel, t, real=ConvolutionBias.forward):
        after.add(cycles.value)
        real(kernel, t)

    monkeypatch.setattr(ConvolutionBias, "forward", add_bias)
    layertime.register_engine("mine", forward)
    race(threads=2)
    assert inside == {(2, blas_threads.SHORT_SPIN)} and after == {blas_threads.NO_SPIN}
    assert cycles.value == hosts


def test_no_variable_is_given_unless_it_is_sure(openblas, write, monkeypatch):
    assert private_uint32(openblas, "thread_time") is None
    assert private_uint32(str(write("not loaded")), "thread_timeout") is None
    regions = "layertime.backends.cpu.symbols._regions_of"
    monkeypatch.setattr(regions, lambda _: {range(2**40): False})  # which cannot be written
    assert private_uint32(openblas, "thread_timeout") is None
    for content in (b"", b"MZ", b"\x7fELF\x02\x01", b"\x7fELF\x02\x01" + bytes(64)):
        assert private_uint32(str(write(content)), "thread_timeout") is None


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
    assert blas_threads.wait_for_other_threads()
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
