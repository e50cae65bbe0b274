"""Nets in several threads leave BLAS as the host program had it."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from layertime.backends.cpu import blas_threads, host
from layertime.backends.cpu.device import Cpu
from layertime.options.records import DeviceOptions
from tests.helpers import ROOT


class OneCount:
    num_threads = 4
    internal_api = "fake"

    def set_num_threads(self, count):
        self.num_threads = count


class CountPerThread(OneCount, threading.local):
    pass


def use(monkeypatch, library):
    controller = SimpleNamespace(lib_controllers=[library], select=blas_threads.controller().select)
    monkeypatch.setattr(blas_threads, "controller", lambda: controller)


def counts_as_two_nets_overlap(library):
    """The first to start is the first to stop. Each thread's view, after each stop."""
    blocks = [Cpu(DeviceOptions()).running() for _ in range(2)]
    seen = []
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for thread, block in zip((first, second), blocks, strict=True):
            thread.submit(block.__enter__).result()
        for thread, block in zip((first, second), blocks, strict=True):
            thread.submit(block.__exit__, None, None, None).result()
            seen.append([t.submit(lambda: library.num_threads).result() for t in (first, second)])
    return seen


@pytest.mark.parametrize(("kind", "between"), [(OneCount, [1, 1]), (CountPerThread, [4, 1])])
def test_the_count_returns_when_the_last_net_stops(monkeypatch, kind, between):
    library = kind()
    use(monkeypatch, library)
    assert counts_as_two_nets_overlap(library) == [between, [4, 4]]


def test_the_real_library_gets_its_count_back():
    """In a process of its own, because a limit set here would change what is tested."""
    script = f"""
from {__name__} import blas_threads, counts_as_two_nets_overlap
for library in blas_threads.controller().select(user_api="blas").lib_controllers:
    before = library.num_threads
    between, after = counts_as_two_nets_overlap(library)
    assert between[1] == 1 and after == [before, before], (before, between, after)
"""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment).returncode == 0


def test_a_limit_that_the_host_holds_outlasts_overlapping_nets():
    controller = blas_threads.controller()
    other = Cpu(DeviceOptions()).running()
    with controller.limit(limits=3), ThreadPoolExecutor(1) as thread:
        before = controller.info()
        with Cpu(DeviceOptions()).running():
            thread.submit(other.__enter__).result()
        thread.submit(other.__exit__, None, None, None).result()
        assert controller.info() == before


def test_limits_nest_and_survive_an_error(monkeypatch):
    library = OneCount()
    use(monkeypatch, library)
    device = Cpu(DeviceOptions(threads=3))
    with pytest.raises(KeyError), device.running():
        with device.for_plain_products():
            assert library.num_threads == 3
        assert library.num_threads == 1
        raise KeyError
    assert library.num_threads == 4


def test_a_library_that_is_imported_later_is_limited_too(monkeypatch):
    device, library = Cpu(DeviceOptions(threads=3)), OneCount()
    with device.running():
        pass
    found = SimpleNamespace(lib_controllers=[library])
    with monkeypatch.context() as patch:
        patch.setattr(blas_threads, "ThreadpoolController", lambda: found)
        patch.setitem(sys.modules, "a_plug_ins_library", None)
        try:
            with device.for_plain_products():
                assert library.num_threads == 3
        finally:
            blas_threads._controller.cache_clear()


@pytest.mark.parametrize(("threads", "end"), [(1, "Close them."), (2, "or lower -threads.")])
def test_fewer_threads_are_advised_only_if_there_can_be_fewer(monkeypatch, threads, end):
    monkeypatch.setattr("layertime.backends.cpu.device.perf_counter", iter([0, 10]).__next__)
    monkeypatch.setattr(host, "seconds_used_by_others", iter([0, 15]).__next__)
    monkeypatch.setattr(host, "allowed_cores", lambda: [0, 1])
    with Cpu(DeviceOptions(threads=threads)).watching() as readings:
        pass
    assert readings.warnings[0].endswith(end)
