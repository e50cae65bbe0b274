"""What `compare` says."""

from __future__ import annotations

from layertime.options.records import EAGER, GRAPH
from layertime.reports.document import Document, Table, Text, Tile, ms_text, remarks_of
from layertime.reports.pages import comparison_tables as tables
from layertime.reports.pages.comparison_tables import difference_text
from layertime.reports.pages.header import partial_mark, remarks_of_runs, shared_facts
from layertime.reports.pages.shortfalls import early_stop, stand_ins
from layertime.reports.pages.timing import speed_tile
from layertime.reports.pages.verdicts import no_verdict_lines, speedup_cells
from layertime.reports.view import View
from layertime.results.comparison import Comparison, RivalComparison
from layertime.results.noise import ALLOWANCE, other_hardware
from layertime.results.statistics import SAME_WITHIN, Speedup
from layertime.support.units import listing

MOST_TILES = 5


def comparison_document(comparison: Comparison, view: View) -> Document:
    runs, pairs = comparison.runs, comparison.comparisons
    view = view.for_net(max(len(run.layers) for p in pairs for run in (p.noise.a, p.noise.b)))
    names = " and ".join(dict.fromkeys(run.net.name + partial_mark(run) for run in runs))
    layer_table = tables.pair_table if len(runs) == 2 else tables.many_runs_table
    blocks: list[Table | Text] = [*_about_hardware(comparison), tables.runs_table(comparison)]
    blocks += [layer_table(comparison, view), *view.legend, *tables.accounts_table(comparison)]
    if (
        lines := _about_fusion(comparison)
        + _about_outputs(comparison)
        + _about_intervals(comparison)
    ):
        blocks.append(Text(lines))
    blocks += early_stop(runs)
    if lines := _about_missing_verdicts(comparison):
        blocks.append(Text(lines, headline=True))
    blocks += [Text(lines, headline=True) for pair in pairs if (lines := _conclusion(pair))]
    facts = shared_facts(comparison.labels, runs)
    for label, run in zip(comparison.labels, runs, strict=True):
        if text := stand_ins(run, comparison.why_no_verdict(run)):
            facts.append(("ran", f"{label}: {text}"))
    return Document(
        f"{names}: {listing(comparison.labels)}",
        facts + _sampling_facts(comparison, view.details),
        blocks,
        remarks_of([], comparison.notes)
        + remarks_of_runs(comparison.labels, runs, comparison.warnings),
    )


def comparison_tiles(comparison: Comparison) -> list[Tile]:
    runs = zip(comparison.labels, comparison.runs, strict=True)
    tiles = [speed_tile(label, run) for label, run in runs if not comparison.why_no_verdict(run)]
    for pair in comparison.comparisons:
        if pair.total.speedup:
            value, _, verdict = speedup_cells(pair.total)
            tiles.append((value, f"{pair.rival}: {verdict}"))
    return tiles[:MOST_TILES]


def _sampling_facts(comparison: Comparison, details: bool) -> list[tuple[str, str]]:
    runs = dict(zip(comparison.labels, comparison.runs, strict=True))
    if comparison.interleaved:
        date = comparison.runs[0].date
        return [("samples", "interleaved"), *[("date", date)] * bool(date and details)]
    dates = "; ".join(f"{label} {run.date}" for label, run in runs.items() if run.date)
    return [("samples", "not interleaved"), *[("dates", dates)] * bool(dates)]


def _about_hardware(comparison: Comparison) -> list[Text]:
    """Rivals that take turns on two devices are meant to differ so."""
    lines = [
        f"Different hardware: {pair.baseline} ran on {both[0]}, and {pair.rival} on {both[1]}."
        for pair in comparison.comparisons
        if not comparison.interleaved and (both := other_hardware(pair.noise.a, pair.noise.b))
    ]
    return [Text(lines, headline=True)] if lines else []


def _about_missing_verdicts(comparison: Comparison) -> list[str]:
    labels, runs = comparison.labels, comparison.runs
    lines, reasons = no_verdict_lines(labels, comparison), [*map(comparison.why_no_verdict, runs)]
    if reasons[0] and reasons.count("") > 1:
        lines.append(
            f"The others get none either, because {labels[0]} is their baseline. Put another first."
        )
    return lines


def _about_fusion(comparison: Comparison) -> list[str]:
    if not any(pair.fused_rows() for pair in comparison.comparisons):
        return []
    return ["A row named with + is one step in a fused run, and in others the sum of those layers."]


def _in_fused_rows(pair: RivalComparison) -> list[str]:
    """What became of the layers that only one of the runs has fused."""
    rows = pair.fused_rows()
    if not rows or (whole := pair.summed(rows, "", tests=1)).speedup.speedup is None:
        return []
    count = "fused row" if len(rows) == 1 else f"{len(rows):,} fused rows together"
    passes = ", forward alone" if whole.scope == "forward" else ""
    return [f"In the {count}{passes}, {_verdict(whole.speedup, pair.rival, pair.baseline)}."]


