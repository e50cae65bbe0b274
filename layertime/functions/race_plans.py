"""Plans the models of one race, so that all run in one mode and, if they can, at one batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from layertime.errors import InputError, Kind, Problem
from layertime.functions.listeners import Listener
from layertime.functions.request import Path, Request
from layertime.functions.rivals import baseline_of
from layertime.graph.plan import Plan
from layertime.graph.planner import make_plan
from layertime.graph.refusals import with_advice
from layertime.spec.netspec import NetSpec

Key = Path | int  # of a model: its name or text, or else its identity


def plans_for_a_race(requests: Mapping[Key, Request], listener: Listener) -> dict[Key, Plan]:
    opened = {key: baseline_of(request).in_own_mode(listener) for key, request in requests.items()}
    if any(request.wants_inference for request in opened.values()):
        opened = {key: request.forward_only() for key, request in opened.items()}
    plans = _plans(opened, listener)
    chosen = [plan.batch for plan in plans.values() if _has_chosen_batch(plan)]
    if chosen:  # a Net that was left at its own batch, beside one that was not, is meant so
        chosen += [plans[key].batch for key in plans if isinstance(opened[key].model, NetSpec)]
    if len(set(chosen)) > 1:
        return plans
    return _at_one_batch(plans, chosen or [plan.batch for plan in plans.values()])


def _plans(requests: Mapping[Key, Request], listener: Listener) -> dict[Key, Plan]:
    """A -shape goes to the models that have that input, and must suit at least one."""
    plans, refusals = {}, []
    for key, request in requests.items():
        shapes = dict(request.net_options().shape)
        while key not in plans:
            try:
                plans[key] = replace(request, shape=shapes).plan(listener)
            except InputError as error:
                problem = error.problems[0]
                if problem.kind is not Kind.NO_SUCH_INPUT or len(requests) == 1:
                    raise
                refusals.append((problem.field, error))
                del shapes[problem.field]
    for blob, refusal in refusals:
        if not any(blob in plan.options.shape for plan in plans.values()):
            raise refusal
    return plans


def _at_one_batch(plans: dict[Key, Plan], batches: Sequence[int | None]) -> dict[Key, Plan]:
    """At the first of these that suits every model. If none does, they stay as they are."""
    refusals = []
    for batch in dict.fromkeys(filter(None, batches)):
        try:
            return {key: _at_batch(plan, batch) for key, plan in plans.items()}
        except InputError as error:
            refusals.append(error)
    # Results alone would take copies of one model for a deliberate race of two batches.
    models = {tuple(step.type for step in plan.steps) for plan in plans.values()}
    if refusals and len(models) < len(plans):
        cause = "The models have different batches, and none of those suits them all."
        remedy = "Give them one batch, or time each on its own."
        raise with_advice(refusals[0], [Problem(Kind.NOTE, cause, remedy)])
    return plans


def _has_chosen_batch(plan: Plan) -> bool:
    return bool(plan.options.batch) or not plan.options.shape.keys().isdisjoint(plan.batching.axes)


def _at_batch(plan: Plan, batch: int) -> Plan:
    if plan.batch in (batch, None):
        return plan
    assert plan.spec
    changed = make_plan(plan.spec, replace(plan.options, batch=batch))
    cause = f"all models race at batch {batch}, and {plan.name} alone would run at {plan.batch}."
    changed.notes.append(Problem(Kind.NOTE, cause, "To choose another, pass -batch."))
    return changed
