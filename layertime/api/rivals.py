"""Who races in `compare` and `sweep`: each model under each combination of the lists, labelled."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from layertime.api.listeners import Listener
from layertime.api.request import ModelText, Path, Request
from layertime.errors import InputError, Kind, Problem
from layertime.errors.places import shown_name
from layertime.graph.plan import Plan
from layertime.graph.planner import make_plan
from layertime.graph.refusals import with_advice
from layertime.measure.rivals import FUSION_LABELS, Rival, combine_rivals
from layertime.options.engines import OURS, engine_names
from layertime.options.records import ONLY_OURS, device_kind
from layertime.results.matching import distinct
from layertime.spec.netspec import NetSpec
from layertime.support import arguments
from layertime.support.units import shape_text

Key = Path | ModelText | int  # of a model: its name or text, or else its identity


def race_of(request: Request, listener: Listener) -> tuple[Plan, list[Rival]]:
    """The baseline's plan, and every model under every combination of options."""
    models = request["model"]
    # A model that is given twice has one plan, so its rivals get the same weights, and are checked.
    keys = [m if isinstance(m, str | os.PathLike | ModelText) else id(m) for m in models]
    requests = {key: request.for_model(model) for key, model in zip(keys, models, strict=True)}
    # Wrong lists are refused before a file is read.
    counts = [len(rivals_of(each, len(models) == 1)) for each in requests.values()]
    if len(models) == counts[0] == 1:
        remedy = "List more, as in -conv im2col,auto, or give another -model."
        if isinstance(models[0], Request) and not request.given.get("conv"):
            remedy = f"A Net brings its own engine. {remedy}"
        raise InputError("There is only one rival.", remedy=remedy)
    plans = _plans_for_a_race(requests, listener)
    setups = {key: rivals_of(requests[key], len(models) == 1, plans[key].spec) for key in plans}
    for key, plan in plans.items():
        listener.remark(*plan.remarks(setups[key][0].options))
    if len(models) == 1:
        return plans[keys[0]], with_precisions_shown(setups[keys[0]])
    names = _model_names(plans)
    setups_differ = len({setup.label for each in setups.values() for setup in each}) > 1
    labels, rivals, net_names = [], [], []
    for key in keys:
        for setup in setups[key]:
            labels.append(f"{names[key]} {setup.label}" if setups_differ else names[key])
            rivals.append(replace(setup, plan=plans[key]))
            net_names.append(names[key])
    pairs = zip(rivals, distinct(_told_apart(labels, net_names, rivals)), strict=True)
    labelled = [replace(rival, label=label) for rival, label in pairs]
    return plans[keys[0]], with_precisions_shown(labelled)


def rivals_of(
    request: Request, engines_by_default: bool, net: NetSpec | None = None
) -> list[Rival]:
    """In a list of runtimes, the options of our own kernels go to those alone."""
    runtimes, rivals = _names(request, "runtime") or [OURS], []
    for runtime in runtimes:
        own = request.having(runtime=runtime)
        if runtime != OURS and OURS in runtimes:
            own = own.having(**dict.fromkeys(ONLY_OURS))
        found = _rivals_in(own, engines_by_default and runtimes == [OURS], net)
        for rival in found:
            if runtimes != [OURS]:
                rival = replace(rival, label=f"{runtime} {rival.label}" if found[1:] else runtime)
            rivals.append(rival if runtime == OURS else replace(rival, fuse=False))
    labels = distinct([rival.label for rival in rivals])
    return [replace(rival, label=label) for rival, label in zip(rivals, labels, strict=True)]


def _rivals_in(request: Request, engines_by_default: bool, net: NetSpec | None) -> list[Rival]:
    """Without -precision, each runs in the one that the net has by default on its device."""
    base = request.having(conv=None, precision=None, layout=None, launch=None).device_options()
    gpus = [_gpu_of(device) for device in arguments.listed(request["devices"])]
    if gpus and base.gpu is not None:
        raise InputError("Give -gpu or -devices, not both.")
    gpus = gpus or [base.gpu]
    engines = _names(request, "conv")
    stated = _names(request, "precision")
    precisions = stated or [base.precision]

    def precision_on(gpu: int | None) -> str:
        return net.precision_under(replace(base, gpu=gpu)) if net and not stated else precisions[0]

    layouts, launches = _names(request, "layout"), _names(request, "launch")
    switches = request.fusions()
    nothing_else_varies = not (
        gpus[1:] or precisions[1:] or layouts[1:] or launches[1:] or switches[1:]
    )
    if engines_by_default and not engines and nothing_else_varies:
        engines = list(engine_names(device_kind(gpus[0]), precision_on(gpus[0])))
    rivals = combine_rivals(
        base, gpus, engines or [None], precisions, layouts or [None], launches or [None], switches
    )
    if stated:
        return rivals
    own = [replace(rival.options, precision=precision_on(rival.options.gpu)) for rival in rivals]
    return [replace(rival, options=options) for rival, options in zip(rivals, own, strict=True)]


