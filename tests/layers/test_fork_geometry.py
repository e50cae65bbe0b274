"""A fork's field that changes a layer's shape is honoured or refused, and `convert` keeps it."""

import pytest

from layertime.errors import InputError
from tests.helpers import conv, inputs, layer, plan_of

IMAGE, CLIP = inputs(x=(1, 2, 9, 9)), inputs(x=(1, 2, 7, 9, 9))


def window(settings):
    return conv("x", "y", f"num_output: 4 {settings}")


@pytest.mark.parametrize(
    ("text", "size"),
    [
        (IMAGE + window("kernel_size: 3 dilation_h: 2 dilation_w: 3"), (5, 3)),
        (CLIP + window("kernel_d: 1 kernel_h: 3 kernel_w: 5 stride_d: 2 pad_d: 1"), (5, 7, 5)),
        (
            CLIP + layer("Pooling", "x", "y", "pooling_param { kernel_size: 3 kernel_d: 7 }"),
            (1, 7, 7),
        ),
    ],
)
def test_a_window_by_axes_is_honoured(text, size):
    assert plan_of(text).blobs["y"].shape[2:] == size


@pytest.mark.parametrize("name", ["kernel_d", "pad_top", "kernel_stride", "pad_type", "output_h"])
def test_other_geometry_is_refused_at_its_line(name):
    with pytest.raises(InputError, match=f":3:1: layer y: .*{name}"):
        plan_of(IMAGE + window(f"kernel_size: 3\n{name}: 2"))


def test_convert_keeps_a_forks_fields_at_another_width(cli, write):
    first = conv(
        "x", "c", "num_output: 4 kernel_size: 3 kernel_mask: 1", "quantization_param { bw: 8 }"
    )
    text = cli("convert -width 2 -model", write(IMAGE + first + conv("c", "y"))).out
    assert "num_output: 8 kernel_size: 3 kernel_mask: 1" in text and "bw: 8" in text
