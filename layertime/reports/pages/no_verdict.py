"""What the pages say about a run that computes wrongly, or whose engine took no layer."""

from __future__ import annotations

from collections.abc import Sequence

from layertime.results.result import Result
from layertime.results.unused_engines import is_untried_plugin, misses_its_race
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


def unused_engine_lines(labels: Sequence[str], runs: Sequence[Result]) -> list[str]:
    lines = []
    for label, run in zip(labels, runs, strict=True):
        if misses_its_race(run, runs):
            place = "" if label == run.settings.conv else f" in {label}"
            end = ", and it gets no verdict" if is_untried_plugin(run, runs) else ""
            lines.append(f"{run.settings.conv} took no layer{place}: other kernels ran{end}.")
    return lines


def why_no_verdict(run: Result, race: Sequence[Result]) -> str:
    if run.wrong_layers:
        return "wrong results"
    return "took no layer" if is_untried_plugin(run, race) else ""


def run_mark(run: Result, race: Sequence[Result]) -> str:
    reason = why_no_verdict(run, race)
    return f" ({reason})" if reason else ""
