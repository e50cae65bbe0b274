"""`layertime.compare`"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from layertime.api.keywords import RIVALS, Model, check_keywords, load_plugins, request_for
from layertime.api.listeners import Listener, run_with_listener
from layertime.api.net import Net
from layertime.api.request import (
    Path,
    Request,
    baseline_of,
    one_or_more,
    rivals_of,
    with_precisions_shown,
)
from layertime.errors import InputError, Kind, Problem
from layertime.errors.places import shown_name
from layertime.graph.plan import Plan
from layertime.graph.planner import make_plan
from layertime.graph.refusals import with_advice
from layertime.measure.rivals import FUSION_LABELS, Rival, time_rivals
from layertime.readers.loading import is_prototxt_text
from layertime.results.comparison import Comparison
from layertime.results.matching import distinct
from layertime.results.result import Result
from layertime.saved.files import load_comparison
from layertime.spec.netspec import NetSpec
from layertime.support import arguments, files
from layertime.support.units import listing, shape_text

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


def compare(*models: Model | Result | Sequence[Model | Result], **flags: Any) -> Comparison:
    """Say which is faster, where, and whether that is real. The first rival is the baseline.

    A model is a file, a bundled name, a prototxt's text or a `Net`. The keywords are the command's
    flags. Several models, and the lists in `conv`, `devices`, `precision`, `layout`, `launch` and
    `fuse`, run interleaved; with none of them, the device's engines do. Results, and files that end
    in .json or .log, are compared as they were timed.

        compare("caffenet", conv=["im2col", "dft"], batch=16)
        compare("old.onnx", "new.onnx", inference=True)
        compare("old.json", time_net(net))
    """
    check_keywords("compare", flags, ["model", *RIVALS])
    given = [each for model in (*models, flags.get("model")) for each in one_or_more(model)]
    if not given:
        raise InputError("There is nothing to compare.", remedy="Give a model, or several results.")

    def work(listener: Listener) -> Comparison:
        if not listener.is_command and any(map(_has_been_timed, given)):
            return _of_results(given, flags)
        load_plugins(flags)
        plan, rivals = _rivals(given, flags, listener)
        listener.expect_runs([rival.label for rival in rivals])
        return time_rivals(plan, rivals, request_for(None, flags).schedule(), listener.progress)

    return run_with_listener(work)


def refuse_flags_of_a_run(given: Iterable[str], for_reading: Sequence[str]) -> None:
    """Saved results take only the flags for reading and showing them, so a new flag is refused."""
    if unused := [name for name in given if name not in for_reading]:
        raise InputError(
            f"Results are compared as they were timed, so {listing(unused)} cannot change them.",
            remedy=f"Leave {'it' if len(unused) == 1 else 'those'} out, or give the models.",
        )


def _has_been_timed(given: object) -> bool:
    if isinstance(given, str | os.PathLike):
        return files.extension_of(os.fsdecode(given)) in ("json", "log")
    return isinstance(given, Result)


def _of_results(given: list[Any], flags: Mapping[str, Any]) -> Comparison:
    if not all(map(_has_been_timed, given)):
        raise InputError(
            "Give either models, to run now, or results and files that end in .json or .log.",
            remedy="To set a model against a result, time it first, with time_net.",
        )
    refuse_flags_of_a_run(flags, for_reading=("model", "batch", "batch_axis"))
    saved = [each if isinstance(each, Result) else arguments.path("a file", each) for each in given]
    return load_comparison(saved, flags.get("batch"), batch_axis=flags.get("batch_axis"))


def _rivals(
    models: list[Model], flags: Mapping[str, Any], listener: Listener
) -> tuple[Plan, list[Rival]]:
    """The baseline's plan, and every model under every combination of options."""
    # A model that is given twice has one plan, so its rivals get the same weights, and are checked.
    keys = [model if isinstance(model, str | os.PathLike) else id(model) for model in models]
    requests = {key: request_for(model, flags) for key, model in zip(keys, models, strict=True)}
    # Wrong lists are refused before a file is read.
    counts = [len(rivals_of(request, len(models) == 1)) for request in requests.values()]
    if len(models) == counts[0] == 1:
        remedy = "List more, as in -conv im2col,auto, or give another -model."
        if isinstance(models[0], Net):
            remedy = 'List more, as in conv=["im2col", "dft"].'
            if not flags.get("conv"):
                remedy = f"A Net brings its own engine. {remedy}"
        raise InputError("There is only one rival.", remedy=remedy)
    plans = plans_for_a_race(requests, listener)
    setups = {key: rivals_of(requests[key], len(models) == 1, plans[key].spec) for key in plans}
    for key, plan in plans.items():
        listener.remark(*plan.remarks(setups[key][0].options))
    if len(models) == 1:
        return plans[keys[0]], with_precisions_shown(setups[keys[0]])
    names = _names(plans, listener)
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


def _names(plans: Mapping[Key, Plan], listener: Listener) -> dict[Key, str]:
    """A file goes by its name, with its folder if that is needed. Any other, by the net's name."""
    paths: dict[Key, str] = {
        key: os.fsdecode(key)
        for key in plans
        if isinstance(key, str | os.PathLike) and (listener.is_command or not is_prototxt_text(key))
    }
    return {
        key: shown_name(paths[key], among=paths.values()) if key in paths else plan.name
        for key, plan in plans.items()
    }
