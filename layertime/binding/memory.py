"""Chooses a device and kernels for a plan, so that the net fits in memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from layertime.backends.cpu.device import Cpu
from layertime.backends.device import UNLIMITED, Device
from layertime.backends.kernel import AnyKernel
from layertime.backends.plain import Plain
from layertime.errors import InputError, OutOfMemoryError
from layertime.graph.plan import Plan
from layertime.graph.planner import make_plan
from layertime.options.records import GRAPH, DeviceOptions
from layertime.spec.netspec import NetSpec
from layertime.support.units import bytes_text, listing


def choose_kernels(plan: Plan, device: Device, scratch_budget: int = UNLIMITED) -> list[AnyKernel]:
    """The kernels that the options name. `-conv auto` starts from the default engine's."""
    if device.dtype == np.float16 and (blob := plan.origin.beyond_fp16):
        cause = f"{blob} may hold integers above 2,048, which fp16 would round."
        raise InputError(cause, remedy="Use -precision fp32.")
    device.scratch_budget = scratch_budget
    return [device.kernel(step, device.options.conv) for step in plan.steps]


def about_fp32_layers(kernels: list[AnyKernel]) -> list[str]:
    """Warnings that name the convolutions and inner products which int8 leaves in fp32."""
    names: dict[str, list[str]] = {}
    for kernel in kernels:
        if kernel.why_not_int8:
            names.setdefault(kernel.why_not_int8, []).append(kernel.step.name)
    return [
        f"{listing(alike, most=len(alike))} {'runs' if len(alike) == 1 else 'run'} in fp32, not "
        f"int8: {why}."
        for why, alike in names.items()
    ]


def open_device(options: DeviceOptions) -> Device:
    options = options.of_our_kernels()
    if options.gpu is None:
        return Cpu(options)
    # Imported late, so that a CPU run never loads CuPy.
    from layertime.backends.cuda.startup import start_cupy

    start_cupy(options.gpu)
    from layertime.backends.cuda.device import Gpu

    return Gpu(options)


# Advice is for a later run, when less may be free, and threads and libraries take their part.
ADVISED_SHARE = 0.85


def footprint(plan: Plan, device: Device, kernels: Sequence[AnyKernel]) -> dict[str, int]:
    """Bytes for data, gradients, parameters and scratch."""
    sizes = {purpose: count * device.dtype.itemsize for purpose, count in plan.elements().items()}
    kept = sum(kernel.buffer_bytes(kept=True) + kernel.saved_bytes for kernel in kernels)
    arena = max(kernel.buffer_bytes(kept=False) for kernel in kernels)
    temporary = max(kernel.temporary_bytes for kernel in kernels)
    if device.options.gpu_launch == GRAPH:  # a graph has its own copies of what plain layers make
        plain = [kernel for kernel in kernels if isinstance(kernel, Plain)]
        kept += sum(kernel.saved_bytes for kernel in plain)
        kept += max((kernel.temporary_bytes for kernel in plain), default=0)
    return sizes | {"scratch": kept + arena + max(temporary, _drawing_bytes(plan, device))}


def _drawing_bytes(plan: Plan, device: Device) -> int:
    """What `synthetic.fill` takes: float32 numbers for a whole image, and the last image's too."""
    if device.xp is not np:  # they are drawn in the host's memory
        return 0
    slots = [*plan.given_diffs, *(edge.data for edge in plan.inputs)]
    values = (slot.size // slot.shape[0] * min(slot.shape[0], 2) for slot in slots if slot.shape)
    return max(values, default=0) * np.dtype(np.float32).itemsize


def total_bytes(plan: Plan, device: Device, kernels: Sequence[AnyKernel]) -> int:
    return sum(footprint(plan, device, kernels).values())


def least_bytes(plan: Plan, device: Device) -> int:
    """What the net needs when every kernel makes do with the least scratch."""
    return total_bytes(plan, device, choose_kernels(plan, device, scratch_budget=0))


def fit_memory(plan: Plan, device: Device, kernels: list[AnyKernel]) -> list[AnyKernel]:
    """These kernels if the net fits with them, or else ones that take less scratch."""
    limit, wanted = device.memory_limit(), total_bytes(plan, device, kernels)
    if wanted <= limit * 9 // 10:
        return kernels
    least = least_bytes(plan, device)
    if least > limit:
        raise refusal(plan, device, least, limit)
    smaller = choose_kernels(plan, device, scratch_budget=(limit - least) * 9 // 10)
    if total_bytes(plan, device, smaller) <= limit:
        return smaller
    return choose_kernels(plan, device, scratch_budget=0)


def refusal(plan: Plan, device: Device, needed: int, limit: int) -> OutOfMemoryError:
    available = "is free" if device.options.memory is None else "is allowed"
    at_batch = f" at batch {plan.batch}" if plan.batch else ""
    return OutOfMemoryError(
        f"{plan.name} needs {bytes_text(needed)}{at_batch}, but {bytes_text(limit)} {available}.",
        remedy=remedy(plan, device, limit),
    )


@contextlib.contextmanager
def running(plan: Plan, device: Device, kernels: Sequence[AnyKernel]) -> Iterator[None]:
    """The device's context, in which running out of memory comes with advice."""
    try:
        with device.running():
            yield
    except MemoryError:
        # The estimate said it would fit, so advise on a batch with room to spare.
        limit = total_bytes(plan, device, kernels) * 2 // 3
        advice = _advice(plan, device, limit, safe=limit)
        raise OutOfMemoryError(f"The {device.label} ran out of memory.", remedy=advice) from None


def remedy(plan: Plan, device: Device, limit: int) -> str:
    """A cap set by -memory stays as it is, so the advice may use all of it; free memory varies."""
    free = open_device(replace(device.options, memory=None)).memory_limit()
    return _advice(plan, device, limit, safe=min(limit, int(ADVISED_SHARE * free)))


def _advice(plan: Plan, device: Device, limit: int, safe: int) -> str:
    forward_only = "" if plan.options.backward == "none" else "-backward none, "
    others = f"Try {forward_only}a smaller -shape or more -memory"
    if not plan.batching.axes:
        return f"{others}."
    if plan.spec is None:
        return f"{others}, or a smaller -batch."
    if safe < limit and (batch := _largest_batch(plan.spec, plan, device, safe)):
        return f"The largest batch that fits with room to spare is {batch}: pass -batch {batch}."
    if batch := _largest_batch(plan.spec, plan, device, limit):
        return f"The largest batch that fits is {batch}: pass -batch {batch}."
    return f"{others}: no smaller batch fits."


def _largest_batch(spec: NetSpec, plan: Plan, device: Device, limit: int) -> int:
    fitting, too_large = 0, plan.batch or 1
    while too_large - fitting > 1:
        batch = (fitting + too_large) // 2
        try:
            smaller = make_plan(spec, replace(plan.options, batch=batch))
        except InputError:  # the file fixes its batch size
            return 0
        if least_bytes(smaller, device) <= limit:
            fitting = batch
        else:
            too_large = batch
    return fitting
