"""Limits BLAS's threads while nets run, and gives the host program its own count back.

Most libraries have one count for the whole process. If each net restored what it had found, one
that starts while another runs would find 1, and leave that behind. So such a count is saved when
the first limit begins, and restored when the last ends.

So is the time for which OpenBLAS's idle threads spin. After a product they look for more work for
2**28 clock cycles, a tenth of a second, and whatever runs meanwhile shares the cores with them.

OpenMP's threads are limited too, since a plug-in may call a library such as PyTorch.
"""

from __future__ import annotations

import contextlib
import ctypes
import sys
import threading
from collections.abc import Iterator
from functools import cache, lru_cache
from time import perf_counter, process_time, thread_time
from typing import Any

from threadpoolctl import ThreadpoolController

from layertime.backends.cpu.symbols import private_uint32

_POSSIBLE_CYCLES = [2**power for power in range(4, 31)]
NO_SPIN = _POSSIBLE_CYCLES[0]
SHORT_SPIN = 2**20  # a third of a millisecond, which bridges the gap between two products
WINDOW_S = 0.02  # systems count other threads' time in ticks of up to 16 ms
LONGEST_WAIT_S = 0.3  # a host program's thread may never stop
BUSY_SHARE = 0.25  # of one core

_lock = threading.RLock()
_limits: dict[int, list[int]] = {}  # each thread's nested limits, the innermost last
_host_counts: dict[Any, int] = {}  # by library, from before the first limit
_host_spins: dict[Any, int] = {}


def controller() -> Any:
    """A plug-in's import may bring a library of its own, as SciPy's does."""
    return _controller(len(sys.modules))


@lru_cache(maxsize=1)
def _controller(_imported_modules: int) -> Any:
    return ThreadpoolController()


def numpys_blas() -> dict[str, Any]:
    """What threadpoolctl knows of it, if anything."""
    loaded = controller().select(user_api="blas").info()
    found = [info for info in loaded if "numpy" in info["filepath"]] or loaded
    return found[0] if found else {}


@contextlib.contextmanager
def limited_to(count: int) -> Iterator[None]:
    thread = threading.get_ident()
    with _lock:
        if not _limits:
            _note_the_hosts_settings()
        found = {library: library.num_threads for library in _host_counts}
        _limits.setdefault(thread, []).append(count)
    try:
        with _lock:
            for library in found:
                _apply(library, count, _fewest_wanted(library))
            _set_spins()
        yield
    finally:
        with _lock:
            _limits[thread].pop()
            if not _limits[thread]:
                del _limits[thread]
            for library, own_count in found.items():
                _apply(library, own_count, _fewest_wanted(library))
            _set_spins()


def _note_the_hosts_settings() -> None:
    _host_counts.clear()
    _host_spins.clear()
    for library in controller().lib_controllers:
        _host_counts[library] = library.num_threads
        is_openblas = library.internal_api == "openblas"
        if is_openblas and (cycles := spin_cycles(library.filepath)) is not None:
            _host_spins[library] = cycles.value


def _set_spins() -> None:
    """Where BLAS is down to one thread, no work can come for the others."""
    for library, hosts in _host_spins.items():
        ours = SHORT_SPIN if _fewest_wanted(library) > 1 else NO_SPIN
        if (cycles := spin_cycles(library.filepath)) is not None:
            cycles.value = ours if _limits else hosts


def _fewest_wanted(library: Any) -> int:
    return min((nested[-1] for nested in _limits.values()), default=_host_counts[library])


def _apply(library: Any, for_this_thread: int, for_the_process: int) -> None:
    """The two differ only where threads overlap, so a lone thread never has to ask which holds."""
    if for_this_thread != for_the_process and _is_shared(library):
        library.set_num_threads(for_the_process)
    else:
        library.set_num_threads(for_this_thread)
    # Newer threadpoolctl lets only the thread that set OpenBLAS's count set it again, until that
    # thread leaves a `limit` block. This empty one gives the other threads their turn.
    with _no_library().limit():
        pass


@cache
def _no_library() -> Any:
    return controller().select(user_api=[])


def _is_shared(library: Any) -> bool:
    """Whether another thread can change this one's count. Trying it is the way to tell.

    It can't in MKL and builds on OpenMP, nor while the host program holds a limit of its own.
    """
    before = library.num_threads
    trial = threading.Thread(target=library.set_num_threads, args=(2 if before == 1 else 1,))
    try:
        trial.start()
    except RuntimeError:
        return True
    trial.join()
    return bool(library.num_threads != before)


@cache
def spin_cycles(library: str) -> ctypes.c_uint32 | None:
    """The limit in this OpenBLAS. Builds on OpenMP have none, and stripped ones do not show it.

    OpenBLAS takes another limit only from its environment, as it loads. Its functions that would
    read that again must stop all its threads, under the feet of whoever else is using them, and
    NumPy 2.5 hides them. So we write the variable itself, which decides only when a thread sleeps.
    """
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
