"""Where the runs of `compare` or `sweep` did less than a reader would suppose."""

from __future__ import annotations

from collections.abc import Sequence

from layertime.options.engines import AUTO
from layertime.reports.document import Text
from layertime.reports.pages.timing import engine_facts, why_stopped
from layertime.results.result import Result
from layertime.results.verdicts import TOOK_NO_LAYER
from layertime.support.units import plural


def early_stop(runs: Sequence[Result]) -> list[Text]:
    """One line for all the runs. As -iterations does, it counts for each process."""
    if not (short := [run for run in runs if run.settings.iterations_planned]):
        return []
    start = "Stopped" if len(short) == len(runs) else f"{len(short)} of {len(runs)} runs stopped"
    why = " or ".join(dict.fromkeys(map(why_stopped, short)))
    counts = sorted({run.settings.iterations // (len(run.processes) or 1) for run in short})
    reached = f"{counts[0]} to " * (len(counts) > 1) + plural(counts[-1], "iteration")
    planned = max(run.settings.iterations_planned or 0 for run in short)
    return [Text([f"{start} {why}, after {reached}; -iterations {planned} runs on."])]


def stand_ins(run: Result, why_no_verdict: str) -> str:
    """Which engines ran, if the one asked for did not take all, and no other line says so."""
    if run.settings.conv == AUTO or why_no_verdict == TOOK_NO_LAYER:
        return ""
    return "".join(text for _, text in engine_facts(run))
