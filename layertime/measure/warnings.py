"""Reasons to distrust a result, each with a number and a remedy. None is sought while timing."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from layertime.backends.kernel import AnyKernel
from layertime.binding.bound import BoundNet
from layertime.binding.filling import sample
from layertime.graph.plan import Edge, Step
from layertime.layers.base import Arrays
from layertime.layers.inputs import Constant
from layertime.measure.sampler import Iteration, Sampler
from layertime.options.records import GRAPH
from layertime.results.result import Result
from layertime.results.statistics import LEAST_SAMPLES, mean_uncertainty, spread
from layertime.support.units import listing, number_text, plural

NOISY = 0.1
MOST_DRIFT = 0.15
MOST_DENORMALS = 1e-3
CEILING_SLACK = 1.25  # the ceiling is a measurement too
LAUNCH_BOUND = 1.25


def about_values(net: BoundNet) -> list[str]:
    """Infinities and denormals change how fast a processor computes.

    It runs one iteration, and looks at each array as soon as it is written, before it is reused.
    """
    flaws: dict[str, list[tuple[str, float]]] = {"not finite": [], "denormal": []}
    # GPUs compute with denormal halves at full speed, and half-precision gradients abound in them.
    tiny = 0 if net.device.dtype == np.float16 else np.finfo(net.device.dtype).tiny
    masked: set[Edge] = set()  # those that a constant's -inf may reach on purpose
    tensors = dict(zip(net.plan.steps, net.tensors, strict=True))

    def look(step: Step, what: str, arrays: Arrays) -> None:
        for array in arrays:
            name, sizes = f"{what} of {step.name}", np.abs(sample(net.device, array))
            is_bad = ~np.isfinite(sizes) if masked.isdisjoint(step.tops) else np.isnan(sizes)
            if share := is_bad.mean():
                flaws["not finite"].append((name, share))
            if (share := ((sizes > 0) & (sizes < tiny)).mean()) > MOST_DENORMALS:
                flaws["denormal"].append((name, share))

    with net.running():
        for step, call in net.forward_calls.items():
            call()
            t = tensors[step]
            is_mask = isinstance(step.layer, Constant) and np.isinf(sample(net.device, t.y)).any()
            if is_mask or (not masked.isdisjoint(step.bottoms) and step.type != "Softmax"):
                masked.update(step.tops)
            look(step, "the output", t.tops)
        for step, call in net.backward_calls.items():
            call()
            look(step, "a gradient", tensors[step].gradients)
    advice = "Check that layer's settings, or try -precision fp64."
    if any(kernel.is_plugin for kernel in net.kernels):
        advice = "Check the plug-in and that layer's settings, or try -precision fp64."
    return [
        f"{found[0][1]:.1%} of the values in {found[0][0]} are {flaw} "
        f"({plural(len(found), 'array')} in all), which can distort times. {advice}"
        for flaw, found in flaws.items()
        if found
    ]


def about_kernels(net: BoundNet) -> list[str]:
    """Where an engine that was asked for did not run, or could not do its best."""
    refused: dict[tuple[str, str, str], list[str]] = {}
    hampered: dict[str, list[AnyKernel]] = {}
    for kernel in net.kernels:
        for engine, reason in kernel.refusals.items():
            refused.setdefault((engine, kernel.engine, reason), []).append(kernel.step.name)
        if kernel.faults:
            hampered.setdefault(kernel.engine, []).append(kernel)
    found = [
        f"{engine} refused {listing(names)} ({reason}), so {substitute} ran instead."
        for (engine, substitute, reason), names in refused.items()
    ]
    for engine, kernels in hampered.items():
        faults = list(dict.fromkeys(fault for kernel in kernels for fault in kernel.faults))
        found.append(
            f"For {listing([kernel.step.name for kernel in kernels])}, {engine} could not try "
            f"{listing(faults)}, so it may be slower than it should be. Update the driver and "
            "the library."
        )
    return found


def about_samples(result: Result, iterations: Sequence[Iteration]) -> list[str]:
    found = [_noise(result), _launch_bound(result)]
    if late := sum(any(profile.host_fell_behind for profile in both) for both in iterations):
        found.append(
            f"In {late} of {len(iterations)} iterations the card may have waited for the host, "
            "so some layer times include launch time. Raise -warmup or close other programs; "
            "Filter and DetectionOutput always cause this."
        )
    return [warning for warning in found if warning]


def about_ceilings(result: Result) -> list[str]:
    return [warning for warning in (_drift(result), _above_ceiling(result)) if warning]


def _drift(result: Result) -> str | None:
    names = {"gemm": "GEMM", "memory": "memory"}
    moves = [
        f"the {names[kind]} ceiling {'rose' if drift > 0 else 'fell'} by {abs(drift):.0%}"
        for kind, drift in (result.ceiling_drift or {}).items()
        if abs(drift) > MOST_DRIFT
    ]
    if not moves:
        return None
    return (
        f"During the run {listing(moves)}, so shares of the ceilings are that uncertain. "
        "Close other programs, or time again when the machine is idle."
    )


def _noise(result: Result) -> str | None:
    samples = result.samples_ms
    if len(samples) < LEAST_SAMPLES or (variation := spread(samples) or 0) <= NOISY:
        return None
    return (
        f"The samples are noisy: iterations vary by {variation:.0%}, so the total is known to "
        f"±{mean_uncertainty(samples):.0%}. Close other programs, or raise -iterations."
    )


def _above_ceiling(result: Result) -> str | None:
    if not result.ceilings:
        return None
    ceiling = result.ceilings.gemm_flops_per_s
    rates = {
        layer.name: rate
        for layer in result.layers
        for timing in layer.timings
        if timing.mean_ms
        and (rate := 1e3 * (timing.executed_flops or 0) / timing.mean_ms) > CEILING_SLACK * ceiling
    }
    if not rates:
        return None
    return (
        f"{listing(list(rates))} executed up to {number_text(max(rates.values()) / 1e9)} GFLOP/s, "
        f"above the measured ceiling of {number_text(ceiling / 1e9)}. One of the two measurements "
        "is wrong: run `layertime check`, then time again on an idle machine."
    )


def _launch_bound(result: Result) -> str | None:
    if result.settings.launch == GRAPH:
        return None
    timings = [timing for layer in result.layers for timing in layer.timings]
    queuing = sum(timing.launch_ms or 0 for timing in timings)
    working, whole = sum(timing.mean_ms for timing in timings), result.mean_ms
    if queuing < working / LAUNCH_BOUND or whole < LAUNCH_BOUND * working:
        return None
    return (
        f"This net is launch-bound: the card works for {number_text(working)} ms of an iteration's "
        f"{number_text(whole)} ms, because Python needs {number_text(queuing)} ms to queue the "
        "kernels. A CPU may be faster at this size. Raise -batch to fill the card."
    )


def about_busy_threads(sampler: Sampler) -> list[str]:
    if not sampler.left_threads_busy:
        return []
    return [
        "A library's threads stayed busy after an iteration, and layertime cannot put them to "
        "sleep. They may have slowed this run's built-in kernels. -threads 1 rules that out."
    ]
