"""Checks a net's own convolution, on its own arrays, for the price of an image or two.

`check_mix` covers the whole batch, and `check_first_images` is the more exact. Both leave the
gradients at 0, and give None if the input rules a check out.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from layertime.backends.device import Device
from layertime.backends.kernel import AnyKernel
from layertime.binding.allocation import allocate
from layertime.binding.bound import BoundNet
from layertime.binding.filling import SLAB, fill
from layertime.binding.memory import choose_kernels, open_device
from layertime.graph.plan import Plan
from layertime.graph.planner import isolate
from layertime.layers.base import Array, Tensors, Values
from layertime.options.engines import DEFAULT_ENGINE
from layertime.options.records import DeviceOptions
from layertime.verify.reference import (
    IMAGES,
    CheckResult,
    agreement_in,
    judge,
    on_first_images,
    plain_reference,
    reference_forward,
    relative_error,
    with_margin,
    worst_of,
)

MOST_PLAIN_VALUES = 2**25
LEAST_INPUT = 1e-20  # near the denormal numbers, precision is lost anyway


def check_convolution(plan: Plan, kernel: AnyKernel, t: Tensors) -> CheckResult | None:
    """Rounding to int8 is not linear, so a mix of the images would prove nothing there."""
    return (check_first_images if kernel.in_fp32 else check_mix)(plan, kernel, t)


def check_first_images(plan: Plan, kernel: AnyKernel, ours: Tensors) -> CheckResult | None:
    """With dy zero for the other images, the first few decide every gradient."""
    reference = plain_reference(isolate(plan, on_first_images(kernel.step)))
    device, theirs = kernel.device, reference.tensors[-1]
    theirs.x[...] = device.download(ours.x[:IMAGES])
    has_no_scale = kernel.in_fp32 and not math.isfinite(kernel.input_range)
    if has_no_scale or not np.isfinite(theirs.x).all():
        return None  # an earlier layer has overflowed, which gets a warning of its own
    for source, target in zip(ours.params, theirs.params, strict=True):
        target[...] = device.download(source)
    kernel.forward(ours)
    reference_forward(kernel, reference, kernel.input_range)
    found = [judge(kernel, ours, [(ours.y, theirs.y)])]  # now, as a gradient may take y's memory
    if kernel.step.runs_backward:
        device.clear(ours.dy)
        fill(device, ours.dy[:IMAGES], Values(), seed=[0])
        theirs.dy[...] = device.download(ours.dy[:IMAGES])
        kernel.backward(ours)
        reference.backward()
        found.append(judge(kernel, ours, zip(ours.gradients, theirs.gradients, strict=True)))
    for array in (*ours.top_diffs, *ours.gradients):
        device.clear(array)
    return worst_of(kernel, found)


def check_mix(plan: Plan, kernel: AnyKernel, t: Tensors) -> CheckResult | None:
    """A convolution is linear, so it must turn a random mix of its inputs into that of its outputs.

    An error in any image spoils that. Backward gets one gradient, scaled by the mix's factor for
    each image, and can then be checked on the mixed image too.
    """
    device, random = kernel.device, np.random.default_rng(0)
    factors = random.choice([-1, 1], len(t.x)) * random.uniform(0.5, 1.5, len(t.x))
    factors += (math.sqrt(len(t.x)) - factors.sum()) / len(t.x)  # so that the bias still shows
    mixed = _mix(device, t.x, factors)
    if not LEAST_INPUT < np.abs(mixed).max() < math.inf:
        return None
    reference = _reference(isolate(plan, on_first_images(kernel.step, 1)))
    theirs = reference.tensors[-1]
    theirs.x[...] = mixed
    for source, target in zip(t.params, theirs.params, strict=True):
        target[...] = device.download(source)
    if not all(np.isfinite(param).all() for param in theirs.params):
        return None
    if theirs.b is not None:
        theirs.b *= factors.sum()
    kernel.forward(t)
    reference.forward()
    errors = [(t.y, relative_error(_mix(device, t.y, factors), theirs.y))]
    if kernel.step.runs_backward:
        # Small enough that the sums fit in half precision.
        size = min(30 / math.sqrt(t.dy.size / t.dy.shape[1]), 1)
        theirs.dy[...] = random.uniform(-0.9 * size, 1.1 * size, theirs.dy.shape)
        for part in _slabs(t.dy):
            device.upload(t.dy[part], np.multiply.outer(factors[part], theirs.dy[0]))
        kernel.backward(t)
        reference.backward()
        errors += _gradient_errors(device, t, theirs, factors)
        for array in (*t.top_diffs, *t.gradients):
            device.clear(array)
    found = [agreement_in(kernel, t, array, error) for array, error in errors]
    return worst_of(kernel, map(with_margin, found))


def _reference(alone: Plan) -> BoundNet:
    """The plain version, unless its im2col matrix would be huge."""
    if alone.steps[-1].layer.temporary_elements() <= MOST_PLAIN_VALUES:
        return plain_reference(alone)
    device = open_device(DeviceOptions(precision="fp64", conv=DEFAULT_ENGINE))
    net = allocate(alone, device, choose_kernels(alone, device))
    with net.running():
        for kernel, t in net.layers():
            kernel.prepare(t)
    return net


def _gradient_errors(
    device: Device, ours: Tensors, theirs: Tensors, factors: Array
) -> Iterator[tuple[Array, float]]:
    if ours.dx is not None:
        mixed = _mix(device, ours.dx, factors) / (factors @ factors)
        yield ours.dx, relative_error(mixed, theirs.dx)
    if ours.dw is not None:
        yield ours.dw, relative_error(device.download(ours.dw), theirs.dw)
    if ours.db is not None:
        yield ours.db, relative_error(device.download(ours.db), theirs.db * factors.sum())


def _mix(device: Device, images: Array, factors: Array) -> Array:
    total = np.zeros((1, *images.shape[1:]))
    with np.errstate(all="ignore"):
        for part in _slabs(images):
            total += np.einsum("n,n...->...", factors[part], device.download(images[part]))
    return total


def _slabs(images: Array) -> Iterator[slice]:
    step = max(SLAB * len(images) // images.size, 1)
    return (slice(start, start + step) for start in range(0, len(images), step))
