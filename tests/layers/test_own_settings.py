"""Bad settings in layertime's own types, and forks' layers that have the same names."""

import pytest

from layertime.errors import InputError
from layertime.readers.prototxt.reader import spec_from_text
from tests.helpers import dense, layer, plan_of
from tests.layers.cases import MAPS, one, own

ZEROS = "[0, 0, 0, 0]"
WINDOW = "num_output: 2 kernel_size: 3"
# What the error says, and the net.
REFUSED = {
    r"a \(2×3\) and bottom b \(2\) do not broadcast": one("Add", a=(2, 3), b=(2,)),
    "Mul takes 2 bottoms, but has 1": one("Mul"),
    "3 columns, so the second needs as many rows": one("MatMul", a=(2, 3), b=(2, 3)),
    "leading axes .* do not broadcast": one("MatMul", a=(2, 3, 3), b=(4, 3, 3)),
    "has no axis. Use Mul": one("MatMul", a=(3,), b=()),
    "axis 4 is not an axis": own("Reduce", "axis: 4"),
    "axis 3 is named twice": own("Reduce", "axis: [3, -1]"),
    "axis -5 is not an axis": own("LogSoftmax", "axis: -5"),
    "num_axes 3 does not fit": own("LayerNorm", "axis: 2 num_axes: 3"),
    "eps is -1": own("LayerNorm", "eps: -1"),
    "group is missing": one("GroupNorm"),
    "4 channels do not divide into 3 groups": own("GroupNorm", "group: 3"),
    "at least 3 axes": one("InstanceNorm", x=(2, 3)),
    "begin has 2 values": own("Pad", f"begin: [1, 1] end: {ZEROS}"),
    "crop away all of axis 2": own("Pad", "begin: [0, 0, -3, 0] end: [0, 0, -2, 0]"),
    "axis is missing": own("StridedSlice", "start: 0 count: 1"),
    "start has 1 value, and axis 2": own("StridedSlice", "axis: [0, 1] start: 0 count: [1, 1]"),
    "count is 0": own("StridedSlice", "axis: 1 start: 0 count: 0"),
    "step is 0": own("StridedSlice", "axis: 1 start: 0 count: 1 step: 0"),
    "places 2 to 4 are not all on axis 1": own("StridedSlice", "axis: 1 start: 2 count: 3"),
    "places 1 to -1": own("StridedSlice", "axis: 1 start: 1 count: 3 step: -1"),
    "index is missing": one("Gather"),
    "index 2 is not on axis 0 .* Use -2 to 1": own("Gather", "index: 2"),
    "index has 2 values, but shape is 3": own("Gather", "index: [0, 1] shape { dim: 3 }"),
    "either size or scale": own("Resize", "axis: 2 size: 3 scale: 2"),
    "scale is inf": own("Resize", "axis: 2 scale: inf"),
    "size is 0": own("Resize", "axis: 2 size: 0"),
    "scale 0.1 leaves nothing of axis 2": own("Resize", "axis: 2 scale: 0.1"),
    "shape is missing": one("Expand"),
    "does not broadcast with 5": own("Expand", "shape { dim: 5 }"),
    "a dim is 0": own("Expand", "shape { dim: 0 }"),
    r"like \(2\) must have at least 2": own("Expand", "shape { dim: [1, 0] }", x=(1,), like=(2,)),
    "4 channels do not divide into blocks of 3×3": own("DepthToSpace", "block_size: 3"),
    "does not divide into blocks of 2×2 pixels": own("SpaceToDepth", "block_size: 2"),
    "block_size is missing": one("SpaceToDepth"),
    "only a Deconvolution has output_padding": own("Convolution", f"{WINDOW} output_padding: 1"),
    "output_padding is 2": own("Deconvolution", f"{WINDOW} stride: 2 output_padding: 2"),
    "crops away the whole output": own("Deconvolution", f"{WINDOW} pad_end: 7"),
    "pad_end has 3 values": own("Convolution", f"{WINDOW} pad_end: [1, 1, 1]"),
    "pad_end must be smaller than the kernel": own("Pooling", "kernel_size: 2 pad_end: 2"),
    # Slips of the keyboard.
    r"has no approximat\. Did you mean approximate": own("GELU", "approximat: true"),
    "Did you mean REFLECT": own("Pad", "mode: REFLEKT"),
    "Did you mean layer_norm_param": one("LayerNorm", "layernorm_param { axis: 1 }"),
    "gelu_param is a block": one("GELU", "gelu_param: 1"),
    "eps is already set": own("LayerNorm", "eps: 1 eps: 2"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_settings_are_named_with_their_line(message):
    with pytest.raises(InputError, match=rf"net.prototxt:2:\d+: layer y: .*{message}"):
        plan_of(REFUSED[message])


FORKS = {
    "resize_param has no height": own("Resize", "axis: 2 scale: 2 height: 9"),
    "mode must be one of": own("Resize", "axis: 2 scale: 2 mode: CUBIC"),
    "shape has no size": own("Expand", "shape { size: 3 }"),
    "softmax_param has no temperature": own("LogSoftmax", "temperature: 2"),
    "MatMul has no matmul_param": one("MatMul", "matmul_param { dim_1: 4 }", x=(3, 3), b=(3, 3)),
    "LayerNorm has no batch_norm_param": one("LayerNorm", "batch_norm_param { eps: 1 }"),
    "Erf has no gelu_param": one("Erf", "gelu_param { }"),
    "HardSwish has no other_kind_param": one("HardSwish", "other_kind_param { stride: 2 }"),
    "layer_norm_param has no affine": one("LAYER_NORM", "layer_norm_param { affine: false }"),
}


@pytest.mark.parametrize("message", FORKS)
def test_a_forks_layer_is_refused_or_left_out_but_never_misread(message):
    text = FORKS[message] + dense("x", "rest")
    with pytest.raises(InputError, match=f"{message}.*add -skip-unsupported"):
        plan_of(text)
    assert plan_of(text, skip_unsupported=True).skipped == ["y"]


def test_an_old_style_type_name_reads_its_block():
    plan = plan_of(one("LAYER_NORM", "layer_norm_param { axis: 2 }"))
    assert plan.steps[-1].layer.params[0].shape == (5, 6)


@pytest.mark.parametrize("settings", ["scale: 2", 'mode: "cubic" axis { }'])
def test_our_block_in_another_type_is_only_an_unknown_field(settings):
    spec = spec_from_text(one("ReLU", f"resize_param {{ {settings} }}"))
    assert [(w.cause, w.remedy) for w in spec.warnings] == [
        ("unknown field resize_param is ignored.", "")
    ]


def test_such_a_block_still_gives_clues_to_shapes():
    source = layer("ForkData", "", "x", "resize_param { batch_size: 2 crop_size: 8 }")
    assert plan_of(source + dense("x", "y")).blobs["x"].shape == (2, 3, 8, 8)
    text = one("Zoom", "resize_param { height: 9 }", x=MAPS) + dense("y", "z") + dense("x", "w")
    assert plan_of(text, skip_unsupported=True).skipped == ["y", "z"]
