"""Random nets of the layers that `-fuse` joins, among others that it must leave alone."""

import numpy as np
from hypothesis import strategies as st

from layertime.binding.filling import fill_net
from layertime.measure.sampler import Sampler
from layertime.verify.reference import plain_reference
from tests.helpers import conv, inputs, layer, plan_of

SMOOTH = [
    ("Sigmoid", ""),
    ("TanH", ""),
    ("Swish", "swish_param { beta: 1.5 }"),
    ("Mish", ""),
    ("BNLL", ""),
    ("GELU", ""),
    ("GELU", "gelu_param { approximate: true }"),
    ("Erf", ""),
    ("Power", "power_param { scale: 0.5 shift: 1 }"),
    ("Power", "power_param { power: 2 scale: 0.3 }"),
]
KINKED = [
    ("ReLU", ""),
    ("ReLU", "relu_param { negative_slope: 0.1 }"),
    ("ReLU", "relu_param { negative_slope: -0.5 }"),
    ("ReLU6", ""),
    ("PReLU", ""),
    ("PReLU", "prelu_param { channel_shared: true }"),
    ("ELU", "elu_param { alpha: 0.7 }"),
    ("Clip", "clip_param { min: -0.5 max: 1 }"),
    ("HardSwish", ""),
    ("HardSigmoid", ""),
    ("AbsVal", ""),
]
NORMS = [
    ("BatchNorm", ""),
    ("BatchNorm", "batch_norm_param { use_global_stats: true }"),
    ("BatchNorm", "batch_norm_param { scale_bias: true }"),
    ("BN", ""),
    ("BN", "bn_param { frozen: true }"),
]
SCALES = [
    ("Scale", ""),
    ("Scale", "scale_param { bias_term: true }"),
    ("Scale", "scale_param { bias_term: true } param { lr_mult: 0 } param { lr_mult: 1 }"),
]
WINDOWS = [
    "kernel_size: 1",
    "kernel_size: 3 pad: 1",
    "kernel_size: 3 pad: 1 bias_term: false",
    "kernel_size: 3 pad: 1 group: {channels}",
    "kernel_size: 3 pad: 2 dilation: 2 bias_term: false",
]
OTHERS = [
    ("Pooling", "pooling_param { kernel_size: 3 pad: 1 }"),
    ("LRN", "lrn_param { local_size: 3 }"),
]


@st.composite
def fusable_nets(draw, most_blocks=3):
    """Blocks of: a convolution, a normalisation, a Scale, a sum, an activation. Each may lack."""
    channels = draw(st.integers(2, 6) | st.just(40))
    shape = (draw(st.integers(2, 3)), channels, draw(st.integers(4, 9)), draw(st.integers(4, 9)))
    text, blobs = inputs(x=shape), ["x"]

    def append(kind, settings, in_place):
        nonlocal text
        name = f"n{text.count('layer')}"
        top = blobs[-1] if in_place and len(blobs) > 1 else name
        text += layer(kind, blobs[-1], top, settings, name=name)
        blobs.append(top)

    def perhaps(choices):
        if draw(st.integers(0, 3)):
            append(*draw(st.sampled_from(choices)), in_place=draw(st.booleans()))

    for block in range(draw(st.integers(1, most_blocks))):
        shortcut = blobs[-1]
        window = draw(st.sampled_from(WINDOWS)).format(channels=channels)
        text += conv(shortcut, f"conv{block}", f"num_output: {channels} {window}")
        blobs.append(f"conv{block}")
        perhaps(NORMS)
        perhaps(SCALES)
        if draw(st.booleans()):
            terms = draw(st.permutations([shortcut, blobs[-1]]))
            text += layer("Eltwise", " ".join(terms), f"sum{block}")
            blobs.append(f"sum{block}")
        perhaps(SMOOTH + KINKED)
        if not draw(st.integers(0, 3)):
            append(*draw(st.sampled_from(OTHERS)), in_place=False)
    return text


MODES = st.sampled_from(
    [{}, {"phase": "TEST"}, {"backward": "none"}, {"phase": "TEST", "backward": "none"}]
)
INFERENCE = {"phase": "TEST", "backward": "none"}
BLOCK = (
    inputs(x=(2, 4, 6, 6))
    + conv("x", "a")
    + layer("BatchNorm", "a", "a", name="bn")
    + layer("Scale", "a", "a", "scale_param { bias_term: true }", name="scale")
    + layer("ReLU", "a", "a", name="relu")
    + conv("a", "b")
    + layer("BatchNorm", "b", "b", name="bn2")
    + layer("Eltwise", "x b", "sum")
    + layer("ReLU", "sum", "sum", name="relu2")
)


def results_of(net):
    net.run(Sampler(net).calls())
    plan = net.plan
    slots = [edge.data for edge in plan.outputs] + [edge.diff for edge in plan.inputs]
    for step in plan.unfused:
        slots += [slot for weight in step.weights for slot in (weight.data, weight.diff)]
    return [net.arrays[slot] for slot in slots]


def assert_equal_to_the_plain_net(got, text, mode):
    plain = plain_reference(plan_of(text, **mode))
    fill_net(plain)
    wanted = results_of(plain)
    # A bias before a BatchNorm has no gradient but rounding, which grows with the others.
    rounding = 1e-11 * max(np.abs(array).max() for array in wanted)
    for ours, theirs in zip(got, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-7, atol=rounding, equal_nan=False)
