"""Threads that pull pieces of work from a shared list, and time the stages of each piece.

NumPy lets go of the interpreter lock while it computes, so Python threads do run side by side.
With one BLAS thread each they beat BLAS's own threading, and they share the copies too.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from time import perf_counter
from typing import Any, Generic, TypeVar

import numpy as np

Piece = TypeVar("Piece")


class Worker:
    """One thread's share of one job."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.laps: dict[str, float] = {}
        self.busy = self.mark = 0.0

    def lap(self, stage: str) -> None:
        """Bill the time since the previous lap to `stage`."""
        now = perf_counter()
        self.laps[stage] = self.laps.get(stage, 0.0) + now - self.mark
        self.mark = now


class _Job(Generic[Piece]):
    def __init__(self, task: Callable[[Worker, Piece], object], pieces: Iterator[Piece]) -> None:
        self.task, self.pieces = task, pieces
        self.error: BaseException | None = None

    def work(self, worker: Worker) -> None:
        start = worker.mark = perf_counter()
        try:
            for piece in self.pieces:
                self.task(worker, piece)
        except BaseException as error:  # Ctrl-C too: the others must stop before it travels on
            self.error = error
            deque(self.pieces, maxlen=0)
        worker.busy = perf_counter() - start


_Order = tuple[_Job[Any], Worker, threading.Lock]


class Team:
    def __init__(self, size: int) -> None:
        self.size = size
        self.stages: dict[str, float] = {}  # seconds of wall time, since it was last replaced
        self._inboxes: list[SimpleQueue[_Order | None]] = []
        weakref.finalize(self, _dismiss, self._inboxes)

    def run(self, task: Callable[[Worker, Piece], object], pieces: Sequence[Piece]) -> None:
        """Call `task` on every piece. The calling thread is worker 0."""
        start = perf_counter()
        job = _Job(task, iter(pieces))
        workers = [Worker(index) for index in range(max(min(self.size, len(pieces)), 1))]
        turns = [self._send(job, worker) for worker in workers[1:]]
        job.work(workers[0])
        for turn in turns:
            turn.acquire()  # waits for a helper at work; turns away one that has not yet woken
        if job.error:
            raise job.error
        if any(worker.laps for worker in workers):
            self._bill(workers, perf_counter() - start)

    def _send(self, job: _Job[Piece], worker: Worker) -> threading.Lock:
        if len(self._inboxes) < worker.index:
            self._inboxes.append(SimpleQueue())
            threading.Thread(target=_serve, args=(self._inboxes[-1],), daemon=True).start()
        turn = threading.Lock()
        self._inboxes[worker.index - 1].put((job, worker, turn))
        return turn

    def _bill(self, workers: list[Worker], elapsed: float) -> None:
        for worker in workers:
            if len(workers) > 1:
                worker.laps["wait"] = elapsed - worker.busy
            for stage, seconds in worker.laps.items():
                self.stages[stage] = self.stages.get(stage, 0.0) + seconds / len(workers)

    def split(self, count: int, ideal: int, least: int = 1) -> list[slice]:
        """Cut `count` units into even parts of about `ideal`, as many for each thread.

        Parts do not shrink below `least` just to occupy more threads.
        """
        parts = self.parts(count, ideal, least)
        return [slice(count * i // parts, count * (i + 1) // parts) for i in range(parts)]

    def parts(self, count: int, ideal: int, least: int = 1) -> int:
        needed = -(-count // max(ideal, 1))
        shared_evenly = -(-needed // self.size) * self.size
        return max(needed, min(shared_evenly, count // max(least, 1)))


def _serve(inbox: SimpleQueue[_Order | None]) -> None:
    np.seterr(all="ignore")  # values out of range are reported once, after the run
    while order := inbox.get():
        job, worker, turn = order
        if turn.acquire(blocking=False):
            job.work(worker)
            turn.release()
        del order, job  # an idle thread must not keep a net's arrays alive


def _dismiss(inboxes: list[SimpleQueue[_Order | None]]) -> None:
    for inbox in inboxes:
        inbox.put(None)