def _about_outputs(comparison: Comparison) -> list[str]:
    """The table of two runs has a column for this."""
    known = [pair for pair in comparison.comparisons if pair.largest_error is not None]
    if len(comparison.runs) == 2 or not known:
        return []
    each = ", ".join(f"{pair.rival} {difference_text(pair.largest_error)}" for pair in known)
    baseline = comparison.labels[0]
    return [f"The largest difference from {baseline} in a sample of a layer's output: {each}."]


def _about_intervals(comparison: Comparison) -> list[str]:
    pairs = [pair for pair in comparison.comparisons if pair.total.low or pair.forward.low]
    lines = []
    if single := list(dict.fromkeys(label for pair in pairs for label in pair.noise.single_runs)):
        lines.append(
            f"{listing(single)} {'are single runs' if single[1:] else 'is a single run'}, and one "
            f"process cannot show how the next would differ. The intervals allow {ALLOWANCE:.0%} "
            "a run for that. To measure it instead, use `time -repeats 5`."
        )
    for pair in pairs:
        if causes := list(pair.noise.causes):
            lines.append(
                f"The intervals of {pair.rival} are widened by {pair.noise.widening - 1:.1%} at "
                f"each end, because {listing(causes, most=3)}."
            )
    return lines


def _verdict(speedup: Speedup, rival: str, baseline: str) -> str:
    value, interval, verdict = speedup_cells(speedup)
    if speedup.low is None:
        return f"{rival} ran at {value} the speed of {baseline}, on too few samples for a verdict"
    figures = f"{value} the speed (95% interval {interval})"
    if speedup.verdict == "unknown":
        return f"{rival} against {baseline} is unclear: {figures}"
    if speedup.verdict == "same":
        return f"{rival} is within {SAME_WITHIN:.0%} of {baseline}: {figures}"
    return f"{rival} is {verdict} than {baseline}: {figures}"


def _conclusion(pair: RivalComparison) -> list[str]:
    baseline, run = pair.noise.a, pair.noise.b
    mark, lines = partial_mark(baseline) or partial_mark(run), []
    if pair.why_no_verdict:
        return []
    if pair.differences:
        lines.append(f"What differs: {'; '.join(pair.differences)}.")
    if pair.obstacle:
        lines.append(f"There is no total speed-up, because {pair.obstacle}.")
        if pair.forward.speedup is not None:
            verdict = _verdict(pair.forward, pair.rival, pair.baseline)
            lines.append(f"Forward alone, {verdict}{mark}.")
            if any(
                len(x.totals.forward_samples_ms) < x.settings.iterations for x in (baseline, run)
            ):
                lines.append("A Caffe log has only the mean of its forward passes.")
        return lines
    if pair.other_work:
        lines.append(f"They do different work: {pair.other_work}.")
    lines.append(f"{_verdict(pair.total, pair.rival, pair.baseline)}{mark}.")
    lines += _in_fused_rows(pair)
    if pair.total.low is not None and (baseline.totals.resolution_ms or run.totals.resolution_ms):
        lines.append(
            "Caffe cut each iteration to whole milliseconds; the interval allows for that."
        )
    if [text.partition(":")[0] for text in pair.differences] == ["launch"]:
        lines += _cost_of_launching(pair)
    elif pair.total.verdict_text not in ("same", "unclear"):
        lines += _where(pair, baseline.net.batch)
    return lines


def _cost_of_launching(pair: RivalComparison) -> list[str]:
    """It lies between the layers, which are timed in the same way in both runs."""
    times = {run.settings.launch: run.mean_ms for run in (pair.noise.a, pair.noise.b)}
    if times.keys() != {EAGER, GRAPH} or pair.verdict not in ("faster", "slower"):
        return []
    cost = times[EAGER] - times[GRAPH]
    text = f"Launching from Python costs {ms_text(cost)} ms an iteration"
    return [f"{text}, {cost / times[EAGER]:.0%} of the eager run's time."] if cost > 0 else []


def _where(pair: RivalComparison, batch: int | None) -> list[str]:
    """The layers behind the difference. They may exceed it, if others go the opposite way."""
    main, total = pair.main_layers()
    if not total:
        return []
    names = pair.shown_names
    named = listing([f"{names[layer.name]} ({ms_text(abs(layer.saved_ms))} ms)" for layer in main])
    part, whole = abs(sum(layer.saved_ms for layer in main)), abs(total)
    verb, opposite = ("save", "lose") if total > 0 else ("lose", "save")
    start = f"The layers {verb} {ms_text(whole)} ms in all" + (
        f" on a batch of {batch}" if batch else ""
    )
    if not main:
        return [f"{start}, but no single layer's change is clear."]
    if part <= whole * (1 + 1e-9):
        return [f"{start}, {part / whole:.0%} of it in {named}."]
    return [
        f"{start}: more than that in {named}, while the rest {opposite} {ms_text(part - whole)} ms."
    ]
