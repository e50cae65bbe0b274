"""From a plan to a net that is ready to run. Each step has a file of its own."""

from __future__ import annotations

from collections.abc import Sequence

from layertime.engines import AUTO
from layertime.graph.plan import Plan
from layertime.options import DeviceOptions
from layertime.plugins.checking import check_plugins
from layertime.progress import Progress, silent
from layertime.runtime.allocation import allocate
from layertime.runtime.bound import BoundNet
from layertime.runtime.calibration import fill_and_calibrate
from layertime.runtime.denormals import about_denormal_weights
from layertime.runtime.devices import open_device
from layertime.runtime.kernels import about_fp32_layers, choose_kernels
from layertime.runtime.memory import fit_memory
from layertime.runtime.search import check_substitutes, search_engines
from layertime.runtime.verification import verify


def set_up(
    plan: Plan,
    options: DeviceOptions,
    progress: Progress = silent,
    gains: Sequence[float] | None = None,
) -> BoundNet:
    """Given the `gains` of another net of this plan, it gets the very same weights."""
    options.check_can_compute(plan.options)
    device = open_device(options)
    kernels = choose_kernels(plan, device)
    kernels = fit_memory(plan, device, kernels)
    if options.conv == AUTO:
        kernels = search_engines(plan, device, kernels, progress)
    net = allocate(plan, device, kernels)
    device.compile(net.layers())
    net.gains = fill_and_calibrate(net, gains, progress)
    net.warnings = about_fp32_layers(kernels) + verify(net) + check_plugins(net)
    net.warnings += check_substitutes(net) + about_denormal_weights(net)
    return net
