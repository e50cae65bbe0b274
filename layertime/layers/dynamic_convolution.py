"""Convolutions whose filters are computed, as where a tracker matches a template with a frame."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar

from layertime.layers.base import Arrays, Shape, Strict, Tensors
from layertime.layers.convolution import Convolution, Deconvolution
from layertime.layers.work import Gemm, Wanted, Work


class DynamicConvolution(Strict):
    """A Convolution whose parameters are its bottoms after the first. It runs the plain version."""

    types: ClassVar[tuple[str, ...]] = ("DynamicConvolution",)
    block = "convolution_param"
    bottom_count = (2, 3)
    reads_bottoms = True
    usual_type: ClassVar[type[Convolution]] = Convolution

    def setup(self) -> list[Shape]:
        self.usual = usual = self.usual_type(self.spec, self.bottoms[:1])
        count = 1 + len(usual.params)
        self._check_count("bottom", len(self.bottoms), count, count)
        for bottom, param in enumerate(usual.params, 1):
            self.require_shape(bottom, param.shape)
        self.columns = usual.columns
        images = "n" if self.axis() else ""
        maps = images.ljust(len(self.bottoms[0]), ".")
        self.axis_names = [maps, *("." * len(shape) for shape in self.bottoms[1:]), maps]
        return usual.tops

    def _as_usual(self, t: Tensors) -> Tensors:
        return replace(
            t,
            bottoms=t.bottoms[:1],
            params=t.bottoms[1:],
            bottom_diffs=t.bottom_diffs[:1],
            param_diffs=t.bottom_diffs[1:],
        )

    def forward(self, t: Tensors) -> Arrays:
        return self.usual.forward(self._as_usual(t))

    def backward(self, t: Tensors) -> Arrays:
        return self.usual.backward(self._as_usual(t))

    def geometry(self) -> str:
        return self.usual.geometry()

    def forward_gemms(self) -> list[Gemm]:
        return self.usual.forward_gemms()

    def values_read(self) -> int:
        return self.usual.values_read()

    def backward_work(self, wanted: Wanted) -> Work:
        return self.usual.backward_work(Wanted(wanted.bottoms[:1], wanted.bottoms[1:]))

    def temporary_elements(self) -> int:
        return self.usual.temporary_elements()


class DynamicDeconvolution(DynamicConvolution):
    types = ("DynamicDeconvolution",)
    usual_type = Deconvolution
