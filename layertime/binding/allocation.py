"""Allocates the kernels' buffers, and an array for every blob."""

from __future__ import annotations

from layertime.backends.device import Device
from layertime.backends.kernel import AnyKernel
from layertime.binding.bound import BoundNet, SlotArrays
from layertime.binding.calibration import QuantizedNet
from layertime.binding.memory import running
from layertime.graph.plan import Plan
from layertime.options.engines import INT8


def allocate(plan: Plan, device: Device, kernels: list[AnyKernel]) -> BoundNet:
    with running(plan, device, kernels):
        device.provide(kernels)
        arrays = SlotArrays(device)
        arrays.share(plan)
        kind = QuantizedNet if device.options.precision == INT8 else BoundNet
        return kind(plan, kernels, arrays)
