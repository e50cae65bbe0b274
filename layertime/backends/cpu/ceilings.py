"""The fastest that this CPU multiplies matrices and moves memory, on the kernels' own threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from layertime.backends.cpu.host import usable_cores
from layertime.backends.cpu.threads import ThreadPool, Worker
from layertime.layers.base import Array

GEMM_SIDE = 960  # not a power of two, at which rows collide in cache
STREAM_BYTES = 2**28  # several times any cache
LEAST_STREAM_BYTES = 2**24
LEAST_BORROWED_BYTES, PIECE_BYTES = 2**20, 2**24
GEMM_SECONDS, STREAM_SECONDS = 0.4, 0.1  # an idle core may take a while to join in


def measure_ceilings(
    thread_pool: ThreadPool, dtype: Any, spare_bytes: int, borrowed: Sequence[Array]
) -> dict[str, float]:
    return {
        "gemm_flops_per_s": _gemm_rate(thread_pool, dtype),
        "memory_bytes_per_s": _memory_rate(thread_pool, _memory_to_stream(borrowed, spare_bytes)),
        "call_overhead_s": _call_overhead(thread_pool),
    }


def _best_time(action: Callable[[], object], seconds: float) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        start = perf_counter()
        action()
        times.append(perf_counter() - start)
    return min(times)


def _gemm_rate(thread_pool: ThreadPool, dtype: Any) -> float:
    """All threads multiply at once, and each one's best time counts."""
    a = np.ones((GEMM_SIDE, GEMM_SIDE), dtype)
    rates = {}

    def task(worker: Worker, out: Array) -> None:
        seconds = _best_time(lambda: np.matmul(a, a, out=out), GEMM_SECONDS)
        rates[worker.index] = 2 * GEMM_SIDE**3 / seconds

    thread_pool.run(task, [np.empty_like(a) for _ in range(min(thread_pool.size, usable_cores()))])
    return sum(rates.values())


def _memory_to_stream(borrowed: Sequence[Array], spare_bytes: int) -> list[Array]:
    """Flat blocks of integers: the borrowed arrays' own memory, and new memory for the rest."""
    blocks, missing = [], STREAM_BYTES
    for array in borrowed:
        if missing > 0 and array.nbytes >= LEAST_BORROWED_BYTES:
            blocks.append(array.ravel("K").view(np.uint32)[: missing // 4])
            missing -= blocks[-1].nbytes
    new_bytes = min(missing, max(spare_bytes, LEAST_STREAM_BYTES))
    try:
        return [*blocks, np.ones(new_bytes // 4, np.uint32)]
    except MemoryError:  # the threads and their BLAS buffers have taken what was spare
        return [*blocks, np.ones(min(missing, LEAST_STREAM_BYTES) // 4, np.uint32)]


def _memory_rate(thread_pool: ThreadPool, blocks: list[Array]) -> float:
    """Bytes read plus bytes written. OR with 0 reads and writes every value, and changes none."""
    pieces = [
        block[part] for block in blocks for part in thread_pool.split(len(block), PIECE_BYTES // 4)
    ]

    def stream() -> None:
        thread_pool.run(lambda _, piece: np.bitwise_or(piece, 0, out=piece), pieces)

    return 2 * sum(block.nbytes for block in blocks) / _best_time(stream, STREAM_SECONDS)


def _call_overhead(thread_pool: ThreadPool) -> float:
    """What handing out one trivial job costs."""
    tiny, rounds = np.ones(1), 200
    start = perf_counter()
    for _ in range(rounds):
        thread_pool.run(lambda *_: np.add(tiny, tiny), range(thread_pool.size))
    return (perf_counter() - start) / rounds
