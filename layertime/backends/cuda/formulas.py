"""Which formula of `kernels/formulas.cu` computes each activation, and with what settings."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from layertime.backends.cuda.sources import enumerator
from layertime.backends.kernel import UnsupportedError
from layertime.layers import activation, gates
from layertime.layers.base import Layer


class Formula(NamedTuple):
    name: str
    a: float = 0
    b: float = 0
    c: float = 0
    functions: tuple[str, ...] = ()  # the transcendental ones that it evaluates

    def arguments(self) -> tuple[int, tuple[float, ...]]:
        """A kernel's `formula` and `settings`."""
        return enumerator(self.name), (self.a, self.b, self.c)


def _power(layer: activation.Power) -> Formula:
    if layer.power == 0:
        return Formula("AFFINE", 0, 1)
    name = {1: "AFFINE", 2: "SQUARE", 0.5: "ROOT"}.get(layer.power, "POWER")
    return Formula(name, layer.scale, layer.shift, layer.power, layer.functions)


def _gelu(layer: gates.GELU) -> Formula:
    if layer.approximate:
        return Formula("GELU_BY_TANH", functions=EXP)
    return Formula("GELU", functions=("erf", "exp"))


EXP = ("exp",)
FORMULAS: dict[type[Layer], Callable[[Any], Formula]] = {
    activation.ReLU: lambda f: Formula("RELU", f.leak, f.ceiling),
    activation.ReLU6: lambda f: Formula("RELU", f.leak, f.ceiling),
    activation.PReLU: lambda f: Formula("RELU", 0, math.inf),  # the kernel reads the leaks
    activation.Sigmoid: lambda f: Formula("SIGMOID", functions=EXP),
    activation.TanH: lambda f: Formula("TANH", functions=("tanh",)),
    activation.AbsVal: lambda f: Formula("ABS"),
    activation.BNLL: lambda f: Formula("SOFTPLUS", functions=("exp", "log")),
    activation.ELU: lambda f: Formula("ELU", f.config["alpha"], functions=EXP),
    activation.Swish: lambda f: Formula("SWISH", f.config["beta"], functions=EXP),
    activation.Mish: lambda f: Formula("MISH", functions=EXP),
    activation.Clip: lambda f: Formula("CLIP", f.low, f.high),
    activation.Threshold: lambda f: Formula("THRESHOLD", f.config["threshold"]),
    activation.Power: _power,
    activation.Exp: lambda f: Formula("EXP", f.rate * f.scale, f.rate * f.shift, functions=EXP),
    activation.Log: lambda f: Formula("LOG", f.scale, f.shift, 1 / f.rate, ("log",)),
    gates.HardSigmoid: lambda f: Formula("HARD_SIGMOID", f.config["alpha"], f.config["beta"]),
    gates.HardSwish: lambda f: Formula("HARD_SWISH"),
    gates.Erf: lambda f: Formula("ERF", functions=("erf", "exp")),
    gates.GELU: _gelu,
}


def has_formula(layer: Layer | None) -> bool:
    return layer is None or type(layer) in FORMULAS


def formula_of(layer: Layer | None) -> Formula:
    if layer is None:
        return Formula("IDENTITY")
    if not has_formula(layer):
        raise UnsupportedError(f"there is no GPU formula for {layer.spec.type}")
    return FORMULAS[type(layer)](layer)
