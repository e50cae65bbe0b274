"""Recognises an activation by what it computes.

Exporters spell GELU in a dozen ways. So we take each run of elementwise drafts that depends on one
value alone, try it on some numbers, and see whether a known function gives the same.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from layertime.layers.base import Array
from layertime.readers.onnx.drafts import HALF_TYPES, Draft, DraftIndex, Rule, Value

MOST_DRAFTS = 12
TOLERANCE, HALF_TOLERANCE = 1e-5, 2e-3  # for constants such as √2, as the file rounds them
_SIZES = np.array([*np.arange(0.125, 8, 0.125), 12, 20, 50, 1e3, 1e6, 1e30])
PROBES = np.array([1, 0, *_SIZES, *-_SIZES])

_erf = np.vectorize(math.erf)


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _gelu(x: Array, approximate: bool) -> Array:
    if approximate:
        return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x * (1 + _erf(x / math.sqrt(2))) / 2


# Each takes a draft's bottoms, and its settings by name.
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "BNLL": lambda x: np.logaddexp(0, x),
    "Clip": lambda x, min, max: np.clip(x, min, max),
    "Div": np.divide,
    "Erf": _erf,
    "Exp": np.exp,
    "GELU": _gelu,
    "HardSigmoid": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Log": np.log,
    "Mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "Mul": np.multiply,
    "Power": lambda x, power, scale, shift: (scale * x + shift) ** power,
    "ReLU": lambda x, negative_slope=0: np.where(x > 0, x, negative_slope * x),
    "ReLU6": lambda x: np.clip(x, 0, 6),
    "Sigmoid": _sigmoid,
    "Swish": lambda x, beta: x * _sigmoid(beta * x),
    "TanH": np.tanh,
}
_CLIPPING = ("Clip", "ReLU6", "HardSigmoid")
_SMOOTH_STEPS = ("Erf", "TanH", "Sigmoid")
_ENDINGS = ("Mul", "Div", "Power", "Clip", "ReLU")


def _activation(index: DraftIndex, draft: Draft) -> Draft | None:
    if draft.type not in _ENDINGS:
        return None
    for x, group in reversed(list(_runs(index, draft))):  # the longest first
        if not (_may_spell_one(group) and index.is_closed(group)):
            continue
        tolerance = HALF_TOLERANCE if x.element in HALF_TYPES else TOLERANCE
        with np.errstate(all="ignore"):
            y = _evaluate(x, group)
            for type, settings in _suspects({member.type for member in group}, y):
                known = _FUNCTIONS[type](PROBES, **settings)
                if np.allclose(y, known, rtol=tolerance, atol=tolerance):
                    whole = Draft(type, draft.node, [x], draft.tops, settings)
                    # The smooth ones are not exact in any runtime.
                    whole.parts = group if type in (*_CLIPPING, "HardSwish") else ()
                    return index.swap(group, whole)
    return None


def _may_spell_one(group: Sequence[Draft]) -> bool:
    """Probing is slow. Every activation sought either clips, or gates x by a smooth step."""
    types = {draft.type for draft in group}
    is_gated = any(draft.bottoms[1:] for draft in group) and not types.isdisjoint(_SMOOTH_STEPS)
    return is_gated or not types.isdisjoint(_CLIPPING)


def _runs(index: DraftIndex, last: Draft) -> Iterator[tuple[Value, list[Draft]]]:
    """Ever longer groups of two or more drafts that end in this one and read one value."""
    group, unexplained = [last], set(last.bottoms)
    while len(group) < MOST_DRAFTS:
        makers = [maker for value in unexplained if (maker := index.maker(value, *_FUNCTIONS))]
        if not makers:
            return
        group = [max(makers, key=index.order.__getitem__), *group]
        unexplained = unexplained - {group[0].y} | set(group[0].bottoms)
        if len(unexplained) == 1 and not group[0].x.is_constant:
            yield group[0].x, group


def _evaluate(x: Value, group: Sequence[Draft]) -> Array:
    found = {x: PROBES}
    for draft in group:
        operands = [found[value] for value in draft.bottoms]
        found[draft.y] = _FUNCTIONS[draft.type](*operands, **draft.settings)
    return found[group[-1].y]


def _suspects(types: set[str], y: Array) -> Iterator[tuple[str, dict[str, Any]]]:
    """The functions that drafts of these types may spell, with the settings that suit `y`."""
    if "Erf" in types:
        yield "GELU", {"approximate": False}
    if "TanH" in types:
        yield "GELU", {"approximate": True}
        yield "Mish", {}
    if "Sigmoid" in types and 0 < y[0] < 1:
        yield "Swish", {"beta": math.log(y[0] / (1 - y[0]))}  # y[0] is sigmoid(beta)
    if not types.isdisjoint(_CLIPPING):
        yield "ReLU6", {}
        yield "HardSwish", {}
        # With a rounded slope, the flat top may lie just below 1.
        if len(rising := np.flatnonzero((abs(y - 0.5) < 0.49) & (abs(PROBES) < 8))) > 2:
            alpha, beta = np.polyfit(PROBES[rising], y[rising], 1).round(12).tolist()
            yield "HardSigmoid", {"alpha": alpha, "beta": beta}


def _two_powers(index: DraftIndex, draft: Draft) -> Draft | None:
    """Power is (scale · x + shift) ^ power, so it can take in a scale or a shift before it."""
    if draft.type != "Power" or not (first := index.maker(draft.x, "Power")):
        return None
    inner, outer = first.settings, draft.settings
    if inner["power"] == 1:
        scale = outer["scale"] * inner["scale"]
        settings = outer | {
            "scale": scale,
            "shift": outer["scale"] * inner["shift"] + outer["shift"],
        }
    elif outer == {"power": -1, "scale": 1, "shift": 0}:
        settings = inner | {"power": -inner["power"]}
    else:
        return None
    if not all(number == 0 or 1e-30 < abs(number) < 1e30 for number in settings.values()):
        return None
    both = replace(draft, bottoms=[first.x], settings=settings, parts=[first, draft])
    return index.swap([first, draft], both)


RULES: list[Rule] = [_activation, _two_powers]
