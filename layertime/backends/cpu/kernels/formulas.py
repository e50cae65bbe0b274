"""Each activation as a few NumPy calls on one piece of a blob. `layers/activation.py` defines them.

Every kernel that applies an activation, alone or fused, takes it from here. So a new one is one
class: `value` writes y, which may be x itself, and `slope` returns dy/dx. Neither allocates; `s`
has spare arrays of the piece's shape. `slope` gets a usable x only if the layer `reads_bottoms`,
and y only if it `reads_tops`.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from layertime.backends.cpu.base import Spare, Spares, Temporaries, positive, repeated
from layertime.backends.cpu.threads import Worker
from layertime.layers import activation, gates
from layertime.layers.base import Array, Arrays, Layer

MISH_IS_IDENTITY = 20.0  # from here on, even in float64


class Formula:
    by_layer: ClassVar[dict[type[Layer], type[Formula]]] = {}
    is_one_pass = False  # forward
    functions: tuple[str, ...] = ()  # the transcendental ones, if not those of the plain version

    def __init_subclass__(cls, of: type[Layer]) -> None:
        Formula.by_layer[of] = cls

    def __init__(self, layer: Any, borrow: Callable[[Any], Spare]) -> None:
        self.layer, self.config = layer, layer.config
        self.functions = self.functions or layer.functions
        self.spares = Spares(borrow)

    def load(self, params: Arrays, width: int) -> None:
        """Before a pass over pieces whose rows hold `width` values, with the channels last."""

    def value(self, x: Array, y: Array, s: Temporaries) -> None:
        raise NotImplementedError

    def slope(self, x: Array, y: Array, s: Temporaries) -> Array:
        raise NotImplementedError

    def apply(self, worker: Worker, x: Array, y: Array) -> None:
        self.value(x, y, self.spares.like(worker, y))

    def gradients(self, worker: Worker, x: Array, y: Array, dy: Array, dxs: Arrays) -> None:
        """Where x is a sum, each of its terms gets the same."""
        if dxs:
            np.multiply(dy, self.slope(x, y, self.spares.like(worker, dy)), out=dxs[0])
        for dx in dxs[1:]:
            np.copyto(dx, dxs[0])


def formula_of(layer: Any, borrow: Callable[[Any], Spare]) -> Any:
    """None for None."""
    return None if layer is None else Formula.by_layer[type(layer)](layer, borrow)


def has_formula(layer: Layer | None) -> bool:
    return layer is None or type(layer) in Formula.by_layer


def _negative(x: Array, out: Array) -> Array:
    return x.clip(-math.inf, 0, out=out)


def _denominator(x: Array, rate: float, out: Array) -> Array:
    """1 + exp(−rate · x), which is 1 / sigmoid. Where it overflows, dividing by it gives 0."""
    np.exp(np.multiply(x, -rate, out=out), out=out)
    out += 1
    return out


class ReLU(Formula, of=activation.ReLU):
    def __init__(self, layer: Any, borrow: Callable[[Any], Spare]) -> None:
        super().__init__(layer, borrow)
        self.leak, self.ceiling = layer.leak, layer.ceiling
        self.is_one_pass = not self.leak

    def value(self, x: Array, y: Array, s: Temporaries) -> None:
        if self.leak:
            pick = np.maximum if self.leak <= 1 else np.minimum
            pick(x, np.multiply(x, self.leak, out=s.a), out=y)
            if self.ceiling < math.inf:
                y.clip(-math.inf, self.ceiling, out=y)
        elif self.ceiling < math.inf:
            x.clip(0, self.ceiling, out=y)
        else:
            positive(x, y)

    def slope(self, x: Array, y: Array, s: Temporaries) -> Array:
        signal = x if self.layer.reads_bottoms else y
        slope = np.greater(signal, 0, out=s.mask)
        if self.leak:
            slope = np.multiply(slope, s.a.dtype.type(1 - self.leak), out=s.a)
            slope += self.leak
        if self.ceiling < math.inf:
            slope *= np.less(signal, self.ceiling, out=_mask_in(s.b))
        return slope


def _mask_in(spare: Array) -> Array:
    """A second mask, in the memory of a spare array."""
    return spare.reshape(-1).view(bool)[: spare.size].reshape(spare.shape)


class ReLU6(ReLU, of=activation.ReLU6):
    pass


class PReLU(Formula, of=activation.PReLU):
    def load(self, params: Arrays, width: int) -> None:
        self.leaks = repeated(params[0].ravel(), width // params[0].size)

    def with_leaks(self, leaks: Array) -> Formula:
        """For one piece, against which they broadcast."""
        part = copy.copy(self)
        part.leaks = leaks
        return part

    def value(self, x: Array, y: Array, s: Temporaries) -> None:
        leaked = np.multiply(_negative(x, s.a), self.leaks, out=s.a)
        positive(x, y)
        y += leaked

    def slope(self, x: Array, y: Array, s: Temporaries) -> Array:
        slope = np.multiply(np.less_equal(x, 0, out=s.mask), self.leaks - 1, out=s.a)
        slope += 1
        return slope

    def leaked(self, worker: Worker, x: Array) -> Array:
        """What the leaks multiply, in a spare array. Their gradient is Σ dy times this."""
        return _negative(x, self.spares.like(worker, x).a)


class Sigmoid(Formula, of=activation.Sigmoid):
    functions = ("exp",)

    def value(self, x: Array, y: Array, s: Temporaries) -> None:
        np.divide(1, _denominator(x, 1, s.a), out=y)

    def slope(self, x: Array, y: Array, s: Temporaries) -> Array:
        return np.multiply(np.subtract(1, y, out=s.a), y, out=s.a)


class Swish(Sigmoid, of=activation.Swish):
    def value(self, x: Array, y: Array, s: Temporaries) -> None:
        np.divide(x, _denominator(x, self.config["beta"], s.a), out=y)

    def slope(self, x: Array, y: Array, s: Temporaries) -> Array:
        """gate · (1 + βx · (1 − gate))"""
        gate = np.divide(1, _denominator(x, self.config["beta"], s.a), out=s.a)
        slope = np.multiply(np.subtract(1, gate, out=s.b), x, out=s.b)
        if self.config["beta"] != 1:
            slope *= self.config["beta"]
        slope += 1
        slope *= gate
        return slope


class Mish(Sigmoid, of=activation.Mish):
    """With u = 1 + eˣ, tanh(log u) = (u² − 1) / (u² + 1). So one `exp` replaces three functions."""

    def value(self, x: Array, y: Array, s: Temporaries) -> None:
        e = np.exp(x.clip(-math.inf, MISH_IS_IDENTITY, out=s.a), out=s.a)
        above = np.multiply(np.add(e, 2, out=s.b), e, out=s.b)  # u² − 1, without cancellation
        gate = np.divide(above, np.add(above, 2, out=s.a), out=s.b)
        np.multiply(x, gate, out=y)

    def slope(self, x: Array, y: Array, s: Temporaries) -> Array:
        """eˣ · (4x · u / (u² + 1) + u + 1) / (u² + 1)"""
        e = np.exp(x.clip(-math.inf, MISH_IS_IDENTITY, out=s.a), out=s.a)
        u = np.add(e, 1, out=s.c)
        below = np.square(u, out=s.b)
        below += 1
        e /= below
        term = np.multiply(np.divide(u, below, out=s.b), x, out=s.b)
        term *= 4
        term += u
        term += 1
        return np.multiply(term, e, out=s.b)


class TanH(Formula, of=activation.TanH):
    is_one_pass = True

    def value(self, x: Array, y: Array, s: Temporaries) -> None:
        np.tanh(x, out=y)

    def slope(self, x: Array, y: Array, s: Temporaries) -> Array:
        return np.subtract(1, np.square(y, out=s.a), out=s.a)


class AbsVal(Formula, of=activation.AbsVal):
    is_one_pass = True

    def value(self, x: Array, y: Array, s: Temporaries) -> None:
        np.abs(x, out=y)

    def slope(self, x: Array, y: Array, s: Temporaries) -> Array:
        signs = np.greater(x, 0, out=s.mask).view(np.int8)  # `sign` itself is far slower
        signs -= np.less(x, 0, out=_mask_in(s.a)).view(np.int8)
        return signs


class BNLL(Formula, of=activation.BNLL):
    def value(self, x: Array, y: Array, s: Temporaries) -> None:
        small = np.exp(np.negative(np.abs(x, out=s.a), out=s.a), out=s.a)
        positive(x, y)
        y += np.log1p(small, out=s.a)

    def slope(self, x: Array, y: Array, s: Temporaries) -> Array:
        return np.divide(1, _denominator(x, 1, s.a), out=s.a)


class ELU(Formula, of=activation.ELU):
    functions = ("exp", "tanh")

    def value(self, x: Array, y: Array, s: Temporaries) -> None:
        """eˣ − 1 is 2t / (1 − t) with t = tanh(x / 2): as exact as `expm1`, and far faster."""
        t = np.tanh(np.multiply(_negative(x, s.a), 0.5, out=s.a), out=s.a)
        below = np.divide(t, np.subtract(1, t, out=s.b), out=s.a)
        below *= 2 * self.config["alpha"]
        positive(x, y)
        y += below

    def slope(self, x: Array, y: Array, s: Temporaries) -> Array:
        slope = np.exp(_negative(x, s.a), out=s.a)
        if (alpha := self.config["alpha"]) != 1:
            slope *= alpha
            slope += np.multiply(np.greater(x, 0, out=s.mask), x.dtype.type(1 - alpha), out=s.b)
        return slope


class Clip(Formula, of=activation.Clip):
    is_one_pass = True

    def value(self, x: Array, y: Array, s: Temporaries) -> None:
        low, high = self.layer.low, self.layer.high
        x.clip(low, max(low, high), out=y)

    def slope(self, x: Array, y: Array, s: Temporaries) -> Array:
        inside = np.greater_equal(x, self.layer.low, out=s.mask)
        inside &= np.less_equal(x, self.layer.high, out=_mask_in(s.a))
        return inside


class Threshold(Formula, of=activation.Threshold):
    is_one_pass = True

    def value(self, x: Array, y: Array, s: Temporaries) -> None:
        np.greater(x, self.config["threshold"], out=y)


def _affine(x: Array, scale: float, shift: float, out: Array) -> Array:
    """scale · x + shift, in `out`, or x itself if that changes nothing."""
    if scale != 1:
        x = np.multiply(x, scale, out=out)
    return x if shift == 0 else np.add(x, shift, out=out)


class Power(Formula, of=activation.Power):
    def _raised(self, x: Array, power: float, out: Array) -> Array:
        base = _affine(x, self.layer.scale, self.layer.shift, out)
        if power == 1:
            return base
        if power in (0.5, 2):
            return np.sqrt(base, out=out) if power == 0.5 else np.square(base, out=out)
        return np.power(base, power, out=out)

    def value(self, x: Array, y: Array, s: Temporaries) -> None:
        if self._raised(x, self.layer.power, y) is not y:
            np.copyto(y, x)

    def slope(self, x: Array, y: Array, s: Temporaries) -> Array:
        factor = self.layer.power * self.layer.scale
        if not self.layer.reads_bottoms:
            return factor
        return np.multiply(self._raised(x, self.layer.power - 1, s.a), factor, out=s.a)


class Exp(Formula, of=activation.Exp):
    def value(self, x: Array, y: Array, s: Temporaries) -> None:
        layer = self.layer
        np.exp(_affine(x, layer.rate * layer.scale, layer.rate * layer.shift, y), out=y)

    def slope(self, x: Array, y: Array, s: Temporaries) -> Array:
        return _affine(y, self.layer.rate * self.layer.scale, 0, s.a)


class Log(Formula, of=activation.Log):
    def value(self, x: Array, y: Array, s: Temporaries) -> None:
        layer = self.layer
        np.log(_affine(x, layer.scale, layer.shift, y), out=y)
        _affine(y, 1 / layer.rate, 0, y)

    def slope(self, x: Array, y: Array, s: Temporaries) -> Array:
        layer = self.layer
        return np.divide(
            layer.scale / layer.rate, _affine(x, layer.scale, layer.shift, s.a), out=s.a
        )


class HardSigmoid(Formula, of=gates.HardSigmoid):
    def value(self, x: Array, y: Array, s: Temporaries) -> None:
        np.clip(_affine(x, self.config["alpha"], self.config["beta"], y), 0, 1, out=y)

    def slope(self, x: Array, y: Array, s: Temporaries) -> Array:
        inside = np.greater(y, 0, out=s.mask)
        inside &= np.less(y, 1, out=_mask_in(s.a))
        return np.multiply(inside, y.dtype.type(self.config["alpha"]), out=s.a)


class HardSwish(Formula, of=gates.HardSwish):
    def value(self, x: Array, y: Array, s: Temporaries) -> None:
        np.multiply(x, np.clip(_affine(x, 1 / 6, 0.5, s.a), 0, 1, out=s.a), out=y)

    def slope(self, x: Array, y: Array, s: Temporaries) -> Array:
        slope = _affine(x, 1 / 3, 0.5, s.a)
        slope *= np.less(np.abs(x, out=s.b), 3, out=s.mask)
        slope += np.greater_equal(x, 3, out=s.mask)
        return slope


def _erf(x: Array, stretch: float, out: Array, s: Temporaries) -> Array:
    """erf(stretch · x), as in layers/gates.py. It uses both of `s`, and `out` may be `s.b`."""
    if x.dtype == np.float64:
        np.copyto(out, gates.erf(np, stretch * x))
        return out
    limit = gates.SINGLE_LIMIT / stretch
    squares = np.square(np.clip(x, -limit, limit, out=s.a), out=s.a)
    degree = len(gates.SINGLE) - 1
    highest, *middle, constant = (
        coefficient * stretch ** (2 * (degree - place) + 1)
        for place, coefficient in enumerate(gates.SINGLE)
    )
    total = np.multiply(squares, highest, out=s.b)
    for coefficient in middle:
        total += coefficient
        total *= squares
    total += constant
    total *= x
    return np.tanh(total, out=out)


def _gaussian(x: Array, rate: float, height: float, out: Array) -> Array:
    """height · exp(−rate · x²)"""
    return np.exp(_affine(np.square(x, out=out), -rate, math.log(height), out), out=out)


class Erf(Formula, of=gates.Erf):
    def value(self, x: Array, y: Array, s: Temporaries) -> None:
        _erf(x, 1, y, s)

    def slope(self, x: Array, y: Array, s: Temporaries) -> Array:
        return _gaussian(x, 1, 2 / math.sqrt(math.pi), s.a)


class GELU(Formula, of=gates.GELU):
    def _chance(self, x: Array, s: Temporaries) -> Array:
        """In `s.b`."""
        if self.layer.approximate:
            inner = _affine(np.square(x, out=s.b), gates.CUBIC, gates.LINEAR, s.b)
            np.tanh(np.multiply(inner, x, out=s.b), out=s.b)
        else:
            _erf(x, math.sqrt(0.5), s.b, s)
        return _affine(s.b, 0.5, 0.5, s.b)

    def value(self, x: Array, y: Array, s: Temporaries) -> None:
        np.multiply(x, self._chance(x, s), out=y)

    def slope(self, x: Array, y: Array, s: Temporaries) -> Array:
        chance = self._chance(x, s)
        if not self.layer.approximate:
            density = _gaussian(x, 0.5, 1 / math.sqrt(2 * math.pi), s.a)
            density *= x
            return np.add(density, chance, out=s.a)
        # chance · (1 + (1 − chance) · rise), where rise is x times the slope of tanh's argument
        rise = _affine(np.square(x, out=s.a), 6 * gates.CUBIC, 2 * gates.LINEAR, s.a)
        rise *= x
        rise *= np.subtract(1, chance, out=s.c)
        rise += 1
        return np.multiply(rise, chance, out=s.a)
