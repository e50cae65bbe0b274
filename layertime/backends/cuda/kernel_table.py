"""Which tuned kernel runs which layer. The convolution engines are in `options/engines.py`."""

from __future__ import annotations

from collections.abc import Iterable

from layertime.backends.cuda.convolution.depthwise import Depthwise
from layertime.backends.cuda.kernels import channelwise, elementwise, gather, strided
from layertime.backends.cuda.kernels.activation import FORMULAS, ActivationKernel
from layertime.backends.cuda.kernels.channelwise import BatchNormKernel, FusedNormalizationKernel
from layertime.backends.cuda.kernels.matmul import InnerProductKernel, MatMulKernel
from layertime.backends.cuda.kernels.pooling import LrnKernel, PoolingKernel
from layertime.backends.cuda.kernels.standardizing import (
    MvnKernel,
    SoftmaxKernel,
    SoftmaxLossKernel,
    StandardizingKernel,
)
from layertime.backends.cuda.kernels.strided import ReduceKernel, ReshapingKernel, TransposingKernel
from layertime.backends.kernel import AnyKernel, Idle
from layertime.layers import arithmetic, routing, shaping
from layertime.layers.activation import Dropout
from layertime.layers.base import Layer
from layertime.layers.batch_norm import BN, BatchNorm
from layertime.layers.broadcasting import Expand, Reduce
from layertime.layers.convolution import Convolution, Deconvolution
from layertime.layers.dense import InnerProduct, MatMul
from layertime.layers.fused import FusedNormalization, FusedSum
from layertime.layers.inputs import Constant, Input
from layertime.layers.loss import SoftmaxWithLoss
from layertime.layers.normalization import (
    LRN,
    MVN,
    GroupNorm,
    InstanceNorm,
    LayerNorm,
    LogSoftmax,
    Softmax,
)
from layertime.layers.pooling import Pooling, Pooling3D
from layertime.layers.resize import Interp, Resize, Upsample
from layertime.layers.selecting import Gather, Pad, StridedSlice
from layertime.layers.shaping import DepthToSpace, SpaceToDepth

KernelTable = dict[type[Layer], list[type[AnyKernel]]]


def _each(layers: Iterable[type[Layer]], kernel: type[AnyKernel]) -> KernelTable:
    return {layer: [kernel] for layer in layers}


# The first kernel that supports a step runs it; where none does, the plain version, on the GPU.
KERNELS: KernelTable = {
    Input: [Idle],
    Constant: [Idle],
    Convolution: [Depthwise],
    Deconvolution: [Depthwise],
    InnerProduct: [InnerProductKernel],
    MatMul: [MatMulKernel],
    Pooling: [PoolingKernel],
    Pooling3D: [PoolingKernel],
    LRN: [LrnKernel],
    MVN: [MvnKernel],
    **_each([LayerNorm, GroupNorm, InstanceNorm], StandardizingKernel),
    **_each([Softmax, LogSoftmax], SoftmaxKernel),
    SoftmaxWithLoss: [SoftmaxLossKernel],
    **_each([*FORMULAS, FusedSum], ActivationKernel),
    Dropout: [elementwise.DropoutKernel],
    **_each([BatchNorm, BN], BatchNormKernel),
    FusedNormalization: [FusedNormalizationKernel],
    arithmetic.Eltwise: [elementwise.EltwiseKernel],
    arithmetic.Scale: [channelwise.ScaleKernel, strided.BiasOrScaleKernel],
    arithmetic.Bias: [strided.BiasOrScaleKernel],
    arithmetic.Axpy: [strided.AxpyKernel],
    **_each(strided.BINARY, strided.BinaryKernel),
    Expand: [strided.ExpandKernel],
    **_each([arithmetic.Reduction, Reduce], ReduceKernel),
    routing.Split: [elementwise.SplitKernel],
    routing.Concat: [elementwise.ConcatOrSliceKernel],
    routing.Slice: [elementwise.ConcatOrSliceKernel],
    **_each([shaping.Flatten, shaping.Reshape], ReshapingKernel),
    **_each([shaping.Permute, shaping.Transpose], TransposingKernel),
    **_each([shaping.ShuffleChannel, shaping.Reorg], TransposingKernel),
    **_each([DepthToSpace, SpaceToDepth], TransposingKernel),
    **_each([shaping.Crop, StridedSlice], gather.CuttingKernel),
    **_each([shaping.Reverse, shaping.Flip], gather.MirroringKernel),
    Gather: [gather.GatherKernel],
    Pad: [gather.PadKernel],
    **_each([Resize, Interp, Upsample], gather.ResamplingKernel),
}
