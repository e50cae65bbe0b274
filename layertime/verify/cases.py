"""The one-layer nets of `layertime check`. Every layer type that computes needs a line here."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from layertime.layers.base import Layer, Shape
from layertime.layers.elementwise import FORMULAS
from layertime.options.records import NetOptions
from layertime.spec.build import Fields, build_spec, input_layer
from layertime.spec.netspec import NetSpec
from layertime.spec.schema import members

MAPS = (3, 12, 17, 14)
LARGE = (2, 16, 70, 60)
SMALL = (2, 4, 5, 6)
CLIPS = (2, 2, 4, 5, 6)
SCORES, LABELS = (6, 5), (6,)
SEQUENCE = ((3, 2, 4), (3, 2))  # and where each continues


@dataclass(frozen=True)
class Case:
    title: str
    type: str
    fields: Fields
    bottoms: tuple[Shape, ...]
    tops: int

    def spec(self) -> NetSpec:
        inputs = {f"x{index}": shape for index, shape in enumerate(self.bottoms)}
        outputs = [f"y{index}" for index in range(self.tops)]
        layer = {"type": self.type, "bottom": list(inputs), "top": outputs, **self.fields}
        layers = [input_layer(inputs), layer] if inputs else [layer]
        return build_spec(self.title, layers, force_backward=True)


def _case(title: str, type: str, *bottoms: Shape, tops: int = 1, **config: Any) -> Case:
    """`config` goes into the type's own block, such as `convolution_param`."""
    fields = {Layer.registry[type].block: config} if config else {}
    return Case(title, type, fields, bottoms or (MAPS,), tops)


def _conv(title: str, filters: int, kernel: Any, shape: Shape = MAPS, **config: Any) -> Case:
    return _case(title, "Convolution", shape, num_output=filters, kernel_size=kernel, **config)


# Shapes that reach each path of the tuned kernels.
TUNED_CASES = (
    _conv("3×3", 16, 3, pad=1),
    _conv("3×3, large map", 24, 3, LARGE, pad=1),
    _conv("3×3, many filters", 192, 3, (2, 64, 7, 7), pad=1),
    _conv("5×5, groups", 16, 5, pad=2, group=2),
    _conv("11×11, stride 4", 8, 11, (2, 3, 67, 59), stride=4),
    _conv("1×7", 8, [1, 7], pad=[0, 3], bias_term=False),
    _conv("dilated, strided", 6, 3, dilation=2, stride=2, pad=2, group=3),
    _conv("1×1", 20, 1),
    _conv("1×1, 16 channels", 20, 1, (2, 16, 6, 6)),
    _conv("1×1, stride 2", 20, 1, stride=2),
    _conv("depthwise", 12, 3, pad=1, group=12),
    _conv("depthwise, stride 2", 16, 3, LARGE, pad=1, stride=2, group=16),
    _conv("depthwise, doubled", 24, 3, group=12),
    _conv("3×3, uneven pads", 16, 3, pad=[0, 2], pad_end=[2, 1]),
    _conv("stride 2, uneven pads", 16, 3, LARGE, stride=2, pad_end=1),
    _conv("depthwise, uneven pads", 16, 3, LARGE, stride=2, pad_end=1, group=16),
    _case(
        "output padding", "Deconvolution", num_output=6, kernel_size=3, stride=2, output_padding=1
    ),
    _case("stride 2", "Deconvolution", num_output=6, kernel_size=4, stride=2, pad=1, group=2),
    _case("from maps", "InnerProduct", num_output=37),
    _case("304 inputs", "InnerProduct", (5, 304), num_output=19),
    _case("transposed", "InnerProduct", (9, 900), num_output=300, transpose=True),
    _case("max, overlapping", "Pooling", LARGE, pool="MAX", kernel_size=3, stride=2),
    _case("max, padded", "Pooling", pool="MAX", kernel_size=3, pad=1),
    _case("max, 2×2", "Pooling", pool="MAX", kernel_size=2, stride=2),
    _case("average, padded", "Pooling", pool="AVE", kernel_size=3, stride=2, pad=1),
    _case("average, global", "Pooling", pool="AVE", global_pooling=True),
    _case("average, large map", "Pooling", LARGE, pool="AVE", kernel_size=3, stride=2, pad=1),
    _case("average, global, large map", "Pooling", LARGE, pool="AVE", global_pooling=True),
    _case("max, uneven pads", "Pooling", pool="MAX", kernel_size=3, stride=2, pad_end=[2, 1]),
    _case("average, uneven pads", "Pooling", pool="AVE", kernel_size=3, pad=1, pad_end=[0, 2]),
    _case("padding not counted", "Pooling", pool="AVE", kernel_size=3, pad=1, exclude_pad=True),
    _case("beta 0.75", "LRN", alpha=0.5),
    _case("beta 0.6", "LRN", LARGE, local_size=3, beta=0.6, k=2),
    _case("plain", "ReLU", LARGE),
    _case("leaky", "ReLU", negative_slope=0.1),
    _case("plain", "ReLU6"),
    _case("ratio 0.3", "Dropout", LARGE, dropout_ratio=0.3),
    _case("batch statistics", "BatchNorm", LARGE),
    _case("stored statistics", "BatchNorm", use_global_stats=True),
    _case("scale and bias", "BatchNorm", scale_bias=True),
    _case("with momentum", "BN"),
    _case("with bias", "Scale", LARGE, bias_term=True),
    _case("sum", "Eltwise", MAPS, MAPS, MAPS, coeff=[1, -2, 0.5]),
    _case("product", "Eltwise", MAPS, MAPS, MAPS, operation="PROD"),
    _case("max", "Eltwise", MAPS, MAPS, MAPS, operation="MAX"),
    _case("channels", "Concat", MAPS, (3, 5, 17, 14)),
    _case("rows", "Slice", tops=2, axis=2, slice_point=4),
    _case("three ways", "Split", tops=3),
    _case("1000 classes", "Softmax", (5, 1000)),
    _case("each pixel", "Softmax"),
    _case("1000 classes", "SoftmaxWithLoss", (5, 1000), (5,)),
    Case(
        "ignored label",
        "SoftmaxWithLoss",
        {"loss_param": {"ignore_label": 1}},
        bottoms=(MAPS, (3, 17, 14)),
        tops=1,
    ),
)


