"""InnerProduct on 1-D and 3-D maps, which lie channels-last as images do."""

from __future__ import annotations

from layertime.backends.cpu.inner_product import InnerProductKernel
from layertime.graph.plan import Layout, Step


class FrameInnerProduct(InnerProductKernel):
    @classmethod
    def supports(cls, step: Step) -> bool:
        return step.bottoms[0].layout is Layout.SERIES

    def declare(self) -> None:
        super().declare()
        self.x_rows.shape = (self.layer.rows, self.layer.depth)
