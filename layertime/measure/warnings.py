"""What a user should act on is a warning, with a number and a remedy. Any other remark is a note.

None is sought while timing. Ordinary noise and drift get neither: a result's figures show them.
"""

from __future__ import annotations

from collections.abc import Sequence

from layertime.binding.bound import BoundNet
from layertime.measure.loop import MOST_AUTO_ITERATIONS, is_certain
from layertime.measure.schedule import TARGET_UNCERTAINTY, Iteration
from layertime.options.records import GRAPH
from layertime.results.result import SETTLED, Result
from layertime.results.statistics import LEAST_SAMPLES, mean_uncertainty, spread
from layertime.support.units import listing, number_text, plural

NOISY = 0.1  # as the iterations' spread, and as the uncertainty of their mean
MOST_LATE = 0.1  # of the iterations
ALWAYS_LATE = {"Filter", "DetectionOutput"}  # the host must see their values
CEILING_SLACK = 1.25  # the ceiling is a measurement too
LAUNCH_BOUND = 1.25
BUSY_THREADS = (
    "A library's threads stayed busy after an iteration, and layertime cannot put them to "
    "sleep. They may have slowed this run's built-in kernels. -threads 1 rules that out."
)


def about_refusals(net: BoundNet) -> list[str]:
    """Notes on where an engine that was asked for did not run. None takes every layer."""
    refused: dict[tuple[str, str, str], list[str]] = {}
    for kernel in net.kernels:
        for engine, reason in kernel.refusals.items():
            refused.setdefault((engine, kernel.engine, reason), []).append(kernel.step.name)
    return [
        f"{engine} refused {listing(names)} ({reason}), so {substitute} ran instead."
        for (engine, substitute, reason), names in refused.items()
    ]


def about_faults(net: BoundNet) -> list[str]:
    """Where a library could not do its best."""
    found = []
    for engine in dict.fromkeys(kernel.engine for kernel in net.kernels if kernel.faults):
        kernels = [kernel for kernel in net.kernels if kernel.faults and kernel.engine == engine]
        faults = list(dict.fromkeys(fault for kernel in kernels for fault in kernel.faults))
        found.append(
            f"For {listing([kernel.step.name for kernel in kernels])}, {engine} could not try "
            f"{listing(faults)}, so it may be slower than it should be. Update the driver and "
            "the library."
        )
    return found


def remark_on_samples(result: Result, iterations: Sequence[Iteration]) -> None:
    result.warnings += about_noise(result) + about_launches(result)
    if not (late := sum(any(each.host_fell_behind for each in both) for both in iterations)):
        return
    fact = (
        f"In {late} of {len(iterations)} iterations the card may have waited for the host, "
        "so some layer times include launch time."
    )
    if causes := sorted(ALWAYS_LATE.intersection(layer.type for layer in result.layers)):
        result.notes.append(f"{fact} That is always so with {listing(causes)}.")
    elif late > MOST_LATE * len(iterations):
        result.warnings.append(f"{fact} Raise -warmup, or close other programs.")
    else:
        result.notes.append(fact)


def about_noise(result: Result) -> list[str]:
    """A tiny net's iterations always vary. That matters only if it leaves the answer in doubt."""
    samples = result.samples_ms
    if len(samples) < LEAST_SAMPLES or result.settings.stopped_by == SETTLED:
        return []
    variation, uncertainty = spread(samples) or 0, mean_uncertainty(samples)
    if min(variation, uncertainty) <= NOISY:
        return []
    more = "-time-limit" if result.settings.stopped_by else "-iterations"
    return [
        f"The samples are noisy: iterations vary by {variation:.0%}, so the total is known only to "
        f"±{uncertainty:.0%}. Close other programs, or raise {more}."
    ]


def about_ceilings(result: Result) -> list[str]:
    if not result.ceilings:
        return []
    ceiling = result.ceilings.gemm_flops_per_s
    rates = {
        layer.name: rate
        for layer in result.layers
        for timing in layer.timings
        if timing.mean_ms
        and (rate := 1e3 * (timing.executed_flops or 0) / timing.mean_ms) > CEILING_SLACK * ceiling
    }
    if not rates:
        return []
    return [
        f"{listing(list(rates))} executed up to {number_text(max(rates.values()) / 1e9)} GFLOP/s, "
        f"above the measured ceiling of {number_text(ceiling / 1e9)}. One of the two measurements "
        "is wrong: run `layertime check`, then time again on an idle machine."
    ]


def about_launches(result: Result) -> list[str]:
    if result.settings.launch == GRAPH:
        return []
    timings = [timing for layer in result.layers for timing in layer.timings]
    queuing = sum(timing.launch_ms or 0 for timing in timings)
    working, whole = sum(timing.mean_ms for timing in timings), result.mean_ms
    if queuing < working / LAUNCH_BOUND or whole < LAUNCH_BOUND * working:
        return []
    return [
        f"This net is launch-bound: the card works for {number_text(working)} ms of an iteration's "
        f"{number_text(whole)} ms, because Python needs {number_text(queuing)} ms to queue the "
        "kernels. A CPU may be faster at this size. Raise -batch to fill the card."
    ]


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
