"""Which tuned kernel runs which layer. The convolution engines are listed in `engines.py`."""

from __future__ import annotations

from collections.abc import Iterable

from layertime.backends.cuda import broadcasting, channelwise, elementwise, gather
from layertime.backends.cuda.activation import ActivationKernel
from layertime.backends.cuda.batch_norm import BatchNormKernel, FusedNormalizationKernel
from layertime.backends.cuda.depthwise import Depthwise
from layertime.backends.cuda.formulas import FORMULAS
from layertime.backends.cuda.lrn import LrnKernel
from layertime.backends.cuda.matmul import MatMulKernel
from layertime.backends.cuda.pooling import PoolingKernel
from layertime.backends.cuda.reducing import ReduceKernel, ReductionKernel
from layertime.backends.cuda.softmax import SoftmaxKernel, SoftmaxLossKernel
from layertime.backends.cuda.standardizing import MvnKernel, StandardizingKernel
from layertime.backends.cuda.transposing import ReshapingKernel, TransposingKernel
from layertime.backends.kernel import AnyKernel, Idle
from layertime.layers import arithmetic, routing, shaping
from layertime.layers.activation import Dropout
from layertime.layers.base import Layer
from layertime.layers.batch_norm import BN, BatchNorm
from layertime.layers.blocks import DepthToSpace, SpaceToDepth
from layertime.layers.broadcasting import Expand
from layertime.layers.convolution import Convolution, Deconvolution
from layertime.layers.dense import InnerProduct
from layertime.layers.fused import FusedNormalization, FusedSum
from layertime.layers.inputs import Constant, Input
from layertime.layers.loss import SoftmaxWithLoss
from layertime.layers.matmul import MatMul
from layertime.layers.normalization import LRN, MVN, LogSoftmax, Softmax
from layertime.layers.padding import Pad
from layertime.layers.pooling import Pooling, Pooling3D
from layertime.layers.reducing import Reduce
from layertime.layers.resampling import Interp, Upsample
from layertime.layers.resize import Resize
from layertime.layers.selecting import Gather, StridedSlice
from layertime.layers.standardizing import GroupNorm, InstanceNorm, LayerNorm

KernelTable = dict[type[Layer], list[type[AnyKernel]]]


def _each(layers: Iterable[type[Layer]], kernel: type[AnyKernel]) -> KernelTable:
    return {layer: [kernel] for layer in layers}


# The first kernel that supports a step runs it; where none does, the plain version, on the GPU.
KERNELS: KernelTable = {
    Input: [Idle],
    Constant: [Idle],
    Convolution: [Depthwise],
    Deconvolution: [Depthwise],
    InnerProduct: [channelwise.InnerProductKernel],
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
    arithmetic.Scale: [channelwise.ScaleKernel, broadcasting.BiasOrScaleKernel],
    arithmetic.Bias: [broadcasting.BiasOrScaleKernel],
    arithmetic.Axpy: [broadcasting.AxpyKernel],
    **_each(broadcasting.BINARY, broadcasting.BinaryKernel),
    Expand: [broadcasting.ExpandKernel],
    arithmetic.Reduction: [ReductionKernel],
    Reduce: [ReduceKernel],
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
