"""What a reader must know about a planned net to read its figures rightly."""

from __future__ import annotations

from layertime.errors import Kind, Problem
from layertime.graph.plan import Plan
from layertime.options.records import PHASES, NetOptions
from layertime.spec.netspec import NetSpec
from layertime.support.units import listing


def little_remains(kept: int, skipped: int) -> bool:
    return kept < skipped


def lead_with_what_remains(plan: Plan) -> None:
    """If most layers are left out, the notes and the warnings both open with that."""
    if not little_remains(plan.kept, len(plan.skipped)):
        return
    total = plan.kept + len(plan.skipped)
    cause = f"only {plan.kept:,} of {total:,} layers can be timed, so little of this net remains."
    plan.notes.insert(0, Problem(Kind.OUR_LIMIT, cause))
    cause = (
        f"these figures leave out {len(plan.skipped):,} of {total:,} layers, "
        "so they do not stand for the whole net."
    )
    remedy = "To time what follows a layer that is left out, give its top a -shape."
    plan.warnings.insert(0, Problem(Kind.UNKNOWN_TYPE, cause, remedy))


def about_test_only_layers(net: NetSpec, options: NetOptions) -> list[Problem]:
    """A note if the TRAIN phase leaves out layers that compute, and has no namesakes of them."""
    train, test = (net.layers(phase, options.stage, options.level) for phase in PHASES)
    kept = {spec.name for spec in train}
    names = [spec.name for spec in test if spec.bottoms and spec.name not in kept]
    if not names:
        return []
    cause = f"the default TRAIN phase leaves out {listing(names)}, which only TEST runs."
    return [Problem(Kind.NOTE, cause, "To time that phase, pass -inference or -phase TEST.")]
