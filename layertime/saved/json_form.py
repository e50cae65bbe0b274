"""Results as JSON and back. `docs/result-format.md` is the reference."""

from __future__ import annotations

import dataclasses
import json
import types
import typing
from dataclasses import asdict
from functools import cache
from typing import Any

from layertime.results.comparison import Comparison, LayerComparison, RivalComparison
from layertime.results.explanation import Explanation, NetExplanation
from layertime.results.result import TOTAL_FIGURES, Ceilings, Result, Timing
from layertime.results.sweep import Sweep
from layertime.saved.migration import hide_folders, migrate_explanation, migrate_run

LARGEST = 1e30
SMALLEST = 1e-30
VERSION = 1
FORMATS: dict[type, str] = {
    Result: "layertime-result",
    Comparison: "layertime-comparison",
    Sweep: "layertime-sweep",
    Explanation: "layertime-explanation",
    NetExplanation: "layertime-net-explanation",
}
_NAMES = {str: "text", bool: "true or false", list: "a list", dict: "an object"}
Record = Result | Comparison | Sweep | Explanation | NetExplanation


class DamageError(Exception):
    """Says which value is wrong, and how."""


def to_text(content: dict[str, Any]) -> str:
    return json.dumps(content, indent=1, allow_nan=False) + "\n"


def to_json(record: Record) -> dict[str, Any]:
    """Its fields, and the figures that are derived from them."""
    content = {"format": FORMATS[type(record)], "version": VERSION} | asdict(record)
    if isinstance(record, Result):
        _add_derived(content, record)
        return content
    content["runs"] = [to_json(run) for run in record.runs]
    match record:
        case Comparison():
            return content | {"comparisons": [_comparison(pair) for pair in record.comparisons]}
        case Sweep():
            leads = [asdict(lead) for lead in record.leads()]
            return content | {"leads": leads, "crossover": record.crossover()}
    return content | {"limit": record.limit}


def _add_derived(content: dict[str, Any], result: Result) -> None:
    for written, layer in zip(content["layers"], result.layers, strict=True):
        ceilings = result.ceilings and result.ceilings.for_layer(layer)
        for direction, timing in layer.passes:
            written[direction] |= _timing_figures(timing, ceilings)
    content["totals"] = {name: getattr(result, name) for name in TOTAL_FIGURES} | content["totals"]
    content["ceiling_drift"] = result.ceiling_drift


def _timing_figures(timing: Timing, ceilings: Ceilings | None) -> dict[str, Any]:
    return {
        "mean_ms": timing.mean_ms,
        "median_ms": timing.median_ms,
        "spread": timing.spread,
        "stages_ms": timing.stages_ms,
        "roofline_share": ceilings.share(timing) if ceilings else None,
    }


def _comparison(pair: RivalComparison) -> dict[str, Any]:
    return {
        **asdict(pair.total),
        "baseline": pair.baseline,
        "rival": pair.rival,
        "agrees": pair.agrees,
        "forward": asdict(pair.forward),
        "layers": [_layer_comparison(layer) for layer in pair.layers],
        "changes": {change: asdict(account) for change, account in pair.accounts().items()},
        "differences": pair.differences,
        "other_work": pair.other_work,
        "largest_difference": pair.largest_difference,
        "widened_by": pair.noise.widening,
        "widened_because": list(pair.noise.causes),
    }


def _layer_comparison(layer: LayerComparison) -> dict[str, Any]:
    names = ("name", "type", "scope", "change", "baseline_ms", "ms", "difference")
    content = {name: getattr(layer, name) for name in names} | asdict(layer.speedup)
    return content | {"baseline_name": layer.old.name if layer.old else None}


