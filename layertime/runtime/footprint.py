"""How much memory a net will take, known before any of it is allocated."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from layertime.backends.device import Device
from layertime.backends.kernel import AnyKernel
from layertime.errors import InputError, OutOfMemoryError
from layertime.graph.plan import Plan
from layertime.graph.planner import make_plan
from layertime.spec.netspec import NetSpec
from layertime.units import bytes_text

UNLIMITED = 2**62


def footprint(plan: Plan, device: Device, kernels: Sequence[AnyKernel]) -> dict[str, int]:
    """Bytes for data, gradients, parameters and scratch."""
    sizes = {purpose: count * device.dtype.itemsize for purpose, count in plan.elements().items()}
    kept = sum(kernel.buffer_bytes(kept=True) + kernel.unmanaged_bytes[1] for kernel in kernels)
    shared = max(kernel.buffer_bytes(kept=False) for kernel in kernels)
    passing = max(kernel.unmanaged_bytes[0] for kernel in kernels)
    return sizes | {"scratch": kept + shared + passing}


def total_bytes(plan: Plan, device: Device, kernels: Sequence[AnyKernel]) -> int:
    return sum(footprint(plan, device, kernels).values())


def first_kernels(plan: Plan, device: Device, budget: int = UNLIMITED) -> list[AnyKernel]:
    """The kernels that the settings name. `-conv auto` starts from im2col."""
    engine = "im2col" if device.settings.conv == "auto" else device.settings.conv
    device.scratch_budget = budget
    return [device.kernel(step, engine) for step in plan.steps]


def fitted_kernels(plan: Plan, device: Device, limit: int) -> list[AnyKernel]:
    """Kernels with which the net fits in `limit` bytes, on less scratch if need be."""
    frugal = first_kernels(plan, device, budget=0)
    needed = total_bytes(plan, device, frugal)
    if needed > limit:
        cause = (
            f"{plan.name} needs {bytes_text(needed)} at batch {plan.batch}, but "
            f"{bytes_text(limit)} {'is free' if device.settings.memory is None else 'is allowed'}."
        )
        raise OutOfMemoryError(f"{cause} {remedy(plan, device, limit)}")
    kernels = first_kernels(plan, device, budget=(limit - needed) * 9 // 10)
    return kernels if total_bytes(plan, device, kernels) <= limit else frugal


def remedy(plan: Plan, device: Device, limit: int) -> str:
    if batch := plan.spec and largest_batch(plan.spec, device, limit, below=plan.batch):
        return f"The largest batch that fits is {batch}: pass -batch {batch}."
    return "Try -backward none, a smaller -shape or more -memory" + (
        ": no smaller batch fits." if plan.spec else ", or a smaller -batch."
    )


def largest_batch(spec: NetSpec, device: Device, limit: int, below: int) -> int:
    fitting, too_large = 0, below
    while too_large - fitting > 1:
        batch = (fitting + too_large) // 2
        try:
            plan = make_plan(spec, replace(device.settings, batch=batch))
        except InputError:  # the file fixes its batch size
            return 0
        if total_bytes(plan, device, first_kernels(plan, device, budget=0)) <= limit:
            fitting = batch
        else:
            too_large = batch
    return fitting
