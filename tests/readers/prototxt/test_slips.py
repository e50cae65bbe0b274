"""A slip of the keyboard is an error, and a fork's own name only a warning."""

import pytest

from layertime import InputError
from layertime.readers.prototxt.reader import spec_from_text
from tests.helpers import conv, inputs, layer, plan_of

X = inputs(x=(1, 2, 8, 8))


def conv_with(setting="", beside=""):
    return conv("x", "y", f"num_output: 2 kernel_size: 3 {setting}", beside)


SLIPS = [
    (conv_with("strides: 2"), "Did you mean stride?"),
    (conv_with("Stride: 2"), "Did you mean stride?"),
    (conv_with("padding: 1"), "Did you mean pad?"),
    (conv_with("pda: 1"), "Did you mean pad?"),
    (conv_with("dilate: 2"), "Did you mean dilation?"),
    (conv_with("kernel_sise: 5"), "Did you mean kernel_size?"),
    (conv_with("kernel_height: 5"), "Did you mean kernel_h?"),
    (conv_with("biasterm: false"), "Did you mean bias_term?"),
    (conv_with("num_out: 5"), "Did you mean num_output?"),
    (conv_with("engine: CUDN"), "Did you mean CUDNN?"),
    (conv_with(beside="param { lr_mul: 0 }"), "Did you mean lr_mult?"),
    (conv_with(beside="inculde { phase: TEST }"), "Did you mean include?"),
    (conv_with(beside="stride: 2"), "It belongs in convolution_param."),
    (layer("Pooling", "x", "y", "pool_param { }"), "Did you mean pooling_param?"),
    (layer("LRN", "x", "y", "lrn_params { }"), "Did you mean lrn_param?"),
    (layer("BatchNorm", "x", "y", "batchnorm_param { }"), "Did you mean batch_norm_param?"),
    (layer("Data", "", "y", "data_param { new_heigth: 9 }"), "Did you mean new_height?"),
    (layer("LRN", "x", "y", "lrn_param { size: 3 }"), "Did you mean local_size?"),
    (layer("Concat", "x", "y", "concat_param { dim: 2 }"), "Did you mean concat_dim?"),
    (layer("Dropout", "x", "y", "dropout_param { ratio: 0.1 }"), "Did you mean dropout_ratio?"),
    (layer("BatchNorm", "x", "y", "batch_norm_param { global_stats: 1 }"), "Did you mean use_"),
    (layer("Eltwise", "x", "y", "eltwise_param { op: PROD }"), "Did you mean operation?"),
    (layer("Pooling", "x", "y", "pooling_param { pool_type: AVE }"), "Did you mean pool?"),
    (conv_with(beside="param { lr: 0 }"), "Did you mean lr_mult?"),
    (conv_with("use_bias: false"), "Did you mean bias_term?"),
    ("force_backwards: true " + conv_with(), "Did you mean force_backward?"),
]


@pytest.mark.parametrize(("text", "remedy"), SLIPS)
def test_a_slip_is_refused_with_its_line_and_the_likely_name(text, remedy):
    with pytest.raises(InputError) as refusal:
        spec_from_text(X + text)
    [problem] = refusal.value.problems
    assert problem.place.line == 2 and problem.remedy.startswith(remedy)


@pytest.mark.parametrize("command", ["time", "inspect -skip-unsupported", "convert"])
def test_commands_exit_2_on_a_slip(command, cli, write):
    done = cli(f"{command} -model", write(X + conv_with("strides: 2")))
    assert done.status == 2 and "net.prototxt:2:" in done.err and "mean stride?" in done.err


@pytest.mark.parametrize(
    "text",
    [
        conv_with("sparse_ratio: 2"),
        conv_with("kernel_mask: 1"),
        conv_with(beside='engine: "MKL2017"'),
        conv_with(beside="quantization_param { }"),
        layer("LSTM", "x", "y", "lstm_param { }"),
        layer("MIL", "x", "y", "mil_param { }"),
        layer("PSROIPooling", "x", "y", "psroi_pooling_param { }"),
        layer("Deconvolution", "x", "y", "deconvolution_param { }"),
        layer("SoftmaxWithLoss", "x", "y", "softmaxloss_param { }"),
        layer("BatchNorm", "x", "y", "batch_norm_param { filler { } }"),
        layer("ImagesData", "", "y", "images_data_param { }"),
    ],
)
def test_a_forks_own_name_warns_and_suggests_nothing(text):
    [warning] = spec_from_text(X + text).warnings
    assert warning.cause.endswith("is ignored.") and not warning.remedy


def test_a_refused_layer_is_shown_with_what_was_ignored_in_it():
    text = conv_with("sparse_ratio: 2") + layer("Deconvolution", "x", "z", "deconvolution_param {}")
    with pytest.raises(InputError, match="deconvolution_param is ignored") as refusal:
        plan_of(X + text)
    assert "sparse_ratio" not in str(refusal.value)


def test_a_setting_in_another_type_s_block_is_ignored_as_in_caffe_but_with_a_warning():
    blocks = "pooling_param { kernel_size: 2 } convolution_param { stride: 2 kernel_size: 2 }"
    [warning] = spec_from_text(X + layer("Pooling", "x", "y", blocks)).warnings
    assert warning.cause.startswith("stride") and "pooling_param" in warning.remedy
