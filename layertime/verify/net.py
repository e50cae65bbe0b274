"""Checks a rival's outputs and gradients, layer by layer, before its times count.

Each layer is judged on its own input against the plain version in float64. So errors do not build
up along the net, and it shows which of two rivals that disagree is the wrong one.
"""

from __future__ import annotations

import contextlib
import math

from layertime.backends.kernel import AnyKernel, Idle
from layertime.backends.plain import Plain
from layertime.binding.bound import BoundNet
from layertime.binding.filling import fill_loss_weights
from layertime.errors import InputError
from layertime.graph.plan import Step
from layertime.layers.batch_norm import Normalizing
from layertime.layers.convolution import Convolution
from layertime.layers.fused import FusedConvolution
from layertime.support.progress import Progress
from layertime.verify.convolution import check_convolution, with_margin
from layertime.verify.layer import layer_agreement
from layertime.verify.reference import (
    CheckResult,
    alike_convolutions,
    convolution_of,
    on_first_images,
    settings_of,
    with_fold,
    wrongly_computed,
)

MOST_VALUES = 2**18  # a larger layer is tried on its first images
LEAST_STATISTICS = 16  # on fewer values, BatchNorm's gradient is little but rounding


def check_rival(net: BoundNet, every_layer: bool, progress: Progress) -> None:
    """Sets `net.wrong`. Rivals that differ only in their engine share their other kernels."""
    groups = {
        alike[0].step: alike
        for alike in alike_convolutions(net)
        if not (alike[0].in_fp32 or alike[0].is_plugin)  # those were checked in set-up
    }
    with net.running():
        for done, (kernel, t) in enumerate(net.visit(groups)):
            progress("checking", done, len(groups))
            found = check_convolution(net.plan, *convolution_of(kernel, t))
            _record(net, groups[kernel.step], with_fold(kernel, t, found))
        fill_loss_weights(net)
    for kernels in _alike_others(net):
        if every_layer or kernels[0].step.members:
            _check_alone(net, kernels)
    net.was_checked = True


def verify_fused(net: BoundNet) -> list[str]:
    """Where set-up verifies convolutions, a warning for each other fused kernel that is wrong."""
    if not net.device.needs_verifying:
        return []
    warnings = []
    for kernels in _alike_others(net):
        first = kernels[0]
        if first.step.members and not net.was_checked:
            _check_alone(net, kernels)
        if first.step.members and first.step in net.wrong:
            warnings.append(wrongly_computed(first, net.wrong[first.step]))
    return warnings


def _check_alone(net: BoundNet, kernels: list[AnyKernel]) -> None:
    step = _smaller(kernels[0].step)
    norm = getattr(step.layer, "norm", step.layer)
    if not (isinstance(norm, Normalizing) and norm.count < LEAST_STATISTICS):
        _record(net, kernels, with_margin(layer_agreement(net.plan, step, net.device.options)))


def _record(net: BoundNet, kernels: list[AnyKernel], found: CheckResult | None) -> None:
    if found and not found.passed:
        net.wrong |= {kernel.step: found for kernel in kernels}


def _alike_others(net: BoundNet) -> list[list[AnyKernel]]:
    """The tuned kernels other than convolutions, in groups that run the very same code."""
    groups: dict[str, list[AnyKernel]] = {}
    for kernel in net.kernels:
        step, convolves = kernel.step, isinstance(kernel.layer, Convolution | FusedConvolution)
        if not (isinstance(kernel, Plain | Idle) or convolves or kernel.is_plugin):
            key = (type(kernel), step.layer.bottoms, step.wanted, settings_of(step))
            groups.setdefault(repr(key), []).append(kernel)
    return list(groups.values())


def _smaller(step: Step) -> Step:
    if math.prod(step.bottoms[0].shape) > MOST_VALUES and all(e.shape for e in step.bottoms):
        with contextlib.suppress(InputError):  # it works along its first axis
            return on_first_images(step)
    return step
