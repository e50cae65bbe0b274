"""The fields that layertime knows: Caffe's, those of the forks whose layers it runs, and its own.

Each entry is `name:kind`, then `*` if it repeats or `=default`. A kind is a scalar type, an enum
(named, or written out as `A|B`), another message, or `any` for a field that has no bearing on
timing and is left unchecked.
"""

from __future__ import annotations

import math
import re
from typing import NamedTuple

# Members in the order of their numbers; `-` holds the place of an unused number.
ENUMS = {
    name: tuple(members.split())
    for name, members in {
        "Phase": "TRAIN TEST",
        "ShareMode": "STRICT PERMISSIVE",
        "Engine": "DEFAULT CAFFE CUDNN MKL2017 MKLDNN",
        "Normalization": "FULL VALID BATCH_SIZE NONE",
        "EltwiseOp": "PROD SUM MAX",
        "Norm": "- L1 L2",
        "NormRegion": "ACROSS_CHANNELS WITHIN_CHANNEL",
        "PoolMethod": "MAX AVE STOCHASTIC",
        "RoundMode": "CEIL FLOOR",
        "ReductionOp": "- SUM ASUM SUMSQ MEAN",
        "CodeType": "- CORNER CENTER_SIZE CORNER_SIZE",
        "BNMode": "LEARN INFERENCE",
        "Modality": "RGB FLOW",
        "ReduceOp": "SUM MEAN MAX MIN L2",
        "PadMode": "CONSTANT REFLECT EDGE WRAP",
        "ResizeMode": "NEAREST LINEAR",
        "Coordinates": """HALF_PIXEL HALF_PIXEL_SYMMETRIC PYTORCH_HALF_PIXEL ALIGN_CORNERS
            ASYMMETRIC TF_HALF_PIXEL_FOR_NN""",
        "Rounding": "ROUND_PREFER_FLOOR ROUND_PREFER_CEIL FLOOR CEIL",
        "BlockOrder": "DCR CRD",
        "ScatterOp": "NONE ADD MUL MAX MIN MEAN",
        "SampleMode": "LINEAR NEAREST CUBIC",
        "SamplePadding": "ZEROS BORDER REFLECTION",
        "MaskKind": "NONE ADDED BOOLEAN",
        "ScoreStage": "PRODUCT CAPPED MASKED WEIGHTS",
        "Direction": "FORWARD REVERSE BIDIRECTIONAL",
        "SequenceInput": "WEIGHTS RECURRENCE BIAS LENGTHS HIDDEN CELL PEEPHOLES",  # ONNX's order
        "GateFunction": """SIGMOID TANH RELU SOFTPLUS SOFTSIGN AFFINE THRESHOLDEDRELU LEAKYRELU
            SCALEDTANH HARDSIGMOID ELU""",
        "NumberType": "DOUBLE FLOAT FLOAT16 INT UINT",
    }.items()
}
# Forks add members to these, and a layer still runs without one that is unknown.
OPEN_ENUMS = ("Engine", "Modality")

DATA_BLOCKS = (
    "transform_param",
    "data_param",
    "image_data_param",
    "window_data_param",
    "video_data_param",
    "hdf5_data_param",
    "memory_data_param",
)
_OLD_TRANSFORM = "scale:any mean_file:any crop_size:uint=0 mirror:any"
_FILLERS = "weight_filler:filler bias_filler:filler"
# How the 3-D forks write a window: C3D, NdConvolution and NdPooling, and those with a depth axis.
_VOLUME = """kernel_depth:uint temporal_stride:uint temporal_pad:uint kernel_shape:shape
    stride_shape:shape pad_shape:shape kernel_d:uint stride_d:uint pad_d:uint dilation_d:uint"""
_CONVOLUTION = f"""num_output:uint bias_term:bool=true pad:uint* kernel_size:uint* stride:uint*
    dilation:uint* pad_h:uint=0 pad_w:uint=0 kernel_h:uint kernel_w:uint stride_h:uint
    stride_w:uint group:uint=1 {_FILLERS} engine:Engine axis:int=1 force_nd_im2col:any hole:uint*
    hole_h:uint hole_w:uint {_VOLUME} filter_group:any pad_end:uint* output_padding:uint*
    dilation_h:uint dilation_w:uint"""
