"""From a plan to a net that is ready to run, with the engines that `-conv auto` finds fastest."""

from __future__ import annotations

import statistics
from collections.abc import Hashable, Sequence
from functools import partial

from layertime.backends.device import Call, Device
from layertime.backends.fused import folded_step
from layertime.backends.kernel import AnyKernel
from layertime.binding.allocation import allocate
from layertime.binding.bound import BoundNet, SlotArrays
from layertime.binding.calibration import fill_and_calibrate
from layertime.binding.filling import fill
from layertime.binding.memory import choose_kernels, fit_memory, open_device, running, total_bytes
from layertime.graph.plan import Plan
from layertime.layers.base import Tensors, Values
from layertime.layers.convolution import Convolution
from layertime.layers.fused import FusedConvolution
from layertime.options.engines import AUTO, is_plugin
from layertime.options.records import DeviceOptions
from layertime.support.progress import Progress, silent
from layertime.verify.convolution import check_convolution

ROUNDS = 3  # after one to warm up; with three engines, at most 12 runs of each distinct layer
CLEARLY_FASTER = 0.92
HOPELESS = 1.3


def set_up(
    plan: Plan,
    options: DeviceOptions,
    progress: Progress = silent,
    gains: Sequence[float] | None = None,
) -> BoundNet:
    """Given the `gains` of another net of this plan, it gets the very same weights."""
    options.check_can_compute(plan.options)
    device = open_device(options)
    kernels = choose_kernels(plan, device)
    kernels = fit_memory(plan, device, kernels)
    if options.conv == AUTO:
        kernels = search_engines(plan, device, kernels, progress)
    net = allocate(plan, device, kernels)
    device.compile(net.layers())
    net.gains = fill_and_calibrate(net, gains, progress)
    return net


def search_engines(
    plan: Plan, device: Device, kernels: list[AnyKernel], progress: Progress
) -> list[AnyKernel]:
    """`kernels`, with the default engine replaced wherever another is clearly faster and fits."""
    limit = device.memory_limit()
    alike: dict[Hashable, list[int]] = {}
    for index, step in enumerate(plan.steps):
        if isinstance(step.layer, Convolution | FusedConvolution):
            key = (step.type, step.layer.conv, step.bottoms[0].shape, step.wanted)
            alike.setdefault(key, []).append(index)

    def with_engine(indices: list[int], engine: str) -> list[AnyKernel]:
        changed = list(kernels)
        for index in indices:
            changed[index] = device.kernel(plan.steps[index], engine)
        return changed

    for done, indices in enumerate(alike.values()):
        progress("choosing engines", done, len(alike))
        first = indices[0]
        fitting = {kernels[first].engine: kernels}
        for engine in (name for name in device.engines if not is_plugin(name)):
            changed = with_engine(indices, engine)
            if total_bytes(plan, device, changed) <= limit:
                fitting.setdefault(changed[first].engine, changed)
        # The trial has kernels of its own, so that their buffers go when it ends.
        step = plan.steps[first]
        tried = folded_step(step) if step.members else step
        rivals = [device.kernel(tried, engine) for engine in fitting]
        if len(rivals) > 1 and total_bytes(plan, device, rivals) <= limit:
            with running(plan, device, kernels):
                winner, dropped = fastest_right(plan, device, rivals)
            kernels = fitting[winner]
            for index in indices:
                kernels[index].dropped = dropped
    progress("choosing engines", len(alike), len(alike))
    return kernels


def fastest_right(
    plan: Plan, device: Device, rivals: list[AnyKernel]
) -> tuple[str, dict[str, str]]:
    """The winner's engine, and how any faster one was wrong. The last that remains must serve."""
    t, passes = _warmed_up(device, rivals)
    dropped: dict[str, str] = {}
    while len(passes) > 1:
        engine = fastest(device, passes)
        found = check_convolution(plan, next(k for k in rivals if k.engine == engine), t)
        if found is None or found.passed:
            return engine, dropped
        dropped[engine] = f"its {found.array} is wrong"
        del passes[engine]
        _fill(device, t)
    return next(iter(passes)), dropped


def fastest(device: Device, passes: dict[str, list[Call]]) -> str:
    """The first engine wins unless another is clearly faster."""
    times: dict[str, list[float]] = {engine: [] for engine in passes}
    for _ in range(ROUNDS):
        for engine, samples in times.items():
            samples.append(device.trial_time(passes[engine]))
        hopeless = HOPELESS * min(map(min, times.values()))
        times = {engine: samples for engine, samples in times.items() if min(samples) < hopeless}
        if len(times) == 1:
            break

    def score(engine: str) -> float:
        typical = (min(times[engine]) + statistics.median(times[engine])) / 2
        return typical * CLEARLY_FASTER if engine == next(iter(passes)) else typical

    return min(times, key=score)


def _warmed_up(device: Device, rivals: list[AnyKernel]) -> tuple[Tensors, dict[str, list[Call]]]:
    """Arrays that all the rivals share, and each one's calls on them."""
    device.provide(rivals)
    t = SlotArrays(device).of_step(rivals[0].step)
    _fill(device, t)
    passes: dict[str, list[Call]] = {}
    for kernel in rivals:
        kernel.prepare(t)
        kernel.load_weights(t)
        passes[kernel.engine] = [partial(kernel.forward, t)]
        if kernel.step.runs_backward:
            passes[kernel.engine].append(partial(kernel.backward, t))
        device.wall_time(passes[kernel.engine])
    return t, passes


def _fill(device: Device, t: Tensors) -> None:
    for index, array in enumerate([*t.bottoms, *t.params, *t.top_diffs]):
        fill(device, array, Values(), seed=[index])
