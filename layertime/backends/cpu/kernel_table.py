"""The first kernel that supports a step runs it; where none does, the plain version."""

from __future__ import annotations

from layertime.backends.cpu.convolution.depthwise import Depthwise
from layertime.backends.cpu.kernels import (
    broadcast,
    channelwise,
    elementwise,
    formulas,
    lrn,
    moves,
    pooling,
    products,
    resampling,
    softmax,
    standardizing,
)
from layertime.backends.kernel import AnyKernel, Idle
from layertime.layers import (
    activation,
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
from layertime.layers.base import Layer
from layertime.layers.convolution import Convolution, Deconvolution
from layertime.layers.inputs import Constant, Input
from layertime.layers.pooling import Pooling, Pooling3D

KERNELS: dict[type[Layer], list[type[AnyKernel]]] = {
    Input: [Idle],
    Constant: [Idle],
    Convolution: [Depthwise],
    Deconvolution: [Depthwise],
    dense.InnerProduct: [products.InnerProductKernel],
    Pooling: [
        pooling.DisjointMaxPooling,
        pooling.MaxPooling,
        pooling.AveragePooling,
        pooling.MaskedDisjointMaxPooling,
        pooling.MaskedMaxPooling,
        pooling.FramePooling,
    ],
    Pooling3D: [pooling.FramePooling],
    normalization.LRN: [lrn.LrnKernel, lrn.LrnWithinKernel],
    **{
        kind: [elementwise.ActivationKernel]
        for kind in formulas.Formula.by_layer
        if kind is not activation.PReLU
    },
    activation.PReLU: [channelwise.PReLUKernel, elementwise.AnyPReLUKernel],
    fused.FusedNormalization: [channelwise.FusedNormalizationKernel],
    fused.FusedSum: [
        elementwise.ActivationKernel,
        channelwise.PReLUKernel,
        elementwise.AnyPReLUKernel,
    ],
    activation.Dropout: [elementwise.DropoutKernel],
    arithmetic.Eltwise: [elementwise.EltwiseKernel],
    arithmetic.Scale: [channelwise.ScaleKernel, broadcast.AnyScaleKernel],
    batch_norm.BatchNorm: [channelwise.BatchNormKernel],
    batch_norm.BN: [channelwise.BatchNormKernel],
    routing.Split: [elementwise.SplitKernel],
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
    arithmetic.Reduction: [broadcast.ReduceKernel],
    broadcasting.Reduce: [broadcast.ReduceKernel],
    # Attention and normalisation.
    dense.MatMul: [products.MatMulKernel],
    normalization.Softmax: [softmax.SoftmaxKernel],
    normalization.LogSoftmax: [softmax.LogSoftmaxKernel],
    loss.SoftmaxWithLoss: [softmax.SoftmaxLossKernel],
    normalization.LayerNorm: [standardizing.LayerNormKernel],
    normalization.GroupNorm: [standardizing.GroupNormKernel],
    normalization.InstanceNorm: [standardizing.GroupNormKernel],
    normalization.MVN: [standardizing.MvnKernel],
    normalization.Normalize: [standardizing.NormalizeKernel],
    # Resizing and moving.
    resize.Resize: [resampling.ResamplingKernel],
    resize.Interp: [resampling.ResamplingKernel],
    resize.Upsample: [resampling.ResamplingKernel, resampling.UnpoolingKernel],
    selecting.Gather: [moves.CutKernel, resampling.ResamplingKernel],
    selecting.StridedSlice: [moves.CutKernel],
    shaping.Crop: [moves.CutKernel],
    selecting.Pad: [moves.PadKernel],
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
