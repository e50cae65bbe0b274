"""Set-up tests every plug-in on the net's own layers, since nobody else has."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from layertime.backends.device import Device
from layertime.backends.kernel import AnyKernel
from layertime.layers.base import Tensors, Values
from layertime.plugins.kernels import PluginConvolution, PluginLayerKernel
from layertime.plugins.layers import PluginLayer
from layertime.plugins.slope_check import check_slope
from layertime.runtime.bound import BoundNet
from layertime.runtime.filling import fill_loss_weights
from layertime.runtime.synthetic import Stream, fill
from layertime.runtime.verification import (
    Agreement,
    convolution_of,
    with_fold,
)
from layertime.runtime.whole_batch_check import check_convolution
from layertime.units import listing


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


def _of_the_engine(net: BoundNet, kernel: AnyKernel, t: Tensors) -> Agreement | None:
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


def _fault(found: Agreement) -> str:
    if found.failure:
        return found.failure
    if not np.isfinite(found.error):
        return "not finite"
    is_a_slope = found.engine == PluginLayerKernel.engine
    scale = "its size" if is_a_slope else "its largest value"
    return f"off by {found.error:.1e} of {scale}, where {found.tolerance:.0e} is allowed"
