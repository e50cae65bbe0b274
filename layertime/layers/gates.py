"""Activations that newer nets use: straight-line sigmoids, and those built on the Gaussian."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from layertime.layers.activation import Activation
from layertime.layers.base import Array, Shape, Strict

# The error function, which NumPy lacks.
#
# erf(x) = tanh(x · g(x²)), where g is smooth enough for a polynomial. The factor x keeps the
# relative error small near 0, and tanh flattens out as erf does, which hides most of g's error
# further out.

SINGLE_LIMIT, DOUBLE_LIMIT = 4.5, 6.0  # from here on, erf rounds to 1
# g in powers of x², highest first: a least-squares fit to the relative error of erf.
SINGLE = (
    1.46675e-7,
    -5.7436567e-6,
    8.8035762e-5,
    -6.2065962e-4,
    -1.9105597e-4,
    0.10276883,
    1.1283793,
)
DOUBLE_DEGREE = 28


def erf(xp: Any, x: Array) -> Array:
    if x.dtype == np.float64:
        x = xp.clip(x, -DOUBLE_LIMIT, DOUBLE_LIMIT)
        # More powers of x² would cancel each other, so these are powers of a u in [-1, 1].
        g = _polynomial(_double_coefficients(), 32 / (x * x + 12) - 5 / 3)
    else:
        x = xp.clip(x, -SINGLE_LIMIT, SINGLE_LIMIT)
        g = _polynomial(SINGLE, x * x)
    g *= x
    return xp.tanh(g)


def _polynomial(coefficients: Sequence[float], u: Array) -> Array:
    """Horner's rule, in place."""
    highest, *middle, constant = coefficients
    total = highest * u
    for coefficient in middle:
        total += coefficient
        total *= u
    total += constant
    return total


@cache
def _double_coefficients() -> list[float]:
    """Those of the polynomial in u that meets g at Chebyshev's points, highest power first."""

    def g(u: float) -> float:
        x = math.sqrt(32 / (u + 5 / 3) - 12)
        return 0.5 * math.log1p(2 * math.erf(x) / math.erfc(x)) / x  # atanh(erf(x)) / x

    points = np.cos(np.pi * (np.arange(DOUBLE_DEGREE + 1) + 0.5) / (DOUBLE_DEGREE + 1))
    coefficients: list[float] = np.linalg.solve(np.vander(points), [g(u) for u in points]).tolist()
    return coefficients


# GELU's tanh form is x/2 · (1 + tanh(LINEAR · x + CUBIC · x³)).
LINEAR = math.sqrt(2 / math.pi)
CUBIC = 0.044715 * LINEAR


class HardSigmoid(Activation, Strict):
    types = ("HardSigmoid",)
    block = "hard_sigmoid_param"
    settings = "alpha:float=0.2 beta:float=0.5"
    reads_bottoms, reads_tops = False, True

    def value(self, xp: Any, x: Array) -> Array:
        return xp.clip(self.config["alpha"] * x + self.config["beta"], 0, 1)

    def slope(self, xp: Any, x: Array, y: Array) -> Array:
        return ((y > 0) & (y < 1)) * y.dtype.type(self.config["alpha"])


class HardSwish(Activation, Strict):
    types = ("HardSwish",)
    flops_per_element = (5, 6)

    def value(self, xp: Any, x: Array) -> Array:
        return x * xp.clip(x / 6 + 0.5, 0, 1)

    def slope(self, xp: Any, x: Array, y: Array) -> Array:
        return (abs(x) < 3) * (x / 3 + 0.5) + (x >= 3)


class Erf(Activation, Strict):
    types = ("Erf",)
    functions = ("erf", "exp")

    def value(self, xp: Any, x: Array) -> Array:
        return erf(xp, x)

    def slope(self, xp: Any, x: Array, y: Array) -> Array:
        return 2 / math.sqrt(math.pi) * xp.exp(-x * x)


class GELU(Activation, Strict):
    """x times the chance that a standard Gaussian is below x."""

    types = ("GELU",)
    block = "gelu_param"
    settings = "approximate:bool"
    flops_per_element = (8, 16)

    def setup(self) -> list[Shape]:
        self.approximate: bool = self.config["approximate"]
        self.functions = ("tanh",) if self.approximate else ("erf", "exp")
        return super().setup()

    def _chance(self, xp: Any, x: Array) -> Array:
        if self.approximate:
            return 0.5 * xp.tanh(x * (CUBIC * x * x + LINEAR)) + 0.5
        return 0.5 * erf(xp, x * math.sqrt(0.5)) + 0.5

    def value(self, xp: Any, x: Array) -> Array:
        return x * self._chance(xp, x)

    def slope(self, xp: Any, x: Array, y: Array) -> Array:
        chance = self._chance(xp, x)
        if self.approximate:
            density = chance * (1 - chance) * (6 * CUBIC * x * x + 2 * LINEAR)
        else:
            density = xp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
        return chance + x * density
