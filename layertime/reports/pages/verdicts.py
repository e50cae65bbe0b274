"""Words a verdict, or the reason that `results/verdicts.py` gives for none."""

from __future__ import annotations

import math
from collections.abc import Sequence

from layertime.reports.document import ABSENT
from layertime.results.comparison import Comparison
from layertime.results.result import Result
from layertime.results.statistics import Speedup
from layertime.results.sweep import Sweep
from layertime.results.verdicts import RAN_EAGERLY, TOOK_NO_LAYER, WRONG
from layertime.support.units import listing

FARTHEST_SHOWN = 100  # an end that lies further from the speed-up than this factor is shown as open


def speedup_cells(speedup: Speedup) -> list[str]:
    value = ABSENT if speedup.speedup is None else f"{factor_text(speedup.speedup)}×"
    interval = ABSENT
    if (ratio := speedup.speedup) and (low := speedup.low) and (high := speedup.high):
        start = factor_text(low, like=ratio) if low > ratio / FARTHEST_SHOWN else "0"
        end = factor_text(high, like=ratio) if high < ratio * FARTHEST_SHOWN else "∞"
        interval = f"{start}–{end}"
    return [value, interval, speedup.verdict_text]


def factor_text(factor: float, like: float | None = None) -> str:
    """Two decimals, or as many as show two digits of `like`, which is by default the factor."""
    size = like or factor
    decimals = 1 - math.floor(math.log10(size)) if 0 < size < 0.1 else 2
    return f"{factor:.{decimals}f}"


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
    return run_mark(WRONG) if any(run.wrong_layers for run in runs) else ""


def run_mark(reason: str) -> str:
    return f" ({reason})" if reason else ""