# Every other layer type, in alphabetical order; then the table of elementwise ones.
OTHER_CASES = (
    _case("default", "AbsVal"),
    _case("top 3", "Accuracy", (40, 5), (40,), tops=2, top_k=3),
    _case("broadcast", "Add", SMALL, (4, 1, 6)),
    _case("top 2, with values", "ArgMax", SCORES, top_k=2, out_max_val=True),
    _case("along channels", "ArgMax", SMALL, axis=1),
    _case("default", "Axpy", (2, 4, 1, 1), SMALL, SMALL),
    _case("default", "BatchReindex", SMALL, (5,)),
    _case("by channel", "Bias"),
    _case("default", "BNLL"),
    _case("to bytes", "Cast", to="UINT8"),
    _case("both sides", "Clip", min=-0.5, max=1),
    _case("margin 9", "ContrastiveLoss", SCORES, SCORES, LABELS, margin=9),
    _conv("1-D", 4, 3, (2, 3, 11), stride=2),
    _conv("3-D", 4, 3, (2, 2, 4, 5, 4), pad=1),
    _conv("3-D, depthwise", 2, 3, CLIPS, pad=1, group=2),
    _case("3×3×2", "Convolution3D", CLIPS, num_output=3, kernel_size=3, kernel_depth=2),
    _case("3×3", "ConvolutionDepthwise", num_output=12, kernel_size=3),
    _case("offset 1", "Crop", SMALL, (1, 1, 3, 3), offset=1),
    _case("3-D", "Deconvolution", (2, 2, 3, 4, 3), num_output=2, kernel_size=2, stride=2),
    _case("3×3×2", "Deconvolution3D", CLIPS, num_output=3, kernel_size=3, kernel_depth=2),
    _case("blocks of 2", "DepthToSpace", block_size=2),
    _case("3×3", "DepthwiseConvolution", num_output=12, kernel_size=3),
    _case("by channel", "Dequantize", SMALL, (4, 1, 1), (4, 1, 1)),
    _case("2 classes", "DetectionOutput", (2, 24), (2, 12), (1, 2, 24), num_classes=2),
    _case("broadcast", "Div", SMALL, (4, 1, 6)),
    _case("default", "DynamicQuantize", SMALL, tops=3),
    _case("default", "ELU"),
    _case("5 words", "Embed", SMALL, num_output=3, input_dim=5),
    _case("default", "Erf"),
    _case("default", "EuclideanLoss", SMALL, SMALL),
    _case("default", "Exp"),
    _case("two axes", "Expand", (2, 1, 5, 1), shape={"dim": [4, 1, 6]}),
    _case("default", "Filter", (8, 3), (8,)),
    _case("default", "Flatten"),
    _case("rows", "Flip", flip_height=True),
    _case("channels", "Gather", axis=1, index=[7, 0, -1]),
    _case("one place", "Gather", axis=2, index=3),
    _case("with repeats", "Gather", axis=2, index=[1, 4, 1, 1], shape={"dim": [2, 2]}),
    _case("exact", "GELU"),
    _case("by tanh", "GELU", approximate=True),
    _case("3 groups", "GroupNorm", group=3),
    _case("steep", "HardSigmoid", alpha=0.5),
    _case("default", "HardSwish"),
    _case("default", "HDF5Output", SMALL, LABELS, tops=0),
    _case("default", "HingeLoss", SCORES, LABELS),
    _case("2×2", "Im2col", SMALL, kernel_size=2, pad=1),
    _case("default", "InfogainLoss", SCORES, LABELS, (5, 5)),
    _case("default", "InstanceNorm"),
    _case("to 7×4", "Interp", SMALL, height=7, width=4),
    _case("default", "L1Loss", SMALL, SMALL),
    _case("last axis", "LayerNorm"),
    _case("channels", "LayerNorm", axis=1, num_axes=1),
    _case("default", "Log"),
    _case("each pixel", "LogSoftmax"),
    _case("within a channel", "LRN", local_size=3, alpha=0.5, norm_region="WITHIN_CHANNEL"),
    _case("3 steps", "LSTM", *SEQUENCE, num_output=3),
    _case("stacks", "MatMul", SMALL, (4, 6, 3)),
    _case("one matrix", "MatMul", SMALL, (6, 3)),
    _case("broadcast", "Max", SMALL, (4, 1, 6)),
    _case("broadcast", "Min", SMALL, (4, 1, 6)),
    _case("default", "Mish"),
    _case("broadcast", "Mul", SMALL, (4, 1, 6)),
    _case("default", "MultinomialLogisticLoss", SCORES, LABELS),
    _case("default", "MVN"),
    _case("1×2×3", "NdConvolution", CLIPS, num_output=2, kernel_shape={"dim": [1, 2, 3]}),
    _case("2×2×3", "NdPooling", CLIPS, kernel_shape={"dim": [2, 2, 3]}),
    _case("by pixel", "Normalize", across_spatial=False, channel_shared=False),
    *(
        _case(mode.lower(), "Pad", SMALL, mode=mode, begin=[0, 0, 2, -1], end=[0, 1, 1, 3])
        for mode in members("PadMode")
    ),
    Case("default", "Parameter", {"parameter_param": {"shape": {"dim": 7}}}, bottoms=(), tops=1),
    _case("rows first", "Permute", order=[2, 0]),
    _case("dilated", "Pooling", kernel_size=3, dilation=2, pad=1),
    _case("with a mask", "Pooling", SMALL, tops=2, kernel_size=2, stride=2),
    _case("stochastic", "Pooling", SMALL, pool="STOCHASTIC", kernel_size=2),
    _case("1-D", "Pooling", (2, 3, 11), kernel_size=3, stride=2),
    _case("average", "Pooling3D", CLIPS, pool="AVE", kernel_size=3, kernel_depth=2),
    _case("broadcast", "Pow", SMALL, (4, 1, 6)),
    _case("squared", "Power", power=2, scale=-2, shift=1),
    _case("default", "PReLU"),
    _case("clipped", "PriorBox", (1, 2, 3, 3), (1, 1, 9, 9), min_size=4, clip=True),
    _case("signed bytes", "Quantize", SMALL, scale=2**-7, zero_point=9, to="INT8"),
    *(
        _case(operation.lower(), "Reduce", operation=operation, axis=[1, 3])
        for operation in members("ReduceOp")
    ),
    _case("sum of squares", "Reduction", operation="SUMSQ", axis=2),
    _case("stride 2", "Reorg", (2, 8, 4, 6), stride=2),
    _case("rows of 6", "Reshape", SMALL, shape={"dim": [0, -1, 6]}),
    _case("nearest", "Resize", SMALL, axis=[2, 3], scale=[2, 1.5]),
    _case("linear", "Resize", SMALL, axis=[2, 3], size=[11, 4], mode="LINEAR"),
    _case("channels", "Reverse", axis=1),
    _case("3 steps", "RNN", *SEQUENCE, num_output=3),
    _case("2×3", "ROIPooling", SMALL, (4, 5), pooled_h=2, pooled_w=3, spatial_scale=0.5),
    _case("by a bottom", "Scale", SMALL, SMALL[:2], axis=0),
    _case("3 groups", "ShuffleChannel", group=3),
    _case("default", "Sigmoid"),
    _case("default", "SigmoidCrossEntropyLoss", SMALL, SMALL),
    _case("default", "Silence", tops=0),
    _case("default", "SmoothL1Loss", SMALL, SMALL),
    _case("blocks of 2", "SpaceToDepth", (2, 3, 4, 6), block_size=2),
    _case("2 levels", "SPP", SMALL, pyramid_height=2),
    _case("two axes", "StridedSlice", axis=[1, 3], start=[1, 9], count=[4, 5], step=[3, -2]),
    _case("broadcast", "Sub", SMALL, (4, 1, 6)),
    _case("beta 1.7", "Swish", beta=1.7),
    _case("default", "TanH"),
    _case("default", "Threshold"),
    _case("twice", "Tile", tiles=2),
    _case("four axes", "Transpose", dim=[3, 2, 0, 1]),
    _case("default", "Upsample", SMALL),
    # Those that read indices, and those of ONNX that are several products.
    _case("along channels", "ArgMin", SMALL, axis=1, prefer_first=True),
    _case("2 of each row", "TopK", SCORES, tops=2, k=2),
    _case("channels", "DynamicGather", SMALL, (3, 2), axis=1),
    _case("rows", "GatherElements", SMALL, (2, 4, 7, 6), axis=2),
    _case("pairs", "GatherND", SMALL, (2, 7, 2), axis=1),
    _case("added", "ScatterElements", SMALL, SMALL, SMALL, axis=2, reduction="ADD"),
    _case("pairs", "ScatterND", SMALL, (7, 2), (7, 5, 6)),
    _case("linear", "GridSample", SMALL, (2, 3, 4, 2)),
    _case("masks", "Einsum", (2, 3, 4), SMALL, equation="bqc,bchw->bqhw"),
    _case("causal", "Attention", SMALL, SMALL, SMALL, sees_after=0),
    _case("3×3", "DynamicConvolution", SMALL, (3, 4, 3, 3), (3,), num_output=3, kernel_size=3),
    _case("3×3", "DynamicDeconvolution", SMALL, (4, 3, 3, 3), (3,), num_output=3, kernel_size=3),
    *(
        _case("both ways", type, SEQUENCE[0], tops=2, num_output=3, direction="BIDIRECTIONAL")
        for type in ("GRU", "SequenceLSTM", "SequenceRNN")
    ),
    *(
        _case("default", type, *(SMALL, (5, 1), (4, 1, 6))[: len(formula.slopes)])
        for type, formula in FORMULAS.items()
    ),
)
CASES = TUNED_CASES + OTHER_CASES


