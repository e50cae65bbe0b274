"""Reasons to distrust a result, each with a number and a remedy. None is sought while timing."""

from __future__ import annotations

from collections.abc import Sequence

from layertime.backends.kernel import AnyKernel
from layertime.binding.bound import BoundNet
from layertime.measure.loop import MOST_AUTO_ITERATIONS, is_certain
from layertime.measure.schedule import TARGET_UNCERTAINTY, Iteration
from layertime.options.records import GRAPH
from layertime.results.result import Result
from layertime.results.statistics import LEAST_SAMPLES, mean_uncertainty, spread
from layertime.support.units import listing, number_text, plural

NOISY = 0.1
MOST_DRIFT = 0.15
CEILING_SLACK = 1.25  # the ceiling is a measurement too
LAUNCH_BOUND = 1.25
BUSY_THREADS = (
    "A library's threads stayed busy after an iteration, and layertime cannot put them to "
    "sleep. They may have slowed this run's built-in kernels. -threads 1 rules that out."
)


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


def about_uncertainty(iterations: Sequence[Iteration]) -> list[str]:
    """For a run that was to go on until its total was known."""
    if is_certain(iterations):
        return []
    is_capped = len(iterations) >= MOST_AUTO_ITERATIONS
    remedy = "give -iterations a larger number" if is_capped else "raise -time-limit"
    return [
        f"Stopped after {plural(len(iterations), 'iteration')}, before the total was known to "
        f"{TARGET_UNCERTAINTY:.0%}. For more, {remedy}."
    ]
