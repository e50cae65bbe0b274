"""How long to measure: a count, or a question that the samples must settle."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter

from layertime.backends.device import Profile
from layertime.errors import InputError
from layertime.options.table import DEFAULTS
from layertime.results.gate import Gate
from layertime.results.statistics import speedup, tests_for_look
from layertime.support import arguments

GATE_LOOKS = [16 << doubling for doubling in range(11)]  # after so many iterations

Iteration = tuple[Profile, Profile]  # forward, backward


@dataclass(frozen=True)
class Schedule:
    iterations: int | str | Gate = DEFAULTS["iterations"]  # or "auto"; or until a gate can tell
    warmup: int = DEFAULTS["warmup"]
    time_limit: float = DEFAULTS["time_limit"]  # seconds, unless the iterations are counted
    epoch_size: int | None = None
    clock: Callable[[], float] = perf_counter
    label: str = ""  # for the result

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

    def looks(self, count: int) -> int:
        """How often a gate has judged a race that ends after so many iterations."""
        if not isinstance(self.iterations, Gate):
            return 0
        return 1 + sum(look < count for look in GATE_LOOKS)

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
