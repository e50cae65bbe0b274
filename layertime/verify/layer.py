"""Measures how far one kernel strays from the plain version in float64."""

from __future__ import annotations

import math
from dataclasses import replace

from layertime.backends.device import UNLIMITED, Device
from layertime.binding.allocation import allocate
from layertime.binding.calibration import fill_and_calibrate
from layertime.binding.memory import choose_kernels, open_device
from layertime.binding.passes import Passes
from layertime.errors import RunError
from layertime.graph.plan import Plan, Step
from layertime.graph.planner import isolate
from layertime.layers.activation import Dropout
from layertime.layers.base import Array, Layer, Shape, Tensors
from layertime.layers.fused import Fused
from layertime.options.records import DeviceOptions
from layertime.verify.reference import (
    CheckResult,
    agreement_of,
    judge,
    plain_reference,
    reference_forward,
    relative_error,
)
from layertime.verify.replay import capture_and_check

KINK_REACH = 0.01  # well beyond the rounding of half precision
LEAST_KINK = 0.02  # a change of slope


def layer_agreement(
    plan: Plan,
    step: Step,
    options: DeviceOptions,
    scratch_budget: int = UNLIMITED,
    replays: bool = False,
) -> CheckResult:
    """Run one layer twice, so that stale buffers show, and judge outputs and gradients.

    With `replays`, it raises a `RunError` unless the layer also replays rightly from a graph.
    """
    alone, device = isolate(plan, step), open_device(options)
    device.is_under_test = True
    net = allocate(alone, device, choose_kernels(alone, device, scratch_budget))
    reference = plain_reference(alone)
    fill_and_calibrate(net)
    passes = Passes(net)
    if replays and (why_not := capture_and_check(passes)):
        raise RunError(f"{why_not}.")
    net.run(passes.calls())
    Passes(net)  # fresh gradients, in case the layer worked in place
    ours, theirs = net.tensors[-1], reference.tensors[-1]
    with net.running():
        for name in ("bottoms", "params", "top_diffs"):
            for source, target in zip(getattr(ours, name), getattr(theirs, name), strict=True):
                target[...] = device.download(source)
        _share_random_numbers(device, ours, theirs)
        net.forward()
        kernel = net.kernels[-1]
        is_dropout = isinstance(step.layer, Dropout) and step.layer.is_random
        if not is_dropout:
            # The range is found anew, so that calibration is tested too.
            reach = abs(theirs.x).max() if kernel.in_fp32 else math.nan
            reference_forward(kernel, reference, reach)
        if isinstance(step.layer, Fused) and step.layer.activation and step.runs_backward:
            theirs.dy[_near_a_kink(step.layer.activation, theirs)] = 0
            device.upload(ours.dy, theirs.dy)
        if net.backward_calls:
            net.backward()
        if is_dropout:
            return agreement_of(kernel, _dropout_error(kernel.layer, device, ours, theirs))
        reference.backward()
        pairs = [
            pair
            for name in ("tops", "params", "gradients")
            for pair in zip(getattr(ours, name), getattr(theirs, name), strict=True)
        ]
        return judge(kernel, ours, pairs)


def _near_a_kink(activation: Layer, fused: Tensors) -> Array:
    """Its input is computed inside the step, so there rounding decides which slope applies."""
    own, _ = fused.saved["members"][-1]
    below, at, above = (
        activation.forward(replace(own, bottoms=[own.x + shift], saved={}))[0].reshape(own.x.shape)
        for shift in (-KINK_REACH, 0, KINK_REACH)
    )
    return abs(below - 2 * at + above) > LEAST_KINK * KINK_REACH


def _share_random_numbers(device: Device, ours: Tensors, theirs: Tensors) -> None:
    """The reference replays what a plain layer draws on the device."""
    drawn = []

    def draw(shape: Shape) -> Array:
        values = device.uniform(shape)
        drawn.append(device.download(values))
        return values

    ours.uniform, theirs.uniform = draw, lambda shape: drawn.pop(0)


def _dropout_error(layer: Dropout, device: Device, ours: Tensors, theirs: Tensors) -> float:
    """Its mask is random, so check the mask's rate, and that both directions use that mask."""
    y, dx = device.download(ours.y), device.download(ours.dx)
    kept = y != 0
    if not abs(1 - kept.mean() - layer.ratio) < 3 / math.sqrt(kept.size):  # six deviations
        return math.inf
    factors = kept / (1 - layer.ratio)
    return max(relative_error(y, theirs.x * factors), relative_error(dx, theirs.dy * factors))
