"""The fastest that this CPU multiplies matrices and moves memory, on the kernels' own threads."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from layertime.backends.cpu.host import usable_cores
from layertime.backends.cpu.team import Team, Worker

GEMM_SIDE = 960  # not a power of two, at which rows collide in cache
STREAM_BYTES = 2**28  # several times any cache
GEMM_SECONDS, STREAM_SECONDS = 0.6, 0.15  # an idle core may take a while to join in


def _best_time(action: Callable[[], object], seconds: float = STREAM_SECONDS) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        start = perf_counter()
        action()
        times.append(perf_counter() - start)
    return min(times)


def measure_ceilings(team: Team, dtype: Any, spare_bytes: int) -> dict[str, float]:
    return {
        "gemm_flops_per_s": _gemm_rate(team, dtype),
        "memory_bytes_per_s": _memory_rate(team, max(min(STREAM_BYTES, spare_bytes), 2**24)),
        "call_overhead_s": _call_overhead(team),
    }


def _gemm_rate(team: Team, dtype: Any) -> float:
    """All threads multiply at once, and each one's best time counts."""
    a, rates = np.ones((GEMM_SIDE, GEMM_SIDE), dtype), {}

    def task(worker: Worker, out: Any) -> None:
        rates[worker.index] = (
            2 * GEMM_SIDE**3 / _best_time(lambda: np.matmul(a, a, out=out), GEMM_SECONDS)
        )

    team.run(task, [np.empty_like(a) for _ in range(min(team.size, usable_cores()))])
    return sum(rates.values())


def _memory_rate(team: Team, size: int) -> float:
    """Bytes read plus bytes written, by the faster of a copy and an update in place."""
    data = np.ones(size // 4, np.float32)
    source, target = np.split(data, 2)
    halves, whole = team.split(len(source), 2**22), team.split(len(data), 2**22)
    copy = _best_time(lambda: team.run(lambda _, p: np.copyto(target[p], source[p]), halves))
    update = _best_time(lambda: team.run(lambda _, p: np.add(data[p], 1, out=data[p]), whole))
    return max(data.nbytes / copy, 2 * data.nbytes / update)


def _call_overhead(team: Team) -> float:
    """What handing out one trivial job costs."""
    tiny, rounds = np.ones(1), 200
    start = perf_counter()
    for _ in range(rounds):
        team.run(lambda *_: np.add(tiny, tiny), range(team.size))
    return (perf_counter() - start) / rounds
