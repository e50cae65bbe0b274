"""Layer and group normalisation, from their parts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from layertime.readers.onnx.drafts import Draft, DraftIndex, Rule, Value


class Spread(NamedTuple):
    """The drafts that compute (variance + eps) ^ power of `x`, and that variance's mean."""

    x: Value
    mean: Value
    axes: list[int]
    eps: float
    drafts: list[Draft]

    def layer_norm(self, last: Draft) -> Draft:
        settings = {"axis": self.axes[0], "num_axes": len(self.axes), "eps": self.eps}
        settings |= {"scale_term": False, "bias_term": False}
        return Draft("LayerNorm", last.node, [self.x], last.tops, settings)


def _mean(index: DraftIndex, value: Value) -> Draft | None:
    """The draft that makes it, if it is a mean over neighbouring axes, which it keeps."""
    draft = index.maker(value, "Reduce")
    if not draft or draft.settings["operation"] != "MEAN" or not draft.settings["keep_dims"]:
        return None
    axes = draft.settings["axis"]
    return draft if axes == list(range(axes[0], axes[-1] + 1)) else None


def _centring(index: DraftIndex, value: Value) -> list[Draft]:
    """The mean and the subtraction, if it is x - mean(x)."""
    if not (difference := index.maker(value, "Sub")):
        return []
    mean = _mean(index, difference.bottoms[1])
    return [mean, difference] if mean and mean.x is difference.x else []


def _spread(index: DraftIndex, value: Value, power: float) -> Spread | None:
    root = index.maker(value, "Power")
    if not root or (root.settings["power"], root.settings["scale"]) != (power, 1):
        return None
    variance = _plain_variance(index, root.x) or _variance_by_moments(index, root.x)
    if root.settings["shift"] < 0 or not variance:
        return None
    return variance._replace(eps=root.settings["shift"], drafts=[*variance.drafts, root])


def _mean_square(index: DraftIndex, value: Value) -> list[Draft]:
    """The square and the mean, if it is mean(x²)."""
    mean = _mean(index, value)
    square = mean and index.maker(mean.x, "Power", "Mul")
    return [square, mean] if mean and square and _is_square(square) else []


def _plain_variance(index: DraftIndex, value: Value) -> Spread | None:
    """mean((x - mean(x))²)"""
    moment = _mean_square(index, value)
    if not moment or not (centring := _centring(index, moment[0].x)):
        return None
    mean, axes = centring[0], moment[1].settings["axis"]
    if mean.settings["axis"] != axes:
        return None
    return Spread(mean.x, mean.y, axes, 0, [*centring, *moment])


def _variance_by_moments(index: DraftIndex, value: Value) -> Spread | None:
    """mean(x²) - mean(x)², perhaps kept from falling below 0. Keras 3 centres x first."""
    floor = index.maker(value, "ReLU")
    if floor and floor.settings:
        return None
    if not (difference := index.maker(floor.x if floor else value, "Sub")):
        return None
    moment, square = (
        _mean_square(index, difference.x),
        index.maker(difference.bottoms[1], "Power", "Mul"),
    )
    if not (moment and square and _is_square(square) and (mean := _mean(index, square.x))):
        return None
    axes = mean.settings["axis"]
    if (moment[0].x, moment[1].settings["axis"]) != (mean.x, axes):
        return None
    drafts = [*moment, mean, square, difference, *filter(None, [floor])]
    centring = _centring(index, mean.x)
    if centring and centring[0].settings["axis"] == axes:
        mean, drafts = centring[0], [*centring, *drafts]
    return Spread(mean.x, mean.y, axes, 0, drafts)


def _is_square(draft: Draft) -> bool:
    if draft.type == "Mul":
        return draft.bottoms[0] is draft.bottoms[1]
    return draft.settings == {"power": 2, "scale": 1, "shift": 0}


def _centred_then_scaled(index: DraftIndex, draft: Draft) -> Draft | None:
    """(x - mean) / √(variance + eps), as PyTorch and Paddle write it.

    Keras 3 multiplies the scale into the factor first.
    """
    if draft.type not in ("Div", "Mul"):
        return None
    orders = [draft.bottoms] if draft.type == "Div" else [draft.bottoms, draft.bottoms[::-1]]
    for centred, factor in orders:
        weighing = index.maker(factor, "Mul") if draft.type == "Mul" else None
        root, scale = weighing.bottoms if weighing else (factor, None)
        spread = _spread(index, root, 0.5 if draft.type == "Div" else -0.5)
        centring = _centring(index, centred)
        if not (spread and centring):
            continue
        is_alike = (centring[0].x, centring[0].settings["axis"]) == (spread.x, spread.axes)
        norm = spread.layer_norm(draft)
        if is_alike and draft.y.shape == spread.x.shape and _take(norm, "Mul", scale):
            return index.swap([*spread.drafts, *centring, *filter(None, [weighing]), draft], norm)
    return None


