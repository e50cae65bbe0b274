"""Results as CSV: one rectangle of unrounded numbers, for spreadsheets and data frames."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from layertime.options.engines import INT8
from layertime.reports.document import output_text, printable
from layertime.reports.pages.comparison_tables import pair_traits
from layertime.reports.view import View, planned_layers, summed
from layertime.results.comparison import Comparison
from layertime.results.explanation import Inspection
from layertime.results.grid import AXES, Grid, rates_of
from layertime.results.matching import batch_ratio
from layertime.results.result import Result
from layertime.results.sweep import Sweep
from layertime.results.verdicts import why_no_verdict

Row = Mapping[str, Any]


def render(rows: Sequence[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, _columns(rows)))
    writer.writerows(map(_cell, row.values()) for row in rectangle(rows))
    return text.getvalue()


def rectangle(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """Every row with every column, and a shape as text."""
    columns = _columns(rows)
    return [{column: _flat(row.get(column)) for column in columns} for row in rows]


def _columns(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


def _flat(value: Any) -> Any:
    return output_text(value).replace("×", "x") if isinstance(value, list) else value


def _cell(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    # A spreadsheet would run a name that starts like a formula; an apostrophe keeps it text.
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def inspection_rows(net: Inspection) -> Iterator[Row]:
    for layer in planned_layers(net.layers, View(depth=net.depth, whole_names=True)):
        row = asdict(layer)
        del row["members"], row["shared_parameters"]  # its name lists the former
        yield row | {"fuse": True} if net.fuse else row


def layer_rows(runs: Sequence[Result]) -> Iterator[Row]:
    any_is_wrong = any(run.wrong_layers for run in runs)
    return (row for run in runs for row in _layer_rows(run, any_is_wrong))


def _layer_rows(result: Result, any_is_wrong: bool) -> Iterator[Row]:
    wrong = {(each.layer, each.engine) for each in result.wrong_layers}
    for shown in View(depth=result.depth, whole_names=True).layer_rows(result.layers):
        layer = summed(shown)
        row: dict[str, Any] = {"layer": layer.name, "type": layer.type, "engine": layer.engine}
        # So that the modules' add up, a shared parameter counts for the first.
        own = sum(x.parameters - x.shared_parameters for x in shown.items)
        row |= {"shape": layer.shape, "parameters": own if result.depth else layer.parameters}
        stages: dict[str, float] = {}
        for direction, timing in (("forward", layer.forward), ("backward", layer.backward)):
            row |= {
                f"{direction}_ms": timing and timing.mean_ms,
                f"{direction}_median_ms": timing and timing.median_ms,
                f"{direction}_spread": timing and timing.spread,
                f"{direction}_flops": timing and timing.flops,
                f"{direction}_executed_flops": timing and timing.executed_flops,
                f"{direction}_bytes": timing and timing.bytes,
            }
            means = timing.stages_ms if timing else {}
            stages |= {f"{direction}_{stage}_ms": ms for stage, ms in sorted(means.items())}
        row |= {"batch": result.net.batch, "partial_net": bool(result.net.skipped)}
        row["module"] = layer.module
        if result.settings.precision == INT8:
            row |= {"precision": layer.precision, "error_against_fp32": layer.error_against_fp32}
        if result.settings.fuse:
            row["fuse"] = True
        if any_is_wrong:
            row["wrong_results"] = any((x.name, x.engine) in wrong for x in shown.items)
        yield row | rates_of(result) | stages


def comparison_rows(comparison: Comparison) -> Iterator[Row]:
    """After each rival's layers comes its total, whose `layer` is empty."""
    first = comparison.runs[0]
    for pair, run in zip(comparison.comparisons, comparison.runs[1:], strict=True):
        names = {"baseline": pair.baseline, "rival": pair.rival}
        partial = {"partial_net": bool(first.net.skipped or run.net.skipped)}
        if any(each.settings.fuse for each in comparison.runs):
            fusion = {"baseline_fuse": first.settings.fuse, "fuse": run.settings.fuse}
        else:
            fusion = {}
        for shown in View(depth=comparison.depth, whole_names=True).rows(pair.layers, pair_traits):
            layer = pair.summed(shown.items, shown.name) if comparison.depth else shown.items[0]
            row = {"layer": layer.name, "type": shown.type_or(layer.type), "scope": layer.scope}
            times = {"baseline_ms": layer.baseline_ms, "ms": layer.ms}
            yield {
                **names,
                **row,
                **times,
                **asdict(layer.speedup),
                "difference": layer.difference,
                **partial,
                "change": layer.change,
                **fusion,
            }
        times = {"baseline_ms": first.mean_ms, "ms": batch_ratio(first, run) * run.mean_ms}
        largest = pair.largest_difference
        yield {
            **names,
            "type": "total",
            **times,
            **asdict(pair.total),
            "difference": largest,
            **partial,
            "agrees": pair.agrees,
            **fusion,
            **{f"baseline_{name}": rate for name, rate in rates_of(first).items()},
            **rates_of(run),
        }


def sweep_rows(sweep: Sweep) -> Iterator[Row]:
    any_is_fused = any(run.settings.fuse for run in sweep.runs)
    any_is_wrong = any(run.wrong_layers for run in sweep.runs)
    has_latencies = sweep.is_forward_only
    for point in sweep.points:
        run = None if point.run is None else sweep.runs[point.run]
        fusion = {"fuse": run and run.settings.fuse} if any_is_fused else {}
        wrong = {"wrong_results": run and bool(run.wrong_layers)} if any_is_wrong else {}
        latency = {"latency_ms": run and run.mean_ms} if has_latencies else {}
        yield {
            sweep.over: point.value,
            "run": point.label,
            "images_per_s": run and run.images_per_s,
            "forward_images_per_s": run and run.forward_images_per_s,
            "iteration_ms": run and run.mean_ms,
            **latency,
            "memory_bytes": run and run.net.memory_bytes,
            "partial_net": run and bool(run.net.skipped),
            "problem": point.problem,
            **fusion,
            **wrong,
            "watts": run and run.energy and run.energy.watts,
            "images_per_s_per_watt": run and run.energy and run.energy.images_per_s_per_watt,
        }


def grid_rows(grid: Grid) -> Iterator[Row]:
    """One for each run, from which a spreadsheet can make any grid."""
    for entry in grid.entries:
        run = entry.run
        yield {
            "run": entry.name,
            **{name: entry.facts[name] for name in (*AXES, "phase", "gradients")},
            "batch": run.net.batch,
            **rates_of(run),
            "threads": run.machine.get("threads"),
            **{name: getattr(run.settings, name) for name in ("layout", "launch", "fuse")},
            "partial_net": bool(run.net.skipped),
            "problem": why_no_verdict(run, grid.runs),
        }
