"""Runs over a range of one setting, and where the lead changes hands."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import groupby

from layertime.results.displayable import Displayable
from layertime.results.noise import Noise
from layertime.results.result import Result
from layertime.results.verdicts import why_no_verdict
from layertime.support.units import number_text


@dataclass(kw_only=True)
class Point:
    value: float
    label: str
    run: int | None = None  # its place in the sweep's runs
    problem: str | None = None  # why there is no run
    interleaved: bool = False
    looks: int = 0  # as in a comparison


@dataclass(frozen=True)
class Lead:
    """A stretch of values over which one rival is fastest, or none clearly is."""

    label: str | None
    first: float
    last: float


@dataclass(kw_only=True, repr=False)
class Sweep(Displayable):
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

    def rival_labels(self) -> list[str]:
        """The same with the rival first, as a legend wants them."""
        return [f"{point.label}, {self.over} {point.value:.10g}" for point, _ in self.measured()]

    def why_no_verdict(self, run: Result) -> str:
        return why_no_verdict(run, self.runs, is_sweep=True)

    def contenders(self) -> list[tuple[Point, Result]]:
        return [(point, run) for point, run in self.measured() if not self.why_no_verdict(run)]

    @property
    def has_rates(self) -> bool:
        return all(run.net.batch for run in self.runs)

    @property
    def is_forward_only(self) -> bool:
        """Only then is an iteration's time a latency."""
        return all(run.backward_s is None for run in self.runs)

    def best(self) -> tuple[Point, Result]:
        return min(self.contenders(), key=self._cost)

    def _cost(self, measured: tuple[Point, Result]) -> float:
        _, run = measured
        return 1 / rate if self.has_rates and (rate := throughput(run)) else run.mean_ms

    def leads(self) -> list[Lead]:
        values = sorted({point.value for point, _ in self.measured()})
        stretches = groupby(values, lambda value: (self._leader(value), self._is_contested(value)))
        spans = [(label, list(group)) for (label, _), group in stretches]
        return [Lead(label, span[0], span[-1]) for label, span in spans]

    def _is_contested(self, value: float) -> bool:
        """Beating only those that cannot lead is no lead."""
        runners = sum(point.value == value for point, _ in self.measured())
        return sum(point.value == value for point, _ in self.contenders()) >= min(runners, 2)

    def _leader(self, value: float) -> str | None:
        if not self._is_contested(value):
            return None
        rivals = [pair for pair in self.contenders() if pair[0].value == value]
        (point, best), *others = sorted(rivals, key=self._cost)
        for _, second in others[:1]:
            noise = Noise(second, best, ("", ""), point.interleaved, point.looks)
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
            point, run = self.best()
            right = (
                " of the runs that get a verdict" if len(self.contenders()) < len(self.runs) else ""
            )
            if self.has_rates:
                best = f"The most images/s{right}, {number_text(throughput(run) or 0)}"
            else:
                best = f"The shortest iteration{right}, {number_text(run.mean_ms)} ms"
            return f"{best}, came at {self.over} {point.value:.10g}."
        leads, clauses = self.leads(), list[str]()
        verb = "is faster " if len(self.labels) == 2 else "is fastest "
        for lead in leads:
            span = self._span(lead, leads)
            if lead.label is None:
                what = "clear lead" if self._is_contested(lead.first) else "verdict"
                clauses.append(f"{'no' if clauses else 'No'} {what} {span}")
            else:
                clauses.append(f"{lead.label} {verb}{span}")
                verb = ""  # once is enough
        leaves_some_out = len(self.contenders()) < len(self.runs) and any(x.label for x in leads)
        if leaves_some_out:
            clauses.append("of the runs that get a verdict")
        return ", ".join(clauses) + "."

    def _span(self, lead: Lead, leads: list[Lead]) -> str:
        first, last = (f"{self.over} {value:.10g}" for value in (lead.first, lead.last))
        if len(leads) == 1:
            return f"at {'every' if lead.label else 'any'} {self.over} tried"
        if lead is leads[0]:
            return f"up to {last}"
        if lead is leads[-1]:
            return f"from {first}"
        return f"at {first}" if first == last else f"from {first} to {lead.last:.10g}"


def throughput(run: Result) -> float | None:
    """Images/s over whichever directions ran."""
    return run.images_per_s or run.forward_images_per_s
