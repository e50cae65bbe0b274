"""The timing loop: warm up, take turns, and stop.

It only measures. What a contestant runs, whether its values are right and what its times mean are
decided elsewhere. One sample is an `Iteration`: the times of a forward and a backward pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from layertime.measure.schedule import TARGET_UNCERTAINTY, Iteration, Schedule, totals_of
from layertime.results.statistics import LEAST_SAMPLES, mean_uncertainty
from layertime.support.progress import Progress

LEAST_AUTO_ITERATIONS, MOST_AUTO_ITERATIONS = 5, 1000


class Contestant(Protocol):
    def sample(self) -> Iteration:
        """Runs forward and backward once, and gives their times."""

    def settle(self) -> None:
        """Waits until its threads are idle, so that the next contestant does not pay for them."""


def warm_up(contestants: Sequence[Contestant], rounds: int, progress: Progress) -> None:
    """A first iteration is slow: it touches new memory, fills caches and wakes the processor.

    The pass in which `verify/` looks at a net's values is one, and `timing.py` counts it as such.
    """
    for done in range(rounds):
        progress("warming up", done, rounds)
        _take_turns(contestants, done)


def take_samples(
    contestants: Sequence[Contestant],
    taken: Sequence[list[Iteration]],
    schedule: Schedule,
    progress: Progress,
) -> None:
    """`taken` has a list of samples for each contestant. An interrupt loses only the last round."""
    start, earlier = schedule.clock(), len(taken[0])
    while not _is_done(schedule, taken, elapsed := schedule.clock() - start, earlier):
        done = len(taken[0])
        progress("timing", *_how_far(schedule, done, elapsed))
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
        if count > 1 or rounds_done == 0:  # alone, once is enough to notice spinning threads
            contestants[index].settle()
    return [latest[index] for index in range(count)]


def _how_far(schedule: Schedule, done: int, elapsed: float) -> tuple[int, int]:
    """Towards the count or the time limit, whichever is nearer."""
    if isinstance(schedule.iterations, int) and schedule.is_exact:
        return done, schedule.iterations
    counted = done / schedule.planned if schedule.planned else 0
    return int(100 * max(counted, elapsed / schedule.time_limit)), 100


def _is_done(
    schedule: Schedule, taken: Sequence[list[Iteration]], elapsed: float, earlier: int
) -> bool:
    """A stated count is exact. Any other run ends once it has its answer, or is out of time."""
    done = len(taken[0])
    if schedule.planned:
        after_another = elapsed + elapsed / max(done - earlier, 1)  # none starts that would overrun
        is_late = done >= LEAST_SAMPLES and after_another > schedule.time_limit
        return done >= schedule.planned or is_late or schedule.is_settled(taken)
    if isinstance(schedule.iterations, int):
        return done >= schedule.iterations
    if done >= LEAST_SAMPLES and elapsed >= schedule.time_limit:
        return True
    if schedule.iterations == "auto":
        return done >= MOST_AUTO_ITERATIONS or all(map(is_certain, taken))
    return schedule.gate_can_tell(taken)


def is_certain(samples: Sequence[Iteration]) -> bool:
    """Whether their mean is known to ±2%. That takes four times the samples at twice the spread."""
    if len(samples) < LEAST_AUTO_ITERATIONS:
        return False
    return mean_uncertainty(totals_of(samples)) <= TARGET_UNCERTAINTY
