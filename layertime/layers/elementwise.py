"""Tables of functions that go value for value, and the layers that round to whole numbers.

Every blob holds floats. False and true are 0 and 1, and an integer is a float without a fraction.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from layertime.layers.base import (
    MANY,
    POSITIVE,
    Array,
    Arrays,
    Shape,
    Strict,
    Tensors,
    Values,
    mask,
)
from layertime.layers.broadcasting import RULE, broadcast_shape, summed_to
from layertime.layers.work import Wanted

Function = Callable[..., Array]  # of numpy or cupy, and then the bottoms


class Formula(NamedTuple):
    value: str | Function  # a name is that of a function in NumPy and CuPy
    slopes: tuple[Function | None, ...]  # one for each bottom; None if it gets no gradient
    functions: tuple[str, ...] = ()
    domain: Values | None = None  # of the last bottom
    masks: int = 0  # how many of its first bottoms are false or true


def _smooth(name: str, slope: Function, domain: Values | None = None) -> Formula:
    return Formula(name, (slope,), (name,), domain)


def _flat(xp: Any, *bottoms: Array) -> int:
    """As in PyTorch, a staircase has a gradient, and it is 0."""
    return 0


def _quotient(xp: Any, a: Array, b: Array) -> Array:
    """Towards 0, and exact: the a / b of large numbers could be rounded up to a whole one."""
    return (a - xp.fmod(a, b)) / b


WITHIN_ONE = Values(-0.9, 0.9)

# These have the names of ONNX's operators, unless it has none for them.
FORMULAS = {
    "Acos": _smooth("arccos", lambda xp, x: -1 / xp.sqrt(1 - x * x), WITHIN_ONE),
    "Acosh": _smooth("arccosh", lambda xp, x: 1 / xp.sqrt(x * x - 1), Values(1.1, 3)),
    "Asin": _smooth("arcsin", lambda xp, x: 1 / xp.sqrt(1 - x * x), WITHIN_ONE),
    "Asinh": _smooth("arcsinh", lambda xp, x: 1 / xp.sqrt(x * x + 1)),
    "Atan": _smooth("arctan", lambda xp, x: 1 / (x * x + 1)),
    "Atanh": _smooth("arctanh", lambda xp, x: 1 / (1 - x * x), WITHIN_ONE),
    "Cos": _smooth("cos", lambda xp, x: -xp.sin(x)),
    "Cosh": _smooth("cosh", lambda xp, x: xp.sinh(x)),
    "Sin": _smooth("sin", lambda xp, x: xp.cos(x)),
    "Sinh": _smooth("sinh", lambda xp, x: xp.cosh(x)),
    "Tan": _smooth("tan", lambda xp, x: xp.cos(x) ** -2, WITHIN_ONE),
    "Softsign": Formula(lambda xp, x: x / (1 + abs(x)), (lambda xp, x: (1 + abs(x)) ** -2,)),
    "Ceil": Formula("ceil", (_flat,)),
    "Floor": Formula("floor", (_flat,)),
    "Round": Formula("rint", (_flat,)),
    "Sign": Formula("sign", (_flat,)),
    "IsInf": Formula("isinf", (None,)),
    "IsNaN": Formula("isnan", (None,)),
    "Equal": Formula("equal", (None, None)),
    "Greater": Formula("greater", (None, None)),
    "GreaterOrEqual": Formula("greater_equal", (None, None)),
    "Less": Formula("less", (None, None)),
    "LessOrEqual": Formula("less_equal", (None, None)),
    "Not": Formula("logical_not", (None,), masks=1),
    "And": Formula("logical_and", (None, None), masks=2),
    "Or": Formula("logical_or", (None, None), masks=2),
    "Xor": Formula("logical_xor", (None, None), masks=2),
    "Where": Formula(
        "where", (None, lambda xp, c, a, b: c != 0, lambda xp, c, a, b: c == 0), masks=1
    ),
    "Mod": Formula("mod", (lambda xp, a, b: 1, lambda xp, a, b: -(a // b)), domain=POSITIVE),
    "Fmod": Formula(
        "fmod", (lambda xp, a, b: 1, lambda xp, a, b: -_quotient(xp, a, b)), domain=POSITIVE
    ),
    "Quotient": Formula(_quotient, (None, None), domain=POSITIVE),
}


class Pointwise(Strict):
    """Each value of the top is a function of one value of each bottom. The bottoms broadcast."""

    keeps_layout = True
    formula: Formula

    def setup(self) -> list[Shape]:
        top: Shape = ()
        for index, shape in enumerate(self.bottoms):
            if (wider := broadcast_shape(top, shape)) is None:
                cause = f"{self.describe(index)} does not broadcast with those before it."
                raise self.error(cause, remedy=RULE)
            top = wider
        self.functions, self.reads_bottoms = self.formula.functions, any(self.formula.slopes)
        return [top]

    def passes_gradient(self, bottom: int) -> bool:
        return self.formula.slopes[bottom] is not None

    def accepts(self, bottom: int) -> Values | None:
        if bottom < self.formula.masks:
            return mask(self.bottoms[bottom])
        return self.formula.domain if bottom == len(self.bottoms) - 1 else None

    def backward_flops(self, wanted: Wanted) -> int:
        return super().backward_flops(wanted) * sum(wanted.bottoms)

    def forward(self, t: Tensors) -> Arrays:
        if isinstance(value := self.formula.value, str):
            return [getattr(t.xp, value)(*t.bottoms)]
        return [value(t.xp, *t.bottoms)]

    def backward(self, t: Tensors) -> Arrays:
        return [
            summed_to(t.dy * slope(t.xp, *t.bottoms), diff.shape)
            if slope and diff is not None
            else None
            for slope, diff in zip(self.formula.slopes, t.bottom_diffs, strict=False)
        ]


class Elementwise(Pointwise):
    types = tuple(FORMULAS)
    bottom_count = (0, MANY)

    def setup(self) -> list[Shape]:
        self.formula = FORMULAS[self.spec.type]
        count = len(self.formula.slopes)
        self._check_count("bottom", len(self.bottoms), count, count)
        self.flops_per_element = (4, 4) if self.formula.functions else (1, 2)
        return super().setup()


def whole_range(type: str) -> tuple[int, int]:
    """The least and the greatest value of BOOL, or of a type such as INT8 or UINT16."""
    bits = 1 if type == "BOOL" else int(type.lstrip("UINT"))
    low = -(2 ** (bits - 1)) if type.startswith("INT") else 0
    return low, low + 2**bits - 1


class Cast(Pointwise):
    """Drops the fraction, and wraps around as that type does. BOOL is true for all but 0."""

    types = ("Cast",)
    block = "cast_param"
    settings = "to:INT64|INT32|INT16|INT8|UINT64|UINT32|UINT16|UINT8|BOOL"
    flops_per_element = (1, 0)

    def setup(self) -> list[Shape]:
        self.formula = Formula(self._cast, (None,))
        return super().setup()

    def _cast(self, xp: Any, x: Array) -> Array:
        if self.config["to"] == "BOOL":
            return x != 0
        if self.config["to"] in ("INT32", "INT64"):  # floats are inexact long before these wrap
            return xp.trunc(x)
        low, high = whole_range(self.config["to"])
        return (xp.trunc(x) - low) % float(high - low + 1) + low


class Rescaling(Pointwise):
    """Between real numbers and whole steps of `scale`, of which step `zero_point` stands for 0.

    A second and a third bottom take the place of those two settings.
    """

    bottom_count = (1, 3)

    def grid(self, given: Arrays) -> tuple[Array, Array]:
        scale = given[0] if given else self.config["scale"]
        return scale, given[1] if given[1:] else self.config["zero_point"]

    def accepts(self, bottom: int) -> Values | None:
        return POSITIVE if bottom == 1 else None


class Quantize(Rescaling):
    """As in PyTorch's training, the gradient passes the rounding, but not the type's limits."""

    types = ("Quantize",)
    block = "quantize_param"
    settings = "scale:float=1 zero_point:float=0 to:UINT8|INT8|UINT16|INT16|UINT4|INT4|UINT2|INT2"
    flops_per_element = (5, 7)

    def setup(self) -> list[Shape]:
        self.low, self.high = whole_range(self.config["to"])
        self.formula = Formula(self._value, (self._slope, None, None))
        return super().setup()

    def _steps(self, xp: Any, x: Array, given: Arrays) -> Array:
        scale, zero_point = self.grid(given)
        return xp.rint(x / scale) + zero_point

    def _value(self, xp: Any, x: Array, *given: Array) -> Array:
        return xp.clip(self._steps(xp, x, given), self.low, self.high)

    def _slope(self, xp: Any, x: Array, *given: Array) -> Array:
        steps = self._steps(xp, x, given)
        return ((steps >= self.low) & (steps <= self.high)).astype(x.dtype) / self.grid(given)[0]


class Dequantize(Rescaling):
    types = ("Dequantize",)
    block = "dequantize_param"
    settings = "scale:float=1 zero_point:float=0"
    flops_per_element = (2, 1)

    def setup(self) -> list[Shape]:
        self.formula = Formula(self._value, (lambda xp, x, *given: self.grid(given)[0], None, None))
        return super().setup()

    def _value(self, xp: Any, x: Array, *given: Array) -> Array:
        scale, zero_point = self.grid(given)
        return (x - zero_point) * scale


class DynamicQuantize(Strict):
    """Spreads the whole bottom, and 0, over UINT8. The other tops are the scale and zero point."""

    types = ("DynamicQuantize",)
    top_count = (3, 3)
    keeps_layout = True
    flops_per_element = (7, 0)

    def setup(self) -> list[Shape]:
        return [self.bottoms[0], (), ()]

    def passes_gradient(self, bottom: int) -> bool:
        return False

    def forward(self, t: Tensors) -> Arrays:
        xp = t.xp
        low, high = xp.minimum(t.x.min(), 0), xp.maximum(t.x.max(), 0)
        scale = (high - low) / 255
        scale = scale + (scale == 0)  # for a bottom of zeros, any will do
        zero_point = xp.rint(-low / scale)
        return [xp.clip(xp.rint(t.x / scale) + zero_point, 0, 255), scale, zero_point]

    def backward(self, t: Tensors) -> Arrays:
        return [None]
