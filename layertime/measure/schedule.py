"""How long to measure: a count, or a question that the samples must settle."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from time import perf_counter

from layertime.backends.device import Profile
from layertime.errors import InputError
from layertime.options.table import DEFAULTS
from layertime.results.gate import Gate
from layertime.results.statistics import mean_uncertainty, speedup, tests_for_look
from layertime.support import arguments

GATE_LOOKS = [16 << doubling for doubling in range(11)]  # after so many iterations
# Any other race's early looks, each with its k. That counts from the end, so that a race which
# goes the whole way keeps the largest share of the 5%, and with it the narrowest intervals.
RACE_LOOKS = {10: 3, 25: 2}
SECONDS_FOR_A_RIVAL = 30
TARGET_UNCERTAINTY = 0.02

Iteration = tuple[Profile, Profile]  # forward, backward


@dataclass(frozen=True)
class Race:
    """Interleaved rivals, each to be judged against the first, or in a sweep against the best."""

    batches: Sequence[int]
    seeks_leader: bool = False

    def is_settled(self, taken: Sequence[Sequence[Iteration]]) -> bool:
        """Layers do not hold it up: a tiny one may never be clear, and its interval says so."""
        if (look := RACE_LOOKS.get(len(taken[0]))) is None:
            return False
        pairs = zip(taken, self.batches, strict=True)
        times = [[total / batch for total in totals_of(own)] for own, batch in pairs]
        first, *others = sorted(times, key=fmean) if self.seeks_leader else times
        if not others:
            return mean_uncertainty(first) <= TARGET_UNCERTAINTY
        tests = tests_for_look(look)
        return all(speedup(first, other, paired=True, tests=tests).is_settled for other in others)


@dataclass(frozen=True)
class Schedule:
    iterations: int | str | Gate = DEFAULTS["iterations"]  # or "auto"; or until a gate can tell
    warmup: int = DEFAULTS["warmup"]
    time_limit: float = DEFAULTS["time_limit"]  # seconds of sampling, unless the count is exact
    epoch_size: int | None = None
    clock: Callable[[], float] = perf_counter
    label: str = ""  # for the result
    is_exact: bool = True  # or else a count is only the most: time, or a settled race, ends it
    has_stated_limit: bool = True
    race: Race | None = None

    def __post_init__(self) -> None:
        is_auto = isinstance(self.iterations, str) and self.iterations == "auto"
        if not (is_auto or isinstance(self.iterations, Gate)):
            count = arguments.count("-iterations, unless it is auto,", self.iterations, 1)
            arguments.store(self, iterations=count)
        if not isinstance(self.label, str):
            raise arguments.wrong_type("label", "a string", self.label)
        warmup = int(self.warmup) if isinstance(self.warmup, bool) else self.warmup
        arguments.store(
            self,
            warmup=arguments.count("-warmup", warmup, 0),
            epoch_size=arguments.optional_count("-epoch-size", self.epoch_size, 1, 10**15),
            time_limit=arguments.number("-time-limit", self.time_limit, "a number of seconds"),
        )
        if not 0 < self.time_limit < 1e9:
            raise InputError(
                f"-time-limit must be a positive number of seconds, not {self.time_limit}."
            )

    @property
    def planned(self) -> int | None:
        """The count, if the run may stop short of it."""
        return self.iterations if isinstance(self.iterations, int) and not self.is_exact else None

    def for_race(self, race: Race) -> Schedule:
        """Many rivals get more time, or each would have too few samples for a verdict."""
        if not self.planned:
            return self
        least = 0 if self.has_stated_limit else SECONDS_FOR_A_RIVAL * len(race.batches)
        return replace(self, race=race, time_limit=max(self.time_limit, least))

    def is_settled(self, taken: Sequence[Sequence[Iteration]]) -> bool:
        return self.race is not None and self.race.is_settled(taken)

    def looks(self, count: int, was_settled: bool = False) -> int:
        """The k of `tests_for_look`, for a race that has ended after so many iterations."""
        if isinstance(self.iterations, Gate):
            return 1 + sum(look < count for look in GATE_LOOKS)
        return RACE_LOOKS[count] if was_settled else int(self.race is not None)

    def gate_can_tell(self, taken: Sequence[Sequence[Iteration]]) -> bool:
        """It looks only now and then, and gives up at the last look."""
        assert isinstance(self.iterations, Gate)
        if (count := len(taken[0])) not in GATE_LOOKS[:-1]:
            return count == GATE_LOOKS[-1]
        baseline, *rivals = map(totals_of, taken)
        tests = tests_for_look(self.looks(len(baseline)))
        found = [speedup(baseline, rival, paired=True, tests=tests) for rival in rivals]
        verdicts = set(map(self.iterations.passes, found))
        return False in verdicts or None not in verdicts


def totals_of(iterations: Sequence[Iteration]) -> list[float]:
    return [forward.total + backward.total for forward, backward in iterations]
