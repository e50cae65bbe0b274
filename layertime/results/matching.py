"""Which layers of two runs belong together, and how the runs' work differs."""

from __future__ import annotations

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

from layertime.layers.base import find_type
from layertime.options.engines import RUNTIMES
from layertime.results.result import UNKNOWN, LayerResult, Result
from layertime.support.units import count_text, listing, shape_text, share_of_batch

# The types whose FLOPs the first release counted otherwise, in some of their modes.
RECOUNTED_TYPES = frozenset(
    "Bias DetectionOutput Embed Interp LSTM MVN PriorBox RNN Scale Upsample".split()  # noqa: SIM905
)
GRADIENTS = {
    "all": "all gradients",
    "parameters": "parameter gradients only",
    "none": "no gradients",
    "unknown": "unknown gradients",
}
_MACHINE_FACTS = ("device", "name", "threads", "blas", "numpy", "cupy", "cuda", "cudnn", "driver")
_SOFTWARE_FACTS = ("python", *RUNTIMES, "tool")
Pair = tuple[LayerResult | None, LayerResult | None]

# Each is tried on the layers that are still single. None matches nothing.
_KEYS: Sequence[Callable[[LayerResult], Hashable]] = (
    lambda x: x.name,
    lambda x: (x.type, *x.shape[1:], x.parameters, x.geometry) if x.shape else None,
    lambda x: (x.type, *x.shape[1:]) if x.shape else None,
    lambda x: (x.type, x.parameters) if x.parameters else None,  # at another input size
)


def match_layers(a: Result, b: Result) -> list[Pair]:
    """Each of `b`'s layers with its partner in `a`, if it has one; then the rest of `a`'s.

    Partners are found by name, and then by type, shape and order.
    """
    partners: dict[int, int] = {}
    for key_of in _KEYS:
        taken = set(partners.values())
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for index, layer in enumerate(a.layers):
            if index not in taken and layer.name not in b.net.untimed:
                waiting[key_of(layer) or None].append(index)
        waiting.pop(None, None)
        for index, layer in enumerate(b.layers):
            is_single = index not in partners and layer.name not in a.net.untimed
            if is_single and (queue := waiting.get(key_of(layer) or None)):
                partners[index] = queue.popleft()
    pairs: list[Pair] = [
        (a.layers[partners[index]] if index in partners else None, layer)
        for index, layer in enumerate(b.layers)
    ]
    taken = set(partners.values())
    return pairs + [(layer, None) for index, layer in enumerate(a.layers) if index not in taken]


def distinct(labels: Sequence[str]) -> list[str]:
    """The labels, with repeats numbered."""
    return [label if not count else f"{label} ({count + 1})" for label, count in counted(labels)]


def counted(names: Sequence[str]) -> list[tuple[str, int]]:
    """Each name, and how often it has come before."""
    seen: Counter[str] = Counter()
    pairs = []
    for name in names:
        pairs.append((name, seen[name]))
        seen[name] += 1
    return pairs


def recounted(run: Result, race: Sequence[Result]) -> Result:
    """Runs on one input have one batch. Earlier releases always took its first axis for that."""
    nets = [other.net for other in race if _input(run) and _input(run) == _input(other)]
    net = max(nets, key=lambda net: (net.batch_axis != 0, bool(net.batch)), default=run.net)
    if net.batch_axis == run.net.batch_axis:
        return run
    return replace(
        run,
        net=replace(run.net, batch=net.batch, batch_axis=net.batch_axis),
        energy=run.energy and run.energy.at_batch(None),
        notes=[note for note in run.notes if "images/s count the steps" not in note],
    )


def batch_ratio(a: Result, b: Result) -> float:
    """How many of run `b`'s passes take as many images as one of `a`'s."""
    return a.net.batch / b.net.batch if a.net.batch and b.net.batch else 1


def _input(run: Result) -> list[int] | None:
    return run.layers[0].shape if run.layers else None


def has_same_batch(a: Result, b: Result) -> bool:
    return batch_ratio(a, b) == 1 if a.net.batch and b.net.batch else _input(a) == _input(b)


def has_same_images(a: Result, b: Result) -> bool:
    """By size, as far as both say. Four images of half the side are as much work as one."""
    old, new = a.layers[0], b.layers[0]
    if not (old.shape and new.shape and old.type == new.type):
        return True
    return math.isclose(math.prod(old.shape), math.prod(new.shape) * batch_ratio(a, b))


