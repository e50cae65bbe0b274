"""The first kernel that supports a step runs it; where none does, the plain version."""

from __future__ import annotations

from layertime.backends.cpu.activation import ActivationKernel, FusedSumKernel
from layertime.backends.cpu.channelwise import BatchNormKernel, ScaleKernel
from layertime.backends.cpu.depthwise import Depthwise
from layertime.backends.cpu.elementwise import (
    ConcatOrSliceKernel,
    DropoutKernel,
    EltwiseKernel,
    SplitKernel,
)
from layertime.backends.cpu.formulas import Formula
from layertime.backends.cpu.fused_normalization import FusedNormalizationKernel, PReLUKernel
from layertime.backends.cpu.inner_product import InnerProductKernel
from layertime.backends.cpu.lrn import LrnKernel
from layertime.backends.cpu.pooling import AveragePooling, DisjointMaxPooling, MaxPooling
from layertime.backends.kernel import AnyKernel, Idle
from layertime.layers import activation, arithmetic, batch_norm, fused, routing
from layertime.layers.base import Layer
from layertime.layers.convolution import Convolution, Deconvolution
from layertime.layers.dense import InnerProduct
from layertime.layers.inputs import Constant, Input
from layertime.layers.normalization import LRN
from layertime.layers.pooling import Pooling

KERNELS: dict[type[Layer], list[type[AnyKernel]]] = {
    Input: [Idle],
    Constant: [Idle],
    Convolution: [Depthwise],
    Deconvolution: [Depthwise],
    InnerProduct: [InnerProductKernel],
    Pooling: [DisjointMaxPooling, MaxPooling, AveragePooling],
    LRN: [LrnKernel],
    **{kind: [ActivationKernel] for kind in Formula.by_layer if kind is not activation.PReLU},
    activation.PReLU: [PReLUKernel],
    fused.FusedNormalization: [FusedNormalizationKernel],
    fused.FusedSum: [FusedSumKernel, PReLUKernel],
    activation.Dropout: [DropoutKernel],
    arithmetic.Eltwise: [EltwiseKernel],
    arithmetic.Scale: [ScaleKernel],
    batch_norm.BatchNorm: [BatchNormKernel],
    batch_norm.BN: [BatchNormKernel],
    routing.Split: [SplitKernel],
    routing.Concat: [ConcatOrSliceKernel],
    routing.Slice: [ConcatOrSliceKernel],
}
