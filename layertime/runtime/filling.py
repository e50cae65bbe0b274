"""Set-up, step 4: synthetic inputs, and a file's weights or else ones that keep outputs near 1.

No fixed rule for the weights keeps every net in range: residual sums alone would double the
variance at each block. So forward runs once, and each layer's weights are scaled by a gain.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from layertime.backends.folded import Folded
from layertime.backends.kernel import AnyKernel
from layertime.graph.plan import Step, Weight
from layertime.layers.base import NEAR_ONE, Tensors
from layertime.layers.inputs import Constant
from layertime.progress import Progress, silent
from layertime.runtime.bound import BoundNet
from layertime.runtime.synthetic import Stream, fill, root_mean_square

# A gain is a power of this, so that a sum's last bits, which vary with the engine and the thread
# count, do not reach the weights.
GAIN_STEP = 2**0.5


def fill_net(
    net: BoundNet, known_gains: Sequence[float] | None = None, progress: Progress = silent
) -> list[float]:
    """Returns the gain of each step of the unfused net, whose weights a fused one gets too."""
    device, seed = net.device, net.plan.options.seed
    device.seed(seed)
    numbers = {step: number for number, step in enumerate(net.plan.unfused)}
    gains = list(known_gains or [1.0] * len(numbers))
    drawn: set[Weight] = set()
    # A library's search writes gradients, whose memory may be that of values still to be read.
    prepares_first = bool(net.plan.offsets and net.backward_calls)
    with net.running():
        for kernel, t in net.layers() if prepares_first else ():
            kernel.prepare(t)
        for index, (edge, values) in enumerate(net.plan.inputs.items()):
            fill(device, net.arrays[edge.data], values, (seed, Stream.INPUTS, index))
        for done, (kernel, t) in enumerate(net.layers()):
            progress("setting up", done, len(net.kernels))
            members = kernel.step.members or [kernel.step]
            synthetic = [_upload_given(net, member, drawn) for member in members]
            for member, places in zip(members, synthetic, strict=True):
                _draw_params(net, numbers[member], places, gains[numbers[member]])
            if not prepares_first:
                kernel.prepare(t)
            if kernel.layer.linear and 0 in synthetic[0] and not known_gains:
                number = numbers[members[0]]
                gains[number] = _gain_for(kernel, t)
                if gains[number] == 1 and not isinstance(kernel, Folded):
                    continue  # the top is right already
                _draw_params(net, number, synthetic[0], gains[number])
            kernel.load_weights(t)
            kernel.forward(t)
        fill_loss_weights(net)
    progress("setting up", len(net.kernels), len(net.kernels))
    return gains


def fill_loss_weights(net: BoundNet) -> None:
    """The gradient of a loss's top is its weight."""
    for step in net.plan.steps:
        for edge in step.tops:
            if edge.loss_weight:
                net.device.upload(net.arrays[edge.diff], np.full(edge.shape, edge.loss_weight))


def _upload_given(net: BoundNet, step: Step, drawn: set[Weight]) -> list[int]:
    """The values that come from a file, and a Constant's. Gives the parameters left to draw."""
    places = [place for place, weight in enumerate(step.weights) if weight not in drawn]
    drawn.update(step.weights)
    given = {step.weights[place].data: step.weights[place].data.stored for place in places}
    if isinstance(step.layer, Constant):
        slot = step.tops[0].data
        given[slot] = step.layer.written() if slot.stored is None else slot.stored
        if given[slot] is None:  # such values suit a factor, a divisor and a term alike
            fill(net.device, net.arrays[slot], NEAR_ONE, (net.plan.options.seed, Stream.PARAMS))
    for slot, values in given.items():
        if values is not None:
            with np.errstate(over="ignore"):  # a mask's -3e38 is -inf in half precision
                net.device.upload(net.arrays[slot], values.astype(net.device.dtype, copy=False))
    return [place for place in places if step.weights[place].data.stored is None]


def _gain_for(kernel: AnyKernel, t: Tensors) -> float:
    if isinstance(kernel, Folded):
        kernel.convolve_unfolded(t)
    else:
        kernel.load_weights(t)
        kernel.forward(t)
    size = root_mean_square(kernel.device, t.y)
    if not 1e-30 < size < 1e30:
        return 1.0
    return float(GAIN_STEP ** -round(math.log(size, GAIN_STEP)))


def _draw_params(net: BoundNet, index: int, places: list[int], gain: float) -> None:
    step = net.plan.unfused[index]
    for place in places:
        array, values = net.arrays[step.weights[place].data], step.layer.params[place].values
        fill(net.device, array, values, (net.plan.options.seed, Stream.PARAMS, index, place), gain)