_POOLING = f"""pool:PoolMethod pad:uint* pad_h:uint=0 pad_w:uint=0 kernel_size:uint* kernel_h:uint
    kernel_w:uint stride:uint* stride_h:uint stride_w:uint engine:Engine global_pooling:bool
    round_mode:RoundMode ceil_mode:bool=true {_VOLUME} kernel_size_3d:uint* stride_3d:uint*
    pad_3d:uint* pad_end:uint* dilation:uint* dilation_h:uint dilation_w:uint exclude_pad:bool"""
_CLIPS = "new_length:uint=1 use_image:any use_temporal_jitter:any sampling_rate:any show_data:any"

# The blocks of layertime's own layer types, whose classes declare them: see `Strict`. A fork may
# have a block of the same name with other fields, so one that does not fit is left unread.
OWN_BLOCKS: set[str] = set()

# A layer has one field for each message here whose name ends in `_param`.
_MESSAGES = {
    "net": """name:string input:string* input_shape:shape* input_dim:int* force_backward:bool
        state:state debug_info:any layer:layer* default_forward_type:NumberType=FLOAT
        default_backward_type:NumberType default_forward_math:NumberType
        default_backward_math:NumberType""",
    "layer": """name:string type:string bottom:string* top:string* phase:Phase loss_weight:float*
        param:sharing* blobs:any propagate_down:bool* include:rule* exclude:rule*""",
    "shape": "dim:int*",
    "state": "phase:Phase=TEST level:int=0 stage:string*",
    "rule": "phase:Phase min_level:int max_level:int stage:string* not_stage:string*",
    "sharing": "name:string share_mode:ShareMode lr_mult:float=1 decay_mult:float=1",
    "filler": """type:string=constant value:float=0 min:float=0 max:float=1 mean:float=0
        std:float=1 sparse:any variance_norm:any""",
    # Inputs
    "input_param": "shape:shape* holds:REALS|MASK|ONES|BYTES|SIGNED_BYTES*",
    "transform_param": f"""{_OLD_TRANSFORM} mean_value:float* force_color:bool force_gray:bool
        crop_h:uint=0 crop_w:uint=0 crop_height:uint=0 crop_width:uint=0 resize_param:resize*
        is_flow:bool""",
    "resize": """height:uint=0 width:uint=0 prob:any resize_mode:any interp_mode:any pad_mode:any
        pad_value:any height_scale:any width_scale:any""",
    "data_param": f"""{_OLD_TRANSFORM} source:string batch_size:uint rand_skip:any backend:any
        force_encoded_color:bool prefetch:any""",
    "image_data_param": f"""{_OLD_TRANSFORM} source:string batch_size:uint=1 rand_skip:any
        shuffle:any new_height:uint=0 new_width:uint=0 is_color:bool=true root_folder:any
        {_CLIPS}""",
    "window_data_param": f"""{_OLD_TRANSFORM} source:string batch_size:uint fg_threshold:any
        bg_threshold:any fg_fraction:any context_pad:any crop_mode:any cache_images:any
        root_folder:any""",
    "video_data_param": f"""{_OLD_TRANSFORM} source:string batch_size:uint new_height:uint=0
        new_width:uint=0 {_CLIPS} num_segments:uint=1 modality:Modality is_color:bool=true
        grayscale:bool shuffle:any rand_skip:any root_folder:any name_pattern:any""",
    # What is read from a data layer's block of any other name, such as dense_image_data_param.
    "other_data_param": """source:string batch_size:uint new_height:uint new_width:uint
        crop_size:uint crop_h:uint crop_w:uint crop_height:uint crop_width:uint is_color:bool=true
        new_length:uint=1 num_segments:uint=1 modality:Modality is_flow:bool mean_value:float*
        force_gray:bool grayscale:bool force_color:bool""",
    "hdf5_data_param": "source:string batch_size:uint shuffle:any",
    "hdf5_output_param": "file_name:any",
    "memory_data_param": "batch_size:uint channels:uint height:uint width:uint",
    "dummy_data_param": """data_filler:filler* shape:shape* num:uint* channels:uint* height:uint*
        width:uint*""",
    "python_param": "module:any layer:any param_str:any share_in_parallel:any",
    # Stock layers, with the fields that forks add to them
    "accuracy_param": "top_k:uint=1 axis:int=1 ignore_label:int",
    "argmax_param": "out_max_val:bool top_k:uint=1 axis:int keep_dims:bool=true prefer_first:bool",
    "batch_norm_param": """use_global_stats:bool moving_average_fraction:float=0.999 eps:float=1e-5
        scale_bias:bool scale_filler:filler bias_filler:filler engine:Engine""",
    "bias_param": "axis:int=1 num_axes:int=1 filler:filler",
    "clip_param": "min:float max:float",
    "concat_param": "axis:int=1 concat_dim:uint=1",
    "contrastive_loss_param": "margin:float=1 legacy_version:bool",
    "convolution_param": _CONVOLUTION,
    "crop_param": "axis:int=2 offset:uint*",
    "dropout_param": "dropout_ratio:float=0.5",
    "eltwise_param": "operation:EltwiseOp=SUM coeff:float* stable_prod_grad:any",
    "elu_param": "alpha:float=1",
    "embed_param": f"num_output:uint input_dim:uint bias_term:bool=true {_FILLERS}",
    "exp_param": "base:float=-1 scale:float=1 shift:float=0",
    "flatten_param": "axis:int=1 end_axis:int=-1",
    "hinge_loss_param": "norm:Norm=L1",
    "infogain_loss_param": "source:string axis:int=1",
    "inner_product_param": f"""num_output:uint bias_term:bool=true {_FILLERS} axis:int=1
        transpose:bool""",
    "log_param": "base:float=-1 scale:float=1 shift:float=0",
    "loss_param": "ignore_label:int normalization:Normalization=VALID normalize:bool",
    "lrn_param": """local_size:uint=5 alpha:float=1 beta:float=0.75 norm_region:NormRegion
        k:float=1 engine:Engine""",
    "mvn_param": "normalize_variance:bool=true across_channels:bool eps:float=1e-9",
    "parameter_param": "shape:shape",
    "pooling_param": _POOLING,
    "power_param": "power:float=1 scale:float=1 shift:float=0",
    "prelu_param": "filler:filler channel_shared:bool",
    "recurrent_param": f"num_output:uint {_FILLERS} debug_info:any expose_hidden:bool",
    "reduction_param": "operation:ReductionOp=SUM axis:int=0 coeff:float=1",
    "relu_param": "negative_slope:float=0 engine:Engine",
    "reshape_param": "shape:shape axis:int=0 num_axes:int=-1",
    "scale_param": "axis:int=1 num_axes:int=1 filler:filler bias_term:bool bias_filler:filler",
    "sigmoid_param": "engine:Engine",
    "slice_param": "axis:int=1 slice_point:uint* slice_dim:uint=1",
    "softmax_param": "engine:Engine axis:int=1",
    "spp_param": "pyramid_height:uint pool:PoolMethod engine:Engine",
    "swish_param": "beta:float=1",
    "tanh_param": "engine:Engine",
    "threshold_param": "threshold:float=0",
    "tile_param": "axis:int=1 tiles:int",
    # Layers from forks
    # What is read from any other layer's unknown block.
    "other_param": """num_output:uint height:uint width:uint stride:uint upscale_factor:uint
        downscale_factor:uint zoom_factor:uint shrink_factor:uint""",
    "bn_param": """slope_filler:filler bias_filler:filler momentum:float=0.9 eps:float=1e-5
        frozen:bool engine:Engine scale_filler:filler shift_filler:filler bn_mode:BNMode""",
    "convolution3d_param": _CONVOLUTION,
    "detection_output_param": """num_classes:uint share_location:bool=true
        background_label_id:int=0 nms_param:suppression save_output_param:any
        code_type:CodeType=CORNER variance_encoded_in_target:bool keep_top_k:int=-1
        confidence_threshold:float=-inf visualize:any visualize_threshold:any save_file:any""",
    "suppression": "nms_threshold:float=0.3 top_k:int=-1 eta:float=1",
    "flip_param": "flip_width:bool=true flip_height:bool",
    "interp_param": """height:int width:int zoom_factor:int=1 shrink_factor:int=1 pad_beg:int=0
        pad_end:int=0""",
    "l1_loss_param": """l2_per_location:bool l2_prescale_by_channels:bool
        normalize_by_num_entries:bool epsilon:float=0.01 plateau:float=0""",
    "norm_param": """across_spatial:bool=true scale_filler:filler channel_shared:bool=true
        eps:float=1e-10""",
    "normalize_param": "normalize_type:string=L2",
    "permute_param": "order:uint*",
    "pooling3d_param": _POOLING,
    "prior_box_param": """min_size:float* max_size:float* aspect_ratio:float* flip:bool=true
        clip:bool variance:float* img_size:uint img_h:uint img_w:uint step:float step_h:float
        step_w:float offset:float=0.5""",
    "relu6_param": "negative_slope:float=0 engine:Engine",
    "reorg_param": "stride:uint reverse:bool",
    "reverse_param": "axis:int*",
    "roi_pooling_param": "pooled_h:uint pooled_w:uint spatial_scale:float=1",
    "shuffle_channel_param": "group:uint=1",
    "smooth_l1_loss_param": "sigma:float=1",
    "transpose_param": "dim:int*",
    "upsample_param": """scale:float=2 scale_h:uint scale_w:uint pad_out_h:bool pad_out_w:bool
        upsample_h:uint upsample_w:uint""",
}
_MESSAGES["layer"] += "".join(f" {name}:{name}" for name in _MESSAGES if name.endswith("_param"))


