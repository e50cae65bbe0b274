"""The tables of `compare`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from layertime.reports.document import ABSENT, Table, ms_text, rate_text
from layertime.reports.pages.header import partial_mark
from layertime.reports.pages.verdicts import speedup_cells
from layertime.reports.view import Row, Traits, View, shape_of
from layertime.results.comparison import Comparison, LayerComparison, RivalComparison
from layertime.results.matching import batch_ratio
from layertime.results.result import LayerResult
from layertime.results.statistics import Speedup

CHANGE_NAMES = {
    "removed": "removed",
    "added": "added",
    "changed": "changed",
    "none": "unchanged",
    "outside": "between layers",
}
VALUES_DIFFER = "values differ"  # of outputs; a bare "difference" among times reads as a time
Line = dict[int, LayerComparison]  # one layer, in the comparison with each rival that has it


def runs_table(comparison: Comparison) -> Table:
    powered = any(run.energy for run in comparison.runs)
    headers = ["run", "batch", "iterations", "ms", "forward images/s", "images/s"]
    if powered:
        headers.append("per watt")
    headers += ["speed-up", "95% interval", "verdict"]
    verdicts = [["", "", "baseline"]] + [speedup_cells(c.total) for c in comparison.comparisons]
    rows = []
    for label, run, verdict in zip(comparison.labels, comparison.runs, verdicts, strict=True):
        row = [
            label + partial_mark(run),
            str(run.net.batch or ABSENT),
            str(run.settings.iterations),
        ]
        row += [ms_text(run.mean_ms), rate_text(run.forward_images_per_s)]
        row.append(rate_text(run.images_per_s))
        if powered:
            row.append(rate_text(run.energy.images_per_s_per_watt if run.energy else None))
        verdict[-1] = comparison.why_no_verdict(run) or verdict[-1]
        rows.append([*row, *verdict])
    drop_order = ("iterations", "batch", "forward images/s", "per watt", "ms", "95% interval")
    return Table("", headers, rows, (0, len(headers) - 1), drop_order=drop_order)


def _unit(comparison: Comparison) -> tuple[float, str]:
    """Where batch sizes differ, times are for one image."""
    first = comparison.runs[0]
    if first.net.batch and any(batch_ratio(first, run) != 1 for run in comparison.runs):
        return 1 / first.net.batch, "ms an image"
    return 1, "ms"


def _has_backward(comparison: Comparison) -> bool:
    """Without it, forward is the total."""
    return any(run.backward_s is not None for run in comparison.runs)


def in_net_order(pair: RivalComparison) -> list[LayerComparison]:
    """Without the inputs. A removed layer stands after the one that it followed."""
    removed = {id(layer.old): layer for layer in pair.layers if layer.new is None}
    following: dict[int | None, list[LayerComparison]] = {}
    last = None
    for old in pair.noise.a.layers:
        if id(old) in removed:
            following.setdefault(last, []).append(removed[id(old)])
        else:
            last = id(old)
    layers = following.get(None, [])
    for layer in pair.layers:
        layers += [layer, *following.get(id(layer.old), [])] if layer.new else []
    return [layer for layer in layers if layer.type != "Input"]


def pair_traits(layer: LayerComparison) -> Traits:
    shapes = (each and shape_of(each) for each in (layer.old, layer.new))
    cost = max(layer.baseline_ms or 0, layer.ms)
    key = (*shapes, layer.change, layer.scope)
    return Traits(row_name(layer), key, cost, layer.layer_count, layer.module)


def row_name(layer: LayerComparison) -> str:
    is_renamed = layer.old and layer.old.name != layer.name
    return f"{layer.old.name} → {layer.name}" if layer.old and is_renamed else layer.name


def _verdict_cells(layer: LayerComparison, is_rest: bool) -> list[str]:
    value, interval, verdict = speedup_cells(layer.speedup)
    if layer.scope == "forward":
        verdict += " (forward)"
    elif layer.scope == "none" and (is_rest or layer.change != "none"):
        verdict = "other work" if layer.change == "changed" and not is_rest else ""
    return [value, interval, verdict]


def pair_table(comparison: Comparison, view: View) -> Table:
    """For two runs."""
    [pair], (scale, unit) = comparison.comparisons, _unit(comparison)
    has_changes = any(layer.change != "none" for layer in pair.layers if layer.type != "Input")
    headers = ["layer", "type", *["change"] * has_changes, pair.baseline, pair.rival]
    headers += ["speed-up", "95% interval", "verdict"]
    words = (0, 1, *[2] * has_changes, len(headers) - 1)
    has_errors = pair.largest_error is not None

    def cells(
        start: list[str], times: Sequence[float | None], verdict: list[str], error: float | None
    ) -> list[str]:
        shown = [ms_text(None if time is None else time * scale) for time in times]
        return [*start[: 2 + has_changes], *shown, *verdict, *[difference_text(error)] * has_errors]

    rows = []
    for row in view.rows(in_net_order(pair), pair_traits):
        layer = pair.summed(row.items, row.name)
        start = [row.name, row.type_or(layer.type), "" if layer.change == "none" else layer.change]
        times = (layer.baseline_ms, layer.ms if any(each.new for each in row.items) else None)
        verdict = _verdict_cells(layer, row.is_rest)
        rows.append(
            cells([row.name, "", ""] if row.is_rest else start, times, verdict, layer.error)
        )
    mark = "".join({partial_mark(run) for run in comparison.runs})
    footer = [
        cells([f"{name}{mark}", "", ""], pair.whole_ms(scope), speedup_cells(speedup), error)
        for name, scope, speedup, error in (
            ("forward", "forward", pair.forward, None),
            ("total", "both", pair.total, pair.largest_error),
        )
        if scope == "both" or _has_backward(comparison)
    ]
    title = f"{pair.rival} against {pair.baseline}, in {unit}"
    drop_order = ("type", VALUES_DIFFER, "95% interval")
    return Table(title, headers + [VALUES_DIFFER] * has_errors, rows, words, footer, drop_order)


def lines_of(comparison: Comparison) -> list[Line]:
    """The baseline's layers, then those that the rivals add."""
    baseline = comparison.comparisons[0].noise.a
    lines: dict[object, Line] = {id(layer): {} for layer in baseline.layers}
    for index, pair in enumerate(comparison.comparisons):
        for layer in pair.layers:
            key: object = id(layer.old) if layer.old else layer.name
            while index in lines.get(key, {}):  # layers may share a name
                key = (key, "again")
            lines.setdefault(key, {})[index] = layer
    return [line for line in lines.values() if layer_of(line).type != "Input"]


