"""Checks users' layers and engines, which nobody else has tested."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from layertime.backends.device import Device
from layertime.backends.kernel import AnyKernel
from layertime.binding.filling import Stream, fill
from layertime.errors import RunError
from layertime.graph.plan import Plan
from layertime.layers.base import Array, Arrays, Tensors, Values
from layertime.plugins.kernels import PluginConvolution, PluginLayer
from layertime.verify.convolution import check_mix
from layertime.verify.reference import CheckResult, agreement_of

STEP = 1e-7  # so small that few values cross a kink
GRADIENT_TOLERANCE = 1e-3
REACH = 8  # of the inputs: beyond the kinks of the usual activations


def check_slope(kernel: AnyKernel) -> CheckResult | None:
    """A user's layer has no plain version, but its backward must be its forward's slope.

    Along a random direction, Σ y · dy must change at the rate Σ dx · direction. None if it cannot
    tell.
    """
    layer, random = kernel.layer, np.random.default_rng(0)
    if layer.is_random:
        return None
    wanted = [place for place, is_wanted in enumerate(kernel.step.wanted.bottoms) if is_wanted]
    dys = [np.asarray(random.uniform(0.5, 1.5, shape)) for shape in layer.tops]
    with np.errstate(all="ignore"):
        labels = _label_places(layer, dys, wanted, random)
        for low, least_label in ((-REACH, 0), (0.1, 1)):  # some functions take only positive values
            xs = [np.asarray(random.uniform(low, REACH, shape)) for shape in layer.bottoms]
            for place in labels:
                xs[place] = np.asarray(random.integers(least_label, 2, xs[place].shape), float)
            ys = layer.values(np, xs)
            if not all(np.isfinite(y).all() for y in ys):
                continue
            dxs = layer.gradients(np, xs, dys)
            found = [_of_one_bottom(kernel, xs, dys, place, dxs[place], random) for place in wanted]
            worst = max(found, key=lambda each: each.error)
            if not worst.passed and any(y.dtype != np.float64 for y in ys):
                return None  # its rounding may be the cause
            return worst
    return None


def _label_places(
    layer: PluginLayer, dys: Arrays, wanted: list[int], random: np.random.Generator
) -> list[int]:
    """The bottoms that get no gradient. They may be indices, so not every value will do."""
    xs = [np.asarray(random.random(shape)) for shape in layer.bottoms]
    return [
        place
        for place, dx in enumerate(layer.gradients(np, xs, dys))
        if dx is None or (place not in wanted and not dx.any())
    ]


def _of_one_bottom(
    kernel: AnyKernel, xs: Arrays, dys: Arrays, place: int, dx: Array, random: np.random.Generator
) -> CheckResult:
    layer = kernel.layer
    if dx is not None:
        error = _error_along(layer, xs, dys, place, dx, random)
        found = replace(agreement_of(kernel, error), array="data gradient", scale="its size")
    else:
        error = _error_of_none(layer, xs, dys, place, random)
        array, fault = f"gradient d{layer.input_names[place]}", "None, but its slope is not 0"
        found = replace(agreement_of(kernel, error), array=array, failure=fault)
    return replace(found, tolerance=GRADIENT_TOLERANCE)


def _error_of_none(
    layer: PluginLayer, xs: Arrays, dys: Arrays, place: int, random: np.random.Generator
) -> float:
    """None claims a slope of 0. It is tried away from the steps at which a label is rounded."""
    errors = [0.0]
    for low, high in ((0, 1), (-REACH, REACH)):
        x = np.asarray(random.integers(low, high, xs[place].shape) + 0.25)
        tried = [*xs[:place], x, *xs[place + 1 :]]
        with contextlib.suppress(RunError):  # as labels, these may be out of range
            errors.append(_error_along(layer, tried, dys, place, np.zeros_like(x), random))
    return max(error for error in errors if np.isfinite(error))


def _error_along(
    layer: PluginLayer, xs: Arrays, dys: Arrays, place: int, dx: Array, random: np.random.Generator
) -> float:
    direction = random.standard_normal(xs[place].shape)

    def moved(distance: float) -> Arrays:
        x = np.asarray(xs[place] + distance * direction)
        return layer.values(np, [*xs[:place], x, *xs[place + 1 :]])

    errors = []
    for step in (STEP, 1e-3):  # the longer one is for a function that rounds to float32
        ends = zip(moved(step), moved(-step), dys, strict=True)
        terms = [(np.float64(1) * ahead - behind) / (2 * step) * dy for ahead, behind, dy in ends]
        claimed = dx * direction
        size = np.sqrt(max(sum(np.square(t).sum() for t in terms), np.square(claimed).sum()))
        gap = abs(sum(term.sum() for term in terms) - claimed.sum())
        errors.append(float(gap and gap / size))
    return min(error if np.isfinite(error) else np.inf for error in errors)


def check_engine(plan: Plan, kernel: AnyKernel, t: Tensors) -> CheckResult | None:
    caller = _caller(kernel)
    caller.is_being_checked = True
    try:
        found = check_mix(plan, kernel, t)
        if found and not found.passed:
            return found
        with _other_values(kernel.device, t):
            again = check_mix(plan, kernel, t)
    finally:
        caller.is_being_checked = False
    if found is None or again is None or again.passed:
        return found or again
    hint = "The net's own values gave right results, so it may keep something between calls"
    return replace(again, failure=f"{again.fault}. {hint}")


@contextlib.contextmanager
def _other_values(device: Device, t: Tensors) -> Iterator[None]:
    """The net's own may prove nothing: zeros hide any fault, and kept results never look stale."""
    own = [(array, np.array(device.download(array))) for array in (t.x, t.w)]
    try:
        for index, (array, _) in enumerate(own):
            fill(device, array, Values(), seed=(0, Stream.PLUGIN_CHECK, index))
        yield
    finally:
        for array, values in own:
            device.upload(array, values)


def _caller(kernel: Any) -> PluginConvolution:
    """A fused, 1-D or 3-D convolution has it inside."""
    return kernel if isinstance(kernel, PluginConvolution) else _caller(kernel.head)


def plugin_behind(kernel: AnyKernel) -> str:
    if isinstance(kernel.layer, PluginLayer):
        name, function = f"The layer type {kernel.step.type}", kernel.layer.user_forward
    else:
        name, function = f"The engine {kernel.engine}", _caller(kernel).user.forward
    return f"{name} ({function.place})" if function.place else name
