"""`layertime.explain`"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from layertime.api import lone_convolution as lone
from layertime.api.keywords import ONE_RUN, RIVALS, Model, check_keywords, load_plugins, request_for
from layertime.api.listeners import Listener, run_with_listener, warned_if_wrong
from layertime.api.request import Path, Request, baseline_of, rivals_of, with_precisions_shown
from layertime.errors import InputError, did_you_mean
from layertime.graph.plan import Plan
from layertime.graph.planner import make_plan
from layertime.measure.explain import LONE_LAYER, explain_layer, explain_net, find_step
from layertime.measure.inspection import inspect_plan
from layertime.measure.sweep import AXES, parse_axis, run_sweep, varying
from layertime.results.explanation import Explanation, Inspection, NetExplanation
from layertime.results.result import Result
from layertime.results.sweep import Sweep
from layertime.saved import files
from layertime.saved.json_form import Record
from layertime.spec.netspec import NetSpec
from layertime.support import arguments

ITERATIONS, TIME_LIMIT_S = "auto", 5


def explain(
    model: Model | None = None, layer: str | None = None, **flags: Any
) -> Explanation | NetExplanation:
    """Show why a layer, or a whole net, costs what it does.

    `model` is a file, a bundled name, a prototxt's text or a `Net`. The keywords are the command's
    flags:

        explain("caffenet", batch=16)
        explain("caffenet", layer="conv2", conv="dft")
        explain(input=(16, 96, 27, 27), kernel=5, filters=256, pad=2, group=2)
    """
    check_keywords("explain", flags, [*ONE_RUN, *lone.KEYWORDS])
    if layer is not None and not isinstance(layer, str):
        raise arguments.wrong_type("layer", "a layer's name", layer)
    load_plugins(flags)
    request = request_for(model, flags, iterations=ITERATIONS, time_limit=TIME_LIMIT_S)
    schedule = request.schedule()

    def work(listener: Listener) -> Explanation | NetExplanation:
        name = layer
        if described := lone.description_in(flags):
            device = request.device_options()
            plan = lone.lone_plan(described, request, listener, request.net_options())
            name = layer or LONE_LAYER
        else:
            plan, device = request.prepared(listener)
        if name is None:
            return explain_net(plan, device, schedule, listener.progress)
        return explain_layer(plan, find_step(plan, name), device, schedule, listener.progress)

    return run_with_listener(work)


_ONLY_FOR_RUNS = ("iterations", "warmup", "time_limit", "seed", "weights")
_KEYWORDS = [name for name in ONE_RUN if name not in _ONLY_FOR_RUNS]


def inspect(model: Model, **flags: Any) -> Inspection:
    """Show shapes, parameters, MACs, gradients and memory, without running.

    `model` is a file, a bundled name, a prototxt's text or a `Net`. The keywords are the command's
    flags:

        inspect("caffenet", batch=16, inference=True)
    """
    check_keywords("inspect", flags, _KEYWORDS)
    load_plugins(flags)
    request = request_for(model, flags)

    def work(listener: Listener) -> Inspection:
        return inspect_plan(*request.prepared(listener))

    return run_with_listener(work)


def report(file: Path, *, batch: int | None = None, batch_axis: int | str | None = None) -> Record:
    """Open whatever a saved file holds: a run, a comparison, a sweep or an explanation.

    A log of `caffe time` that has several runs gives a comparison of them. `batch` and
    `batch_axis` are for a log that does not show its own.
    """
    every_run, _ = files.load_every_and_last(arguments.path("file", file), batch, batch_axis)
    return warned_if_wrong(every_run)


def load_result(path: Path) -> Result:
    """Open a result saved as JSON, or a log of `caffe time`."""
    return warned_if_wrong(files.load_result(path))


def sweep(
    model: Model | None = None,
    over: Mapping[str, Iterable[float]] | str | None = None,
    **flags: Any,
) -> Sweep:
    """Time a net, or one convolution, over a range of one setting; find the crossover.

    `model` is a file, a bundled name, a prototxt's text or a `Net`. `over` varies batch, width,
    size, threads, kernel or filters. The other keywords are the command's flags too, and `conv`,
    `devices`, `precision`, `layout`, `launch` and `fuse` take lists:

        sweep("lenet", over={"batch": [1, 8, 64]}, conv=["im2col", "dft"], iterations=10)
        sweep(input=(16, 64, 28, 28), filters=64, over={"kernel": [1, 3, 5]})
    """
    check_keywords("sweep", flags, [*RIVALS, *lone.KEYWORDS])
    name, values = _axis(over)
    load_plugins(flags)
    request = request_for(model, flags)
    schedule = request.schedule()
    rivals_of(request, engines_by_default=False)  # wrong lists are refused before a file is read

    def work(listener: Listener) -> Sweep:
        plan_at, net = _planner(baseline_of(request), lone.description_in(flags), name, listener)
        rivals = with_precisions_shown(rivals_of(request, engines_by_default=False, net=net))
        return run_sweep(plan_at, rivals, name, values, schedule, listener.progress)

    return run_with_listener(work)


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
    request: Request, described: lone.Description, over: str, listener: Listener
) -> tuple[Callable[[float], Plan], NetSpec | None]:
    """Also the net, unless it is a lone convolution."""
    options = request.net_options()
    if over in ("kernel", "filters"):
        other = "filters" if over == "kernel" else "kernel"
        if request.model is not None or not {"input", other} <= set(described):
            remedy = f"Give -input N,C,H,W and -{other}, and no -model."
            raise InputError(f"-over {over} is for a lone convolution.", remedy=remedy)
        return lambda value: lone.lone_plan(
            described | {over: [int(value)]}, request, listener, options
        ), None
    if described:
        return varying(partial(lone.lone_plan, described, request, listener), options, over), None
    request = request.in_own_mode(listener)
    options = request.net_options()
    net = request.spec(options, listener)
    return varying(partial(make_plan, net), options, over), net
