"""The timing loop: warm up, take turns, and stop.

It only measures. What a contestant runs, whether its values are right and what its times mean are
decided elsewhere.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from layertime.measure.schedule import Iteration, Schedule
from layertime.results.statistics import LEAST_SAMPLES
from layertime.support.progress import Progress


class Contestant(Protocol):
    def sample(self) -> Iteration:
        """Runs forward and backward once, and gives their times."""

    def settle(self) -> None:
        """Waits until its threads are idle, so that the next contestant does not pay for them."""


def warm_up(contestants: Sequence[Contestant], rounds: int, progress: Progress) -> None:
    """A first iteration is slow: it touches new memory, fills caches and wakes the processor."""
    for done in range(rounds):
        progress("warming up", done, rounds)
        _take_turns(contestants, done)


def take_samples(
    contestants: Sequence[Contestant],
    taken: Sequence[list[Iteration]],
    schedule: Schedule,
    progress: Progress,
) -> None:
    """Adds to each contestant's list in `taken`, so that an interrupt loses only the last round."""
    start = schedule.clock()
    while not _is_done(schedule, taken, elapsed := schedule.clock() - start):
        done = len(taken[0])
        if isinstance(schedule.iterations, int):
            progress("timing", done, schedule.iterations)
        else:
            progress("timing", int(100 * elapsed / schedule.time_limit), 100)
        for samples, latest in zip(taken, _take_turns(contestants, done), strict=True):
            samples.append(latest)


def _take_turns(contestants: Sequence[Contestant], rounds_done: int) -> list[Iteration]:
    """One sample of each.

    A machine's speed drifts, with its heat and its other work. Samples that lie side by side in
    time meet the same machine, so their ratio is steady even when their times are not. The order
    rotates, so that no contestant is always the first.
    """
    count, latest = len(contestants), {}
    for turn in range(count):
        index = (rounds_done + turn) % count
        latest[index] = contestants[index].sample()
        if count > 1 or rounds_done == 0:  # a lone one only has to find out if it leaves any busy
            contestants[index].settle()
    return [latest[index] for index in range(count)]


def _is_done(schedule: Schedule, taken: Sequence[list[Iteration]], elapsed: float) -> bool:
    """A stated count is exact. Any other run ends once it has its answer, or is out of time."""
    done = len(taken[0])
    if isinstance(schedule.iterations, int):
        return done >= schedule.iterations
    return (done >= LEAST_SAMPLES and elapsed >= schedule.time_limit) or schedule.is_settled(taken)
