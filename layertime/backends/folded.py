"""A fused convolution, on any device: an engine's kernel on folded weights, and an epilogue.

The epilogue is what follows the products for each value: the sum with another blob, and the
activation. Each device's subclass applies it in its own way.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from layertime.backends.kernel import AnyKernel, DeviceT, Kernel, Stages
from layertime.graph.plan import Layout, Slot, Step, Weight
from layertime.layers.base import Array, Arrays, Tensors, count_values
from layertime.layers.fused import FusedConvolution
from layertime.layers.work import Wanted, Work


def folded_step(step: Step) -> Step:
    """The ordinary convolution that does a fused one's products."""
    layer = step.layer
    assert isinstance(layer, FusedConvolution)
    weights = step.weights[: len(layer.folded.params)]
    if layer.folds:
        filters, bias = (param.shape for param in layer.folded.params)
        slots = Slot(filters, Layout.FILTERS), Slot(bias)
        weights = [Weight(slot, replace(slot)) for slot in slots]
    return replace(
        step,
        type=step.members[0].type,
        layer=layer.folded,
        bottoms=step.bottoms[:1],
        weights=weights,
        wanted=Wanted((False,), (False,) * len(weights)),
        bottom_diffs=[None],
        param_diffs=[None] * len(weights),
        members=[],
    )


class Folded(Kernel[DeviceT, FusedConvolution]):
    """`head` is the kernel of `folded_step`, and `head_tensors` are its arrays."""

    def __init__(self, step: Step, device: DeviceT, head: AnyKernel) -> None:
        self.head = head
        super().__init__(step, device)
        self.buffers += head.buffers
        self.engine, self.knows_its_flops = head.engine, head.knows_its_flops
        self.details, self.algorithms = head.details, head.algorithms
        self.faults, self.refusals = head.faults, head.refusals
        self.traits, self.columns = head.traits, head.columns
        self.temporary_bytes += head.temporary_bytes
        self.saved_bytes += head.saved_bytes
        if self.layer.folds:
            folded = count_values(param.shape for param in head.layer.params)
            self.saved_bytes += folded * self.dtype.itemsize

    def prepare(self, t: Tensors) -> None:
        params = self.layer.share_of(self.layer.convolution, t.params)
        if self.layer.folds:
            device: Any = self.device
            params = [device.zeros(weight.data) for weight in self.head.step.weights]
        unwanted = [None] * len(params)
        self.head_tensors = Tensors(t.xp, t.uniform, [t.x], params, t.tops, [], [None], unwanted)
        self.head.prepare(self.head_tensors)

    def load_weights(self, t: Tensors) -> None:
        if self.layer.folds:
            self._upload(self.layer.fold(np, self._on_the_host(t.params)))
        self.head.load_weights(self.head_tensors)

    def convolve_unfolded(self, t: Tensors) -> None:
        """Fill the top as the convolution alone would. Call `load_weights` afterwards."""
        if self.layer.folds:
            w, *biases = self._on_the_host(self.layer.share_of(self.layer.convolution, t.params))
            self._upload([w, biases[0] if biases else np.zeros(len(w))])
        self.head.load_weights(self.head_tensors)
        self.head.forward(self.head_tensors)

    def _on_the_host(self, params: Arrays) -> list[Array]:
        device: Any = self.device
        wide = np.promote_types(self.dtype, np.float32)
        return [device.download(param).astype(wide, copy=False) for param in params]

    def _upload(self, params: Arrays) -> None:
        device: Any = self.device
        for target, values in zip(self.head_tensors.params, params, strict=True):
            device.upload(target, values.astype(self.dtype, copy=False))

    def forward(self, t: Tensors) -> None:
        """With the plain epilogue."""
        self.head.forward(self.head_tensors)
        if self.layer.sum is not None:
            t.y += t.bottoms[1]
        if (activation := self.layer.activation) is not None:
            params = self.layer.share_of(activation, t.params)
            [t.y[...]] = activation.forward(Tensors(t.xp, t.uniform, [t.y], params, [], [], [], []))

    def epilogue_work(self) -> Work:
        """That of the sum and the activation, which read and write the top once more."""
        members = [member for member in (self.layer.sum, self.layer.activation) if member]
        if not members:
            return Work()
        flops = sum(member.forward_work().flops for member in members)
        return Work(flops, 2 * count_values(self.layer.tops) + count_values(self.layer.bottoms[1:]))

    def forward_stages(self) -> Stages:
        return self.head.forward_stages()

    def executes_declared_flops(self, stage: str) -> bool:
        return self.head.executes_declared_flops(stage)