def layer_of(line: Line) -> LayerResult:
    first = next(iter(line.values()))
    layer = first.old or first.new
    assert layer
    return layer


def line_traits(line: Line) -> Traits:
    traits = {index: pair_traits(layer) for index, layer in line.items()}
    shapes = tuple((index, each.shape) for index, each in traits.items())
    layer, cost = layer_of(line), max(each.cost for each in traits.values())
    return Traits(layer.name, shapes, cost, layer.layer_count, next(iter(traits.values())).module)


def many_runs_table(comparison: Comparison, view: View) -> Table:
    """A column for each run."""
    pairs, (scale, unit) = comparison.comparisons, _unit(comparison)

    def cell(ms: float, speedup: Speedup, scope: str = "both", change: str = "none") -> str:
        """A cell has the whole time, even where only forward could be compared."""
        remarks = [] if change == "none" else [change]
        if speedup.verdict in ("faster", "slower"):
            remarks.insert(0, f"{'forward ' * (scope == 'forward')}{speedup_cells(speedup)[0]}")
        return ms_text(ms * scale) + (f" ({', '.join(remarks)})" if remarks else "")

    def layer_cell(row: Row[Line], index: int) -> str:
        layers = [line[index] for line in row.items if index in line]
        if not (times := [layer.new.mean_ms for layer in layers if layer.new]):
            return ABSENT
        [ms], whole = pairs[index].noise.per_batch([sum(times)]), pairs[index].summed(layers, "")
        return cell(ms, whole.speedup, whole.scope, "none" if row.is_rest else whole.change)

    rows = []
    for row in view.rows(lines_of(comparison), line_traits):
        olds = [old for line in row.items if (old := next(iter(line.values())).old)]
        own = ms_text(scale * sum(old.mean_ms for old in olds)) if olds else ABSENT
        rivals = [layer_cell(row, index) for index in range(len(pairs))]
        rows.append([row.name, row.type_or(layer_of(row.items[0]).type), own, *rivals])
    mark = "".join({partial_mark(run) for run in comparison.runs})
    footer = []
    for name, scope in [("forward", "forward")] * _has_backward(comparison) + [("total", "both")]:
        rivals = [
            cell(pair.whole_ms(scope)[1], pair.total if scope == "both" else pair.forward)
            for pair in pairs
        ]
        footer.append([name + mark, "", ms_text(scale * pairs[0].whole_ms(scope)[0]), *rivals])
    title = f"Layers in {unit}, with the speed-up over {comparison.labels[0]} where it is clear"
    return Table(title, ["layer", "type", *comparison.labels], rows, (0, 1), footer, ("type",))


def accounts_table(comparison: Comparison) -> list[Table]:
    """The whole difference between two models, by what became of their layers."""
    pairs = [pair for pair in comparison.comparisons if pair.nets_differ and pair.accounts()]
    if not pairs:
        return []
    (scale, unit), rows = _unit(comparison), []
    for pair in pairs:
        accounts, (old, new) = pair.accounts(), pair.whole_ms(pair.scope)
        parts = [
            (
                CHANGE_NAMES[change],
                str(each.layers) if change != "outside" else "",
                each.baseline_ms,
                each.ms,
            )
            for change, each in accounts.items()
        ]
        parts.append(("total" if pair.scope == "both" else "forward total", "", old, new))
        for name, count, before, after in parts:
            times = [ms_text(ms * scale) for ms in (before, after)]
            rows.append(
                [pair.rival, name, count, *times, difference_ms_text((before - after) * scale)]
            )
    title = f"Where the difference comes from, in {unit}"
    headers = ["run", "layers", "count", comparison.labels[0], "this run", "difference"]
    if len(comparison.comparisons) > 1:
        return [Table(title, headers, rows, (0, 1))]
    headers[4], rows = pairs[0].rival, [row[1:] for row in rows]
    return [Table(title, headers[1:], rows[:-1], footer=rows[-1:])]


def difference_text(error: float | None) -> str:
    if error is None:
        return ABSENT
    if error == math.inf:
        return "not finite"
    return f"{error:.0e}" if error else "0"


def difference_ms_text(saved_ms: float) -> str:
    """As the rival's time less the baseline's."""
    size = ms_text(abs(saved_ms))
    return size if not float(size.replace(",", "")) else f"{'-' if saved_ms > 0 else '+'}{size}"