def scope_of(a: Result, b: Result, old: LayerResult | None, new: LayerResult) -> str:
    """What `old`, of run `a`, and `new` ran alike: "both" directions, "forward", or "none"."""

    def alike(x: int | None, y: int | None) -> bool:
        """Equal for each image, or equal outright: PriorBox, for one, ignores the batch."""
        if x is None or y is None:
            return True
        return x == y or math.isclose(x, y * batch_ratio(a, b), rel_tol=1e-3)

    if old is None:
        return "none"
    if old.shape and new.shape and not alike(math.prod(old.shape), math.prod(new.shape)):
        return "none"
    if old.forward.flops is None or new.forward.flops is None:  # from a log
        if _is_another_layer(old, new):
            return "none"
        return "both" if same_gradients(a, b) and _same_backward(old, new) else "forward"
    if old.type != new.type or _other_window(old, new):
        return "none"
    if not _counted_alike(old, new):  # no counts to go by
        if old.parameters != new.parameters:
            return "none"
        return "both" if same_gradients(a, b) else "forward"
    if not alike(old.forward.flops, new.forward.flops):
        return "none"
    if old.backward and new.backward:
        return "both" if alike(old.backward.flops, new.backward.flops) else "forward"
    return "forward" if old.backward or new.backward else "both"


def same_gradients(a: Result, b: Result) -> bool:
    return a.settings.gradients == b.settings.gradients != UNKNOWN


def _counted_alike(a: LayerResult, b: LayerResult) -> bool:
    """Whether a difference in their FLOPs would mean a difference in their work."""
    same_release = bool(a.forward.stage_work) == bool(b.forward.stage_work)
    return same_release or RECOUNTED_TYPES.isdisjoint(a.type.split("+"))


def _other_window(old: LayerResult, new: LayerResult) -> bool:
    return bool(old.geometry and new.geometry) and old.geometry != new.geometry


def _is_another_layer(old: LayerResult, new: LayerResult) -> bool:
    """By whatever both state. A log may state nothing, and that is no difference."""
    if old.parameters and new.parameters and old.parameters != new.parameters:
        return True
    old_type, new_type = find_type(old.type), find_type(new.type)
    if old_type and new_type and old_type[1] is not new_type[1]:
        return True
    return _other_window(old, new)


def _same_backward(old: LayerResult, new: LayerResult) -> bool:
    if {old.needs_backward, new.needs_backward} == {True, False}:
        return False
    if old.gradients is not None and new.gradients is not None:
        return old.gradients == new.gradients
    return _fits(old.needs_backward, new) and _fits(new.needs_backward, old)


def _fits(needs_backward: bool | None, other: LayerResult) -> bool:
    """Whether what a log says of a layer can hold for that layer of a measured result."""
    if needs_backward is None or other.forward.flops is None:
        return True
    if needs_backward:
        return other.backward is not None
    found = find_type(other.type)
    return other.backward is None or bool(found and found[1].ignores_propagate_down)


def learns_alike(old: LayerResult, new: LayerResult) -> bool:
    """False if one of them is known to be frozen and the other not."""
    if old.gradients is None or new.gradients is None or not (old.parameters and new.parameters):
        return {old.needs_backward, new.needs_backward} != {True, False}
    return ("parameters" in old.gradients) == ("parameters" in new.gradients)


def partial_text(a: Result, b: Result) -> str:
    names = sorted(set(a.net.skipped) ^ set(b.net.skipped))
    which = f"only one leaves out {listing(names)}" if names else "they leave out different layers"
    return f"a net is partial: {which}"


def other_batch_text(a: Result, b: Result) -> str:
    old, new = (run.net.batch or UNKNOWN for run in (a, b))
    flag = "-batch" if a.net.batch and b.net.batch else "-batch-axis and -batch"
    return f"the nets differ, and have the batches {old} and {new} (time both at one, with {flag})"


def other_net_text(pairs: Sequence[Pair], shown: Mapping[str, str]) -> str:
    names = [shown[layer.name] for old, new in pairs if (layer := new or old)]
    text = f"the nets differ in {listing(list(dict.fromkeys(names)))}"
    for old, new in pairs:
        if old and new and _other_window(old, new):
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
    if run.ceilings:  # of a log, `tool` says it
        facts["runtime"] = settings.runtime
    if settings.conv == settings.runtime:
        del facts["conv"]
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
