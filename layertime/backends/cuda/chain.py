"""What the users of `kernels/fused.cu` share."""

from __future__ import annotations

import math
from typing import Any

from layertime.backends.cuda.base import Channels, GpuKernel
from layertime.backends.cuda.formulas import formula_of
from layertime.layers.base import Array, Arrays, Layer


class Chain:
    """y = f((x − mean) · gain + offset + other), on blobs that lie as the kernel's top does."""

    def __init__(self, kernel: GpuKernel[Any], activation: Layer | None) -> None:
        self.kernel, self.formula = kernel, formula_of(activation)
        self.split = kernel.around(kernel.step.tops[0], 1)
        params = activation.params if activation else []
        self.leaks = math.prod(params[0].shape) if params else 1
        if kernel.step.runs_backward:
            self.channels = Channels(kernel, self.split)
            self.leak_sums = kernel.scratch(*self.channels.sums.shape, dtype=kernel.wide)

    def arguments(
        self, x: Array, other: Array = None, leak: Array = None, affine: Arrays = (None,) * 3
    ) -> tuple[Any, ...]:
        """The fields of a `struct Chain`. `affine` is the mean, the gain and the offset."""
        _, channels, inner = self.split
        return x, other, *affine, leak, channels, self.leaks, inner, *self.formula.arguments()

    def forward(self, chain: tuple[Any, ...], y: Array, bias: Array = None) -> None:
        self.kernel.launch.each("chain_forward", y.size, bias, y, *chain)

    def sum_in_slices(self, chain: tuple[Any, ...], dy: Array, dleak: Array, of_z: bool) -> None:
        """Fills `dleak` unless it is None, and with `of_z` the parts of `channels`."""
        launch, channels = self.kernel.launch, self.channels
        parts = channels.parts() if of_z else (None, None)
        leak_sums = None if dleak is None else self.leak_sums.array
        sizes = (channels.outer, channels.slices, channels.across)
        blocks = channels.slices * channels.blocks
        launch.blocks("chain_sums", blocks, dy, *parts, leak_sums, *sizes, *chain, run=channels.run)
        if of_z:
            channels.fold()
        if dleak is not None:
            terms = self.leak_sums.array.size // self.leaks
            launch.blocks("leak_gradient", self.leaks, leak_sums, dleak, self.leaks, terms)

    def backward(
        self, chain: tuple[Any, ...], dy: Array, dx: Array, d_other: Array, moments: Array = None
    ) -> None:
        self.kernel.launch.each("chain_backward", dy.size, dy, moments, dx, d_other, *chain)
