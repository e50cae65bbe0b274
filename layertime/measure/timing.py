"""Warms up, then times one net, or several in turn."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

from layertime.binding.bound import BoundNet
from layertime.binding.calibration import QuantizedNet
from layertime.errors import Interrupted, partial_as
from layertime.graph.plan import Plan
from layertime.layers.base import Array
from layertime.measure import warnings
from layertime.measure.ceilings import between_ceilings
from layertime.measure.recording import to_result
from layertime.measure.sampler import Iteration, Sampler, capture_graphs
from layertime.measure.schedule import (
    MOST_AUTO_ITERATIONS,
    TARGET_UNCERTAINTY,
    Schedule,
    is_certain,
)
from layertime.measure.setup import set_up
from layertime.options.records import EAGER, DeviceOptions
from layertime.results.result import Energy, Result
from layertime.support.progress import Progress, silent
from layertime.support.units import plural
from layertime.verify.net import verify_fused


def time_plan(
    plan: Plan, options: DeviceOptions, schedule: Schedule, progress: Progress = silent
) -> Result:
    """The whole of `layertime time`."""
    options.check_can_compute(plan.options)
    return _only(
        options, lambda: time_in_turn([set_up(plan, options, progress)], schedule, progress)
    )


def time_bound(net: BoundNet, schedule: Schedule, progress: Progress = silent) -> Result:
    """Time a net that is already set up, and that stays."""
    if isinstance(net, QuantizedNet):
        net.get_ready()
    arrays = list(net.arrays.values())
    return _only(net.device.options, lambda: time_in_turn([net], schedule, progress), arrays)


def _only(
    options: DeviceOptions, run: Callable[[], list[Result]], borrowed: Sequence[Array] = ()
) -> Result:
    with partial_as(lambda results: results[0]):
        return between_ceilings([options], run, borrowed)[0]


def time_in_turn(
    nets: Sequence[BoundNet],
    schedule: Schedule,
    progress: Progress = silent,
    earlier: Sequence[list[Iteration]] = (),
    why_eager: str = "",
) -> list[Result]:
    """Interleave the nets, one iteration each. Samples are appended to `earlier`, if given."""
    faults = [verify_fused(net) for net in nets]
    samplers = [Sampler(net) for net in nets]
    capture_graphs(samplers, why_eager)
    taken = list(earlier) or [[] for _ in nets]
    flaws = _warm_up(samplers, schedule.warmup, progress)
    interrupted = False
    with contextlib.ExitStack() as stack:
        readings = [stack.enter_context(net.device.watching()) for net in nets]
        try:
            _take_samples(samplers, taken, schedule, progress)
        except KeyboardInterrupt:
            interrupted = True
    if not all(taken):
        raise KeyboardInterrupt
    results = [to_result(net, iterations) for net, iterations in zip(nets, taken, strict=True)]
    for result, found in zip(results, faults, strict=True):
        result.warnings += found
    try:
        for sampler, result in zip(samplers, results, strict=True):
            if not interrupted and sampler not in flaws:
                flaws[sampler] = sampler.check_values(warnings.about_values)
            result.warnings += flaws.get(sampler, [])
            if not interrupted:
                _measure_energy(sampler, result)
    except KeyboardInterrupt:
        interrupted = True
    for sampler, result, iterations, seen in zip(samplers, results, taken, readings, strict=True):
        sampler.clear_given_diffs()
        result.settings.warmup, result.settings.epoch_size = schedule.warmup, schedule.epoch_size
        result.label = schedule.label
        if sampler.why_eager:
            result.settings.launch, result.settings.why_eager = EAGER, sampler.why_eager
        result.processes[0].foreign_load = seen.foreign_load
        result.warnings += warnings.about_kernels(sampler.net)
        result.warnings += seen.warnings + warnings.about_samples(result, iterations)
        result.notes += warnings.about_busy_threads(sampler)
        count = plural(len(iterations), "iteration")
        if interrupted:
            result.warnings.append(f"Interrupted after {count}.")
        elif schedule.iterations == "auto" and not is_certain(iterations):
            is_capped = len(iterations) >= MOST_AUTO_ITERATIONS
            remedy = "give -iterations a larger number" if is_capped else "raise -time-limit"
            result.notes.append(
                f"Stopped after {count}, before the total was known to {TARGET_UNCERTAINTY:.0%}. "
                f"For more, {remedy}."
            )
    if interrupted:
        raise Interrupted(results)
    return results


def _warm_up(samplers: list[Sampler], count: int, progress: Progress) -> dict[Sampler, list[str]]:
    """The first iteration also looks for bad values. Gives the warnings, if it has run."""
    flaws = {}
    for done in range(count):
        progress("warming up", done, count)
        for sampler in samplers:
            if done == 0:
                flaws[sampler] = sampler.check_values(warnings.about_values)
            if done > 0 or sampler.net.device.profiling_disturbs:  # its timers need a turn too
                sampler.sample()
            sampler.settle()
    return flaws


def _take_samples(
    samplers: list[Sampler], taken: list[list[Iteration]], schedule: Schedule, progress: Progress
) -> None:
    start = schedule.clock()
    while not schedule.is_done(taken, elapsed := schedule.clock() - start):
        count = len(taken[0])
        if isinstance(schedule.iterations, int):
            progress("timing", count, schedule.iterations)
        else:
            progress("timing", int(100 * elapsed / schedule.time_limit), 100)
        # The order rotates, so that no net always follows the same other.
        order = [(count + offset) % len(samplers) for offset in range(len(samplers))]
        latest = {}
        for index in order:
            latest[index] = samplers[index].sample()
            if len(samplers) > 1 or count == 0:  # a lone net only has to find out
                samplers[index].settle()
        for index, iteration in latest.items():
            taken[index].append(iteration)


def _measure_energy(sampler: Sampler, result: Result) -> None:
    net = sampler.net
    readings = net.device.measure_energy(sampler.calls(), net.plan.batch or 1)
    result.energy = Energy(**readings.energy).at_batch(net.plan.batch) if readings.energy else None
    result.warnings += readings.warnings
