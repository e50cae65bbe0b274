"""Decides whether a wired net can run, and if not, gathers all that the user needs to fix it."""

from __future__ import annotations

from dataclasses import replace

from layertime.errors import InputError, Kind, Problem, all_at_once
from layertime.graph.connecting import connect
from layertime.graph.wiring import Wiring
from layertime.spec.schema import is_about_geometry
from layertime.support.units import listing


def check_wiring(wiring: Wiring) -> None:
    options = wiring.options
    unknown = [] if options.skip_unsupported else wiring.unknown.problems()
    if problems := wiring.problems + unknown:
        raise all_at_once(problems)
    for name in sorted(options.shape.keys() - wiring.input_names):
        inputs = listing(sorted(wiring.input_names), most=10)
        cause = f"-shape names {name}, which is not an input."
        remedy = f"The inputs: {inputs}." if inputs else "There are none."
        raise InputError(cause, remedy=remedy, kind=Kind.NO_SUCH_INPUT, field=name)
    if not wiring.steps and not wiring.skipped:
        raise InputError(
            "the file's rules leave no layer.",
            wiring.net.fields.place,
            remedy="Choose a phase, stage and level that they include.",
        )
    if wiring.skipped and not wiring.computes and not wiring.options.only_describes:
        raise with_advice(wiring.unknown.leave_nothing(), wiring.warnings)


def likely_causes(wiring: Wiring) -> list[Problem]:
    """What may lie behind a wiring's problems, and how to get round them."""
    causes = []
    if wiring.unknown.problems() and not wiring.options.skip_unsupported:
        causes.append(_advice_to_skip(wiring))
    if not wiring.problems:
        return causes
    causes += _ignored_in_refused_layers(wiring)
    if wiring.refusals:  # an assumed shape may be what was refused
        causes += wiring.notes
    if wiring.refusals and wiring.options.width != 1:
        as_written = connect(wiring.net, replace(wiring.options, width=1))
        if not as_written.accepted.isdisjoint(wiring.refusals):
            remedy = "Only num_output is scaled, and this net also fixes its channels elsewhere."
            causes.append(Problem(Kind.NOTE, f"This is at width {wiring.options.width:g}.", remedy))
    if _batch_is_at_fault(wiring):
        remedy = (
            "If the file fixes its batch size elsewhere, as in a Reshape, write 0 for that size "
            "or leave -batch out."
        )
        causes.append(Problem(Kind.NOTE, f"This is with -batch {wiring.options.batch}.", remedy))
    return causes


def _ignored_in_refused_layers(wiring: Wiring) -> list[Problem]:
    """What such a layer lacks may stand under a name that layertime does not know."""
    ignored = set()
    for index in wiring.refusals:
        layer = wiring.specs[index].fields
        blocks = [layer[name] for name in layer.values if name.endswith("_param")]
        ignored |= {
            f"{block.kind}.{name}"
            for block in (layer, *blocks)
            for name in block.ignored
            if not is_about_geometry(name)
        }
    return [warning for warning in wiring.net.warnings if warning.field in ignored]


def _advice_to_skip(wiring: Wiring) -> Problem:
    skipping = connect(wiring.net, replace(wiring.options, skip_unsupported=True))
    if skipping.computes or skipping.problems:
        return Problem(Kind.NOTE, "Add -skip-unsupported to time the rest of the net.")
    advice = (
        "To time what follows an unknown layer, add -skip-unsupported and give its top a -shape."
    )
    return Problem(Kind.NOTE, advice)


def _batch_is_at_fault(wiring: Wiring) -> bool:
    """Whether a layer that is refused now is accepted at the file's own batch size."""
    if not (wiring.options.batch and wiring.refusals):
        return False
    as_written = connect(wiring.net, replace(wiring.options, batch=None))
    return not as_written.accepted.isdisjoint(wiring.refusals)


def with_advice(error: InputError, advice: list[Problem]) -> InputError:
    """The advice comes last, and is shown even where the list of problems is cut short."""
    if not advice:
        return error
    longer = InputError(f"{error}\n{all_at_once(advice)}")
    longer.problems = error.problems + advice
    return longer
