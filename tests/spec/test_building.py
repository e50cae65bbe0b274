"""A net built from Python values, and a net printed as prototxt."""

import numpy as np
import pytest

from layertime import InputError
from layertime.errors import Kind, Place
from layertime.readers.files import bundled_nets
from layertime.readers.prototxt.printer import to_prototxt
from layertime.readers.prototxt.reader import spec_from_text
from layertime.spec.build import build_spec, input_layer
from layertime.spec.netspec import Message
from tests.helpers import conv, inputs, plan_of
from tests.recordings import CAFFE, OPENCV

TEXTS = bundled_nets() | {path.stem: str(np.load(path)["prototxt"]) for path in CAFFE + OPENCV}


def values_of(message):
    """Without places, and without the fields that layertime ignores."""
    return {
        name: [values_of(value) if isinstance(value, Message) else value for value in values]
        for name, values in message.values.items()
        if None not in values
    }


def test_a_built_net_prints_as_one_would_write_it():
    power = {"type": "Power", "bottom": "x", "top": 'a "b"\n', "power_param": {"scale": 2}}
    spec = build_spec("tiny", [input_layer({"x": (1, 3)}), power], force_backward=True)
    assert to_prototxt(spec) == (
        'name: "tiny"\nforce_backward: true\n'
        'layer {\n  type: "Input"\n  top: "x"\n  input_param { shape { dim: 1 dim: 3 } }\n}\n'
        'layer {\n  type: "Power"\n  bottom: "x"\n  top: "a \\"b\\"\\012"\n'
        "  power_param { scale: 2 }\n}\n"
    )
    assert values_of(spec_from_text(to_prototxt(spec)).fields) == values_of(spec.fields)


@pytest.mark.parametrize("name", TEXTS)
def test_a_printed_net_reads_back_the_same(name):
    spec = spec_from_text(TEXTS[name])
    assert values_of(spec_from_text(to_prototxt(spec)).fields) == values_of(spec.fields)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"num_outputs": 1}, "has no field num_outputs. Did you mean num_output"),
        ({"num_output": -1}, "num_output must be a whole number from 0"),
        ({"num_output": [1, 2]}, "num_output must be a whole number"),
        ({"stride": 1.5}, "stride must be a whole number"),
        ({"bias_term": 1}, "bias_term must be true or false"),
        ({"weight_filler": "xavier"}, "weight_filler must be a mapping"),
        ({"weight_filler": {"std": float("nan")}}, "std must be a finite"),
    ],
)
def test_built_values_follow_the_schema(config, message):
    with pytest.raises(InputError, match=f"^tiny: .*{message}"):
        build_spec("tiny", [{"type": "Convolution", "convolution_param": config}])


def test_a_refusal_is_a_list_of_problems_with_their_parts():
    with pytest.raises(InputError) as refusal:
        plan_of(inputs(x=(1, 1, 4, 4)) + conv("x", "y", "num_output: 1 kernel_size: 5 z: 1"))
    too_large, ignored = refusal.value.problems
    assert (too_large.layer, too_large.field) == ("y", "kernel_size")
    assert too_large.place == Place("net.prototxt", 2, 98)
    assert too_large.remedy == "Use a smaller kernel, more pad or a larger input."
    assert (ignored.kind, ignored.field) == (Kind.UNKNOWN_FIELD, "convolution_param.z")
