"""Searches for the points at which Winograd's method rounds least, and rates those in use.

    python tools/winograd_points.py

Any distinct points give the exact answer in exact arithmetic. In float32, each product is off by a
small share of its own size, and an output is a sum of products that are far larger than it and
mostly cancel. `magnification` is how much larger, for random data: the factor by which the method
multiplies the direct algorithm's rounding error along one axis. Two axes multiply their factors.

Large points make large powers, and close points make a large inverse. So good sets hold small
numbers, their negatives and their reciprocals, and even the best get worse quickly as they grow.
"""

from __future__ import annotations

import numpy as np

from layertime.backends.cpu.convolution.winograd import POINTS, evaluation

SIZES = (0.2, 0.25, 1 / 3, 0.4, 0.5, 0.55, 0.6, 2 / 3, 0.75, 1, 4 / 3, 1.5, 1.8, 2, 2.5, 3, 4, 5)
CANDIDATES = (0, *SIZES, *(-size for size in SIZES))
RESTARTS = 20


def magnification(points: tuple[float, ...]) -> float:
    """The worst over every kernel length, and over the output and both gradients."""
    n = len(points) + 1
    b = np.linalg.inv(evaluation(points, n)).T
    worst = 0.0
    for taps in range(2, n):
        outputs = n - taps + 1
        g, a = evaluation(points, taps), evaluation(points, outputs)
        # Each pass multiplies by two of the matrices, and sums back through the third. The direct
        # algorithm would add up `terms` products for one value.
        passes = [(a, b, g, taps), (g, a, b, outputs), (b, a, g, min(taps, outputs))]
        for back, first, second, terms in passes:
            product_variances = (first**2).sum(1) * (second**2).sum(1)
            worst = max(worst, (product_variances @ back**2).max() / terms)
    return float(np.sqrt(worst))


def improve(points: tuple[float, ...]) -> tuple[float, ...]:
    """Change one point at a time while that helps. The first stays 1, to carry the bias."""
    while True:
        neighbours = [
            (*points[:place], candidate, *points[place + 1 :])
            for place in range(1, len(points))
            for candidate in CANDIDATES
            if candidate not in points
        ]
        best = min(neighbours, key=magnification)
        if magnification(best) >= magnification(points):
            return points
        points = best


def search(n: int) -> tuple[float, ...]:
    random, others = np.random.default_rng(n), [point for point in CANDIDATES if point != 1]
    starts = [(1, *random.choice(others, n - 2, replace=False)) for _ in range(RESTARTS)]
    return min(map(improve, starts), key=magnification)


def describe(points: tuple[float, ...]) -> str:
    return f"{magnification(points):6.1f}×  {' '.join(f'{point:.2g}' for point in points)}"


def main() -> None:
    for n in range(min(POINTS), max(POINTS) + 2):
        print(f"n = {n}\n  found  {describe(search(n))}")
        if n in POINTS:
            print(f"  in use {describe(POINTS[n])}")


if __name__ == "__main__":
    main()