class FieldType(NamedTuple):
    kind: str
    repeated: bool
    default: object  # None where Caffe has no useful default


def _field_type(description: str) -> FieldType:
    kind, _, written = description.rstrip("*").partition("=")
    default: object = None
    if "|" in kind:
        ENUMS[kind] = tuple(kind.split("|"))
    if kind in ENUMS:
        default = written or ENUMS[kind][0]
    elif kind == "bool":
        default = written == "true"
    elif kind == "string":
        default = written
    elif written:
        default = float(written) if kind == "float" else int(written)
    return FieldType(kind, description.endswith("*") or kind == "any", default)


def _fields(entries: str) -> dict[str, FieldType]:
    pairs = (entry.split(":") for entry in entries.split())
    return {name: _field_type(description) for name, description in pairs}


SCHEMA = {message: _fields(entries) for message, entries in _MESSAGES.items()}


def declare_block(name: str, entries: str) -> None:
    OWN_BLOCKS.add(name)
    SCHEMA[name], SCHEMA["layer"][name] = _fields(entries), _field_type(name)


LARGEST_INTEGER = 2**31 - 1
LARGEST_FLOAT = 3.4028235e38


def members(kind: str) -> list[str]:
    return [member for member in ENUMS.get(kind, ()) if member != "-"]


