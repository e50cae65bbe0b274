"""A fused convolution: an engine's products, then one launch for the bias, sum and activation."""

from __future__ import annotations

from layertime.backends.cuda.base import Card, GpuKernel
from layertime.backends.cuda.chain import Chain
from layertime.backends.cuda.convolution import ConvolutionKernel
from layertime.backends.cuda.formulas import has_formula
from layertime.backends.folded import Folded
from layertime.backends.kernel import Stages
from layertime.layers.base import Tensors, count_values, nth
from layertime.layers.fused import FusedConvolution
from layertime.layers.work import Work


class FoldedKernel(Folded[Card], GpuKernel[FusedConvolution]):
    """An int8 head adds the bias itself, as it dequantizes, and so does a plain one."""

    def declare(self) -> None:
        layer = self.layer
        self.chain = Chain(self, layer.activation) if has_formula(layer.activation) else None
        self.functions = self.chain.formula.functions if self.chain else layer.functions
        has_bias = len(layer.folded.params) > 1
        is_engine = isinstance(self.head, ConvolutionKernel)
        self.adds_bias = has_bias and is_engine and self.chain is not None
        self.has_epilogue = self.adds_bias or bool(layer.sum or layer.activation)

    def forward(self, t: Tensors) -> None:
        head, own = self.head, self.head_tensors
        if self.adds_bias:
            assert isinstance(head, ConvolutionKernel)
            head.convolve(own.x, own.w, own.y)
        else:
            head.forward(own)
        if not self.has_epilogue:
            return
        if self.chain:
            leak = nth(self.layer.share_of(self.layer.activation, t.params), 0)
            chain = self.chain.arguments(t.y, nth(t.bottoms, 1), leak)
            self.chain.forward(chain, t.y, own.b if self.adds_bias else None)
        else:
            self.plain_epilogue(t)
        self.lap("epilogue")

    def forward_stages(self) -> Stages:
        stages, work = dict(super().forward_stages()), self.epilogue_work()
        if self.adds_bias:
            del stages["bias"]
            others = count_values(self.layer.bottoms[1:]) + self.layer.conv.filters
            work = Work(work.flops, 2 * count_values(self.layer.tops) + others)
        return stages | {"epilogue": work} if self.has_epilogue else stages
