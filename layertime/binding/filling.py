"""Fills a net: synthetic inputs, and a file's weights or ones that keep outputs near 1.

No fixed rule for the weights keeps every net in range: residual sums alone would double the
variance at each block. So forward runs once, and each layer's weights are scaled by a gain.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from layertime.backends.device import Device
from layertime.backends.fused import FusedConvolutionKernel
from layertime.backends.kernel import AnyKernel
from layertime.binding.bound import BoundNet
from layertime.graph.plan import Slot, Step, Weight
from layertime.layers.base import NEAR_ONE, Array, Tensors, Values
from layertime.layers.inputs import Constant
from layertime.support.progress import Progress, silent
from layertime.support.units import listing

SLAB = 2**20
SAMPLE_RUNS, SAMPLE_RUN = 16, 2**14


class Stream(IntEnum):
    """Part of each array's seed, so that no two arrays get the same numbers."""

    INPUTS = 0
    PARAMS = 1
    GRADIENTS = 2
    RANDOM_OUTPUTS = 3
    PLUGIN_CHECK = 4


def fill(
    device: Device, array: Array, values: Values, seed: Sequence[int], gain: float = 1
) -> None:
    random = np.random.default_rng(seed)
    low, high = (np.array(bound, np.float32).ravel() for bound in (values.low, values.high))
    rows = array.reshape(1) if array.ndim == 0 else array
    step = max(SLAB * len(rows) // rows.size, 1)
    for start in range(0, len(rows), step):
        target = rows[start : start + step]
        shape = (target.size // len(low), len(low))
        if target.size % len(low):  # boxes that some layer has cut up: any one bound will do
            shape, low, high = (target.size, 1), low[:1], high[:1]
        if values.gaussian:
            drawn: Array = (random.standard_normal(shape, np.float32) + 1) / 2
        else:
            drawn = random.random(shape, np.float32)
        drawn *= (high - low) * gain
        drawn += low * gain
        if values.whole:
            drawn = np.floor(np.minimum(drawn, np.nextafter(high, low)))
        device.upload(target, drawn.reshape(target.shape))


def sample(device: Device, array: Array) -> Array:
    """A host copy of a small array, or of runs spread evenly through a large one."""
    stored = array.transpose(np.argsort(array.strides)[::-1].tolist()).reshape(-1)
    if len(stored) <= SAMPLE_RUNS * SAMPLE_RUN:
        return np.array(device.download(stored))
    starts = np.linspace(0, len(stored) - SAMPLE_RUN, SAMPLE_RUNS).astype(int).tolist()
    return np.concatenate([device.download(stored[i : i + SAMPLE_RUN]) for i in starts])


def root_mean_square(device: Device, array: Array) -> float:
    return math.sqrt(np.square(sample(device, array), dtype=np.float64).mean())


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
                if gains[number] == 1 and not isinstance(kernel, FusedConvolutionKernel):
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
    if isinstance(kernel, FusedConvolutionKernel):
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


def about_denormal_weights(net: BoundNet) -> list[str]:
    """Training with weight decay leaves them in dead filters. GPUs take them at full speed."""
    if net.device.options.gpu is not None:
        return []
    counts, total, seen = Counter[str](), 0, set[Slot]()
    for step in net.plan.steps:
        for slot in {weight.data for weight in step.weights} - seen:
            seen.add(slot)
            total += slot.size
            if slot.stored is not None:
                counts[step.name] += _count(net.arrays[slot])
    if not counts.total():
        return []
    worst = [name for name, count in counts.most_common() if count]
    return [
        f"{counts.total():,} of the {total:,} weights are denormal, in {listing(worst)}. Many "
        "processors compute with those far more slowly. To see what they cost, time it again "
        "with them set to 0, or with synthetic weights."
    ]


def _count(array: Array) -> int:
    values, tiny = array.ravel("K"), np.finfo(array.dtype).tiny
    slabs = (abs(values[start : start + SLAB]) for start in range(0, len(values), SLAB))
    return sum(int(np.count_nonzero((sizes > 0) & (sizes < tiny))) for sizes in slabs)