def fits(value: object, kind: str) -> bool:
    """Whether a Python value can stand in a field of this scalar or enum kind."""
    if kind in ENUMS:
        return value in members(kind)
    if kind in ("string", "bool"):
        return isinstance(value, str if kind == "string" else bool)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    if kind == "float":
        return abs(value) <= LARGEST_FLOAT or abs(value) == math.inf  # a Clip may have an open end
    least = 0 if kind == "uint" else -LARGEST_INTEGER - 1
    return isinstance(value, int) and least <= value <= LARGEST_INTEGER


def expected(kind: str) -> str:
    """What `fits` accepts, in words."""
    if kind in ENUMS:
        return f"one of {', '.join(members(kind))}"
    return {
        "string": "a string in quotes",
        "bool": "true or false",
        "float": "a finite single-precision number",
        "int": f"a whole number up to {LARGEST_INTEGER:,}",
        "uint": f"a whole number from 0 up to {LARGEST_INTEGER:,}",
    }[kind]


_SETTING = "kernel|ksize|r?stride|pad|padding|dilation|dilate|hole|group|out|output|ceil|global"
_QUALIFIER = (
    "[a-z]|[123]d|size|shape|dim|depth|height|width|length|temporal|spatial|time|top|bottom|left|"
    "right|front|back|beg|begin|end|mode|type|method|same|auto|rate|num|channel"
)
_WORD = re.compile(f"(?:(?P<setting>{_SETTING})|{_QUALIFIER})s?")


def is_about_geometry(name: str) -> bool:
    """True for `pad_top` and `kernel_stride`, but not for `kernel_mask` or `sparse_ratio`."""
    words = [_WORD.fullmatch(word) for word in name.lower().split("_")]
    return all(words) and any(word["setting"] for word in filter(None, words))
