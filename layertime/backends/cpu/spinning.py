"""Stops the threads that a library leaves spinning, or else waits for them.

After a product, OpenBLAS's threads look for more work for 2**28 clock cycles, a tenth of a second.
Whatever runs meanwhile shares the cores with them.

It takes another limit only from its environment, as it loads. Its functions that would read that
again must stop all its threads, under the feet of whoever else is using them, and NumPy 2.5 hides
them. So we write the variable that holds the limit, which decides only when an idle thread sleeps.
"""

from __future__ import annotations

import ctypes
from functools import cache
from time import perf_counter, process_time, thread_time

from layertime.backends.cpu.library_variables import private_uint32

_POSSIBLE_CYCLES = [2**power for power in range(4, 31)]
NO_SPIN = _POSSIBLE_CYCLES[0]
SHORT_SPIN = 2**20  # a third of a millisecond, which bridges the gap between two products
WINDOW_S = 0.02  # systems count other threads' time in ticks of up to 16 ms
LONGEST_WAIT_S = 0.3  # a host program's thread may never stop
BUSY_SHARE = 0.25  # of one core


@cache
def spin_cycles(library: str) -> ctypes.c_uint32 | None:
    """The limit in this OpenBLAS. Builds on OpenMP have none, and stripped ones do not show it."""
    variable = private_uint32(library, "thread_timeout")
    return variable if variable is not None and variable.value in _POSSIBLE_CYCLES else None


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
