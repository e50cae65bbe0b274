"""What the pages say about a run that gets no verdict."""

from __future__ import annotations

from collections.abc import Sequence

from layertime.results.comparison import Comparison
from layertime.results.result import Result
from layertime.results.sweep import Sweep
from layertime.results.verdicts import RAN_EAGERLY, TOOK_NO_LAYER
from layertime.units import listing


def wrong_lines(labels: Sequence[str], runs: Sequence[Result]) -> list[str]:
    """One for each such run."""
    lines = []
    for label, run in zip(labels, runs, strict=True):
        if not run.wrong_layers:
            continue
        first, others = run.wrong_layers[0], [each.layer for each in run.wrong_layers[1:]]
        fault = "is not finite"
        if first.error is not None:
            fault = (
                f"is off by {first.error:.1e} of its largest value, "
                f"where {first.tolerance:.0e} is allowed"
            )
        also = f" It is also wrong in {listing(others)}." if others else ""
        lines.append(
            f"{label} computes wrong results, so it gets no verdict: the {first.array} of "
            f"{first.layer} {fault}.{also}"
        )
    return lines


def wrong_mark(*runs: Result) -> str:
    return " (wrong results)" if any(run.wrong_layers for run in runs) else ""


def no_verdict_lines(labels: Sequence[str], race: Comparison | Sweep) -> list[str]:
    lines = wrong_lines(labels, race.runs)
    for label, run in zip(labels, race.runs, strict=True):
        reason, engine = race.why_no_verdict(run), run.settings.conv
        if reason == TOOK_NO_LAYER:
            place = "" if label == engine else f" in {label}"
            lines.append(
                f"{engine} took no layer{place}: other kernels ran, and it gets no verdict."
            )
        elif reason == RAN_EAGERLY:
            lines.append(f"{label} ran eagerly, so it gets no verdict.")
    return lines


def run_mark(reason: str) -> str:
    return f" ({reason})" if reason else ""
