"""A clock that moves only when a test says so, and ceilings that are round numbers."""

import pytest

from layertime.backends.cpu.device import Cpu

GEMM_CEILING, MEMORY_CEILING = 1e11, 1e10


class FakeClock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now

    def spend(self, ms):
        self.now += ms / 1e3


def install_clock(monkeypatch):
    """The CPU's timers read it: those of layers, of stages and of the ceilings."""
    clock = FakeClock()
    for module in ("device", "threads", "ceilings"):
        monkeypatch.setattr(f"layertime.backends.cpu.{module}.perf_counter", clock)
    return clock


def fix_ceilings(monkeypatch, *rates):
    """Successive measurements give these (GEMM, memory) pairs; the last one repeats."""
    left = list(rates or [(GEMM_CEILING, MEMORY_CEILING)])

    def ceilings(self, borrowed=()):
        gemm, memory = left.pop(0) if len(left) > 1 else left[0]
        return {"gemm_flops_per_s": gemm, "memory_bytes_per_s": memory, "call_overhead_s": 1e-5}

    monkeypatch.setattr(Cpu, "ceilings", ceilings)


def exactly(value):
    return pytest.approx(value, rel=1e-9)
