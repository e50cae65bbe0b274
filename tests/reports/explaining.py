"""Explains one layer of every type, under each choice of gradients."""

import json

from layertime.options.records import BACKWARD_MODES
from tests.helpers import FORCE, conv, inputs, plan_of
from tests.layers.cases import DIFFERENTIABLE
from tests.layers.other_cases import CONSTANT, OTHER_CASES

X = inputs(x=(2, 4, 9, 9))
CONVOLUTIONS = {
    "3×3": X + conv("x", "y"),
    "1×1": X + conv("x", "y", "num_output: 3 kernel_size: 1"),
    "1×1 in groups": X + conv("x", "y", "num_output: 6 kernel_size: 1 group: 2"),
    "1×1 strided": X + conv("x", "y", "num_output: 3 kernel_size: 1 stride: 2"),
    "patches": X + conv("x", "y", "num_output: 3 kernel_size: 3 stride: 3 bias_term: false"),
    "strided": inputs(x=(1, 3, 67, 59)) + conv("x", "y", "num_output: 8 kernel_size: 11 stride: 4"),
    "many filters": inputs(x=(1, 64, 7, 7))
    + conv("x", "y", "num_output: 192 kernel_size: 3 pad: 1"),
    "bias alone": X + conv("x", "y", more="param { lr_mult: 0 }"),
    "unpadded depthwise": X + conv("x", "y", "num_output: 4 kernel_size: 3 group: 4 stride: 2"),
    "doubled depthwise": X + conv("x", "y", "num_output: 8 kernel_size: 3 group: 4"),
    "1×1 deconvolution": X + conv("x", "y", "num_output: 3 kernel_size: 1", kind="Deconvolution"),
    "3-D deconvolution": inputs(x=(1, 2, 3, 3, 3)) + conv("x", "y", kind="Deconvolution"),
    **{name: DIFFERENTIABLE[name] for name in ("Convolution", "Depthwise", "Deconvolution")},
}
EVERY_TYPE = DIFFERENTIABLE | OTHER_CASES | {"Input": X, "Constant": CONSTANT}


def explain_last_layer(cli, write, text, flags):
    name = plan_of(text).steps[-1].name
    done = cli(f"explain -iterations 3 {flags} -output e.json -model", write(text), "-layer", name)
    assert done.status == 0, done.err
    with open("e.json") as file:
        return done.out, json.load(file)


def variants(text):
    """One for each choice of gradients that a backward mode, or force_backward, gives the layer."""
    distinct = {}
    for variant, mode in [*((text, mode) for mode in BACKWARD_MODES), (FORCE + text, "full")]:
        step = plan_of(variant, backward=mode).steps[-1]
        distinct.setdefault((step.wanted, step.runs_backward), (variant, mode))
    return distinct.values()
