"""How far two runs' times can differ by chance. `docs/timing.md` has the measurements behind it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from statistics import fmean

from layertime.results.matching import batch_ratio
from layertime.results.result import UNKNOWN, Ceilings, Result
from layertime.results.statistics import (
    Estimate,
    Speedup,
    estimate,
    ratio_of,
    speedup,
    tests_for_look,
)

# The relative deviation from one process to the next, which no single process can see.
ALLOWANCE, LAYER_ALLOWANCE = 0.07, 0.15
MOST_FOREIGN_LOAD = 0.1
MOST_LOAD_DIFFERENCE = 0.02  # a neighbour's load lasts, so that repeats share it and hide it
MOST_CEILING_MOVE = 0.15  # a ceiling is a measurement too
_HEAVIEST_LOAD = 0.9
_HARDWARE = ("name", "device", "cores")
_CEILING_FACTS = (*_HARDWARE, "threads", "blas", "cuda")


@dataclass(frozen=True)
class Noise:
    """Of two runs, with their labels."""

    a: Result
    b: Result
    labels: tuple[str, str]
    interleaved: bool
    looks: int = 0

    def speedup(self, old: Sequence[float], new: Sequence[float], layers: int = 0) -> Speedup:
        """For each image. `layers` is how many are judged at once, or 0 for a whole net."""
        new, tests = self.per_batch(new), max(layers, 1)
        if self.interleaved:
            return speedup(old, new, paired=True, tests=tests * tests_for_look(self.looks))
        allowance = LAYER_ALLOWANCE if layers else ALLOWANCE
        [resolution] = self.per_batch([self.b.totals.resolution_ms])
        return ratio_of(
            _estimate(self.a, old, self.a.totals.resolution_ms, allowance),
            _estimate(self.b, new, resolution, allowance),
            tests,
            self.widening,
        )

    def per_batch(self, times: Sequence[float]) -> list[float]:
        """The second run's times, for as many images as the first has in a batch."""
        ratio = batch_ratio(self.a, self.b)
        return [time * ratio for time in times]

    @property
    def widening(self) -> float:
        """The causes overlap, since a busy machine lowers its ceilings. So the largest counts."""
        return max(self.causes.values(), default=1.0)

    @property
    def single_runs(self) -> list[str]:
        """Those that get the allowance."""
        runs = zip(self.labels, (self.a, self.b), strict=True)
        return [label for label, run in runs if not (self.interleaved or run.is_repeated)]

    @cached_property
    def causes(self) -> dict[str, float]:
        """What the runs recorded that could have changed their speed, and by what factor."""
        if self.interleaved:
            return {}
        causes = self._disturbance()
        for label, run in zip(self.labels, (self.a, self.b), strict=True):
            if len(run.ceiling_samples) == 2:  # over several processes, their spread shows it
                before, after = ([sample] for sample in run.ceiling_samples)
                causes |= _moves(before, after, f"during {label}")
        if _share_ceilings(self.a, self.b):
            causes |= _moves(_ceilings_of(self.a), _ceilings_of(self.b), "between the runs")
        return causes

    def _disturbance(self) -> dict[str, float]:
        """A run that loses half its cores may take twice as long. A load on both partly cancels."""
        loads = [_foreign_load(run) for run in (self.a, self.b)]
        least, most = sorted(min(load, _HEAVIEST_LOAD) for load in loads)
        if most <= MOST_FOREIGN_LOAD and most - least <= MOST_LOAD_DIFFERENCE:
            return {}
        disturbed = [
            f"{load:.0%} of the cores during {label}"
            for load, label in zip(loads, self.labels, strict=True)
            if load > MOST_LOAD_DIFFERENCE
        ]
        factor = (1 - least) / (1 - most) * (1 + least / 4)
        return {f"other processes took {' and '.join(disturbed)}": factor}


def _foreign_load(run: Result) -> float:
    return fmean([min(process.foreign_load or 0, 1) for process in run.processes] or [0])


def _estimate(
    run: Result, samples: Sequence[float], resolution: float, allowance: float
) -> Estimate:
    if not run.is_repeated:
        return estimate(samples, resolution, allowance)
    return replace(estimate(run.process_means(samples), least=2), mean=fmean(samples))


def _ceilings_of(run: Result) -> list[Ceilings]:
    return run.ceiling_samples if run.is_repeated else list(filter(None, [run.ceilings]))


def _moves(before: Sequence[Ceilings], after: Sequence[Ceilings], when: str) -> dict[str, float]:
    """One ceiling alone wanders a lot, so the two are taken together."""
    gemm, memory = (
        fmean(map(rate, after)) / fmean(map(rate, before))
        for rate in (attrgetter("gemm_flops_per_s"), attrgetter("memory_bytes_per_s"))
    )
    factor = max(gemm * memory, 1 / (gemm * memory)) ** 0.5
    if factor <= 1 + MOST_CEILING_MOVE:
        return {}
    phased_in = min(factor, (factor / (1 + MOST_CEILING_MOVE)) ** 2)
    return {
        f"the ceilings moved {when} (GEMM {gemm - 1:+.0%}, memory {memory - 1:+.0%})": phased_in
    }


def _share_ceilings(a: Result, b: Result) -> bool:
    """Whether they should have measured the same ones."""
    is_alike = all(a.machine.get(fact) == b.machine.get(fact) for fact in _CEILING_FACTS)
    return bool(
        a.ceilings and b.ceilings and is_alike and a.settings.precision == b.settings.precision
    )


def other_hardware(a: Result, b: Result) -> tuple[str, str] | None:
    """What each ran on, if they say so and it differs."""
    for fact in _HARDWARE:
        old, new = (run.machine.get(fact) or UNKNOWN for run in (a, b))
        if old != new and UNKNOWN not in (old, new):
            return (f"{old} cores", f"{new} cores") if fact == "cores" else (str(old), str(new))
    return None
