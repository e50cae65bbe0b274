"""The DFT for depthwise convolutions with large kernels.

With one channel for each filter, the product on a plane is no GEMM but value by value. So nearly
all the time goes into the transforms, which cost the same whatever the kernel's size.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from layertime.backends.cpu.dft import DftConvolution
from layertime.backends.kernel import Stages
from layertime.backends.stages import merged
from layertime.graph.plan import Step
from layertime.layers.base import Array
from layertime.layers.convolution import Convolution

LEAST_TAPS = 36  # with fewer, `depthwise.py` is faster


class DepthwiseDft(DftConvolution):
    is_depthwise = True
    traits = ()

    @classmethod
    def supports(cls, step: Step) -> bool:
        assert isinstance(step.layer, Convolution)
        window = step.layer.conv.window  # a stride's subgrids would need a sum
        return window.taps >= LEAST_TAPS and window.stride == (1, 1) and super().supports(step)

    def times_weights(self, v: Array, u: Array, m: Array) -> None:
        np.multiply(v, u, out=m)

    def times_weights_transposed(self, dm: Array, u: Array, dv: Array) -> None:
        np.multiply(dm, u, out=dv)

    def summed_over_tiles(self, v: Array, dm: Array, du: Array) -> None:
        np.einsum("ptc,ptc->pc", v, dm, out=du[:, 0])  # plane, tile, channel

    def stage_name(self, product: str) -> str:
        return "direct" if product.endswith("gemm") else product

    def stages(self, *names: str) -> Stages:
        declared = super().stages(*names).items()
        return merged(*({self.stage_name(name): replace(w, gemms=())} for name, w in declared))
