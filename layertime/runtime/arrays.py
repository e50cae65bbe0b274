"""The arrays behind a plan's slots."""

from __future__ import annotations

from layertime.backends.device import Device
from layertime.backends.kernel import Tensors
from layertime.graph.plan import Slot, Step
from layertime.layers.base import Array


class Arrays(dict[Slot, Array]):
    """Allocates each array when it is first asked for, so unused gradients take no memory."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device = device

    def __missing__(self, slot: Slot) -> Array:
        self[slot] = self.device.zeros(slot)
        return self[slot]

    def of_step(self, step: Step) -> Tensors:
        params = zip(step.weights, step.layer.params, strict=True)
        return Tensors(
            bottoms=[self[edge.data] for edge in step.bottoms],
            tops=[self[edge.data] for edge in step.tops],
            params=[self[weight.data].reshape(param.shape) for weight, param in params],
            top_diffs=[self[edge.diff] for edge in step.tops if step.runs_backward],
            gradients=[self[slot] if slot else None for slot in step.gradients],
        )
