"""The plain version in float64, which every other kernel is judged by."""

from __future__ import annotations

from dataclasses import replace

from layertime.backends.kernel import AnyKernel
from layertime.backends.plain import Plain
from layertime.binding.allocation import allocate
from layertime.binding.bound import BoundNet
from layertime.binding.memory import open_device
from layertime.graph.plan import Edge, Plan, Step
from layertime.layers import quantized
from layertime.options.records import DeviceOptions

IMAGES = 2  # where a whole batch would take too long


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
