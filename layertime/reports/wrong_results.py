"""What a command fails with, and a function warns of, if a check has caught a kernel."""

from __future__ import annotations

from collections.abc import Sequence

from layertime.engines import is_plugin
from layertime.reports.document import printable
from layertime.reports.pages.no_verdict import wrong_lines
from layertime.results.comparison import Comparison
from layertime.results.explanation import Explanation, NetExplanation
from layertime.results.result import Result
from layertime.results.sweep import Sweep
from layertime.units import listing


def wrong_results_in(outcome: object) -> str:
    """The causes and a remedy. Empty if all is well, or if it holds no runs."""
    labels, runs = _labelled_runs(outcome)
    lines = wrong_lines(labels, runs)
    if dropped := sorted({engine for run in runs for engine in run.dropped_engines}):
        lines.append(
            f"-conv auto caught {listing(dropped)} computing wrong results, and timed another "
            "engine instead."
        )
    if not lines:
        return ""
    causes = "\n".join(map(printable, lines))
    if any(is_plugin(wrong.engine) for run in runs for wrong in run.wrong_layers):
        return f"{causes} Correct the engine; `layertime check` with the same -plugin tests it."
    return f"{causes} Run `layertime check` on the same device."


def _labelled_runs(outcome: object) -> tuple[Sequence[str], Sequence[Result]]:
    match outcome:
        case Result():
            return [outcome.label or outcome.settings.conv], [outcome]
        case Comparison():
            return outcome.labels, outcome.runs
        case Sweep():
            return outcome.run_labels(), outcome.runs
        case Explanation():
            return [run.layers[-1].engine for run in outcome.runs], outcome.runs
        case NetExplanation():
            return _labelled_runs(outcome.runs[0])
    return [], []