def from_json(kind: type, content: dict[str, Any]) -> Record:
    """Checked, and brought up to date."""
    record: Record = decode(kind, content)
    runs = [record] if isinstance(record, Result) else record.runs
    for run in runs:
        _check_run(run)
        migrate_run(run)
    written = [content] if isinstance(record, Result) else content.get("runs") or []
    if any("batch_axis" not in run["net"] for run in written):  # of an earlier release
        hide_folders([record, *runs, *(run.net for run in runs), *getattr(record, "points", ())])
    match record:
        case Comparison(runs=runs):
            counts = {len(runs), len(record.labels), len(record.output_differences or runs)}
            _require(len(counts) == 1 and len(runs) > 1, "runs and labels do not match")
        case Sweep(runs=runs):
            used = [point.run for point in record.points if point.run is not None]
            _require(used == list(range(len(runs))), "points and runs do not match")
        case Explanation(runs=runs) | NetExplanation(runs=runs):
            _require(bool(runs) and all(run.ceilings for run in runs), "runs are missing")
    if isinstance(record, Explanation):
        _check_convolution(record)
        migrate_explanation(record)
    return record


def _check_convolution(facts: Explanation) -> None:
    if geometry := facts.convolution:
        _require(geometry.is_possible(), "convolution has sizes that no layer can have")
        matches = geometry.matches(facts.inputs, facts.outputs, facts.params)
        _require(matches, "convolution and the layer's shapes do not match")


def _check_run(run: Result) -> None:
    totals = run.totals
    _require(
        run.net.batch != 0 and run.settings.iterations > 0, "batch and iterations must be positive"
    )
    _require(bool(run.layers), "layers is empty")
    matched = len(totals.backward_samples_ms) in (0, len(totals.forward_samples_ms))
    complete = matched and any(totals.forward_samples_ms) and any(run.samples_ms)
    _require(complete, "totals has samples missing")
    for ceilings in filter(None, [run.ceilings, *run.ceiling_samples]):
        _require(0 not in asdict(ceilings).values(), "ceilings must be positive")
    for layer in run.layers:
        series = [s for t in layer.timings for s in (t.samples_ms, *t.stage_samples_ms.values())]
        lengths = set(map(len, series))
        _require(len(lengths) == 1 and 0 not in lengths, f"layer {layer.name} has samples missing")
    if run.is_repeated:
        counts = [process.iterations for process in run.processes]
        series = [totals.forward_samples_ms, *(layer.forward.samples_ms for layer in run.layers)]
        lengths = {len(each) for each in (*series, run.samples_ms)}
        matched = min(counts) > 0 and lengths == {sum(counts)}
        _require(matched, "processes and samples do not match")


def _require(condition: bool, damage: str) -> None:
    if not condition:
        raise DamageError(damage)


def decode(kind: Any, value: Any, path: str = "") -> Any:
    """A JSON value as a `kind`. Keys that `kind` lacks hold derived figures, and are skipped."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if origin is types.UnionType:
        return None if value is None else decode(arguments[0], value, path)
    if kind in (int, float):
        return _number(kind, value, path)
    container: Any = dict if dataclasses.is_dataclass(kind) else origin or kind
    if not isinstance(value, container):
        raise DamageError(f"{path or 'the file'} should be {_NAMES[container]}")
    if origin is list:
        return [decode(arguments[0], item, f"{path}[{i}]") for i, item in enumerate(value)]
    if origin is dict:
        return {key: decode(arguments[1], item, f"{path}.{key}") for key, item in value.items()}
    return _record(kind, value, path) if dataclasses.is_dataclass(kind) else value


def _number(kind: Any, value: Any, path: str) -> float:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number or not (value == 0 or SMALLEST < value < LARGEST) or kind(value) != value:
        noun = "a whole number" if kind is int else "a finite number"
        raise DamageError(f"{path} should be {noun} from 0, not {json.dumps(value)[:40]}")
    number: float = kind(value)
    return number


def _record(kind: Any, value: dict[str, Any], path: str) -> Any:
    values = {}
    for field in dataclasses.fields(kind):
        place = f"{path}.{field.name}".lstrip(".")
        optional = not (field.default is field.default_factory is dataclasses.MISSING)
        hint = _hints(kind)[field.name]
        may_be_null = field.name in value and type(None) in typing.get_args(hint)
        if may_be_null or value.get(field.name) is not None:
            values[field.name] = decode(hint, value[field.name], place)
        elif not optional:
            raise DamageError(f"{place} is missing")
    return kind(**values)


@cache
def _hints(kind: Any) -> dict[str, Any]:
    return typing.get_type_hints(kind)
