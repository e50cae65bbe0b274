"""What `sweep` says."""

from __future__ import annotations

from layertime.reports.document import (
    ABSENT,
    Document,
    Table,
    Text,
    Tile,
    giga_rate_text,
    ms_text,
    rate_text,
    share_text,
)
from layertime.reports.pages.header import fused_layers, partial_mark, remarks_of_runs, shared_facts
from layertime.reports.pages.shortfalls import early_stop, stand_ins
from layertime.reports.pages.timing import STAGE_NAMES, speed_tile, stages_in
from layertime.reports.pages.verdicts import no_verdict_lines, run_mark, wrong_mark
from layertime.results.result import LayerResult
from layertime.results.statistics import spread
from layertime.results.sweep import Sweep
from layertime.support.units import bytes_text, listing


def sweep_document(sweep: Sweep) -> Document:
    rows, problems = [], []
    for point in sweep.points:
        start = [f"{point.value:.10g}", point.label]
        if point.run is None:
            rows.append([*start, *[ABSENT] * 4, "does not fit in memory"])
            problems.append(f"{sweep.over} {point.value:.10g}, {point.label}: {point.problem}")
            continue
        run = sweep.runs[point.run]
        start[1] += run_mark(sweep.why_no_verdict(run))
        rows.append(
            [
                *start,
                rate_text(run.images_per_s),
                rate_text(run.forward_images_per_s),
                ms_text(run.mean_ms),
                share_text(spread(run.samples_ms)),
                bytes_text(run.net.memory_bytes) if run.net.memory_bytes else ABSENT,
            ]
        )
    time = "latency ms" if sweep.is_forward_only else "iteration ms"
    headers = [sweep.over, "run", "images/s", "forward images/s", time, "spread", "memory"]
    mark = "".join({partial_mark(run) for run in sweep.runs})
    drop_order = ("spread", "memory", "forward images/s", time if sweep.has_rates else "images/s")
    blocks: list[Table | Text] = [Table("", headers, rows, (1,), drop_order=drop_order)]
    blocks += _stage_table(sweep)
    if problems:
        blocks.append(Text(problems))
    blocks += early_stop(sweep.runs)
    labels = sweep.run_labels()
    lines = no_verdict_lines(labels, sweep)
    blocks.append(Text([*lines, sweep.crossover() + mark], headline=True))
    remarks = remarks_of_runs(labels, sweep.runs, [])
    facts = shared_facts([point.label for point, _ in sweep.measured()], sweep.runs)
    facts += _engine_facts(sweep)
    fusion = ", fused," if sweep.runs and all(map(fused_layers, sweep.runs)) else ""
    return Document(f"{sweep.net}{mark}{fusion} over {sweep.over}", facts, blocks, remarks)


def _engine_facts(sweep: Sweep) -> list[tuple[str, str]]:
    """A rival's points are named only where they differ."""
    values: dict[tuple[str, str], list[str]] = {}
    for point, run in sweep.measured():
        text = stand_ins(run, sweep.why_no_verdict(run))
        values.setdefault((point.label, text), []).append(f"{point.value:.10g}")
    labels, facts = [label for label, _ in values], []
    for (label, text), own in values.items():
        place = f" at {sweep.over} {listing(own)}" * (labels.count(label) > 1)
        facts += [("ran", f"{label}{place}: {text}")] * bool(text)
    return facts


def sweep_tiles(sweep: Sweep) -> list[Tile]:
    if not sweep.contenders():
        return []
    point, run = sweep.best()
    return [speed_tile(f"{point.label}, {sweep.over} {point.value:.10g}", run)]


def lone_convolutions(sweep: Sweep) -> list[LayerResult]:
    """Each run's convolution, if that is all that the net has."""
    layers = [[layer for layer in run.layers if layer.engine != "none"] for run in sweep.runs]
    is_lone = all([layer.type for layer in each] == ["Convolution"] for each in layers)
    return [each[0] for each in layers] if is_lone else []


def _stage_table(sweep: Sweep) -> list[Table]:
    layers = lone_convolutions(sweep)
    if not (stages := stages_in(layers)):
        return []
    rows = []
    for (point, run), layer in zip(sweep.measured(), layers, strict=True):
        means = [timing.stages_ms for timing in layer.timings]
        times = [sum(each.get(stage, 0) for each in means) or None for stage in stages]
        rate = giga_rate_text(layer.flops, layer.mean_ms)
        name = layer.engine if point.label == layer.engine else f"{point.label}: {layer.engine}"
        rows.append([f"{point.value:.10g}", name + wrong_mark(run), *map(ms_text, times), rate])
    headers = [sweep.over, "engine", *(STAGE_NAMES.get(s, s) for s in stages), "GFLOP/s"]
    passes = "forward and backward" if layers[0].backward else "forward"
    drop_order = ("wait", "bias", "pad", "reorder", "GFLOP/s")
    return [Table(f"Stages in ms, {passes}", headers, rows, (1,), drop_order=drop_order)]
