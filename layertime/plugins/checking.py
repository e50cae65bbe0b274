"""Set-up tests every plug-in on the net's own layers, since nobody else has."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from layertime.backends.kernel import AnyKernel
from layertime.layers.base import Array, Arrays
from layertime.plugins.layers import PluginLayer
from layertime.runtime.bound import BoundNet
from layertime.runtime.filling import fill_loss_weights
from layertime.runtime.verification import (
    Agreement,
    agreement_of,
    alike_convolutions,
    convolution_of,
    with_fold,
)
from layertime.runtime.whole_batch_check import check_convolution
from layertime.units import listing

STEP = 1e-7  # so small that few values cross a kink
GRADIENT_TOLERANCE = 1e-3


def check_plugins(net: BoundNet) -> list[str]:
    """Sets `net.wrong`, and gives warnings."""
    if not any(kernel.is_plugin for kernel in net.kernels):
        return []
    groups = {alike[0].step: alike for alike in alike_convolutions(net) if alike[0].is_plugin}
    findings: dict[AnyKernel, Agreement | None] = {}
    with net.running():
        for kernel, t in net.visit(groups):
            found = with_fold(kernel, t, check_convolution(net.plan, *convolution_of(kernel, t)))
            findings |= dict.fromkeys(groups[kernel.step], found)
        fill_loss_weights(net)
    for kernel in net.kernels:
        if isinstance(kernel.layer, PluginLayer) and kernel.step.runs_backward:
            findings[kernel] = _of_the_gradient(kernel)
    wrong = {kernel: found for kernel, found in findings.items() if found and not found.passed}
    net.wrong |= {kernel.step: found for kernel, found in wrong.items()}
    warnings = [
        f"{kernel.step.name} is computed wrongly by {_name_of(kernel)}: its {found.array} is "
        f"{_fault(found)}. Do not trust these times."
        for kernel, found in list(wrong.items())[:1]
    ]
    if unchecked := [kernel.step.name for kernel, found in findings.items() if found is None]:
        warnings.append(
            f"The plug-in could not be checked in {listing(unchecked)}, where it is random, or its "
            "values are all 0 or not finite."
        )
    return warnings


def _fault(found: Agreement) -> str:
    if not np.isfinite(found.error):
        return "not finite"
    return f"off by {found.error:.1e}, where {found.tolerance:.0e} is allowed"


def _name_of(kernel: AnyKernel) -> str:
    return "its plug-in" if isinstance(kernel.layer, PluginLayer) else kernel.engine


def _of_the_gradient(kernel: AnyKernel) -> Agreement | None:
    """A layer has no plain version to agree with, but its backward must be its forward's slope.

    Along a random direction, Σ y · dy must change at the rate Σ dx · direction.
    """
    layer, random = kernel.layer, np.random.default_rng(0)
    if layer.is_random:
        return None
    for low in (-1, 0.1):  # some functions take only positive values
        xs = [np.asarray(random.uniform(low, 1, shape)) for shape in layer.bottoms]
        dys = [np.asarray(random.uniform(0.5, 1.5, shape)) for shape in layer.tops]
        with np.errstate(all="ignore"):
            if not all(np.isfinite(y).all() for y in layer.values(np, xs)):
                continue
            dxs = layer.gradients(np, xs, dys)
            errors = [
                _error_along(layer, xs, dys, place, dxs[place], random)
                for place, wanted in enumerate(kernel.step.wanted.bottoms)
                if wanted
            ]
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
