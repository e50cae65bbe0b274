"""Measures how far a device's kernels stray from the plain versions in float64."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from layertime.backends.device import Device
from layertime.graph.plan import Edge, Plan, Step
from layertime.graph.planner import isolate
from layertime.layers.activation import Dropout
from layertime.layers.base import Array
from layertime.layers.convolution import Convolution
from layertime.measure.sampler import Sampler
from layertime.runtime.bound import BoundNet
from layertime.settings import Settings

TOLERANCES = {"fp64": 1e-10, "fp32": 2e-5, "tf32": 5e-3, "fp16": 1e-2}
CUDNN_FP32_TOLERANCE = 2e-4  # it may choose large Winograd tiles, which round more coarsely
PRECHECK_BATCH = 2
PRECHECK_MACS = 10**10  # for all layers together: a few seconds of NumPy


@dataclass(frozen=True)
class Agreement:
    engine: str
    precision: str
    error: float

    @property
    def tolerance(self) -> float:
        coarse = (self.engine, self.precision) == ("cudnn", "fp32")
        return CUDNN_FP32_TOLERANCE if coarse else TOLERANCES[self.precision]

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance  # false for NaN


def relative_error(got: Array, want: Array) -> float:
    """The largest error over the largest value; infinite if either holds a NaN."""
    with np.errstate(all="ignore"):
        worst = float(np.abs(np.asarray(got, np.float64) - want).max())
        error = worst and worst / np.abs(np.asarray(want, np.float64)).max()
    return float(error) if math.isfinite(error) else math.inf


def layer_agreement(plan: Plan, step: Step, settings: Settings) -> Agreement:
    """Run one layer twice, so that stale buffers show, and judge outputs and gradients."""
    net = BoundNet(isolate(plan, step), settings)
    host = Settings(precision="fp64", threads=settings.threads)
    reference = BoundNet(isolate(plan, step), host, plain=True)
    net.run(Sampler(net).calls())
    Sampler(net)  # fresh gradients, in case the layer worked in place
    ours, theirs, device = net.tensors[-1], reference.tensors[-1], net.device
    with net.running():
        for name in ("bottoms", "params", "top_diffs"):
            for source, target in zip(getattr(ours, name), getattr(theirs, name), strict=True):
                target[...] = device.download(source)
        net.run(net.forward_calls + net.backward_calls)
        if isinstance(step.layer, Dropout) and step.layer.is_random:
            error = _dropout_error(step.layer, device, ours.y, ours.dx, theirs.x, theirs.dy)
        else:
            reference.run(reference.forward_calls + reference.backward_calls)
            error = max(
                relative_error(device.download(got), want)
                for name in ("tops", "params", "gradients")
                for got, want in zip(getattr(ours, name), getattr(theirs, name), strict=True)
                if got is not None
            )
    return Agreement(net.kernels[-1].engine, settings.precision, error)


def _dropout_error(
    layer: Dropout, device: Device, y: Array, dx: Array, x: Array, dy: Array
) -> float:
    """Its mask is random, so check the mask's rate, and that both directions use that mask."""
    y, dx = device.download(y), device.download(dx)
    kept = y != 0
    if not abs(1 - kept.mean() - layer.ratio) < 3 / math.sqrt(kept.size):  # six deviations
        return math.inf
    factors = kept / (1 - layer.ratio)
    return max(relative_error(y, x * factors), relative_error(dx, dy * factors))


def check_convolutions(plan: Plan, settings: Settings) -> list[str]:
    """Try a net's own convolutions on a small batch. Returns a warning for each that is wrong."""
    distinct: dict[object, Step] = {}
    for step in plan.steps:
        if isinstance(step.layer, Convolution) and step.layer.axis() == 1:
            distinct.setdefault((type(step.layer), step.layer.conv), _at_small_batch(step))
    warnings, budget = [], PRECHECK_MACS
    for step in sorted(distinct.values(), key=lambda step: step.layer.macs):
        if (budget := budget - step.layer.macs) < 0:
            break
        found = layer_agreement(plan, step, settings)
        if not found.passed:
            warnings.append(
                f"{step.name} is computed wrongly by {found.engine}: its error is "
                f"{found.error:.1e}, above {found.tolerance:.0e}. Do not trust these times; "
                f"run `layertime check -gpu {settings.gpu}`."
            )
    return warnings


def _at_small_batch(step: Step) -> Step:
    shapes = [(min(edge.shape[0], PRECHECK_BATCH), *edge.shape[1:]) for edge in step.bottoms]
    layer = type(step.layer)(step.layer.spec, shapes)
    bottoms = [Edge(edge.name, shape) for edge, shape in zip(step.bottoms, shapes, strict=True)]
    tops = [Edge(edge.name, shape) for edge, shape in zip(step.tops, layer.tops, strict=True)]
    return replace(step, layer=layer, bottoms=bottoms, tops=tops)
