"""A run from end to end: bind, verify, loop, and make the result."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

from layertime.backends.device import Readings
from layertime.binding.bound import BoundNet
from layertime.binding.calibration import QuantizedNet
from layertime.errors import Interrupted, partial_as
from layertime.graph.plan import Plan
from layertime.layers.base import Array
from layertime.measure import warnings
from layertime.measure.ceilings import between_ceilings
from layertime.measure.loop import take_samples, warm_up
from layertime.measure.runtime_sampler import RuntimeSampler, runtime_sampler
from layertime.measure.sampler import Sampler, capture_graphs
from layertime.measure.schedule import Iteration, Schedule
from layertime.measure.setup import set_up
from layertime.options.engines import OURS
from layertime.options.records import DeviceOptions
from layertime.results.result import OUT_OF_TIME, SETTLED, Energy, Result
from layertime.support.progress import Progress, silent
from layertime.support.units import plural
from layertime.verify.net import Findings, verify_net

AnySampler = Sampler | RuntimeSampler


def time_plan(
    plan: Plan, options: DeviceOptions, schedule: Schedule, progress: Progress = silent
) -> Result:
    """The whole of `layertime time`."""
    options.check_can_compute(plan.options)

    def run() -> list[Result]:
        if options.runtime != OURS:
            with runtime_sampler(plan, options, progress) as sampler:
                return time_in_turn([sampler], schedule, progress)
        net = set_up(plan, options, progress)
        findings = verify_net(net, progress=progress)
        return time_in_turn([Sampler(net, findings)], schedule, progress)

    return _only(options, run)


def time_bound(
    net: BoundNet, findings: Findings, schedule: Schedule, progress: Progress = silent
) -> Result:
    """Time a net that is already set up and verified, and that stays."""
    if isinstance(net, QuantizedNet):
        net.get_ready()

    def run() -> list[Result]:
        return time_in_turn([Sampler(net, findings)], schedule, progress)

    return _only(net.device.options, run, borrowed=list(net.arrays.values()))


def _only(
    options: DeviceOptions, run: Callable[[], list[Result]], borrowed: Sequence[Array] = ()
) -> Result:
    with partial_as(lambda results: results[0]):
        return between_ceilings([options], run, borrowed)[0]


def time_in_turn(
    samplers: Sequence[AnySampler],
    schedule: Schedule,
    progress: Progress = silent,
    earlier: Sequence[list[Iteration]] = (),
    why_eager: str = "",
) -> list[Result]:
    """Interleave the nets, one iteration each. Samples are appended to `earlier`, if given."""
    ours = [each for each in samplers if isinstance(each, Sampler)]
    for each in ours:
        each.races_a_runtime = len(ours) < len(samplers)
    capture_graphs(ours, why_eager)
    flaws = _warm_up(samplers, schedule.warmup, progress)
    taken = list(earlier) or [[] for _ in samplers]
    energies: dict[AnySampler, Readings] = {}

    def look_and_meter() -> None:
        for sampler in samplers:
            if sampler not in flaws:
                flaws[sampler] = sampler.look()
            energies[sampler] = sampler.meter()

    with contextlib.ExitStack() as stack:
        seen = [stack.enter_context(sampler.device.watching()) for sampler in samplers]
        interrupted = _is_interrupted(lambda: take_samples(samplers, taken, schedule, progress))
    if not all(taken):
        raise KeyboardInterrupt
    interrupted = interrupted or _is_interrupted(look_and_meter)
    results = []
    for sampler, iterations, readings in zip(samplers, taken, seen, strict=True):
        energy = energies.get(sampler, Readings())
        readings.energy = energy.energy
        readings.warnings = flaws.get(sampler, []) + readings.warnings + energy.warnings
        results.append(result := _result(sampler, iterations, schedule, readings))
        if interrupted:
            result.warnings.append(f"Interrupted after {plural(len(iterations), 'iteration')}.")
        elif schedule.iterations == "auto":
            result.notes += warnings.about_uncertainty(iterations)
        elif len(iterations) < (schedule.planned or 0):
            result.settings.iterations_planned = schedule.planned
            result.settings.stopped_by = SETTLED if schedule.is_settled(taken) else OUT_OF_TIME
        warnings.remark_on_samples(result, iterations)
    if interrupted:
        raise Interrupted(results)
    return results


def _is_interrupted(work: Callable[[], None]) -> bool:
    try:
        work()
    except KeyboardInterrupt:
        return True
    return False


def _warm_up(
    samplers: Sequence[AnySampler], rounds: int, progress: Progress
) -> dict[AnySampler, list[str]]:
    """The iteration that looks at each net's values serves as the first. Gives its warnings."""
    flaws = {}
    if rounds:
        progress("warming up", 0, rounds)
        for sampler in samplers:
            flaws[sampler] = sampler.look()
            sampler.settle()
        timers_need_a_turn = any(sampler.device.profiling_disturbs for sampler in samplers)
        warm_up(samplers, rounds if timers_need_a_turn else rounds - 1, progress)
    return flaws


def _result(
    sampler: AnySampler, iterations: list[Iteration], schedule: Schedule, readings: Readings
) -> Result:
    result = sampler.result(iterations)
    result.label = schedule.label
    result.settings.warmup, result.settings.epoch_size = schedule.warmup, schedule.epoch_size
    if readings.energy:
        result.energy = Energy(**readings.energy).at_batch(result.net.batch)
    result.processes[0].foreign_load = readings.foreign_load
    result.warnings += readings.warnings
    return result
