"""How many images a logged run has in a batch."""

from __future__ import annotations

from typing import NamedTuple

from layertime.errors import InputError, Kind
from layertime.graph.plan import Plan
from layertime.layers.recurrent import LSTM, RNN
from layertime.options import UNBATCHED
from layertime.results.caffe_log.echo import value_of
from layertime.results.caffe_log.facts import Facts
from layertime.results.caffe_log.messages import Says

_RECURRENT = {name.lower() for name in (*LSTM.types, *RNN.types)}


class Stated(NamedTuple):
    """-batch and -batch-axis, for what a log does not show."""

    size: int | None = None
    axis: int | str | None = None


NOTHING_STATED = Stated()


def batch_of(facts: Facts, plan: Plan | None, stated: Stated) -> tuple[int | None, int | None]:
    """Its size and its axis. `plan` is the echoed net's, if layertime could run that.

    A later layer's first axis is only a hint: it may count regions, crops or time steps.
    """
    shape = facts.input_shape()
    if stated.axis == UNBATCHED:
        return 1, None
    if shape and isinstance(stated.axis, int):
        if stated.axis >= len(shape):
            cause = f"has an input without an axis {stated.axis}."
            raise InputError(cause, remedy="Count -batch-axis from 0.", kind=Kind.MISSING_SHAPE)
        return shape[stated.axis], stated.axis
    if ours := facts.run.last(Says.OUR_BATCH):
        size, axis = (int(ours[key]) if ours[key].isdigit() else None for key in ("size", "axis"))
        return size or stated.size, axis
    if shape and plan:
        return plan.batch or stated.size, plan.batching.axis
    if shape:
        return (stated.size, None) if _may_be_a_sequence(facts, shape) else (shape[0], 0)
    if stated.size:
        return stated.size, 0
    first = facts.first_shape()
    hint = f" The first shape in it suggests {first[0]}." if first else ""
    raise InputError(
        "has no `Top shape` line of the net's input, from which its batch could be read.",
        remedy=f"Pass -batch.{hint}",
        kind=Kind.MISSING_SHAPE,
    )


def _may_be_a_sequence(facts: Facts, shape: list[int]) -> bool:
    types = {value_of(layer.fields, "type").lower() for layer in facts.echo.layers}
    return len(shape) < 4 and not types.isdisjoint(_RECURRENT)
