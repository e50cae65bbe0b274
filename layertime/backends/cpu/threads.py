"""Threads that pull pieces of work from a shared list, and time the stages of each piece.

NumPy lets go of the interpreter lock while it computes, so Python threads do run side by side.
With one BLAS thread each they beat BLAS's own threading, and they share the copies too.
"""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from time import perf_counter
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from layertime.errors import RunError
from layertime.support.units import ceil_div, round_up

Piece = TypeVar("Piece")
# NumPy copies rows shorter than its buffer through that buffer, which doubles the time of an
# operation on them. The default is 8192 values; below this, conversions of type slow down.
NUMPY_BUFFER = 1024


@contextlib.contextmanager
def numpy_settings() -> Iterator[None]:
    """For one thread. Values out of range are reported once for the run, not by every call."""
    with np.errstate(all="ignore"):  # which also restores the buffer's size
        np.setbufsize(NUMPY_BUFFER)
        yield


class Worker:
    """One thread's share of one job."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.laps: dict[str, float] = {}
        self.busy = self.mark = 0.0
        self.padded: dict[object, object] = {}  # the padding that its scratch holds, by owner

    def lap(self, stage: str) -> None:
        """Bill the time since the previous lap to `stage`."""
        now = perf_counter()
        self.laps[stage] = self.laps.get(stage, 0.0) + now - self.mark
        self.mark = now


class _Helper(NamedTuple):
    """It holds its turn while it works. The caller takes that to wait for a helper at work, or to
    turn away one that has not yet woken. Being re-entrant, it can be taken again after Ctrl-C."""

    worker: Worker
    inbox: _Inbox
    turn: threading.RLock


class _Job(Generic[Piece]):
    def __init__(
        self,
        task: Callable[[Worker, Piece], object],
        pieces: Sequence[Piece],
        helpers: list[_Helper],
    ) -> None:
        self.task, self.helpers = task, helpers
        # Threads may share a deque. An iterator is safe only under the interpreter lock, if at all.
        self.pieces = deque(pieces)
        self.error: BaseException | None = None

    def work(self, worker: Worker) -> None:
        try:
            # Each wakes two more, so that the caller does not spend its time waking them all.
            for helper in self.helpers[2 * worker.index :][:2] if self.pieces else ():
                helper.inbox.put((self, helper))
            start = worker.mark = perf_counter()
            while self.pieces:
                try:
                    piece = self.pieces.popleft()
                except IndexError:  # another thread has just taken the last
                    break
                self.task(worker, piece)
            worker.busy = perf_counter() - start
        except BaseException as error:
            self.stop(error)

    def stop(self, error: BaseException) -> None:
        """Leave no piece for anyone to start."""
        self.error = self.error or error
        self.pieces.clear()


_Inbox = SimpleQueue[tuple[_Job[Any], _Helper] | None]


class ThreadPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.stages: dict[str, float] = {}  # seconds of wall time, since it was last replaced
        self._inboxes: list[_Inbox] = []
        self._splits: dict[tuple[int, int, int], list[slice]] = {}  # kernels ask in every pass
        weakref.finalize(self, _dismiss, self._inboxes)

    def run(self, task: Callable[[Worker, Piece], object], pieces: Sequence[Piece]) -> None:
        """Call `task` on every piece. The calling thread is worker 0.

        However this ends, Ctrl-C included, no helper is still at work: the next layer's scratch
        lies in the same memory.
        """
        if len(pieces) == 1:
            task(self.caller(), pieces[0])
            return
        start = perf_counter()
        indices = range(1, min(self.size, len(pieces)))
        helpers = [_Helper(Worker(i), self._inbox(i), threading.RLock()) for i in indices]
        job, caller = _Job(task, pieces, helpers), Worker(0)
        started = finished = False
        while not finished:
            try:
                if not started:
                    started = True
                    job.work(caller)
                for helper in helpers:
                    helper.turn.acquire()
                finished = True
            except BaseException as error:
                job.stop(error)
        del job.task  # with its temporaries: a helper that has not woken still holds the job
        if job.error:
            raise job.error
        workers = [caller, *(helper.worker for helper in helpers)]
        if any(worker.laps for worker in workers):
            self._bill(workers, perf_counter() - start)

    def caller(self) -> Worker:
        """The calling thread, working on its own from now."""
        worker = Worker(0)
        worker.laps, worker.mark = self.stages, perf_counter()
        return worker

    @contextlib.contextmanager
    def alone(self, stage: str) -> Iterator[None]:
        """Bill `stage` for work that is too small to share."""
        start = perf_counter()
        yield
        self.stages[stage] = self.stages.get(stage, 0.0) + perf_counter() - start

    def _inbox(self, index: int) -> _Inbox:
        if len(self._inboxes) < index:
            inbox: _Inbox = SimpleQueue()
            try:
                threading.Thread(target=_serve, args=(inbox,), daemon=True).start()
            except RuntimeError:
                raise RunError(
                    f"The system let only {index} of {self.size} threads start.",
                    remedy=f"Pass -threads {index}, or raise the system's limits.",
                ) from None
            self._inboxes.append(inbox)
        return self._inboxes[index - 1]

    def _bill(self, workers: list[Worker], elapsed: float) -> None:
        """A stage's time is the mean over the workers, so that the stages add up to `elapsed`."""
        for worker in workers:
            if len(workers) > 1:
                worker.laps["wait"] = elapsed - worker.busy
            for stage, seconds in worker.laps.items():
                self.stages[stage] = self.stages.get(stage, 0.0) + seconds / len(workers)

    def threads_for(self, count: int, least: int) -> int:
        """How many pay for `count` units of work, if waking one costs as much as `least` units.

        Each adds that cost, while what it saves shrinks. The sum is smallest near the square root.
        """
        shares = count // max(least, 1)
        return max(min(self.size, shares, math.isqrt(2 * shares)), 1)

    def parts(self, count: int, ideal: int, least: int = 1) -> int:
        """Into how many pieces of at most `ideal` units to cut, with as many for each thread."""
        return min(round_up(ceil_div(count, max(ideal, 1)), self.threads_for(count, least)), count)

    def lengthened(self, count: int, ideal: int, least: int) -> int:
        """The Python of all the pieces runs in turn, so many threads need longer pieces."""
        return max(ideal, min(least * self.threads_for(count, least) // 2, 2 * ideal))

    def split(self, count: int, most: int, least: int = 1) -> list[slice]:
        """Cut `count` units into parts of at most `most`, as many for each thread."""
        if (key := (count, most, least)) not in self._splits:
            parts = self.parts(count, most, least)
            lead = min(least, most - ceil_div(count, parts or 1))
            self._splits[key] = self.slices(count, parts, lead)
        return self._splits[key]

    def slices(self, count: int, parts: int, lead: float = 0) -> list[slice]:
        """Even parts. But with one for each thread, the first is longer by about `lead`.

        That one is the caller's, which starts while the others wake. If it also ends last, it does
        not fall asleep waiting for them, only to be woken in its turn.
        """
        even = count / max(parts, 1)
        lead = max(min(lead, even - 1, even / 2), 0) if parts <= self.size else 0
        ends = [int(lead + (count - lead) * (i + 1) / parts + 0.5) for i in range(parts)]
        return list(map(slice, [0, *ends], ends))


def longest(parts: Sequence[slice]) -> int:
    most: int = max(part.stop - part.start for part in parts)
    return most


def _serve(inbox: _Inbox) -> None:
    # As a thread that only computes, it waits for a core instead of interrupting one at work.
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a sandbox may forbid it
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with numpy_settings():
        while order := inbox.get():
            job, helper = order
            if helper.turn.acquire(blocking=False):
                job.work(helper.worker)
                helper.turn.release()
            del order, job, helper  # an idle thread must not keep a net's arrays alive


def _dismiss(inboxes: list[_Inbox]) -> None:
    for inbox in inboxes:
        inbox.put(None)
