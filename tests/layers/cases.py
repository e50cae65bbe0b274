"""A small net for every layer type that has a gradient, in each of its modes."""

from layertime.layers.base import Layer
from tests.helpers import conv, inputs, layer
from tests.layers.direct_cases import DIRECT_CASES

MAPS = (2, 4, 5, 6)


def one(kind, settings="", tops="y", **shapes):
    shapes = shapes or {"x": MAPS}
    return inputs(**shapes) + layer(kind, " ".join(shapes), tops, settings)


def pooling(settings):
    return one("Pooling", f"pooling_param {{ {settings} }}")


def own(kind, settings, **shapes):
    """A layer with these settings in its type's own block."""
    return one(kind, f"{Layer.registry[kind].block} {{ {settings} }}", **shapes)


def widened(kind, settings=""):
    """Its input reaches past the bends at -3 and 3."""
    wide = layer("Power", "x", "wide", "power_param { scale: 3 }")
    return inputs(x=MAPS) + wide + layer(kind, "wide", "y", settings)


BINARY = ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min")
CLIPS = (2, 2, 4, 5, 6)
C3D = "kernel_size: 3 kernel_depth: 2 stride: 2 pad: 1"
SEQUENCE = {"x": (3, 2, 4), "cont": (3, 2)}
SCORES = {"x": (3, 4), "label": (3,)}
DIFFERENTIABLE = {
    **{
        kind: one(kind)
        for kind in ("ReLU", "Sigmoid", "TanH", "AbsVal", "BNLL", "ELU", "Mish", "Exp", "Log")
    },
    **{
        kind: one(kind)
        for kind in (
            "PReLU",
            "Bias",
            "Softmax",
            "MVN",
            "BatchNorm",
            "BN",
            "Flatten",
            "Normalize",
            "Upsample",
        )
    },
    "Where": one("Where", c=MAPS, a=(4, 1, 6), b=(5, 1)),
    "Dequantize": own("Dequantize", "scale: 0.3 zero_point: 2"),
    "ReLU flipped": one("ReLU", "relu_param { negative_slope: -0.5 }"),
    "ReLU6": inputs(x=MAPS)
    + layer("Power", "x", "big", "power_param { scale: 6 }")
    + layer("ReLU6", "big", "y"),
    "Swish": one("Swish", "swish_param { beta: 1.7 }"),
    "Clip": one("Clip", "clip_param { min: -0.5 max: 1 }"),
    "Power": one("Power", "power_param { power: -1.5 scale: -2 shift: 1 }"),
    "Dropout": one("Dropout", "phase: TEST"),
    "Scale": one("Scale", "scale_param { bias_term: true }"),
    "Scale by bottom": one("Scale", "scale_param { axis: 0 }", x=MAPS, s=MAPS[:2]),
    "Axpy": one("Axpy", a=(2, 4, 1, 1), x=MAPS, z=MAPS),
    **{
        f"Eltwise {op}": one(
            "Eltwise", f"eltwise_param {{ operation: {op} }}", a=MAPS, b=MAPS, c=MAPS
        )
        for op in ("SUM", "PROD", "MAX")
    },
    **{
        f"Reduction {op}": one("Reduction", f"reduction_param {{ operation: {op} axis: 2 }}")
        for op in ("SUM", "ASUM", "SUMSQ", "MEAN")
    },
    "BatchNorm scale_bias": one("BatchNorm", "batch_norm_param { scale_bias: true }"),
    "BatchNorm stored": one(
        "BatchNorm", "batch_norm_param { use_global_stats: true scale_bias: true }"
    ),
    "BatchNorm 3-D": one("BatchNorm", x=(3, 4, 5)),
    "BN SegNet": one("BN", "bn_param { bn_mode: LEARN }"),
    "BN frozen": one("BN", "bn_param { frozen: true }"),
    "LRN": one("LRN", "lrn_param { local_size: 3 }"),
    "LRN within": one("LRN", "lrn_param { local_size: 3 norm_region: WITHIN_CHANNEL }"),
    "Normalize by pixel": one(
        "Normalize", "norm_param { across_spatial: false channel_shared: false }"
    ),
    "Normalize L1": one("Normalize", 'normalize_param { normalize_type: "L1" }'),
    "Convolution": inputs(x=MAPS)
    + conv("x", "y", "num_output: 6 kernel_size: 3 pad: 2 stride: 2 dilation: 2 group: 2"),
    "Convolution 3-D": inputs(x=(2, 2, 4, 4, 3)) + conv("x", "y"),
    "Depthwise": inputs(x=MAPS) + conv("x", "y", kind="ConvolutionDepthwise"),
    "Deconvolution": inputs(x=MAPS)
    + conv("x", "y", "num_output: 2 kernel_size: 3 stride: 2 pad: 1", kind="Deconvolution"),
    "Convolution3D": inputs(x=CLIPS) + conv("x", "y", f"num_output: 3 {C3D}", kind="Convolution3D"),
    "Deconvolution3D": one(
        "Deconvolution3D", f"convolution3d_param {{ num_output: 3 {C3D} }}", x=CLIPS
    ),
    "NdConvolution": inputs(x=CLIPS)
    + conv("x", "y", "num_output: 2 kernel_shape { dim: [1, 2, 3] }", kind="NdConvolution"),
    "Im2col": inputs(x=MAPS) + conv("x", "y", "kernel_size: 2 pad: 1", kind="Im2col"),
    "InnerProduct": one(
        "InnerProduct", "inner_product_param { num_output: 3 axis: 3 transpose: true }"
    ),
    "Embed": one("Embed", "embed_param { num_output: 3 input_dim: 5 }"),
    "max pooling": pooling("kernel_size: 3 stride: 2 pad: 1"),
    "average pooling": pooling("pool: AVE kernel_size: 3 stride: 2 pad: 1"),
    "pooling off the map": pooling("kernel_size: 1 stride: 3"),
    "stochastic pooling": inputs(x=MAPS)
    + layer("Exp", "x", "e")
    + layer("Pooling", "e", "y", "phase: TEST pooling_param { pool: STOCHASTIC kernel_size: 2 }"),
    "pooling 1-D": one("Pooling", "pooling_param { kernel_size: 3 stride: 2 }", x=(2, 3, 8)),
    "pooling 3-D with a mask": one(
        "Pooling", "pooling_param { kernel_size: [1, 2, 3] stride: 2 }", "y mask", x=CLIPS
    ),
    "Pooling3D": one("Pooling3D", f"pooling3d_param {{ pool: AVE {C3D} }}", x=CLIPS),
    "NdPooling": one("NdPooling", "pooling_param { kernel_shape { dim: [2, 2, 3] } }", x=CLIPS),
    "SPP": one("SPP", "spp_param { pyramid_height: 2 }"),
    "ROIPooling": one(
        "ROIPooling",
        "roi_pooling_param { pooled_h: 2 pooled_w: 3 spatial_scale: 0.5 }",
        x=MAPS,
        rois=(4, 5),
    ),
    "unpooling": inputs(x=(2, 3, 4, 6))
    + layer("Pooling", "x", "p mask", "pooling_param { kernel_size: 2 stride: 2 }")
    + layer("Upsample", "p mask", "y"),
    "Interp": one("Interp", "interp_param { height: 7 width: 4 pad_beg: -1 }"),
    "Concat": one("Concat", a=MAPS, b=MAPS),
    "Slice": one("Slice", tops="y z"),
    "Split": one("Split", tops="y z"),
    "Crop": one("Crop", "crop_param { offset: 1 }", x=MAPS, like=(1, 1, 3, 3)),
    "Tile": one("Tile", "tile_param { tiles: 2 }"),
    "Reshape": one("Reshape", "reshape_param { shape { dim: [0, -1, 2, 3] } }"),
    "Permute": one("Permute", "permute_param { order: [2, 0] }"),
    "Transpose": one("Transpose", "transpose_param { dim: [3, 2, 0, 1] }"),
    "Reorg": one("Reorg", "reorg_param { stride: 2 }", x=(2, 8, 4, 6)),
    "Reorg reverse": one("Reorg", "reorg_param { stride: 2 reverse: true }"),
    "Reverse": one("Reverse", "reverse_param { axis: 1 }"),
    "Flip": one("Flip", "flip_param { flip_height: true }"),
    "ShuffleChannel": one("ShuffleChannel", "shuffle_channel_param { group: 2 }", x=(2, 6, 2, 2)),
    "BatchReindex": one("BatchReindex", x=MAPS, index=(5,)),
    "Filter": one("Filter", x=(8, 3), keep=(8,)),
    "Parameter": layer("Parameter", "", "y", "parameter_param { shape { dim: 3 } }"),
    "LSTM": one("LSTM", "recurrent_param { num_output: 3 }", **SEQUENCE, static=(2, 2)),
    "RNN": one("RNN", "recurrent_param { num_output: 3 }", **SEQUENCE),
    **{
        kind: one(kind, **SCORES)
        for kind in ("SoftmaxWithLoss", "HingeLoss", "MultinomialLogisticLoss")
    },
    "InfogainLoss": one("InfogainLoss", **SCORES, h=(4, 4)),
    "SigmoidCrossEntropyLoss": one("SigmoidCrossEntropyLoss", a=MAPS, b=MAPS),
    "EuclideanLoss": one("EuclideanLoss", a=MAPS, b=MAPS),
    "L1Loss": one("L1Loss", "l1_loss_param { plateau: 0.5 }", a=MAPS, b=MAPS),
    "L1Loss by pixel": one(
        "L1Loss", "l1_loss_param { l2_per_location: true l2_prescale_by_channels: true plateau: 1 }"
    ),
    "SmoothL1Loss": one("SmoothL1Loss", a=MAPS, b=MAPS),
    "SmoothL1Loss weighted": one(
        "SmoothL1Loss", "smooth_l1_loss_param { sigma: 1.5 }", a=MAPS, b=MAPS, c=MAPS, d=MAPS
    ),
    "ContrastiveLoss": one(
        "ContrastiveLoss",
        "contrastive_loss_param { margin: 9 legacy_version: true }",
        a=(6, 3),
        b=(6, 3),
        same=(6,),
    ),
    **{kind: widened(kind) for kind in ("HardSigmoid", "HardSwish", "Erf", "GELU")},
    "GELU by tanh": widened("GELU", "gelu_param { approximate: true }"),
    "Power, linear": own("Power", "scale: -2 shift: 1"),
    "Power, squared": own("Power", "power: 2"),
    **{kind: one(kind, a=(2, 1, 5, 6), b=(4, 1, 6)) for kind in BINARY},
    "Div of a scalar": one("Div", a=(), b=MAPS),
    "Pow of two scalars": one("Pow", a=(), b=()),
    "Mul by itself": inputs(x=MAPS) + layer("Mul", "x x", "y"),
    "Sub of a scalar's square": inputs(x=MAPS, s=())
    + layer("Mul", "s s", "square")
    + layer("Sub", "x square", "y"),
    "gated maps": inputs(x=MAPS)
    + conv("x", "maps")
    + layer("Reduce", "maps", "gate", "reduce_param { axis: [2, 3] keep_dims: true }")
    + layer("Mul", "gate maps", "y"),
    "Expand": own("Expand", "shape { dim: [3, 1, 4, 1] }", x=(2, 1, 5)),
    "Expand to a batch": own("Expand", "shape { dim: [0, 1, 1] }", x=(1, 2, 5), like=MAPS),
    "MatMul": one("MatMul", a=(2, 1, 3, 4), b=(5, 4, 6)),
    "MatMul by one matrix": one("MatMul", a=MAPS, b=(1, 6, 3)),
    "MatMul of a vector": one("MatMul", a=(5,), b=MAPS),
    "MatMul by a vector": one("MatMul", a=MAPS, b=(6,)),
    "MatMul of two vectors": one("MatMul", a=(6,), b=(6,)),
    **{
        f"Reduce {op}": own("Reduce", f"operation: {op} axis: [-1, 1]")
        for op in ("SUM", "MEAN", "MAX", "MIN", "L2")
    },
    "Reduce to a scalar": own("Reduce", "operation: MAX"),
    "LogSoftmax": own("LogSoftmax", "axis: -1"),
    "LayerNorm": own("LayerNorm", "axis: 2"),
    "LayerNorm of channels": own("LayerNorm", "axis: 1 num_axes: 1 scale_term: false"),
    "GroupNorm": own("GroupNorm", "group: 2"),
    "InstanceNorm": own("InstanceNorm", "bias_term: false", x=(2, 3, 7)),
    **{
        f"Pad {mode}": own("Pad", f"mode: {mode} begin: [0, -1, 2, 13] end: [1, 0, -2, 3] value: 2")
        for mode in ("CONSTANT", "REFLECT", "EDGE", "WRAP")
    },
    "StridedSlice": own("StridedSlice", "axis: [1, -1] start: [1, 4] count: [2, 3] step: [2, -2]"),
    "Gather": own("Gather", "axis: 1 index: [3, 0, -2]"),
    "Gather with repeats": own("Gather", "axis: 2 index: [1, 4, 1, 1] shape { dim: [2, 2] }"),
    "Gather of one": own("Gather", "axis: 1 index: -1 shape { }"),
    "Resize nearest": own("Resize", "axis: [2, 3] scale: [2.5, 0.5]"),
    "Resize linear": own("Resize", "axis: [2, 3] size: [3, 13] mode: LINEAR"),
    "DepthToSpace": own("DepthToSpace", "block_size: 2", x=(2, 8, 3, 2)),
    "SpaceToDepth": own("SpaceToDepth", "block_size: 2 mode: CRD", x=(2, 3, 4, 6)),
    "uneven pads": own("Convolution", "num_output: 3 kernel_size: 3 stride: 2 pad_end: [2, 1]"),
    "output padding": own(
        "Deconvolution", "num_output: 2 kernel_size: 3 stride: 2 pad: [0, 1] output_padding: 1"
    ),
    "dilated pooling": pooling("kernel_size: 2 dilation: [2, 3] pad: 1 pad_end: [0, 2]"),
    "average without padding": pooling("pool: AVE kernel_size: 3 pad_end: 2 exclude_pad: true"),
    "norms in place": inputs(x=MAPS)
    + conv("x", "y")
    + "".join(
        layer(kind, "y", "y", name=kind)
        for kind in ("InstanceNorm", "HardSigmoid", "LayerNorm", "GELU", "Power", "HardSwish")
    ),
    **DIRECT_CASES,
    "in-place chain": inputs(x=MAPS)
    + conv("x", "y")
    + "".join(
        layer(kind, "y", "y", name=kind)
        for kind in ("BatchNorm", "ReLU", "Scale", "Sigmoid", "Mish", "LRN")
    ),
}
