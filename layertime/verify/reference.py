"""Set-up, step 5: tests the very kernels that will be timed against the plain version."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from layertime.backends.fused import FusedConvolutionKernel
from layertime.backends.kernel import AnyKernel, Kernel
from layertime.backends.plain import Plain
from layertime.binding.allocation import allocate
from layertime.binding.bound import BoundNet
from layertime.binding.filling import fill, fill_loss_weights
from layertime.binding.memory import open_device
from layertime.graph.plan import Edge, Plan, Step
from layertime.graph.planner import isolate
from layertime.layers import quantized
from layertime.layers.base import Array, Tensors, Values
from layertime.layers.convolution import Convolution
from layertime.options.engines import ENGINES, TOLERANCES, WIDE_TOLERANCES
from layertime.options.records import DeviceOptions
from layertime.verify.fold import fold_errors

IMAGES = 2
MOST_MACS = 10**10  # for all layers together: a few seconds of NumPy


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

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance  # false for NaN


def relative_error(got: Array, want: Array) -> float:
    """The largest error over the largest value; infinite if either holds a NaN."""
    with np.errstate(all="ignore"):
        worst = float(np.abs(np.asarray(got, np.float64) - want).max())
        error = worst and worst / np.abs(np.asarray(want, np.float64)).max()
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


def verify(net: BoundNet) -> list[str]:
    """A warning for each distinct convolution that is computed wrongly, smallest first."""
    if not net.device.needs_verifying:
        return []
    groups = [alike for alike in alike_convolutions(net) if not alike[0].is_plugin]
    costs = accumulate(on_first_images(first.step).layer.macs for first, *_ in groups)
    affordable = {g[0].step for g, cost in zip(groups, costs, strict=True) if cost <= MOST_MACS}
    with net.running():
        findings = {
            kernel: with_fold(kernel, t, check_first_images(net.plan, *convolution_of(kernel, t)))
            for kernel, t in net.visit(affordable)
        }
        fill_loss_weights(net)
    warnings = []
    for alike in groups:
        found = findings.get(alike[0])
        if found and not found.passed:
            warnings.append(wrongly_computed(alike[0], found))
            net.wrong |= {each.step: found for each in alike}
        for each in alike:
            if each.algorithms:  # a library chose them, and some round far more than others
                each.details["error"] = _error_text(found)
    return warnings


def convolution_of(kernel: AnyKernel, t: Tensors) -> tuple[AnyKernel, Tensors]:
    """What does a layer's products, and on which arrays."""
    return (
        (kernel.head, kernel.head_tensors)
        if isinstance(kernel, FusedConvolutionKernel)
        else (kernel, t)
    )


def with_fold(kernel: AnyKernel, t: Tensors, products: CheckResult | None) -> CheckResult | None:
    """What was found of a convolution's products, unless its fold or its epilogue is wrong."""
    if isinstance(kernel, FusedConvolutionKernel) and products and products.passed:
        precision = kernel.device.options.float_precision  # int8 folds in fp32
        allowed = max(products.tolerance, WIDE_TOLERANCES.get(precision, 0))
        for array, error in fold_errors(kernel, t):
            if error > allowed:
                return replace(products, error=error, tolerance=allowed, array=array, algorithm="")
    return products


def settings_of(step: Step) -> str:
    """Equal for the steps that compute the same function of their bottoms and parameters."""
    layers = [member.layer for member in step.members or [step]]
    return repr([(type(x), x.config.values if x.block else len(x.tops)) for x in layers])


def alike_convolutions(net: BoundNet) -> list[list[AnyKernel]]:
    """In groups that run the very same code, the smallest first."""
    groups: dict[object, list[AnyKernel]] = {}
    for kernel, t in net.layers():
        head, _ = convolution_of(kernel, t)
        layer = head.layer
        if isinstance(layer, Convolution) and layer.on_images:
            tail = tuple(map(settings_of, kernel.step.members[1:]))
            code = (head.engine, head.step.wanted, tail, *head.algorithms.values())
            groups.setdefault((type(layer), layer.conv, code), []).append(kernel)
    return sorted(groups.values(), key=lambda group: group[0].layer.macs)


def _error_text(found: CheckResult | None) -> str:
    if found is None:
        return "not checked"
    return f"{found.error:.1e}, with {found.tolerance:.0e} allowed"


def wrongly_computed(kernel: AnyKernel, found: CheckResult) -> str:
    culprit = f"{found.engine} ({found.algorithm})" if found.algorithm else found.engine
    if found.engine == Kernel.engine:
        culprit = "its tuned kernel"
    return (
        f"{kernel.step.name} is computed wrongly by {culprit}: its error is {found.error:.1e}, "
        f"above {found.tolerance:.0e}."
    )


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


def on_first_images(step: Step, count: int = IMAGES) -> Step:
    """The step at a smaller batch, for a layer whose bottoms all start with the batch."""
    shapes = [(min(edge.shape[0], count), *edge.shape[1:]) for edge in step.bottoms]
    layer = step.layer.with_bottoms(shapes)
    bottoms, tops = (
        [Edge(edge.name, shape, layout=edge.layout) for edge, shape in zip(*both, strict=True)]
        for both in ((step.bottoms, shapes), (step.tops, layer.tops))
    )
    return replace(step, layer=layer, bottoms=bottoms, tops=tops)
