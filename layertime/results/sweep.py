"""Runs over a range of one setting, and where the lead changes hands."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import groupby

from layertime.results.noise import Noise
from layertime.results.result import Result
from layertime.results.shown import Shown
from layertime.results.unused_engines import misses_its_race
from layertime.units import number_text


@dataclass(kw_only=True)
class Point:
    value: float
    label: str
    run: int | None = None  # its place in the sweep's runs
    problem: str | None = None  # why there is no run
    interleaved: bool = False


@dataclass(frozen=True)
class Lead:
    """A stretch of values over which one rival is fastest, or none clearly is."""

    label: str | None
    first: float
    last: float


@dataclass(kw_only=True, repr=False)
class Sweep(Shown):
    net: str
    over: str
    points: list[Point] = field(default_factory=list)
    runs: list[Result] = field(default_factory=list)

    @property
    def labels(self) -> list[str]:
        return list(dict.fromkeys(point.label for point in self.points))

    def measured(self) -> list[tuple[Point, Result]]:
        return [(point, self.runs[point.run]) for point in self.points if point.run is not None]

    def run_labels(self) -> list[str]:
        return [f"{self.over} {point.value:.10g}, {point.label}" for point, _ in self.measured()]

    def contenders(self) -> list[tuple[Point, Result]]:
        """A wrong result cannot lead, and nor can an engine that took no layer."""
        return [
            (point, run)
            for point, run in self.measured()
            if not run.wrong_layers and not misses_its_race(run, self.runs)
        ]

    def leads(self) -> list[Lead]:
        values = sorted({point.value for point, _ in self.measured()})
        stretches = [(label, list(group)) for label, group in groupby(values, self._leader)]
        return [Lead(label, group[0], group[-1]) for label, group in stretches]

    def _leader(self, value: float) -> str | None:
        rivals = [pair for pair in self.contenders() if pair[0].value == value]
        if len(rivals) < min(sum(point.value == value for point, _ in self.measured()), 2):
            return None  # beating only those that cannot lead is no lead
        (point, best), *others = sorted(rivals, key=lambda pair: -throughput(pair[1]))
        for _, second in others[:1]:
            noise = Noise(second, best, ("", ""), point.interleaved)
            if noise.speedup(second.samples_ms, best.samples_ms).verdict != "faster":
                return None
        return point.label

    def crossover(self) -> str:
        """For example: cpu is faster up to batch 4, gpu 0 from batch 8."""
        if not self.runs:
            return "No point could run."
        if len(self.labels) == 1:
            if not self.contenders():
                return "Every point computes wrong results, so none is named the fastest."
            point, run = max(self.contenders(), key=lambda pair: throughput(pair[1]))
            right = " with right results" if len(self.contenders()) < len(self.runs) else ""
            return (
                f"The most images/s{right}, {number_text(throughput(run))}, came at {self.over} "
                f"{point.value:.10g}."
            )
        leads, clauses = self.leads(), list[str]()
        verb = "is faster " if len(self.labels) == 2 else "is fastest "
        for lead in leads:
            span = self._span(lead, leads)
            if lead.label is None:
                clauses.append(f"{'no' if clauses else 'No'} clear lead {span}")
            else:
                clauses.append(f"{lead.label} {verb}{span}")
                verb = ""  # once is enough
        return ", ".join(clauses) + "."

    def _span(self, lead: Lead, leads: list[Lead]) -> str:
        first, last = (f"{self.over} {value:.10g}" for value in (lead.first, lead.last))
        if len(leads) == 1:
            return f"at every {self.over} tried"
        if lead is leads[0]:
            return f"up to {last}"
        if lead is leads[-1]:
            return f"from {first}"
        return f"at {first}" if first == last else f"from {first} to {lead.last:.10g}"


def throughput(run: Result) -> float:
    """Images/s over whichever directions ran."""
    return run.images_per_s or run.forward_images_per_s
