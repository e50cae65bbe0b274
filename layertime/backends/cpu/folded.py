"""A fused convolution's epilogue, applied to each piece of the output while it is in cache."""

from __future__ import annotations

from layertime.backends.cpu.activation import Spares
from layertime.backends.cpu.base import LEAST_SHARED, PIECE, CpuKernel, Threaded, nhwc
from layertime.backends.cpu.convolution import ConvolutionKernel
from layertime.backends.cpu.formulas import formula_of, has_formula
from layertime.backends.cpu.team import Worker
from layertime.backends.folded import Folded
from layertime.backends.kernel import Stages
from layertime.layers.base import Tensors
from layertime.layers.fused import FusedConvolution


class FoldedKernel(Folded[Threaded], CpuKernel[FusedConvolution]):
    """It works on whole rows of the output. If the engine's pieces are no such rows, it follows."""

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
        self.is_inside = isinstance(self.head, ConvolutionKernel) and self.head.finishes_rows

    def load_weights(self, t: Tensors) -> None:
        super().load_weights(t)
        if self.formula:
            self.formula.load(self.layer.share_of(self.layer.activation, t.params), self.row_length)

    def forward(self, t: Tensors) -> None:
        if not self.is_tuned:
            super().forward(t)
            return
        y, *others = (nhwc(blob).reshape(self.rows, -1) for blob in (t.y, *t.bottoms[1:]))

        def epilogue(worker: Worker, rows: slice) -> None:
            for start in range(rows.start, rows.stop, self.most_rows):
                part = slice(start, min(start + self.most_rows, rows.stop))
                values = y[part]
                for other in others:
                    values += other[part]
                if self.formula:
                    self.formula.value(values, values, self.spares.like(worker, values))
            worker.lap("epilogue")

        if self.is_inside:
            assert isinstance(self.head, ConvolutionKernel)
            self.head.forward(self.head_tensors, epilogue)
        else:
            self.head.forward(self.head_tensors)
            least = LEAST_SHARED // self.row_length
            self.team.run(epilogue, self.team.split(self.rows, self.most_rows, least))

    def forward_stages(self) -> Stages:
        stages = super().forward_stages()
        return stages | {"epilogue": self.epilogue_work()} if self.is_tuned else stages
