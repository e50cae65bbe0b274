"""What each command that gives a result does. The command line and Python both call these."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from layertime.api import lone_convolution as lone
from layertime.api.listeners import Listener
from layertime.api.repeats import MOST_REPEATS, Processes
from layertime.api.request import Request
from layertime.api.rivals import baseline_of, race_of, rivals_of, with_precisions_shown
from layertime.errors import InputError, did_you_mean
from layertime.graph.plan import Plan
from layertime.graph.planner import make_plan
from layertime.measure.explain import LONE_LAYER, explain_layer, explain_net, find_step
from layertime.measure.inspection import inspect_plan
from layertime.measure.rivals import time_rivals
from layertime.measure.sweep import AXES, parse_axis, run_sweep, varying
from layertime.measure.timing import time_plan
from layertime.options.table import flag_of, options_of
from layertime.results.comparison import Comparison
from layertime.results.explanation import Explanation, Inspection, NetExplanation
from layertime.results.gate import Gate
from layertime.results.grid import AXES as GRID_AXES
from layertime.results.grid import Grid
from layertime.results.result import Result
from layertime.results.sweep import Sweep
from layertime.saved.files import load_comparison, load_every_and_last, load_grid
from layertime.saved.json_form import Record
from layertime.spec.netspec import NetSpec
from layertime.support import arguments
from layertime.support.units import listing


def presentation(request: Request) -> dict[str, Any]:
    """The attributes that say how a result is shown. Asking early spares a run in vain."""
    details = arguments.switch("-details", request["details"])
    return {"top": request.top(), "depth": request.depth(), "details": details}


def time(request: Request, listener: Listener) -> Result:
    request.load_plugins(listener)
    schedule = request.schedule()
    repeats = arguments.count("-repeats", request["repeats"], 1, MOST_REPEATS)
    plan, device = request.prepared(listener)
    if repeats == 1:
        return time_plan(plan, device, schedule, listener.progress)
    return Processes(plan, device, schedule, request.paths("plugin"), listener).run(repeats)


def inspect(request: Request, listener: Listener) -> Inspection:
    request.load_plugins(listener)
    return inspect_plan(*request.prepared(listener))


def explain(request: Request, listener: Listener) -> Explanation | NetExplanation:
    name = request["layer"]
    if name is not None and not isinstance(name, str):
        raise arguments.wrong_type("layer", "a layer's name", name)
    request.load_plugins(listener)
    schedule = request.schedule()
    if described := lone.description_in(request):
        device = request.device_options()
        plan = lone.lone_plan(described, request, request.net_options())
        name = name or LONE_LAYER
    else:
        plan, device = request.prepared(listener)
    if name is None:
        return explain_net(plan, device, schedule, listener.progress)
    return explain_layer(plan, find_step(plan, name), device, schedule, listener.progress)


def report(request: Request) -> tuple[Record | Grid, Record | Grid]:
    """What the files hold, twice. But of a log of several runs, the second is only its last."""
    files, batch, axis = request.saved, request["batch"], request["batch_axis"]
    if request["by"] is not None:
        grid = load_grid(files, _axes(request), batch, axis)
        return grid, grid
    if len(files) == 1:
        return load_every_and_last(files[0], batch, axis)
    comparison = load_comparison(files, batch, every_run=True, batch_axis=axis)
    return comparison, comparison


def _axes(request: Request) -> tuple[str, str]:
    names = [str(name).strip() for name in arguments.listed(request["by"])]
    choices = f"The axes are {listing(GRID_AXES, most=len(GRID_AXES))}."
    for name in filter(None, names):
        if name not in GRID_AXES:
            remedy = f"{did_you_mean(name, GRID_AXES)} {choices}".lstrip()
            raise InputError(f"-by has no axis named {name}.", remedy=remedy)
    if len(names) != 2 or len({*names} - {""}) != 2:
        cause = f"-by needs two different axes, not {arguments.described(request['by'])}."
        raise InputError(
            cause, remedy=f"Give the rows' and the columns', as in device,engine. {choices}"
        )
    for name in ("top", "depth"):
        if request[name] is not None:
            cause = f"-{name} has no effect with -by, since a grid shows no layers."
            raise InputError(cause, remedy="Leave it out.")
    return names[0], names[1]


def compare(request: Request, listener: Listener) -> Comparison:
    gate = gate_of(request)
    if bool(request.saved) == bool(request["model"]):
        raise InputError("Give either -model, to run rivals now, or two or more saved files.")
    if request.saved:
        _refuse_flags_of_a_run(request)
        batch, axis = request["batch"], request["batch_axis"]
        return load_comparison(request.saved, batch, for_gate=gate is not None, batch_axis=axis)
    if gate and "iterations" not in request.given:
        request = request.having(iterations=gate)
    request.load_plugins(listener)
    schedule = request.schedule()
    plan, rivals = race_of(request, listener)
    listener.expect_runs([rival.label for rival in rivals])
    return time_rivals(plan, rivals, schedule, listener.progress)


def gate_of(request: Request) -> Gate | None:
    return None if request["fail_if_slower"] is None else Gate(request["fail_if_slower"])


def _refuse_flags_of_a_run(request: Request) -> None:
    """Saved results take only the flags for reading and showing them, so a new flag is refused."""
    for_reading = [*options_of("report"), "fail_if_slower"]
    if unused := [flag_of(name) for name in request.given if name not in for_reading]:
        raise InputError(
            f"Results are compared as they were timed, so {listing(unused)} cannot change them.",
            remedy=f"Leave {'it' if len(unused) == 1 else 'those'} out, or give the models.",
        )


def sweep(request: Request, listener: Listener) -> Sweep:
    over, values = _axis(request["over"])
    request.load_plugins(listener)
    schedule = request.schedule()
    rivals_of(request, engines_by_default=False)  # wrong lists are refused before a file is read
    plan_at, net = _planner(baseline_of(request), over, listener)
    rivals = with_precisions_shown(rivals_of(request, engines_by_default=False, net=net))
    return run_sweep(plan_at, rivals, over, values, schedule, listener.progress)


def _axis(over: object) -> tuple[str, list[float]]:
    """The setting's name, and its values in rising order."""
    if over is None:
        raise InputError("-over is missing.", remedy="Say what to vary, as in -over batch=1,8,32.")
    if isinstance(over, str):
        return parse_axis(over)
    if not isinstance(over, Mapping):
        raise arguments.wrong_type("over", 'a mapping such as {"batch": [1, 8, 32]}', over)
    if len(over) != 1:
        cause = f"A sweep varies one setting, but over has {len(over)}."
        raise InputError(cause, remedy='Give one, as in {"batch": [1, 8, 32]}.')
    [(name, given)] = over.items()
    if name not in AXES:
        remedy = did_you_mean(str(name), AXES) or f"It can vary {', '.join(AXES)}."
        raise InputError(f"A sweep cannot vary {name}.", remedy=remedy)
    items = arguments.items(f'over["{name}"]', "a list of values", given)
    if not items:
        raise InputError(f'over["{name}"] is empty.', remedy="List the values to try.")
    what = f"each {name} in over"
    if AXES[name] is float:
        return name, sorted({arguments.number(what, item, "a number") for item in items})
    return name, sorted({arguments.count(what, item, 1) for item in items})


def _planner(
    request: Request, over: str, listener: Listener
) -> tuple[Callable[[float], Plan], NetSpec | None]:
    """Also the net, unless it is a lone convolution."""
    described, options = lone.description_in(request), request.net_options()
    if over in ("kernel", "filters"):
        other = "filters" if over == "kernel" else "kernel"
        if request["model"] is not None or not {"input", other} <= set(described):
            remedy = f"Give -input N,C,H,W and -{other}, and no -model."
            raise InputError(f"-over {over} is for a lone convolution.", remedy=remedy)
        return lambda value: lone.lone_plan(
            described | {over: [int(value)]}, request, options
        ), None
    if described:
        return varying(partial(lone.lone_plan, described, request), options, over), None
    request = request.in_own_mode()
    options = request.net_options()
    net = request.spec(options, listener)
    return varying(partial(make_plan, net), options, over), net
