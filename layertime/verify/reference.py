"""How a kernel is judged: by the plain version in float64, one measure of error, and a limit."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from layertime.backends.kernel import AnyKernel
from layertime.backends.plain import Plain
from layertime.binding.allocation import allocate
from layertime.binding.bound import BoundNet
from layertime.binding.memory import open_device
from layertime.graph.plan import Edge, Plan, Step
from layertime.layers import quantized
from layertime.layers.base import Array, Tensors
from layertime.options.engines import ENGINES, TOLERANCES, WIDE_TOLERANCES
from layertime.options.records import DeviceOptions

IMAGES = 2  # where a whole batch would take too long


@dataclass(frozen=True)
class CheckResult:
    engine: str
    precision: str
    error: float
    tolerance: float
    algorithm: str = ""  # the library's, in the product that came nearest to its tolerance
    failure: str = ""  # why it could not run at all
    layout: str | None = None
    array: str = "output"  # in which the error was found
    scale: str = "its largest value"  # what the error is a share of

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance  # false for NaN

    @property
    def fault(self) -> str:
        """How its array is wrong."""
        if self.failure or not math.isfinite(self.error):
            return self.failure or "not finite"
        return f"off by {self.error:.1e} of {self.scale}, where {self.tolerance:.0e} is allowed"


def relative_error(got: Array, want: Array, *terms: Array) -> float:
    """The largest error over the largest value; infinite if either holds a NaN.

    Rounding grows with any `terms` that `want` was made of, even where they cancel.
    """
    with np.errstate(all="ignore"):
        worst = float(np.abs(np.asarray(got, np.float64) - want).max(initial=0))
        error = worst and worst / np.float64(max(np.abs(each).max() for each in (want, *terms)))
    return float(error) if math.isfinite(error) else math.inf


def judge(kernel: AnyKernel, ours: Tensors, pairs: Iterable[tuple[Array, Array]]) -> CheckResult:
    """The worst of `pairs`: each is one of our arrays, and what its first rows should hold."""
    device = kernel.device
    found = []
    for array, want in pairs:
        got = device.download(array[: len(want)] if want.ndim else array)
        found.append(agreement_in(kernel, ours, array, relative_error(got, want)))
    return worst_of(kernel, found)


def agreement_in(kernel: AnyKernel, ours: Tensors, array: Array, error: float) -> CheckResult:
    products = {"forward": ours.y, "data_gradient": ours.dx, "weight_gradient": ours.dw}
    algorithm = next(
        (how for name, how in kernel.algorithms.items() if products[name] is array), ""
    )
    kinds = {"data gradient": ours.bottom_diffs, "parameter gradient": ours.param_diffs}
    kind = next((name for name in kinds if any(array is each for each in kinds[name])), "output")
    return replace(agreement_of(kernel, error, algorithm), array=kind)


def worst_of(kernel: AnyKernel, found: Iterable[CheckResult]) -> CheckResult:
    return max(found, key=lambda one: one.error / one.tolerance, default=agreement_of(kernel, 0.0))


def agreement_of(kernel: AnyKernel, error: float, algorithm: str = "") -> CheckResult:
    precision, tolerance = kernel.precision, None
    if kernel.engine in ENGINES:
        filter_size = kernel.layer.conv.window.kernel
        tolerance = ENGINES[kernel.engine].tolerance(precision, algorithm, filter_size)
    tolerance, layout = tolerance or TOLERANCES[precision], kernel.device.options.gpu_layout
    return CheckResult(kernel.engine, precision, error, tolerance, algorithm, layout=layout)


def with_margin(found: CheckResult) -> CheckResult:
    """For a net's own layers, whose sums are far longer than those of `check`'s cases."""
    return replace(found, tolerance=max(found.tolerance, WIDE_TOLERANCES.get(found.precision, 0)))


def plain_reference(plan: Plan) -> BoundNet:
    """The plan in its plain versions, on the CPU and in float64. Its arrays hold zeros."""
    device = open_device(DeviceOptions(precision="fp64"))
    net = allocate(plan, device, [Plain(step, device) for step in plan.steps])
    for kernel, t in net.layers():
        kernel.prepare(t)
    return net


def reference_forward(kernel: AnyKernel, reference: BoundNet, input_range: float) -> None:
    """What `kernel` should compute, for a reference of its layer alone."""
    if kernel.in_fp32 is None:
        reference.forward()
        return
    t = reference.tensors[-1]
    t.y[...] = quantized.forward(reference.kernels[-1].layer, t.x, t.w, t.b, input_range)


def on_first_images(step: Step, count: int = IMAGES) -> Step:
    """The step at a smaller batch, for a layer whose bottoms all start with the batch."""
    shapes = [(min(edge.shape[0], count), *edge.shape[1:]) for edge in step.bottoms]
    layer = step.layer.with_bottoms(shapes)
    bottoms, tops = (
        [Edge(edge.name, shape, layout=edge.layout) for edge, shape in zip(*both, strict=True)]
        for both in ((step.bottoms, shapes), (step.tops, layer.tops))
    )
    return replace(step, layer=layer, bottoms=bottoms, tops=tops)
