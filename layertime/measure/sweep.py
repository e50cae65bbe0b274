"""Times rivals at each of several values of one setting."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

from layertime.binding.memory import least_bytes, open_device, refusal
from layertime.errors import InputError, Interrupted, Kind, OutOfMemoryError, Problem
from layertime.graph.plan import Plan
from layertime.graph.planner import with_fusion
from layertime.graph.refusals import with_advice
from layertime.layers.base import Shape
from layertime.measure.rivals import Rival, time_rivals
from layertime.measure.schedule import Schedule
from layertime.options.records import NetOptions
from layertime.results.comparison import Comparison
from layertime.results.sweep import Point, Sweep
from layertime.spec.batching import MOST_COLOURS
from layertime.support.progress import Progress, silent
from layertime.support.units import listing

AXES = {"batch": int, "width": float, "size": int, "threads": int, "kernel": int, "filters": int}


def parse_axis(written: str) -> tuple[str, list[float]]:
    """`batch=1,8,32` as a name and its values, in rising order."""
    name, _, values = written.partition("=")
    try:
        return name, sorted({AXES[name](value) for value in values.split(",")})
    except (KeyError, ValueError):
        raise InputError(
            f"-over {written} is not a sweep.",
            remedy="Write batch=1,8,32 or width=0.5,1,4 or size=112,224 or threads=1,2; for a lone "
            "convolution also kernel=1,3,5 or filters=16,64.",
        ) from None


def varying(
    plan_for: Callable[[NetOptions], Plan], options: NetOptions, over: str
) -> Callable[[float], Plan]:
    """The plan at each value of one setting."""
    if over == "size":
        return partial(_at_size, plan_for, plan_for(options))

    def plan_at(value: float) -> Plan:
        change: dict[str, Any] = {over: value} if hasattr(options, over) else {}
        return plan_for(replace(options, **change))

    return plan_at


def _at_size(plan_for: Callable[[NetOptions], Plan], plan: Plan, size: float) -> Plan:
    """The first image gets this height and width, and so does every input of its size."""
    images = {edge.name: edge.shape for edge in plan.inputs if len(edge.shape) > 3}
    if not images:
        raise InputError(
            f"-over size needs an input with a height and a width; {plan.name} has none."
        )
    if size < 1:
        raise InputError(f"-over size has {size}.", remedy="Sizes start at 1.")

    def height_axis(shape: Shape) -> int:
        is_channels_last = shape[-1] <= MOST_COLOURS < shape[1]
        return len(shape) - (3 if is_channels_last else 2)

    shapes, first = dict(plan.options.shape), None
    for name, shape in images.items():
        axis = height_axis(shape)
        first = first or shape[axis : axis + 2]
        if shape[axis : axis + 2] == first:
            shapes[name] = (*shape[:axis], int(size), int(size), *shape[axis + 2 :])
    try:
        return plan_for(replace(plan.options, shape=shapes))
    except InputError as error:
        raise with_advice(error, [Problem(Kind.NOTE, f"This is at size {size}.")]) from None


def run_sweep(
    plan_at: Callable[[float], Plan],
    rivals: Sequence[Rival],
    over: str,
    values: Sequence[float],
    schedule: Schedule,
    progress: Progress = silent,
) -> Sweep:
    rounds = []
    for value in values:  # plan them all first, so that bad input shows before a long run
        change: dict[str, Any] = {over: value} if over == "threads" else {}
        changed = [replace(rival, options=replace(rival.options, **change)) for rival in rivals]
        rounds.append((value, changed, plan_at(value)))
    _, _, first = rounds[0]
    for rival in rivals:
        rival.options.check_can_compute(first.options)
    sweep = Sweep(net=first.name, over=over)
    _check_same_layers(over, {value: plan for value, _, plan in rounds})
    try:
        for value, changed, plan in rounds:
            gc.collect()

            def labelled(task: str, done: int, total: int, value: float = value) -> None:
                progress(f"{over} {value:.10g}: {task}", done, total)

            _run_point(sweep, value, plan, changed, schedule, labelled)
    except KeyboardInterrupt:
        raise (Interrupted(sweep) if sweep.points else KeyboardInterrupt) from None
    return sweep


def _check_same_layers(over: str, plans: dict[float, Plan]) -> None:
    """What can be kept after an unknown layer depends on shapes, and so on the value swept."""
    for (before, old), (after, new) in pairwise(plans.items()):
        if differing := sorted(set(old.skipped) ^ set(new.skipped)):
            raise InputError(
                f"{over} {before:.10g} and {over} {after:.10g} would time different layers: "
                f"only one leaves out {listing(differing, most=5)}.",
                remedy="Time each on its own, to see why.",
            )


def _run_point(
    sweep: Sweep,
    value: float,
    plan: Plan,
    rivals: list[Rival],
    schedule: Schedule,
    progress: Progress,
) -> None:
    problems = {}
    for rival in rivals:
        device, own = open_device(rival.options), with_fusion(plan, rival.fuse)
        needed, limit = least_bytes(own, device), device.memory_limit()
        if needed > limit:
            problems[rival.label] = f"does not fit in memory: {refusal(own, device, needed, limit)}"
    comparison = Comparison(labels=[], runs=[])
    if fitting := [rival for rival in rivals if rival.label not in problems]:
        try:
            comparison = time_rivals(plan, fitting, schedule, progress, seeks_leader=True)
        except OutOfMemoryError as error:
            problems |= {rival.label: f"does not fit in memory: {error}" for rival in fitting}
    runs = dict(zip(comparison.labels, comparison.runs, strict=True))
    for rival in rivals:
        point = Point(value=value, label=rival.label, problem=problems.get(rival.label))
        if rival.label in runs:
            point.run, point.interleaved = len(sweep.runs), comparison.interleaved
            point.looks = comparison.looks
            runs[rival.label].warnings += comparison.warnings
            sweep.runs.append(runs[rival.label])
        sweep.points.append(point)
