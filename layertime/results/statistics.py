"""Spreads, and confidence intervals for means and their ratios."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import NormalDist, fmean

LEAST_SAMPLES = 3
# Two copies of one net differ by about this much, from where their arrays happen to lie.
MARGIN = 0.02


@dataclass(frozen=True)
class Speedup:
    """The baseline's time over the rival's, with a 95% interval."""

    speedup: float | None = None
    low: float | None = None
    high: float | None = None
    verdict: str = "unknown"


def spread(samples: Sequence[float]) -> float | None:
    """The standard deviation over the mean."""
    if len(samples) < 2 or not fmean(samples):
        return None
    return math.sqrt(_variance(_relative(samples)))


def mean_uncertainty(samples: Sequence[float]) -> float:
    """Half of the mean's 95% interval, as a share of the mean."""
    if len(samples) < LEAST_SAMPLES:
        return math.inf
    return student_t(0.05, len(samples) - 1) * (spread(samples) or 0) / math.sqrt(len(samples))


def speedup(
    baseline: Sequence[float], rival: Sequence[float], paired: bool, tests: int = 1
) -> Speedup:
    """The ratio of the means. Its interval is Student's, on the logarithm.

    Interleaved samples are `paired`, which cancels drift. With many `tests` at once, the verdict
    uses a wider interval (Bonferroni), so that the chance of any false one stays at 5%.
    """
    if not fmean(baseline) or not fmean(rival):
        return Speedup()
    ratio = fmean(baseline) / fmean(rival)
    if min(len(baseline), len(rival)) < LEAST_SAMPLES:
        return Speedup(ratio)
    a, b = _relative(baseline), _relative(rival)
    if paired and len(a) == len(b):
        variance = _variance([x - y for x, y in zip(a, b, strict=True)]) / len(a)
        freedom = len(a) - 1
    else:  # Welch
        of_a, of_b = _variance(a) / len(a), _variance(b) / len(b)
        variance, noise = of_a + of_b, of_a**2 / (len(a) - 1) + of_b**2 / (len(b) - 1)
        freedom = int(variance**2 / noise + 1e-9) if noise else len(a) + len(b) - 2
    error = math.sqrt(variance)
    reach = math.exp(student_t(0.05, freedom) * error)
    sure = abs(math.log(ratio)) - student_t(0.05 / tests, freedom) * error > math.log1p(MARGIN)
    verdict = "same" if not sure else "faster" if ratio > 1 else "slower"
    return Speedup(ratio, ratio / reach, ratio * reach, verdict)


@lru_cache(maxsize=1024)
def student_t(chance: float, freedom: int) -> float:
    """The t that Student's distribution exceeds, on either side, with this chance."""
    if freedom > 200:
        z = NormalDist().inv_cdf(1 - chance / 2)
        return z + (z**3 + z) / (4 * freedom)
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if _inside(middle, freedom) < 1 - chance else (low, middle)
    return math.sqrt(freedom) * math.tan(low)


def _inside(angle: float, freedom: int) -> float:
    """P(|T| < √freedom · tan(angle)): a finite series for whole degrees of freedom."""
    odd, cosine = freedom % 2, math.cos(angle)
    term, total = cosine if odd else 1.0, 0.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    return 2 / math.pi * (angle + math.sin(angle) * total) if odd else math.sin(angle) * total


def _relative(samples: Sequence[float]) -> list[float]:
    mean = fmean(samples)
    return [sample / mean for sample in samples]


def _variance(values: Sequence[float]) -> float:
    mean = fmean(values)
    return math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1)
