"""The first kernel that supports a step runs it; where none does, the plain version."""

from __future__ import annotations

from layertime.backends.cpu.convolution.depthwise import Depthwise
from layertime.backends.cpu.kernels import broadcast, moves, softmax, standardizing
from layertime.backends.cpu.kernels.broadcast import ReduceKernel
from layertime.backends.cpu.kernels.channelwise import (
    BatchNormKernel,
    FusedNormalizationKernel,
    PReLUKernel,
    ScaleKernel,
)
from layertime.backends.cpu.kernels.elementwise import (
    ActivationKernel,
    AnyPReLUKernel,
    DropoutKernel,
    EltwiseKernel,
    SplitKernel,
)
from layertime.backends.cpu.kernels.formulas import Formula
from layertime.backends.cpu.kernels.lrn import LrnKernel, LrnWithinKernel
from layertime.backends.cpu.kernels.pooling import (
    AveragePooling,
    DisjointMaxPooling,
    FramePooling,
    MaskedDisjointMaxPooling,
    MaskedMaxPooling,
    MaxPooling,
)
from layertime.backends.cpu.kernels.products import InnerProductKernel, MatMulKernel
from layertime.backends.cpu.kernels.resampling import ResamplingKernel, UnpoolingKernel
from layertime.backends.kernel import AnyKernel, Idle
from layertime.layers import (
    activation,
    arithmetic,
    batch_norm,
    broadcasting,
    fused,
    normalization,
    routing,
    shaping,
)
from layertime.layers.base import Layer
from layertime.layers.broadcasting import Reduce
from layertime.layers.convolution import Convolution, Deconvolution
from layertime.layers.dense import InnerProduct, MatMul
from layertime.layers.inputs import Constant, Input
from layertime.layers.loss import SoftmaxWithLoss
from layertime.layers.normalization import LRN, GroupNorm, InstanceNorm, LayerNorm
from layertime.layers.pooling import Pooling, Pooling3D
from layertime.layers.resize import Interp, Resize, Upsample
from layertime.layers.selecting import Gather, Pad, StridedSlice

KERNELS: dict[type[Layer], list[type[AnyKernel]]] = {
    Input: [Idle],
    Constant: [Idle],
    Convolution: [Depthwise],
    Deconvolution: [Depthwise],
    InnerProduct: [InnerProductKernel],
    Pooling: [
        DisjointMaxPooling,
        MaxPooling,
        AveragePooling,
        MaskedDisjointMaxPooling,
        MaskedMaxPooling,
        FramePooling,
    ],
    Pooling3D: [FramePooling],
    LRN: [LrnKernel, LrnWithinKernel],
    **{kind: [ActivationKernel] for kind in Formula.by_layer if kind is not activation.PReLU},
    activation.PReLU: [PReLUKernel, AnyPReLUKernel],
    fused.FusedNormalization: [FusedNormalizationKernel],
    fused.FusedSum: [ActivationKernel, PReLUKernel, AnyPReLUKernel],
    activation.Dropout: [DropoutKernel],
    arithmetic.Eltwise: [EltwiseKernel],
    arithmetic.Scale: [ScaleKernel, broadcast.AnyScaleKernel],
    batch_norm.BatchNorm: [BatchNormKernel],
    batch_norm.BN: [BatchNormKernel],
    routing.Split: [SplitKernel],
    # Broadcasting and its transpose.
    arithmetic.Bias: [broadcast.BiasKernel],
    arithmetic.Axpy: [broadcast.AxpyKernel],
    broadcasting.Add: [broadcast.AddKernel],
    broadcasting.Sub: [broadcast.SubKernel],
    broadcasting.Mul: [broadcast.MulKernel],
    broadcasting.Div: [broadcast.DivKernel],
    broadcasting.Pow: [broadcast.PowKernel],
    broadcasting.Max: [broadcast.MaxKernel],
    broadcasting.Min: [broadcast.MinKernel],
    broadcasting.Expand: [broadcast.ExpandKernel],
    shaping.Tile: [broadcast.ExpandKernel],
    arithmetic.Reduction: [ReduceKernel],
    Reduce: [ReduceKernel],
    # Attention and normalisation.
    MatMul: [MatMulKernel],
    normalization.Softmax: [softmax.SoftmaxKernel],
    normalization.LogSoftmax: [softmax.LogSoftmaxKernel],
    SoftmaxWithLoss: [softmax.SoftmaxLossKernel],
    LayerNorm: [standardizing.LayerNormKernel],
    GroupNorm: [standardizing.GroupNormKernel],
    InstanceNorm: [standardizing.GroupNormKernel],
    normalization.MVN: [standardizing.MvnKernel],
    normalization.Normalize: [standardizing.NormalizeKernel],
    # Resizing and moving.
    Resize: [ResamplingKernel],
    Interp: [ResamplingKernel],
    Upsample: [ResamplingKernel, UnpoolingKernel],
    Gather: [moves.CutKernel, ResamplingKernel],
    StridedSlice: [moves.CutKernel],
    shaping.Crop: [moves.CutKernel],
    Pad: [moves.PadKernel],
    routing.Concat: [moves.PartsKernel],
    routing.Slice: [moves.PartsKernel],
    routing.Silence: [moves.SilenceKernel],
    shaping.Reverse: [moves.MirrorKernel],
    shaping.Flip: [moves.MirrorKernel],
    shaping.Reshape: [moves.TransposeKernel],
    shaping.Flatten: [moves.TransposeKernel],
    shaping.Permute: [moves.TransposeKernel],
    shaping.Transpose: [moves.TransposeKernel],
    shaping.Reorg: [moves.TransposeKernel],
    shaping.ShuffleChannel: [moves.TransposeKernel],
    shaping.DepthToSpace: [moves.TransposeKernel],
    shaping.SpaceToDepth: [moves.TransposeKernel],
}
