"""Runs that are named after an engine which took none of their layers."""

from __future__ import annotations

from collections.abc import Sequence

from layertime.engines import AUTO, DEFAULT_ENGINE, is_built_in
from layertime.results.result import Result


def misses_its_race(run: Result, rivals: Sequence[Result]) -> bool:
    """Among rivals that all ask for one engine, the race is about something else."""
    asked, ran = run.settings.conv, {layer.engine for layer in run.layers}
    is_a_log = run.ceilings is None or "" in ran
    if is_a_log or asked in (AUTO, DEFAULT_ENGINE, *ran):
        return False
    return any(rival.settings.conv != asked for rival in rivals)


def is_untried_plugin(run: Result, rivals: Sequence[Result]) -> bool:
    """None of its code ran, so nothing is known of its speed or its results."""
    return misses_its_race(run, rivals) and not is_built_in(run.settings.conv)
