import gc
import itertools
import threading
import tracemalloc

import numpy as np
import pytest

import layertime
from layertime.backends.cpu import ceilings
from layertime.backends.cpu.device import Cpu
from layertime.backends.cpu.threads import ThreadPool
from layertime.binding.bound import BoundNet
from layertime.options.records import DeviceOptions
from tests.fake_time import exactly, fix_ceilings, install_clock
from tests.helpers import inputs, layer

QUICK = "-model small.prototxt -iterations 2"


def test_each_ceiling_is_its_work_over_its_best_time(monkeypatch):
    clock = install_clock(monkeypatch)
    for name, times_ms in {"matmul": [9, 2, 4], "bitwise_or": [5, 8, 4], "add": [0.003]}.items():
        times = itertools.cycle(times_ms)
        monkeypatch.setattr(np, name, lambda *_, times=times, **__: clock.spend(next(times)))
    monkeypatch.setattr(ceilings, "GEMM_SIDE", 100)
    monkeypatch.setattr(ceilings, "STREAM_BYTES", 4_000_000)
    assert Cpu(DeviceOptions(threads=1)).ceilings() == exactly(
        {
            "gemm_flops_per_s": 2_000_000 / 0.002,
            "memory_bytes_per_s": 8_000_000 / 0.004,  # read, and written
            "call_overhead_s": 3e-6,
        }
    )


def test_the_threads_gemm_rates_add_up(monkeypatch):
    together, seconds = threading.Barrier(2, timeout=30), [0.002, 0.008]

    def best_time(action, _):
        return seconds[together.wait()]

    monkeypatch.setattr(ceilings, "_best_time", best_time)
    monkeypatch.setattr(ceilings, "usable_cores", lambda: 2)
    monkeypatch.setattr(ceilings, "GEMM_SIDE", 100)
    assert ceilings._gemm_rate(ThreadPool(2), np.float32) == exactly(1e9 + 0.25e9)


def test_a_result_keeps_both_measurements_and_uses_the_better(cli, small, monkeypatch):
    fix_ceilings(monkeypatch, (2e12, 4e10), (1.5e12, 4.2e10))
    done = cli(f"time {QUICK} -details -output run.json")
    assert "GEMM 2000 GFLOP/s and memory 42.0 GB/s" in done.out and "-25% and +5%" in done.out
    assert "ceiling" not in done.err  # they wander on any machine
    result = layertime.load_result("run.json")
    assert [sample.gemm_flops_per_s for sample in result.ceiling_samples] == [2e12, 1.5e12]
    assert result.ceiling_drift == exactly({"gemm": -0.25, "memory": 0.05})


def test_ctrl_c_during_the_second_measurement_keeps_the_run(cli, small, monkeypatch):
    real, calls = Cpu.ceilings, itertools.count()

    def interrupted(self, borrowed):
        if next(calls):
            raise KeyboardInterrupt
        return real(self, borrowed)

    monkeypatch.setattr(Cpu, "ceilings", interrupted)
    done = cli(f"time {QUICK} -details")
    assert done.status == 130 and "measured before the run" in done.out


@pytest.mark.parametrize(
    "line", ["time", "compare", "explain -layer conv2", "sweep -over batch=1,2"]
)
def test_a_command_measures_them_while_no_net_holds_memory(cli, small, monkeypatch, line):
    def nets():
        return sum(issubclass(type(thing), BoundNet) for thing in gc.get_objects())

    gc.collect()
    real, before, seen = Cpu.ceilings, nets(), []

    def counting(self, borrowed):
        seen.append(nets() - before)
        return real(self, borrowed)

    monkeypatch.setattr(Cpu, "ceilings", counting)
    assert cli(f"{line} {QUICK}").status == 0
    assert len(seen) >= 2 and set(seen) == {0}


def test_a_net_that_stays_lends_its_memory_and_gets_it_back_unchanged(make_net, monkeypatch):
    monkeypatch.setattr(ceilings, "STREAM_BYTES", 2**24)
    net = make_net(inputs(x=(8, 64, 64, 64)) + layer("LRN", "x", "y"))
    x = net.blobs["x"].data.copy()
    tracemalloc.start()
    layertime.time_net(net, iterations=1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**23 and (net.blobs["x"].data == x).all()
