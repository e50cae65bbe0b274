"""Set-up tests every plug-in on the net's own layers, since nobody else has."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from layertime.backends.device import Device
from layertime.backends.kernel import AnyKernel
from layertime.binding.bound import BoundNet
from layertime.binding.filling import Stream, fill, fill_loss_weights
from layertime.errors import RunError
from layertime.layers.base import Array, Arrays, Tensors, Values
from layertime.plugins.kernels import PluginConvolution, PluginLayer, PluginLayerKernel
from layertime.support.units import listing
from layertime.verify.convolution import check_convolution
from layertime.verify.reference import (
    CheckResult,
    agreement_of,
    convolution_of,
    with_fold,
)

# A user's layer has no plain version to agree with, but its backward must be its forward's slope.
#
# Along a random direction, Σ y · dy must change at the rate Σ dx · direction.

STEP = 1e-7  # so small that few values cross a kink
GRADIENT_TOLERANCE = 1e-3
REACH = 8  # of the inputs: beyond the kinks of the usual activations


def check_slope(kernel: AnyKernel) -> CheckResult | None:
    """None if it cannot tell."""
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
        found = replace(agreement_of(kernel, error), array="data gradient")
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


def check_plugins(net: BoundNet) -> list[str]:
    """Gives warnings. A wrong engine also goes into `net.wrong`; all rivals share a wrong layer."""
    plugins = [kernel for kernel in net.kernels if kernel.is_plugin]
    if not plugins:
        return []
    findings: dict[AnyKernel, CheckResult | None] = {}
    # Alike layers too, since a function that keeps what it has seen is right only in one of them.
    convolutions = {kernel.step for kernel in plugins if not isinstance(kernel.layer, PluginLayer)}
    with net.running():
        for kernel, t in net.visit(convolutions):
            findings[kernel] = with_fold(kernel, t, _of_the_engine(net, *convolution_of(kernel, t)))
        fill_loss_weights(net)
    for kernel in plugins:
        if kernel.step not in convolutions and kernel.step.runs_backward:
            findings[kernel] = check_slope(kernel)
    wrong = {k: found for k in plugins if (found := findings.get(k)) and not found.passed}
    net.wrong |= {k.step: found for k, found in wrong.items() if k.step in convolutions}
    by_culprit: dict[str, list[AnyKernel]] = {}
    for kernel in wrong:
        by_culprit.setdefault(_culprit(kernel), []).append(kernel)
    warnings = [
        f"{culprit} is wrong in {listing([kernel.step.name for kernel in alike])}: the "
        f"{wrong[alike[0]].array} of {alike[0].step.name} is {_fault(wrong[alike[0]])}."
        for culprit, alike in by_culprit.items()
    ]
    unchecked = [kernel.step for kernel, found in findings.items() if found is None]
    if names := [step.name for step in unchecked if step in convolutions]:
        warnings.append(
            f"The engine could not be checked in {listing(names)}: a bias is not finite."
        )
    if names := [step.name for step in unchecked if step not in convolutions]:
        warnings.append(
            f"The plug-in's backward could not be checked in {listing(names)}. That needs a "
            "forward whose results are finite, in float64 and not random."
        )
    return warnings


def _of_the_engine(net: BoundNet, kernel: AnyKernel, t: Tensors) -> CheckResult | None:
    caller = _caller(kernel)
    caller.is_being_checked = True
    try:
        found = check_convolution(net.plan, kernel, t)
        if found and not found.passed:
            return found
        with _other_values(net.device, t):
            again = check_convolution(net.plan, kernel, t)
    finally:
        caller.is_being_checked = False
    if found is None or again is None or again.passed:
        return found or again
    hint = "The net's own values gave right results, so it may keep something between calls"
    return replace(again, failure=f"{_fault(again)}. {hint}")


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


def _culprit(kernel: AnyKernel) -> str:
    if isinstance(kernel.layer, PluginLayer):
        name, function = f"The layer type {kernel.step.type}", kernel.layer.user_forward
    else:
        name, function = f"The engine {kernel.engine}", _caller(kernel).user.forward
    return f"{name} ({function.place})" if function.place else name


def _fault(found: CheckResult) -> str:
    if found.failure:
        return found.failure
    if not np.isfinite(found.error):
        return "not finite"
    is_a_slope = found.engine == PluginLayerKernel.engine
    scale = "its size" if is_a_slope else "its largest value"
    return f"off by {found.error:.1e} of {scale}, where {found.tolerance:.0e} is allowed"
