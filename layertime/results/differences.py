"""Says in words how two runs differ."""

from __future__ import annotations

from collections.abc import Sequence

from layertime.results.matching import Pair
from layertime.results.result import UNKNOWN, Result
from layertime.results.same_work import other_window, same_gradients
from layertime.units import count_text, listing, shape_text, share_of_batch

GRADIENTS = {
    "all": "all gradients",
    "parameters": "parameter gradients only",
    "none": "no gradients",
    "unknown": "unknown gradients",
}
_MACHINE_FACTS = ("device", "name", "threads", "blas", "numpy", "cupy", "cuda", "cudnn", "driver")
_SOFTWARE_FACTS = ("python", "layertime", "tool")


def partial_text(a: Result, b: Result) -> str:
    names = sorted(set(a.net.skipped) ^ set(b.net.skipped))
    which = f"only one leaves out {listing(names)}" if names else "they leave out different layers"
    return f"a net is partial: {which}"


def other_batch_text(a: Result, b: Result) -> str:
    old, new = (run.net.batch or UNKNOWN for run in (a, b))
    flag = "-batch" if a.net.batch and b.net.batch else "-batch-axis and -batch"
    return f"the nets differ, and have the batches {old} and {new} (time both at one, with {flag})"


def other_net_text(pairs: Sequence[Pair]) -> str:
    names = [layer.name for old, new in pairs if (layer := new or old)]
    text = f"the nets differ in {listing(list(dict.fromkeys(names)))}"
    for old, new in pairs:
        if old and new and other_window(old, new):
            return f"{text} ({new.name} has {old.geometry} against {new.geometry})"
    return text


def other_gradients_text(a: Result, b: Result, names: Sequence[str]) -> str:
    if same_gradients(a, b):
        return f"backward differs in {listing(names)}"
    modes = {a.settings.gradients, b.settings.gradients}
    if UNKNOWN in modes and "none" not in modes:
        return "backward may differ: a log does not say which gradients it computed"
    first, second = (GRADIENTS.get(run.settings.gradients, "other gradients") for run in (a, b))
    return f"backward differs: {first} against {second}"


def differences(a: Result, b: Result, nets_differ: bool) -> list[str]:
    old, new = (_facts(run, nets_differ) for run in (a, b))
    return [
        f"{name}: {old[name]} → {new[name]}"
        for name in old
        if name in new and old[name] != new[name] and UNKNOWN not in (old[name], new[name])
    ]


def _facts(run: Result, with_work: bool) -> dict[str, str]:
    settings = run.settings
    facts = {"net": run.net.name, "batch": str(run.net.batch or UNKNOWN)}
    if with_work and run.ceilings:  # a log does not count its work
        facts |= {"width": f"{settings.width:g}", **_work(run)}
    facts |= {name: getattr(settings, name) for name in ("conv", "precision", "backward", "phase")}
    facts["fuse"] = "on" if settings.fuse else "off"
    facts |= {name: getattr(settings, name) or UNKNOWN for name in ("layout", "launch")}
    for name in _MACHINE_FACTS + _SOFTWARE_FACTS:
        if run.machine.get(name) is not None:
            facts["hardware" if name == "name" else name] = str(run.machine[name])
    return facts


def _work(run: Result) -> dict[str, str]:
    first, layers = run.layers[0], run.layers
    flops = sum(layer.forward.flops or 0 for layer in layers) / (run.net.batch or 1)
    image = [size for axis, size in enumerate(first.shape or ()) if axis != run.net.batch_axis]
    return {
        "input": shape_text(image) if image else UNKNOWN,
        f"forward FLOPs {share_of_batch(run.net.batch)}": count_text(flops),
        "parameters": count_text(sum(x.parameters - x.shared_parameters for x in layers)),
    }
