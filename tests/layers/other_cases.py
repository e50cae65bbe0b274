"""Small nets for the layers, and modes, whose gradients finite differences cannot test."""

from tests.helpers import conv, inputs, layer
from tests.layers.cases import one

OTHER_CASES = {
    "Accuracy": one("Accuracy", tops="y z", x=(3, 4), label=(3,)),
    "ArgMax": one("ArgMax", "argmax_param { top_k: 2 out_max_val: true }"),
    "ArgMax of one": one("ArgMax"),
    "ArgMin": one("ArgMin", "argmax_param { axis: 1 prefer_first: true keep_dims: false }"),
    "Cast": one("Cast"),
    "Equal": one("Equal", a=(2, 3), b=(3,)),
    "Quantize": one("Quantize"),
    "DynamicQuantize": one("DynamicQuantize", tops="y scale zero"),
    "Threshold": one("Threshold"),
    "Silence": one("Silence", tops=""),
    "PriorBox": one(
        "PriorBox", "prior_box_param { min_size: 4 clip: true }", x=(1, 2, 3, 3), data=(1, 1, 9, 9)
    ),
    "DetectionOutput": one(
        "DetectionOutput",
        "detection_output_param { num_classes: 2 code_type: CENTER_SIZE }",
        loc=(2, 12),
        conf=(2, 6),
        priors=(1, 2, 12),
    ),
    "stochastic": one("Pooling", "pooling_param { pool: STOCHASTIC kernel_size: 2 }"),
    "two bottoms": inputs(a=(1, 2, 4, 4), b=(1, 2, 4, 4)) + conv("a b", "y z"),
}

CONSTANT = layer("Constant", "", "c", "constant_param { shape { dim: 3 } value: 2 }")
