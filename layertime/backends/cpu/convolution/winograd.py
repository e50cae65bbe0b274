"""Winograd's minimal filtering: m outputs of an r-tap filter from m + r − 1 multiplications.

Read the smallest case first, with its matrices written out: examples/engines/4_winograd.py.

Multiplying polynomials with m and r coefficients takes only n = m + r − 1 products: evaluate
both at n points, multiply the values, and interpolate. With Vₖ the matrix that evaluates k
coefficients at the points, that is  Vₙ⁻¹ [(Vᵣ w) ⊙ (Vₘ d)].  Filtering is its transpose:

    y = Vₘᵀ [(Vᵣ w) ⊙ (Vₙ⁻ᵀ x)]

Two dimensions apply the same matrices down and across. This file only makes the matrices;
`transformed.py` applies them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from layertime.backends.cpu.convolution.tiling import Axis, Transform
from layertime.backends.cpu.convolution.transformed import TransformedConvolution
from layertime.layers.base import Array
from layertime.support.units import ceil_div

# For each n, the finite points; infinity is the last. The first is 1, which makes plane 0 carry the
# bias. `tools/winograd_points.py` searches for sets that magnify rounding errors little. At n = 9
# the best that it finds are nearly twice as bad as at 8, which is already close to the tolerance.
POINTS = {
    3: (1, -1),
    4: (1, -1, 0),
    5: (1, -1.5, 0.25, -0.55),
    6: (1, -1, 0, 0.5, -2),
    7: (1, 2, 1 / 3, -0.25, -0.75, -1.5),
    8: (1, -1, 0, 0.55, -0.55, 1.8, -1.8),
}
LONGEST = max(POINTS)
# By the taps of the kernel's wider side. Longer transforms on both axes can exceed the tolerance.
LONGEST_ON_BOTH_AXES = {2: 8, 3: 8, 4: 7, 5: 7, 6: 5, 7: 5}


def evaluation(points: Sequence[float], coefficients: int) -> Array:
    """Vandermonde's matrix. A polynomial's value "at infinity" is its leading coefficient."""
    finite = np.vander(np.array(points, float), coefficients, increasing=True)
    return np.vstack([finite, np.eye(coefficients)[-1]])


def one_axis(axis: Axis) -> tuple[Array, Array, Array]:
    """B, G and the transpose of A."""
    n = axis.length
    if axis.outputs == 1:  # nothing can be saved, and the plain dot product rounds least
        return np.eye(n), np.eye(n), np.ones((n, 1))
    points = POINTS[n]
    b = np.linalg.inv(evaluation(points, n)).T
    return b, evaluation(points, axis.taps), evaluation(points, axis.outputs)


class Winograd:
    parts = 1

    def axes(
        self, taps: int, size: int, pad: int | None, outputs: int, down: bool
    ) -> Iterable[Axis]:
        if taps >= LONGEST:
            return
        most = 1 if taps == 1 else min(LONGEST - taps + 1, outputs)
        for m in range(1, most + 1):
            n = m + taps - 1
            yield Axis(taps, length=n, inputs=n, outputs=m, tiles=ceil_div(outputs, m))

    def is_accurate(self, rows: Axis, columns: Axis) -> bool:
        """The two axes' errors multiply, and a wide kernel's weight gradient suffers most."""
        if rows.outputs == 1 or columns.outputs == 1:  # that axis is not transformed
            return True
        shorter = min(rows.length, columns.length)
        return shorter <= LONGEST_ON_BOTH_AXES[max(rows.taps, columns.taps)]

    def plane_grid(self, rows: Axis, columns: Axis) -> tuple[int, int]:
        return rows.length, columns.length

    def matrices(self, rows: Axis, columns: Axis) -> tuple[Transform, Array, Transform]:
        b, g, a = zip(one_axis(rows), one_axis(columns), strict=True)
        return Transform(b[0], b[1][None]), np.kron(g[0], g[1]), Transform(a[0], a[1][None])

    def describe(self, rows: Axis, columns: Axis) -> str:
        return f"F({rows.outputs}×{columns.outputs}, {rows.taps}×{columns.taps})"


class WinogradConvolution(TransformedConvolution):
    method = Winograd()
