"""`-fail-if-slower`: it passes only a rival whose interval rules such a slowdown out."""

from __future__ import annotations

from dataclasses import dataclass

from layertime.errors import InputError, RunError
from layertime.results.comparison import Comparison, RivalComparison
from layertime.results.noise import other_hardware
from layertime.results.statistics import Speedup


@dataclass(frozen=True)
class Gate:
    percent: float

    def __post_init__(self) -> None:
        if not 0 <= self.percent < 1e9:
            raise InputError("-fail-if-slower takes a percentage from 0, such as 10.")

    def passes(self, found: Speedup) -> bool | None:
        """None if the interval holds slowdowns on both sides of the limit."""
        if found.low is None or found.high is None:
            return None
        least_speedup = 1 / (1 + self.percent / 100)
        if found.low >= least_speedup:
            return True
        return False if found.high < least_speedup and found.verdict == "slower" else None

    def enforce(self, comparison: Comparison) -> None:
        """A slowdown that is shown counts before another rival's that cannot be told."""
        doubts = []
        for pair in comparison.comparisons:
            if doubt := _obstacle(pair) or self._unclear(pair, comparison):
                doubts.append((pair.rival, *doubt))
            elif not self.passes(pair.total):
                raise RunError(
                    f"{pair.rival} takes {_longer(pair.speedup)} longer than {pair.baseline}, and "
                    f"at least {_longer(pair.high)}; -fail-if-slower allows {self.percent:g}%."
                )
        for rival, cause, remedy in doubts:
            raise InputError(
                f"-fail-if-slower cannot judge {rival}, because {cause}.", remedy=remedy
            )

    def _unclear(self, pair: RivalComparison, race: Comparison) -> tuple[str, str] | None:
        if self.passes(pair.total) is not None:
            return None
        cause = (
            f"it may take up to {_longer(pair.low)} longer than {pair.baseline}, but is not shown "
            f"to take over {self.percent:g}% longer"
        )
        if race.looks:
            return cause, "Raise -time-limit in a race under this flag, or use an idle machine."
        if race.interleaved:
            return cause, "Give more -iterations, or none: it then samples until it can tell."
        if pair.noise.single_runs:
            return cause, "Save each with `layertime time -repeats 10`, or race the two models."
        return cause, "Give more -repeats, on an idle machine."


def _obstacle(pair: RivalComparison) -> tuple[str, str] | None:
    """What no number of samples would mend, or that there are too few for any interval."""
    a, b = pair.noise.a, pair.noise.b
    if a.net.skipped or b.net.skipped:
        cause = "a net is partial, and the layers left out may have become slower"
        return cause, "Time whole nets: -plugin can supply a layer."
    if pair.why_no_verdict:
        return f"a rival {pair.why_no_verdict}", "Use a model that suits it."
    if pair.obstacle:
        return pair.obstacle, _how_to_time_alike(pair)
    if _phase_may_matter(pair):
        cause = f"the phase may change the work: {a.settings.phase} against {b.settings.phase}"
        return cause, "Time both with one -phase."
    if pair.nets_differ and not pair.noise.interleaved and (both := other_hardware(a, b)):
        cause = f"both the net and the hardware differ: {both[0]} against {both[1]}"
        return cause, "Time both on one machine."
    if pair.low is None:
        return "there are fewer than 3 samples", "Give more -iterations."
    return None


def _how_to_time_alike(pair: RivalComparison) -> str:
    runs = [(pair.baseline, pair.noise.a), (pair.rival, pair.noise.b)]
    for (export, run), (other, _) in (runs, runs[::-1]):
        is_forward_only = run.net.exported_for_inference and run.settings.gradients == "none"
        if is_forward_only and pair.scope == "forward":
            return (
                f"An export for inference runs forward only: time {other} again with -inference, "
                f"or {export} with -backward full."
            )
    return "Time both alike."


def _phase_may_matter(pair: RivalComparison) -> bool:
    """Only equal counts of work show that it does not, and a log has no counts."""
    a, b = pair.noise.a, pair.noise.b
    is_uncounted = any(layer.forward.flops is None for layer in (*a.layers, *b.layers))
    phases = {a.settings.phase, b.settings.phase}
    return phases == {"TRAIN", "TEST"} and (pair.nets_differ or is_uncounted)


def _longer(speedup: float | None) -> str:
    assert speedup
    return f"{1 / speedup - 1:.1%}"
