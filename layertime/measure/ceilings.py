"""Measures each device's ceilings before a run and after it, because they drift."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from time import perf_counter

from layertime.backends.device import Readings
from layertime.binding.memory import open_device
from layertime.errors import Interrupted
from layertime.layers.base import Array
from layertime.measure import warnings
from layertime.options.records import DeviceOptions
from layertime.results.result import Ceilings, Result

FRESH_S = 2.0  # in a sweep, the measurement after one point serves as that before the next

_Key = tuple[int | None, str, int | None]
_latest: dict[_Key, tuple[float, Ceilings]] = {}


def between_ceilings(
    devices: Sequence[DeviceOptions],
    run: Callable[[], list[Result]],
    borrowed: Sequence[Array] = (),
) -> list[Result]:
    """`run`'s results, one for each device, with their ceilings.

    Measuring takes memory. So `run` makes its nets and lets go of them, or the caller lends
    the arrays of a net that stays.
    """
    on_cpu = next((options for options in devices if options.gpu is None), None)
    with open_device(on_cpu).watching() if on_cpu else nullcontext(Readings()) as seen:
        results = _run_between(devices, run, borrowed)
    for result, options in zip(results, devices, strict=True):
        [process] = result.processes
        if process.foreign_load is None and options.gpu is None:  # timing alone was too brief
            process.foreign_load = seen.foreign_load
    return results


def _run_between(
    devices: Sequence[DeviceOptions], run: Callable[[], list[Result]], borrowed: Sequence[Array]
) -> list[Result]:
    before = _measure(devices, borrowed, since=perf_counter() - FRESH_S)
    try:
        results = run()
    except Interrupted as stop:
        raise Interrupted(_record(stop.partial, before)) from None
    try:
        gc.collect()
        after = _measure(devices, borrowed, since=perf_counter())
    except KeyboardInterrupt:
        raise Interrupted(_record(results, before)) from None
    return _record(results, before, after)


def _measure(
    devices: Sequence[DeviceOptions], borrowed: Sequence[Array], since: float
) -> list[Ceilings]:
    found = []
    for options in devices:
        key = (options.gpu, options.precision, options.threads)
        if key not in _latest or _latest[key][0] < since:
            ceilings = Ceilings(**open_device(options).ceilings(borrowed))
            _latest[key] = perf_counter(), ceilings
        found.append(_latest[key][1])
    return found


def _record(results: list[Result], *rounds: list[Ceilings]) -> list[Result]:
    for result, *samples in zip(results, *rounds, strict=True):
        result.ceiling_samples, result.ceilings = samples, Ceilings.best_of(samples)
        result.warnings += warnings.about_ceilings(result)
    return results
