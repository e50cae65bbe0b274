"""Sums a run's rows wherever another run has fused those layers, so that the two compare."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from layertime.layers.work import WHOLE
from layertime.results.result import LayerResult, Result, StageWork, Timing
from layertime.results.statistics import added_up

Differences = list[float | None]  # one for each row, or none at all


def regrouped(run: Result, differences: Differences, like: Result) -> tuple[Result, Differences]:
    """A sum stands where its first row stood, and has the output of its last."""
    groups = {group[0]: group for group in _groups(run.layers, like.layers)}
    if not groups:
        return run, differences
    absorbed = {index for group in groups.values() for index in group[1:]}
    rows = [groups.get(index, [index]) for index in range(len(run.layers)) if index not in absorbed]
    layers = [_as_one([run.layers[index] for index in row]) for row in rows]
    kept = [differences[row[-1]] for row in rows] if len(differences) == len(run.layers) else []
    return replace(run, layers=layers), kept


def _names(layer: LayerResult) -> list[str]:
    return layer.members or [layer.name]


def _groups(rows: Sequence[LayerResult], fused: Sequence[LayerResult]) -> list[list[int]]:
    """The rows that together have just the layers of one fused row."""
    waiting: dict[str, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        waiting[_names(row)[0]].append(index)
    groups = []
    for whole in fused:  # a row of one layer takes its partner too, since names may repeat
        group, missing = [], _names(whole)
        while missing:
            part = _next_part(rows, waiting[missing[0]], whole, missing)
            if part is None:
                break
            waiting[missing[0]].remove(part)
            group.append(part)
            missing = missing[len(_names(rows[part])) :]
        if len(group) > 1 and not missing:
            groups.append(group)
    return groups


def _next_part(
    rows: Sequence[LayerResult], namesakes: list[int], whole: LayerResult, missing: list[str]
) -> int | None:
    """The first of the right type and shape, or else of the right type. A log may state neither."""
    kind, fallback = whole.type.split("+")[-len(missing) :][0], None
    for index in namesakes:
        row = rows[index]
        is_same_kind = not (row.type and kind) or row.type.split("+")[0] == kind
        if is_same_kind and _names(row) == missing[: len(_names(row))]:
            if not (row.shape and whole.shape) or row.shape[1:] == whole.shape[1:]:
                return index
            fallback = index if fallback is None else fallback
    return fallback


def _as_one(layers: Sequence[LayerResult]) -> LayerResult:
    first = layers[0]
    if len(layers) == 1:
        return first
    backwards = [layer.backward for layer in layers if layer.backward]
    return LayerResult(
        name="+".join(layer.name for layer in layers),
        type="+".join(layer.type for layer in layers) if first.type else "",
        members=[name for layer in layers for name in _names(layer)],
        module=first.module,
        engine=first.engine,
        shape=layers[-1].shape,
        parameters=sum(layer.parameters for layer in layers),
        shared_parameters=sum(layer.shared_parameters for layer in layers),
        geometry=first.geometry,
        gradients=_gradients(layers),
        needs_backward=layers[-1].needs_backward,
        forward=summed_timing([layer.forward for layer in layers]),
        backward=summed_timing(backwards) if backwards else None,
    )


def _gradients(layers: Sequence[LayerResult]) -> list[str] | None:
    """Those that leave the whole: the first layer's of its data, and any of parameters."""
    if any(layer.gradients is None for layer in layers):
        return None
    sources = {"data": layers[:1], "parameters": layers}
    return [name for name in sources if any(name in (x.gradients or ()) for x in sources[name])]


def summed_timing(timings: Sequence[Timing]) -> Timing:
    def total(counts: Sequence[int | None]) -> int | None:
        return None if None in counts else sum(filter(None, counts))

    stages = dict.fromkeys(stage for timing in timings for stage in timing.stage_samples_ms)
    whole = Timing(
        samples_ms=added_up([timing.samples_ms for timing in timings]),
        flops=total([timing.flops for timing in timings]),
        executed_flops=total([timing.executed_flops for timing in timings]),
        bytes=total([timing.bytes for timing in timings]),
        stage_samples_ms={
            stage: added_up(
                [t.stage_samples_ms[stage] for t in timings if stage in t.stage_samples_ms]
            )
            for stage in stages
        },
    )
    if timings[0].stage_work:
        whole.stage_work[WHOLE] = StageWork(flops=whole.executed_flops or 0, bytes=whole.bytes or 0)
    return whole
