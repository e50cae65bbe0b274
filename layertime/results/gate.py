"""`-fail-if-slower`"""

from __future__ import annotations

from layertime.errors import InputError, RunError
from layertime.results.comparison import Comparison
from layertime.results.noise import other_hardware


def caveats(comparison: Comparison, percent: float) -> list[str]:
    """What a reader must know before trusting the gate."""
    found = []
    for pair in comparison.comparisons:
        if hardware := other_hardware(pair.noise.a, pair.noise.b):
            found.append(
                f"DIFFERENT HARDWARE: {pair.baseline} ran on {hardware[0]} and {pair.rival} on "
                f"{hardware[1]}, so -fail-if-slower judges the machines too. For a change in the "
                "model, time both on one machine."
            )
        if not pair.total.low or pair.slower_by_more_than(percent):
            continue
        missed = 1 / pair.total.low - 1
        if missed > percent / 100 or (pair.total.verdict == "unknown" and missed > 0):
            if comparison.interleaved:
                advice = "more -iterations"
            elif pair.noise.single_runs:
                advice = "runs from `layertime time -repeats`"
            else:
                advice = "more -repeats, on an idle machine"
            found.append(
                f"-fail-if-slower passes {pair.rival}, but could have missed a slowdown of up to "
                f"{missed:.1%}. To narrow that, use {advice}."
            )
    return found


def enforce(comparison: Comparison, percent: float) -> None:
    for pair in comparison.comparisons:
        rival, speedup = pair.rival, pair.total.speedup
        if speedup is None or pair.total.low is None:
            cause, remedy = pair.obstacle or "there are fewer than 3 samples", "Time both alike."
            if pair.why_no_verdict:
                cause, remedy = f"a rival {pair.why_no_verdict}", "Use a model that suits it."
            raise InputError(
                f"-fail-if-slower cannot judge {rival}, because {cause}.", remedy=remedy
            )
        if pair.slower_by_more_than(percent):
            raise RunError(
                f"{rival} takes {1 / speedup - 1:.1%} longer than {pair.baseline}; "
                f"-fail-if-slower allows {percent:g}%."
            )
