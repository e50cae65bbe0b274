"""Waits for threads that a library leaves spinning.

After a product, OpenBLAS's threads look for more work for 2**28 clock cycles, a tenth of a second.
Whatever runs meanwhile shares the cores with them.
"""

from __future__ import annotations

from time import perf_counter, process_time, thread_time

WINDOW_S = 0.02  # systems count other threads' time in ticks of up to 16 ms
LONGEST_WAIT_S = 0.3  # a host program's thread may never stop
BUSY_SHARE = 0.25  # of one core


def wait_for_other_threads() -> bool:
    """Whether any was busy."""
    deadline = perf_counter() + LONGEST_WAIT_S
    was_busy = False
    while perf_counter() < deadline and _share_of_other_threads() > BUSY_SHARE:
        was_busy = True
    return was_busy


def _share_of_other_threads() -> float:
    start, before = perf_counter(), process_time() - thread_time()
    while (elapsed := perf_counter() - start) < WINDOW_S:
        pass  # after a sleep, the next net would start on a core that had slowed down
    return (process_time() - thread_time() - before) / elapsed
