"""The one rule for which runs get no verdict: those that did not do what their race is about."""

from __future__ import annotations

from collections.abc import Sequence

from layertime.options.engines import AUTO, DEFAULT_ENGINE
from layertime.options.records import EAGER
from layertime.results.result import Result

WRONG, TOOK_NO_LAYER, RAN_EAGERLY = "wrong results", "took no layer", "ran eagerly"


def why_no_verdict(run: Result, race: Sequence[Result] = (), is_sweep: bool = False) -> str:
    """Empty if it gets one. Among runs that all ask for one thing, the race is about another."""
    if run.wrong_layers:
        return WRONG
    others, is_idle = [each.settings for each in race], took_no_layer(run)
    if is_idle and any(other.conv != run.settings.conv for other in others):
        return TOOK_NO_LAYER
    if run.settings.why_eager and any(x.launch == EAGER and not x.why_eager for x in others):
        return RAN_EAGERLY
    # An engine's best point is not one at which other kernels ran in its place.
    if is_idle and is_sweep and not all(map(took_no_layer, race)):
        return TOOK_NO_LAYER
    return ""


def took_no_layer(run: Result) -> bool:
    """Of the engine that it asked for."""
    ran = {layer.engine for layer in run.layers}
    is_a_log = run.ceilings is None or "" in ran
    return not is_a_log and run.settings.conv not in (AUTO, DEFAULT_ENGINE, *ran)
