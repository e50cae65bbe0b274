"""A convolution that is in no file, given by `input`, `kernel`, `filters` and so on."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from layertime.api.request import Request
from layertime.errors import InputError, Problem, all_at_once
from layertime.graph.plan import Plan
from layertime.graph.planner import make_plan
from layertime.measure.explain import lone_convolution
from layertime.options.records import NetOptions
from layertime.options.table import LONE_FIELDS
from layertime.readers.caffemodel import with_caffemodels
from layertime.support import arguments

Description = dict[str, list[int]]  # of the keywords, those that are given


def description_in(request: Request) -> Description:
    """Empty if the flags describe no convolution."""
    described = {name: _integers(name, request[name]) for name in ("input", *LONE_FIELDS)}
    return {name: values for name, values in described.items() if values}


def _integers(name: str, given: Any) -> list[int]:
    if not isinstance(given, str):
        return [arguments.count(f"-{name}", value, 0) for value in arguments.one_or_more(given)]
    try:
        return [int(value) for value in given.split(",")] if given else []
    except ValueError:
        raise InputError(f"-{name} {given} must be whole numbers with commas between.") from None


def lone_plan(described: Description, request: Request, options: NetOptions) -> Plan:
    if request["model"] is not None or not {"input", "kernel", "filters"} <= set(described):
        raise InputError("Give either -model, or all of -input, -kernel and -filters.")
    fields = {
        LONE_FIELDS[name]: values[0] if len(values) == 1 else values
        for name, values in described.items()
        if name != "input"
    }
    try:
        spec = lone_convolution(tuple(described["input"]), fields)
        return make_plan(with_caffemodels(spec, request.paths("weights")), options)
    except InputError as error:
        raise all_at_once([_about_flags(problem) for problem in error.problems]) from None


def _about_flags(problem: Problem) -> Problem:
    """There is no file to point into, so name the flag that set the field."""
    flag = next((name for name, field in LONE_FIELDS.items() if field == problem.field), "input")
    remedy = f"{problem.remedy} See -{flag}.".lstrip()
    return replace(problem, remedy=remedy, place=None, layer="")
