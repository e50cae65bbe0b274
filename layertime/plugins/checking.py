"""Set-up tests every plug-in on the net's own layers, since nobody else has."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from layertime.backends.kernel import AnyKernel
from layertime.layers.base import Array, Arrays, Tensors
from layertime.plugins.kernels import PluginConvolution
from layertime.plugins.layers import PluginLayer
from layertime.runtime.bound import BoundNet
from layertime.runtime.filling import fill_loss_weights
from layertime.runtime.verification import (
    Agreement,
    agreement_of,
    convolution_of,
    with_fold,
)
from layertime.runtime.whole_batch_check import check_convolution
from layertime.units import listing

STEP = 1e-7  # so small that few values cross a kink
GRADIENT_TOLERANCE = 1e-3
REACH = 8  # of the inputs: beyond the kinks of the usual activations


def check_plugins(net: BoundNet) -> list[str]:
    """Gives warnings. A wrong engine also goes into `net.wrong`; all rivals share a wrong layer."""
    plugins = [kernel for kernel in net.kernels if kernel.is_plugin]
    if not plugins:
        return []
    findings: dict[AnyKernel, Agreement | None] = {}
    # Alike layers too, since a function that keeps what it has seen is right only in one of them.
    convolutions = {kernel.step for kernel in plugins if not isinstance(kernel.layer, PluginLayer)}
    with net.running():
        for kernel, t in net.visit(convolutions):
            findings[kernel] = with_fold(kernel, t, _of_the_engine(net, *convolution_of(kernel, t)))
        fill_loss_weights(net)
    for kernel in plugins:
        if kernel.step not in convolutions and kernel.step.runs_backward:
            findings[kernel] = _of_the_gradient(kernel)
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
    if unchecked := [kernel.step.name for kernel, found in findings.items() if found is None]:
        warnings.append(
            f"The plug-in could not be checked in {listing(unchecked)}. That needs finite values "
            "that are not all 0, and of a layer, results in float64 that are not random."
        )
    return warnings


def _of_the_engine(net: BoundNet, kernel: AnyKernel, t: Tensors) -> Agreement | None:
    caller = _caller(kernel)
    caller.is_being_checked = True
    try:
        return check_convolution(net.plan, kernel, t)
    finally:
        caller.is_being_checked = False


def _caller(kernel: Any) -> PluginConvolution:
    """A fused, 1-D or 3-D convolution has it inside."""
    return kernel if isinstance(kernel, PluginConvolution) else _caller(kernel.head)


def _culprit(kernel: AnyKernel) -> str:
    if isinstance(kernel.layer, PluginLayer):
        name, function = f"The layer type {kernel.step.type}", kernel.layer.user_forward
    else:
        name, function = f"The engine {kernel.engine}", _caller(kernel).user.forward
    return f"{name} ({function.place})" if function.place else name


def _fault(found: Agreement) -> str:
    if not np.isfinite(found.error):
        return "not finite"
    return f"off by {found.error:.1e}, where {found.tolerance:.0e} is allowed"


def _of_the_gradient(kernel: AnyKernel) -> Agreement | None:
    """A layer has no plain version to agree with, but its backward must be its forward's slope.

    Along a random direction, Σ y · dy must change at the rate Σ dx · direction.
    """
    layer, random = kernel.layer, np.random.default_rng(0)
    if layer.is_random:
        return None
    for low in (-REACH, 0.1):  # some functions take only positive values
        xs = [np.asarray(random.uniform(low, REACH, shape)) for shape in layer.bottoms]
        dys = [np.asarray(random.uniform(0.5, 1.5, shape)) for shape in layer.tops]
        with np.errstate(all="ignore"):
            ys = layer.values(np, xs)
            if not all(np.isfinite(y).all() for y in ys):
                continue
            dxs = layer.gradients(np, xs, dys)
            errors = [
                _error_along(layer, xs, dys, place, dxs[place], random)
                for place, wanted in enumerate(kernel.step.wanted.bottoms)
                if wanted
            ]
        if max(errors) > GRADIENT_TOLERANCE and any(y.dtype != np.float64 for y in ys):
            return None  # its rounding may be the cause
        found = agreement_of(kernel, max(errors))
        return replace(found, tolerance=GRADIENT_TOLERANCE, array="data gradient")
    return None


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
