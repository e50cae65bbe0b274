"""Which tuned kernel runs which layer. The convolution engines are in `options/engines.py`."""

from __future__ import annotations

from collections.abc import Iterable

from layertime.backends.cuda.convolution.depthwise import Depthwise
from layertime.backends.cuda.kernels import (
    activation,
    channelwise,
    elementwise,
    gather,
    matmul,
    pooling,
    standardizing,
    strided,
)
from layertime.backends.kernel import AnyKernel, Idle
from layertime.layers import (
    arithmetic,
    batch_norm,
    broadcasting,
    dense,
    fused,
    loss,
    normalization,
    resize,
    routing,
    selecting,
    shaping,
)
from layertime.layers.activation import Dropout
from layertime.layers.base import Layer
from layertime.layers.convolution import Convolution, Deconvolution
from layertime.layers.inputs import Constant, Input
from layertime.layers.pooling import Pooling, Pooling3D

KernelTable = dict[type[Layer], list[type[AnyKernel]]]


def _each(layers: Iterable[type[Layer]], kernel: type[AnyKernel]) -> KernelTable:
    return {layer: [kernel] for layer in layers}


# The first kernel that supports a step runs it; where none does, the plain version, on the GPU.
KERNELS: KernelTable = {
    Input: [Idle],
    Constant: [Idle],
    Convolution: [Depthwise],
    Deconvolution: [Depthwise],
    dense.InnerProduct: [matmul.InnerProductKernel],
    dense.MatMul: [matmul.MatMulKernel],
    Pooling: [pooling.PoolingKernel],
    Pooling3D: [pooling.PoolingKernel],
    normalization.LRN: [pooling.LrnKernel],
    normalization.MVN: [standardizing.MvnKernel],
    **_each(
        [normalization.LayerNorm, normalization.GroupNorm, normalization.InstanceNorm],
        standardizing.StandardizingKernel,
    ),
    **_each([normalization.Softmax, normalization.LogSoftmax], standardizing.SoftmaxKernel),
    loss.SoftmaxWithLoss: [standardizing.SoftmaxLossKernel],
    **_each([*activation.FORMULAS, fused.FusedSum], activation.ActivationKernel),
    Dropout: [elementwise.DropoutKernel],
    **_each([batch_norm.BatchNorm, batch_norm.BN], channelwise.BatchNormKernel),
    fused.FusedNormalization: [channelwise.FusedNormalizationKernel],
    arithmetic.Eltwise: [elementwise.EltwiseKernel],
    arithmetic.Scale: [channelwise.ScaleKernel, strided.BiasOrScaleKernel],
    arithmetic.Bias: [strided.BiasOrScaleKernel],
    arithmetic.Axpy: [strided.AxpyKernel],
    **_each(strided.BINARY, strided.BinaryKernel),
    broadcasting.Expand: [strided.ExpandKernel],
    **_each([arithmetic.Reduction, broadcasting.Reduce], strided.ReduceKernel),
    routing.Split: [elementwise.SplitKernel],
    routing.Concat: [elementwise.ConcatOrSliceKernel],
    routing.Slice: [elementwise.ConcatOrSliceKernel],
    **_each([shaping.Flatten, shaping.Reshape], strided.ReshapingKernel),
    **_each([shaping.Permute, shaping.Transpose], strided.TransposingKernel),
    **_each([shaping.ShuffleChannel, shaping.Reorg], strided.TransposingKernel),
    **_each([shaping.DepthToSpace, shaping.SpaceToDepth], strided.TransposingKernel),
    **_each([shaping.Crop, selecting.StridedSlice], gather.CuttingKernel),
    **_each([shaping.Reverse, shaping.Flip], gather.MirroringKernel),
    selecting.Gather: [gather.GatherKernel],
    selecting.Pad: [gather.PadKernel],
    **_each([resize.Resize, resize.Interp, resize.Upsample], gather.ResamplingKernel),
}