Member = tuple[str, dict[str, Any]]  # a type, and the settings in its own block


@dataclass(frozen=True)
class FusedCase(Case):
    """Each member reads the one before. A sum also reads the second input."""

    members: tuple[Member, ...]

    def spec(self) -> NetSpec:
        inputs = {f"x{index}": shape for index, shape in enumerate(self.bottoms)}
        layers, latest = [input_layer(inputs)], "x0"
        for index, (type, config) in enumerate(self.members):
            bottoms = [latest, "x1"] if type == "Eltwise" else [latest]
            latest = f"y{index}"
            fields = {Layer.registry[type].block: config} if config else {}
            layers.append({"type": type, "bottom": bottoms, "top": latest, **fields})
        return build_spec(self.title, layers, force_backward=True)

    def options(self) -> NetOptions:
        if self.members[0][0] == "Convolution":  # which is fused only in inference
            return NetOptions(fuse=True, phase="TEST", backward="none")
        return NetOptions(fuse=True)


def _fused_case(title: str, shape: Shape, *members: Member) -> FusedCase:
    types = [type for type, _ in members]
    bottoms = (shape, shape) if "Eltwise" in types else (shape,)
    return FusedCase(title, "+".join(types), {}, bottoms, 1, members)


def _head(filters: int, kernel: int, **config: Any) -> Member:
    return "Convolution", {
        "num_output": filters,
        "kernel_size": kernel,
        "pad": kernel // 2,
    } | config


NORM: Member = ("BatchNorm", {})
SCALE: Member = ("Scale", {"bias_term": True})
SUM: Member = ("Eltwise", {})
RELU: Member = ("ReLU", {})
PRELU: Member = ("PReLU", {})

FUSED_CASES = (
    _fused_case("batch statistics", LARGE, NORM, SCALE, RELU),
    _fused_case("stored statistics", MAPS, ("BatchNorm", {"use_global_stats": True}), SCALE),
    _fused_case("with its own scale", MAPS, ("BN", {}), ("Swish", {})),
    _fused_case("a leak for each channel", MAPS, SCALE, PRELU),
    _fused_case("two blobs", LARGE, SUM, RELU),
    _fused_case("a leak for each channel", MAPS, SUM, PRELU),
    _fused_case("3×3, residual", MAPS, _head(12, 3, bias_term=False), NORM, SCALE, SUM, RELU),
    _fused_case("1×1, large map", LARGE, _head(24, 1), NORM, ("HardSwish", {})),
    _fused_case("depthwise", MAPS, _head(12, 3, group=12), SCALE, ("ReLU6", {})),
    _fused_case("stride 2, nothing to fold", MAPS, _head(8, 3, stride=2), PRELU),
)
