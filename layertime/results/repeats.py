"""Joins the results of several processes that ran one command."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from statistics import fmean

from layertime.results.result import Ceilings, Energy, LayerResult, Result, Timing, Totals


def joined(runs: Sequence[Result]) -> Result:
    first = runs[0]
    if len(runs) == 1:
        return first
    ceilings = [sample for run in runs for sample in run.ceiling_samples]
    wrong = {each.layer: each for run in runs for each in run.wrong_layers}
    settings = next((run for run in runs if run.settings.stopped_by), first).settings
    return replace(
        first,
        settings=replace(settings, iterations=sum(run.settings.iterations for run in runs)),
        ceilings=Ceilings.best_of(ceilings),
        ceiling_samples=ceilings,
        layers=[_layer(each) for each in zip(*(run.layers for run in runs), strict=True)],
        totals=Totals(
            forward_samples_ms=[ms for run in runs for ms in run.totals.forward_samples_ms],
            backward_samples_ms=[ms for run in runs for ms in run.totals.backward_samples_ms],
        ),
        processes=[process for run in runs for process in run.processes],
        wrong_layers=list(wrong.values()),
        dropped_engines=sorted({engine for run in runs for engine in run.dropped_engines}),
        energy=_energy([run.energy for run in runs if run.energy]),
        warnings=_remarks([run.warnings for run in runs]),
        notes=_remarks([run.notes for run in runs]),
    )


def _layer(layers: Sequence[LayerResult]) -> LayerResult:
    backwards = [layer.backward for layer in layers if layer.backward]
    layer = replace(
        layers[0],
        forward=_timing([layer.forward for layer in layers]),
        backward=_timing(backwards) if backwards else None,
    )
    if len(engines := Counter(each.engine for each in layers)) > 1:  # `auto` chose anew each time
        chosen = ", ".join(f"{engine} in {count}" for engine, count in engines.most_common())
        layer.engine, layer.details = "mixed", {"processes": chosen}
        for timing in layer.timings:
            timing.executed_flops, timing.stage_work = None, {}
    return layer


def _timing(timings: Sequence[Timing]) -> Timing:
    stages: dict[str, list[float]] = {name: [] for t in timings for name in t.stage_samples_ms}
    for timing in timings:
        for name, samples in stages.items():
            samples += timing.stage_samples_ms.get(name, [0.0] * len(timing.samples_ms))
    launches = [timing.launch_ms for timing in timings if timing.launch_ms is not None]
    return replace(
        timings[0],
        samples_ms=[ms for timing in timings for ms in timing.samples_ms],
        stage_samples_ms=stages,
        launch_ms=fmean(launches) if launches else None,
    )


def _energy(readings: Sequence[Energy]) -> Energy | None:
    if not readings:
        return None
    known = [name for name, value in asdict(readings[0]).items() if value is not None]
    means = {name: fmean(getattr(each, name) for each in readings) for name in known}
    return replace(readings[0], **means | {"seconds": sum(each.seconds for each in readings)})


def _remarks(by_process: Sequence[Sequence[str]]) -> list[str]:
    """Those that differ only in their figures are said once."""
    alike: dict[str, dict[int, str]] = {}
    everywhere = set(by_process[0]).intersection(*by_process)
    for number, remarks in enumerate(by_process, 1):
        for remark in remarks:
            kind = remark if remark in everywhere else re.sub(r"(?<!\w)[\d.]+", "", remark)
            alike.setdefault(kind, {})[number] = remark
    found = []
    for remarks_of_kind in alike.values():
        number, remark = next(iter(remarks_of_kind.items()))
        others = f" (and {len(remarks_of_kind) - 1} more)" if len(remarks_of_kind) > 1 else ""
        found.append(remark if remark in everywhere else f"In process {number}{others}: {remark}")
    return found
