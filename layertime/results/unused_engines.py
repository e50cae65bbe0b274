"""Runs that are named after an engine which took none of their layers."""

from __future__ import annotations

from collections.abc import Sequence

from layertime.engines import AUTO, DEFAULT_ENGINE, is_built_in
from layertime.results.result import Result


def _took_no_layer(run: Result) -> bool:
    ran = {layer.engine for layer in run.layers}
    is_a_log = run.ceilings is None or "" in ran
    return not is_a_log and run.settings.conv not in (AUTO, DEFAULT_ENGINE, *ran)


def plugin_never_ran(run: Result) -> bool:
    return _took_no_layer(run) and not is_built_in(run.settings.conv)


def misses_its_race(run: Result, race: Sequence[Result]) -> bool:
    """Among runs that all ask for one engine, the race is about something else."""
    return _took_no_layer(run) and any(each.settings.conv != run.settings.conv for each in race)


def is_untried_plugin(run: Result, race: Sequence[Result]) -> bool:
    """None of its code ran, so nothing is known of its speed or its results."""
    return plugin_never_ran(run) and misses_its_race(run, race)


def can_be_judged(run: Result, race: Sequence[Result]) -> bool:
    return not run.wrong_layers and not is_untried_plugin(run, race)
