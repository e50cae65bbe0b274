"""Spreads, and confidence intervals for means and their ratios."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import NormalDist, covariance, fmean, quantiles

LEAST_SAMPLES = 3
# Two copies of one net differ by about this much, from where their arrays happen to lie.
MARGIN = 0.02
SAME_WITHIN = 0.05
_WIDEST_REACH = 1e6  # of an interval, as a factor on either side
_MANY = 10**6  # degrees of freedom, at which Student's distribution is the normal one


@dataclass(frozen=True)
class Speedup:
    """The baseline's time over the rival's, with a 95% interval."""

    speedup: float | None = None
    low: float | None = None
    high: float | None = None
    verdict: str = "unknown"

    @property
    def verdict_text(self) -> str:
        """An interval too wide for a verdict is "unclear"; without one, nothing is known."""
        return "unclear" if self.verdict == "unknown" and self.low is not None else self.verdict

    @property
    def is_settled(self) -> bool:
        """Whether a race may stop for it. Few samples clear MARGIN by chance more often."""
        if self.low is None or self.high is None:
            return False
        return self.verdict == "same" or max(self.low, 1 / self.high) > 1 + SAME_WITHIN


def added_up(series: Sequence[Sequence[float]]) -> list[float]:
    """Sample by sample. An empty series adds nothing."""
    return [sum(times) for times in zip(*filter(None, series), strict=False)]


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


def percentile(samples: Sequence[float], percent: int) -> float | None:
    """None unless at least one sample's worth lies beyond it; but any sample has a median."""
    if percent > 50 and len(samples) * (100 - percent) < 100:
        return None
    if len(samples) == 1:
        return samples[0]
    return quantiles(samples, n=100, method="inclusive")[percent - 1]


@dataclass(frozen=True)
class Estimate:
    """A mean time. Its variances are relative to it."""

    mean: float
    variance: float = 0.0  # as its samples show
    freedom: int = 0  # 0 if there are too few for that
    unseen: float = 0.0  # what they cannot show
    fastest: float = 0.0  # its least sample, over the mean


def estimate(
    samples: Sequence[float],
    resolution: float = 0,
    allowance: float = 0,
    least: int = LEAST_SAMPLES,
) -> Estimate:
    """Samples that were cut to multiples of a `resolution` hide spread, up to half of it."""
    mean = fmean(samples)
    if not mean or len(samples) < least:
        return Estimate(mean)
    variance = _variance(_relative(samples)) + (resolution / 2 / mean) ** 2
    return Estimate(
        mean, variance / len(samples), len(samples) - 1, allowance**2, min(samples) / mean
    )


def speedup(
    baseline: Sequence[float], rival: Sequence[float], paired: bool, tests: int = 1
) -> Speedup:
    """The ratio of the means. Interleaved samples are `paired`, which cancels drift."""
    a, b = estimate(baseline), estimate(rival)
    if not (paired and a.freedom and a.freedom == b.freedom):
        return ratio_of(a, b, tests)
    together = covariance(_relative(baseline), _relative(rival)) / len(baseline)
    return _judged(a.mean / b.mean, *_reaches(a, b, together, 0.05 / tests, a.freedom))


def tests_for_look(look: int) -> int:
    """Each look at growing samples is another chance of a false verdict.

    So look k gets 1 / (k (k + 1)) of the 5%. Those shares add up to 1, however many there are.
    """
    return max(look * (look + 1), 1)


def ratio_of(a: Estimate, b: Estimate, tests: int = 1, widening: float = 1) -> Speedup:
    """With Welch's degrees of freedom, and each end then moved out by a factor of `widening`.

    With many `tests` at once it is wider (Bonferroni), so the chance of any false verdict stays 5%.
    """
    if not a.mean or not b.mean:
        return Speedup()
    if not a.freedom or not b.freedom:
        return Speedup(a.mean / b.mean)
    variance = a.variance + b.variance + a.unseen + b.unseen
    noise = a.variance**2 / a.freedom + b.variance**2 / b.freedom
    freedom = round(min(variance**2 / noise, _MANY)) if noise else _MANY
    unseen = student_t(0.05 / tests, freedom) * math.sqrt(a.unseen + b.unseen)
    seen = _reaches(a, b, 0, 0.05 / tests, freedom)
    return _judged(a.mean / b.mean, *(math.hypot(x, unseen) + math.log(widening) for x in seen))


def _reaches(a: Estimate, b: Estimate, together: float, chance: float, freedom: int) -> list[float]:
    """How far the ratio may lie below its estimate and above it, as logarithms.

    Fieller's interval holds each factor f with (1 - f)² ≤ t² (var a - 2 f `together` + f² var b).
    One stall can put 0 within t errors of a mean. But times are positive, and of all that could
    come, a share of at least (chance / 2)^(1 / n) is no faster than the fastest of n samples.
    """
    t, reaches = student_t(chance, freedom), []
    top, both, bottom = (1 - t**2 * variance for variance in (a.variance, together, b.variance))
    root = both + math.sqrt(max(both**2 - top * bottom, 0))
    for own, other, fieller in ((a, b, top), (b, a, bottom)):
        floor = own.fastest * (chance / 2) ** (1 / (own.freedom + 1))
        by_floor = floor / (1 + t * math.sqrt(other.variance))
        share = max(
            min(fieller / root, 1) if min(fieller, root) > 0 else 0, by_floor, 1 / _WIDEST_REACH
        )
        reaches.append(-math.log(share))
    return reaches


def _judged(ratio: float, down: float, up: float) -> Speedup:
    below, above = (math.exp(min(reach, math.log(_WIDEST_REACH))) for reach in (down, up))
    low, high = ratio / below, ratio * above
    if low > 1 + MARGIN or high < 1 / (1 + MARGIN):
        return Speedup(ratio, low, high, "faster" if ratio > 1 else "slower")
    is_same = low >= 1 - SAME_WITHIN and high <= 1 + SAME_WITHIN
    return Speedup(ratio, low, high, "same" if is_same else "unknown")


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