def _names(request: Request, option: str) -> list[str]:
    return arguments.names(f"-{option}", arguments.listed(request.given.get(option)))


def _gpu_of(device: object) -> int | None:
    if not isinstance(device, str):
        return arguments.count('each of -devices, unless it is "cpu",', device, 0)
    name = device.strip()
    if name.lower() == "cpu":
        return None
    number = name.lower().removeprefix("gpu").strip(" :")
    if not (number.isascii() and number.isdigit() and len(number) < 6):
        raise InputError(
            f"-devices has {name or 'an empty name'}.", remedy="Write cpu or a GPU's number: cpu,0."
        )
    return int(number)


def baseline_of(request: Request) -> Request:
    """Of the lists, only `fuse` has a say in the plan."""
    return request.having(fuse=request.fusions()[:1])


def _plans_for_a_race(requests: Mapping[Key, Request], listener: Listener) -> dict[Key, Plan]:
    opened = {key: baseline_of(request).in_own_mode() for key, request in requests.items()}
    own_modes = {request.wants_inference for request in opened.values()}
    if True in own_modes:
        opened = {key: request.forward_only() for key, request in opened.items()}
    try:
        plans = _plans(opened, listener)
    except InputError as error:
        cause = "One model is for inference, so all run in phase TEST."
        advice = [Problem(Kind.NOTE, cause, "To train them all, pass -phase TRAIN.")]
        is_forced = len(own_modes) > 1 and error.problems[0].kind is Kind.MISSING_BLOB
        raise with_advice(error, advice if is_forced else []) from None
    chosen = [plan.batch for plan in plans.values() if _has_chosen_batch(plan)]
    if chosen:  # a Net that was left at its own batch, beside one that was not, is meant so
        chosen += [plans[key].batch for key in plans if isinstance(opened[key]["model"], NetSpec)]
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
                plans[key] = request.having(shape=shapes).plan(listener)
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


def _has_chosen_batch(plan: Plan) -> bool:
    return bool(plan.options.batch) or not plan.options.shape.keys().isdisjoint(plan.batching.axes)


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


def _at_batch(plan: Plan, batch: int) -> Plan:
    if plan.batch in (batch, None):
        return plan
    assert plan.spec
    changed = make_plan(plan.spec, replace(plan.options, batch=batch))
    cause = f"all models race at batch {batch}, and {plan.name} alone would run at {plan.batch}."
    changed.notes.append(Problem(Kind.NOTE, cause, "To choose another, pass -batch."))
    return changed


def _model_names(plans: Mapping[Key, Plan]) -> dict[Key, str]:
    """A file goes by its name, with its folder if that is needed. Any other, by the net's name."""
    paths: dict[Key, str] = {k: os.fsdecode(k) for k in plans if isinstance(k, str | os.PathLike)}
    return {
        key: shown_name(paths[key], among=paths.values()) if key in paths else plan.name
        for key, plan in plans.items()
    }


def with_precisions_shown(rivals: list[Rival]) -> list[Rival]:
    """Rivals may differ in that although no flag says so, and then their labels must."""
    if len({rival.options.precision for rival in rivals}) == 1:
        return rivals
    return [
        rival
        if rival.options.precision in rival.label.split()
        else replace(rival, label=f"{rival.label} {rival.options.precision}")
        for rival in rivals
    ]


def _told_apart(labels: list[str], net_names: list[str], rivals: list[Rival]) -> list[str]:
    """Nets of one name may have been made with different keywords."""
    devices = _what_differs(labels, [_device_words(rival) for rival in rivals])
    nets = _what_differs(net_names, [_net_words(rival) for rival in rivals])
    return ["".join(parts) for parts in zip(labels, devices, nets, strict=True)]


def _what_differs(names: list[str], settings: list[list[str]]) -> list[str]:
    """For each, the words that those of its name do not all share, with a space before each."""
    endings = []
    for name, own in zip(names, settings, strict=True):
        namesakes = [its for other, its in zip(names, settings, strict=True) if other == name]
        words = [word for i, word in enumerate(own) if any(its[i] != word for its in namesakes)]
        endings.append("".join(f" {word}" for word in words if word))
    return endings


def _net_words(rival: Rival) -> list[str]:
    assert rival.plan
    net = rival.plan.options
    return [
        f"batch {net.batch}" if net.batch else "",
        " ".join(shape_text(shape) for shape in net.shape.values()),
        f"width {net.width:g}",
        net.phase,
        f"backward {net.backward}",
    ]


def _device_words(rival: Rival) -> list[str]:
    assert rival.plan
    device, net = rival.options, rival.plan.options
    return [
        "cpu" if device.gpu is None else f"gpu {device.gpu}",
        device.precision,
        device.gpu_layout or "",
        device.gpu_launch or "",
        f"threads {device.threads}" if device.threads else "",
        FUSION_LABELS[net.fuse if rival.fuse is None else rival.fuse],
    ]
