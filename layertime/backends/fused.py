"""A fused convolution, on any device: an engine's kernel on folded weights, and an epilogue.

The epilogue is what follows the products for each value: the sum with another blob, and the
activation. Each device's subclass applies it in its own way.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from layertime.backends.kernel import AnyKernel, DeviceT, Wrapping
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


class FusedConvolutionKernel(Wrapping[DeviceT, FusedConvolution]):
    """`head` is the kernel of `folded_step`, and `head_tensors` are its arrays."""

    def __init__(self, step: Step, device: DeviceT, head: AnyKernel) -> None:
        super().__init__(step, device, head)
        if head.in_fp32:  # its buffers are among the head's, and the two share the folded weights
            self.in_fp32 = type(self)(step, device, head.in_fp32)
        if self.layer.folds:
            folded = count_values(param.shape for param in head.layer.params)
            self.saved_bytes += folded * self.dtype.itemsize

    def bind(self, t: Tensors) -> None:
        # An int8 head quantizes what `load_weights` has folded.
        if isinstance(self.in_fp32, FusedConvolutionKernel):
            self.in_fp32.bind(t)
            self.head_tensors: Tensors = self.in_fp32.head_tensors
        else:
            params = self.folded_params or self.layer.share_of(self.layer.convolution, t.params)
            unwanted = [None], [None] * len(params)
            self.head_tensors = Tensors(t.xp, t.uniform, [t.x], params, t.tops, [], *unwanted)

    def prepare(self, t: Tensors) -> None:
        self.bind(t)
        if self.in_fp32:
            self.in_fp32.prepare(t)
        self.head.prepare(self.head_tensors)
        self.faults, self.input_range = self.head.faults, self.head.input_range

    @cached_property
    def folded_params(self) -> Arrays:
        """Allocated once, though int8 prepares a net again whenever it calibrates."""
        device: Any = self.device
        weights = self.head.step.weights if self.layer.folds else []
        return [device.zeros(weight.data) for weight in weights]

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
        self.head.forward(self.head_tensors)
        self.plain_epilogue(t)

    def plain_epilogue(self, t: Tensors) -> None:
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

    def forward_work(self) -> Work:
        """An int8 head's weights take fewer bytes than the layer counts."""
        work, head = super().forward_work(), self.head
        fewer = head.step.forward_work().values - head.forward_work().values
        return replace(work, values=work.values - fewer)