def _scaled_then_centred(index: DraftIndex, draft: Draft) -> Draft | None:
    """x · gain + (bias - mean · gain), with gain = scale / √(variance + eps), as in Keras."""
    if draft.type != "Add":
        return None
    for left, right in (draft.bottoms, draft.bottoms[::-1]):
        scaled = index.maker(left, "Mul")
        for x, gain in (scaled.bottoms, scaled.bottoms[::-1]) if scaled else ():
            weighing = index.maker(gain, "Mul")
            inverse, scale = weighing.bottoms if weighing else (gain, None)
            spread = _spread(index, inverse, -0.5)
            if not scaled or not spread or spread.x is not x:
                continue
            offsetting, bias = _offset(index, right, spread.mean, gain)
            norm = spread.layer_norm(draft)
            if offsetting and _take(norm, "Mul", scale) and _take(norm, "Add", bias):
                group = [*spread.drafts, *filter(None, [weighing]), scaled, *offsetting, draft]
                return index.swap(group, norm)
    return None


def _offset(
    index: DraftIndex, value: Value, mean: Value, gain: Value
) -> tuple[list[Draft], Value | None]:
    """The drafts and the bias, if it is bias - mean · gain or -mean · gain + bias."""
    drafts, bias, sign = [], None, 1
    if outer := index.maker(value, "Sub"):
        (bias, value), sign = outer.bottoms, -1
    elif outer := index.maker(value, "Add"):
        value, bias = outer.bottoms
    product = index.maker(value, "Mul")
    if not product or gain not in product.bottoms:
        return [], None
    factor = product.bottoms[1] if product.x is gain else product.x
    negation = index.maker(factor, "Power")
    if negation and negation.settings == {"power": 1, "scale": -1, "shift": 0}:
        drafts, factor, sign = [negation], negation.x, -sign
    if factor is not mean or sign != -1:
        return [], None
    return [*drafts, product, *filter(None, [outer])], bias


def _group_norm(index: DraftIndex, draft: Draft) -> Draft | None:
    """PyTorch reshapes so that each group is one channel, and normalises those."""
    if draft.type != "Reshape" or not (norm := index.maker(draft.x, "InstanceNorm")):
        return None
    if not (split := index.maker(norm.x, "Reshape")) or split.x.shape != draft.y.shape:
        return None
    (batch, groups), shape = norm.x.shape[:2], draft.y.shape
    if len(shape) < 2 or shape[0] != batch or shape[1] % groups:
        return None
    pairs = zip(norm.params, (1, 0), strict=True)
    if not all(param.data is None or param.holds_only(idle) for param, idle in pairs):
        return None
    settings = norm.settings | {"group": groups, "scale_term": False, "bias_term": False}
    whole = Draft("GroupNorm", norm.node, [split.x], draft.tops, settings)
    return index.swap([split, norm, draft], whole)


def _scale_or_bias(index: DraftIndex, draft: Draft) -> Draft | None:
    if draft.type not in ("Mul", "Add") or not (
        norm := index.maker(draft.x, "LayerNorm", "GroupNorm")
    ):
        return None
    whole = replace(norm, tops=draft.tops)
    if draft.x.shape == draft.y.shape and _take(whole, draft.type, draft.bottoms[1]):
        return index.swap([norm, draft], whole)
    return None


def _take(norm: Draft, op: str, operand: Value | None) -> bool:
    """Make an operand the norm's scale or bias. False if it cannot be that."""
    if operand is None:
        return True
    settings, term = norm.settings, "scale_term" if op == "Mul" else "bias_term"
    if not operand.is_constant or settings.get(term, True) or settings["bias_term"]:
        return False
    first = settings.get("axis", 1)
    axes: Sequence[int] = range(first, first + settings.get("num_axes", 1))
    if not operand.spans(norm.x.shape, axes):
        return False
    norm.settings = settings | {term: True}
    norm.params = [*norm.params, operand.reshaped(tuple(norm.x.shape[axis] for axis in axes))]
    return True


RULES: list[Rule] = [_centred_then_scaled, _scaled_then_centred, _group_norm, _scale_or_bias]
