"""A fused convolution: an engine's products, then one launch for the bias, sum and activation.

cuDNN can do all of that in its own call, if the activation is ReLU or there is none.
"""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from layertime.backends.cuda.base import Card, GpuKernel
from layertime.backends.cuda.convolution.base import ConvolutionKernel
from layertime.backends.cuda.convolution.cudnn import Cudnn, OneCall, Operands, one_call_operands
from layertime.backends.cuda.kernels.activation import Chain, Formula, has_formula
from layertime.backends.fused import FusedConvolutionKernel
from layertime.backends.kernel import Stages
from layertime.layers.base import Tensors, count_values, nth
from layertime.layers.fused import FusedConvolution
from layertime.layers.work import Work

RELU = Formula("RELU", 0, math.inf)


class GpuFusedConvolutionKernel(FusedConvolutionKernel[Card], GpuKernel[FusedConvolution]):
    """An int8 head adds the bias itself, as it dequantizes, and so does a plain one."""

    def declare(self) -> None:
        layer = self.layer
        self.chain = Chain(self, layer.activation) if has_formula(layer.activation) else None
        self.functions = self.chain.formula.functions if self.chain else layer.functions
        has_bias = len(layer.folded.params) > 1
        is_engine = isinstance(self.head, ConvolutionKernel)
        self.adds_bias = has_bias and is_engine and self.chain is not None
        self.has_epilogue = self.adds_bias or bool(layer.sum or layer.activation)
        self.one_call: OneCall | None = None
        if isinstance(self.head, Cudnn):
            self.head.may_fuse_bias = False  # it is part of the epilogue
            self._declare_one_call(self.head)

    def _declare_one_call(self, head: Cudnn) -> None:
        activation, bottoms = self.layer.activation, self.step.bottoms
        is_relu = self.chain and self.chain.formula == RELU and activation and not activation.params
        adds_its_input = len({edge.data.owner for edge in bottoms}) < len(bottoms)  # not allowed
        if (is_relu or not activation) and not adds_its_input:
            self.one_call = OneCall(head.products, rectifies=bool(activation))
            self.no_bias = self.scratch(self.layer.conv.filters, constant=True)

    def prepare(self, t: Tensors) -> None:
        super().prepare(t)
        if self.one_call:
            self.device.upload(self.no_bias.array, np.zeros(1))
            self.one_call.choose(self._operands(t), partial(self._separately, t))

    def _operands(self, t: Tensors) -> Operands:
        operands = one_call_operands(self.head_tensors, nth(t.bottoms, 1))
        return operands if self.adds_bias else {**operands, "b": self.no_bias.array}

    def forward(self, t: Tensors) -> None:
        if self.one_call and self.one_call.is_used:
            self.one_call.run(self._operands(t))
        else:
            self._separately(t)

    def _separately(self, t: Tensors) -> None:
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
        others = count_values(self.layer.bottoms[1:])
        if self.adds_bias:
            del stages["bias"]
            others += self.layer.conv.filters
            work = Work(work.flops, 2 * count_values(self.layer.tops) + others)
        if self.one_call and self.one_call.is_used:
            return {"convolution": stages["convolution"] + Work(work.flops, others)}
        return stages | {"epilogue": work} if self.has_epilogue else stages
