"""`-conv auto`: tries the engines on each distinct convolution, and keeps the fastest."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Hashable
from functools import partial

from layertime.backends.device import Device
from layertime.backends.kernel import AnyKernel, Tensors
from layertime.graph.plan import Plan
from layertime.layers.base import Values
from layertime.layers.convolution import Convolution
from layertime.runtime.arrays import Arrays
from layertime.runtime.footprint import total_bytes
from layertime.runtime.synthetic import fill

Progress = Callable[[str, int, int], None]  # what is going on, steps done, steps in all

ROUNDS = 3  # after one to warm up; with three engines, at most 12 runs of each distinct layer
CLEARLY_FASTER = 0.92
HOPELESS = 1.3


def choose_engines(
    plan: Plan, arrays: Arrays, kernels: list[AnyKernel], limit: int, progress: Progress
) -> list[AnyKernel]:
    """`kernels`, with im2col replaced wherever another engine is clearly faster and fits."""
    device = arrays.device
    alike: dict[Hashable, list[int]] = {}
    for index, step in enumerate(plan.steps):
        if type(step.layer) is Convolution:
            key = (step.layer.conv, step.bottoms[0].shape, *step.wanted)
            alike.setdefault(key, []).append(index)

    def with_engine(indices: list[int], engine: str) -> list[AnyKernel]:
        changed = list(kernels)
        for index in indices:
            changed[index] = device.kernel(plan.steps[index], engine)
        return changed

    for done, indices in enumerate(alike.values()):
        progress("choosing engines", done, len(alike))
        first = indices[0]
        options = {kernels[first].engine: kernels}
        for engine in device.engines:
            changed = with_engine(indices, engine)
            if total_bytes(plan, device, changed) <= limit:
                options.setdefault(changed[first].engine, changed)
        if len(options) > 1:
            rivals = [device.kernel(plan.steps[first], engine) for engine in device.engines]
            rivals = list({k.engine: k for k in rivals if k.engine in options}.values())
            if total_bytes(plan, device, rivals) <= limit:
                kernels = options[fastest(device, rivals, arrays.of_step(plan.steps[first]))]
    progress("choosing engines", len(alike), len(alike))
    return kernels


def fastest(device: Device, rivals: list[AnyKernel], tensors: Tensors) -> str:
    """The winner's engine. The first rival wins unless another is clearly faster."""
    for array in [*tensors.bottoms, *tensors.params, *tensors.top_diffs]:
        fill(device, array[:1], Values(), seed=[0])
        array[1:] = array[:1]  # quicker than drawing it all, and times alike
    device.provide(rivals)
    passes = {}
    for kernel in rivals:
        kernel.prepare(tensors)
        directions = [kernel.forward, kernel.backward][: 1 + kernel.step.runs_backward]
        passes[kernel.engine] = [partial(direction, tensors) for direction in directions]
        device.wall_time(passes[kernel.engine])
    times: dict[str, list[float]] = {engine: [] for engine in passes}
    default = rivals[0].engine
    for _ in range(ROUNDS):
        for engine, samples in times.items():
            samples.append(device.wall_time(passes[engine]))
        best = min(map(min, times.values()))
        times = {
            engine: samples for engine, samples in times.items() if min(samples) < HOPELESS * best
        }
        if len(times) == 1:
            break

    for array in tensors.top_diffs:
        array[...] = 0  # a gradient that nothing computes must not keep the trial's numbers

    def score(engine: str) -> float:
        typical = (min(times[engine]) + statistics.median(times[engine])) / 2
        return typical * (CLEARLY_FASTER if engine == default else 1)

    return min(times, key=score)
