"""A fused convolution's epilogue, applied to each piece of the output while it is in cache."""

from __future__ import annotations

import numpy as np

from layertime.backends.cpu.activation import Spares
from layertime.backends.cpu.base import LEAST_SHARED, PIECE, CpuKernel, Threaded, nhwc
from layertime.backends.cpu.convolution import EVERY_FILTER, ConvolutionKernel
from layertime.backends.cpu.formulas import formula_of, has_formula
from layertime.backends.cpu.team import Worker
from layertime.backends.folded import Folded
from layertime.backends.kernel import Stages
from layertime.layers.base import Tensors
from layertime.layers.fused import FusedConvolution


class FoldedKernel(Folded[Threaded], CpuKernel[FusedConvolution]):
    """The engine calls the epilogue on each piece. If it cannot, that is a pass of its own."""

    def declare(self) -> None:
        layer = self.layer
        batch, filters, height, width = layer.conv.output_shape
        self.rows, self.row_length = batch * height, width * filters
        self.most_rows = min(max(PIECE // self.row_length, 1), self.rows)
        self.is_tuned = has_formula(layer.activation) and self.epilogue_work().values > 0
        self.formula = formula_of(layer.activation) if self.is_tuned else None
        if self.formula:
            self.functions = self.formula.functions
            self.spares = Spares(self, self.most_rows * self.row_length)
        self.is_inside = isinstance(self.head, ConvolutionKernel) and self.head.finishes_pieces

    def prepare(self, t: Tensors) -> None:
        super().prepare(t)
        _, filters, _, width = self.layer.conv.output_shape
        blobs = (t.y, *t.bottoms[1:])
        self.y, *self.terms = (nhwc(blob).reshape(self.rows, width, filters) for blob in blobs)

    def forward(self, t: Tensors) -> None:
        if not self.is_tuned:
            super().forward(t)
        elif self.is_inside:
            assert isinstance(self.head, ConvolutionKernel)
            self.head.forward(self.head_tensors, self._epilogue)
        else:
            self.head.forward(self.head_tensors)
            parts = self.team.split(self.rows, self.most_rows, LEAST_SHARED // self.row_length)
            self.team.run(lambda worker, rows: self._epilogue(worker, rows, EVERY_FILTER), parts)

    def _epilogue(self, worker: Worker, rows: slice, filters: slice) -> None:
        for start in range(rows.start, rows.stop, self.most_rows):
            part = np.s_[start : min(start + self.most_rows, rows.stop), :, filters]
            values = self.y[part]
            for term in self.terms:
                values += term[part]
            if self.formula:
                self.formula.on_channels(filters).value(
                    values, values, self.spares.like(worker, values)
                )
        worker.lap("epilogue")

    def load_weights(self, t: Tensors) -> None:
        super().load_weights(t)
        if self.formula:
            params = self.layer.share_of(self.layer.activation, t.params)
            self.formula.load(params, self.layer.conv.filters)

    def forward_stages(self) -> Stages:
        stages = super().forward_stages()
        return stages | {"epilogue": self.epilogue_work()} if self.is_tuned else stages
