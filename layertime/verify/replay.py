"""Checks that replaying a net's graphs does all that launching its kernels does.

Work that missed a graph would go unnoticed if its result were still there from an earlier pass.
So each iteration here starts with NaN in every array that it should write.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from layertime.backends.device import Call
from layertime.binding.bound import BoundNet
from layertime.binding.passes import Passes
from layertime.errors import RunError
from layertime.graph.plan import Slot, Step
from layertime.layers.base import Array
from layertime.layers.inputs import Constant, Input
from layertime.options.engines import TOLERANCES
from layertime.verify.reference import relative_error

NOISE_MARGIN = 10
Calls = Sequence[Sequence[Call]]  # of each pass
Results = dict[tuple[Step, str], list[Array]]  # by the layer, and what they are to it


def capture_and_check(passes: Passes) -> str:
    """Gives the reason if they cannot be captured, and raises if their replay is wrong."""
    why_not = passes.capture()
    if not why_not:
        start = [passes.restore]
        with passes.net.running():
            check_replay(passes.net, [start, *passes.eager], [start, *passes.replays])
    return why_not


def check_replay(net: BoundNet, eager: Calls, replayed: Calls) -> None:
    """Each is one whole iteration. It leaves zeros in the arrays that they compute."""
    allowed = TOLERANCES[net.device.options.float_precision]
    try:
        want = _results(net, eager)
        errors = _errors(_results(net, replayed), want)
        if max(errors.values(), default=0) > allowed:
            # Some of cuDNN's algorithms add in no fixed order, so eager passes differ too.
            allowed += NOISE_MARGIN * max(_errors(_results(net, eager), want).values())
    finally:
        for array in _computed(net):
            net.device.clear(array)
    for (step, what), error in errors.items():
        if error > allowed or error == math.inf:
            size = (
                f"by {error:.1e} of the largest value" if error < math.inf else "in what is finite"
            )
            raise RunError(
                f"Replayed from a CUDA graph, {what} of {step.name} differ from an eager pass's "
                f"{size}, so the graph's times would not be the net's.",
                remedy="Use -launch eager, and report this with the output of `layertime check`.",
            )


def _results(net: BoundNet, passes: Calls) -> Results:
    with net.without_traces():
        for array in _computed(net):
            net.device.spoil(array)
        for calls in passes:
            net.run(calls)
            for buffer in (each for kernel in net.kernels for each in kernel.buffers):
                if not buffer.kept:  # or backward might find forward's im2col matrix there
                    net.device.spoil(buffer.array)
        return {key: list(map(net.device.download, arrays)) for key, arrays in _lasting(net)}


def _computed(net: BoundNet) -> Iterator[Array]:
    plan = net.plan
    given, written = list(plan.given_diffs), list[Slot]()
    for step in plan.steps:
        given += [edge.diff for edge in step.tops if edge.loss_weight]
        is_source = isinstance(step.layer, Input | Constant)
        (given if is_source else written).extend(edge.data for edge in step.tops)
        written += filter(None, (*step.bottom_diffs, *step.param_diffs))
    written += [weight.diff for weight in plan.weights() if weight.diff in net.arrays]
    for slot in {slot.owner for slot in written} - {slot.owner for slot in given}:
        yield net.arrays[slot]
    for kernel in net.kernels:
        yield from (buffer.array for buffer in kernel.buffers if not buffer.constant)


def _lasting(net: BoundNet) -> Iterator[tuple[tuple[Step, str], list[Array]]]:
    """What an iteration leaves behind. All its other work leads to these."""
    outputs = set(net.plan.outputs)
    for step in net.plan.steps:
        params = list(zip(step.weights, step.layer.params, strict=True))
        inputs = [edge for edge in step.tops if edge in net.plan.inputs]
        kinds = {
            "the outputs": [edge.data for edge in step.tops if edge in outputs],
            "the statistics": [weight.data for weight, param in params if not param.learned],
            "the gradients": [edge.diff for edge in inputs] + [w.diff for w in step.weights],
        }
        for what, slots in kinds.items():
            if arrays := [net.arrays[slot] for slot in slots if slot in net.arrays]:
                yield (step, what), arrays


def _errors(got: Results, want: Results) -> dict[tuple[Step, str], float]:
    return {key: _error(got[key], arrays) for key, arrays in want.items()}


def _error(got: list[Array], want: list[Array]) -> float:
    """Over the largest value in all the arrays: a bias's gradient may be nothing but rounding."""
    if all(map(np.array_equal, got, want)):
        return 0
    ours, theirs = (np.concatenate([array.ravel() for array in each]) for each in (got, want))
    # By its bits, the NaN that nothing wrote over differs from that of an overflow.
    spoilt = [each.view(f"i{each.itemsize}") == -1 for each in (ours, theirs)]
    finite = np.isfinite(theirs)
    if not (np.array_equal(finite, np.isfinite(ours)) and np.array_equal(*spoilt)):
        return math.inf
    return relative_error(ours[finite], theirs[finite], ours[finite])
