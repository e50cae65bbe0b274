"""`verify_net` tests the very kernels that will be timed, once the net is set up.

Each layer is judged on its own input against the plain version in float64. So errors do not build
up along the net, and it shows which of two rivals that disagree is the wrong one.
"""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import accumulate

from layertime.backends.kernel import AnyKernel, Idle, Kernel
from layertime.backends.plain import Plain
from layertime.binding.bound import BoundNet
from layertime.binding.filling import fill_loss_weights
from layertime.errors import InputError
from layertime.graph.plan import Plan, Step
from layertime.layers.base import Tensors
from layertime.layers.batch_norm import Normalizing
from layertime.layers.convolution import Convolution
from layertime.layers.fused import FusedConvolution
from layertime.plugins.kernels import PluginLayer
from layertime.support.progress import Progress, silent
from layertime.support.units import listing
from layertime.verify.convolution import check_convolution, check_first_images, check_mix
from layertime.verify.fold import convolution_of, with_fold
from layertime.verify.layer import layer_agreement
from layertime.verify.plugins import check_engine, check_slope, plugin_behind
from layertime.verify.reference import CheckResult, on_first_images, with_margin

MOST_MACS = 10**10  # for all checks on first images together: a few seconds of NumPy
MOST_VALUES = 2**18  # a larger layer is tried on its first images
LEAST_STATISTICS = 16  # on fewer values, BatchNorm's gradient is little but rounding

Method = Callable[[Plan, AnyKernel, Tensors], CheckResult | None]
Alike = list[AnyKernel]  # they run the very same code, so the first stands for all
Checks = Iterator[tuple[Alike, CheckResult | None]]  # None if it could not tell


class Scope(Enum):
    """Which kernels a run's conclusions rest on."""

    UNTRUSTED = auto()  # plug-ins, a GPU's convolutions and fusions, and what `auto` fell back on
    ENGINES = auto()  # also all convolutions and fusions: rivals that share their other kernels
    EVERY_LAYER = auto()


@dataclass
class Findings:
    wrong: dict[Step, CheckResult] = field(default_factory=dict)
    dropped_engines: set[str] = field(default_factory=set)  # by `auto`, which found them wrong
    warnings: list[str] = field(default_factory=list)
    was_checked: bool = False  # as thoroughly as a rival is

    def __or__(self, other: Findings) -> Findings:
        return Findings(
            self.wrong | other.wrong,
            self.dropped_engines | other.dropped_engines,
            list(dict.fromkeys(self.warnings + other.warnings)),
            self.was_checked or other.was_checked,
        )


def verify_net(
    net: BoundNet, scope: Scope = Scope.UNTRUSTED, progress: Progress = silent
) -> Findings:
    wrong: dict[AnyKernel, CheckResult] = {}
    undecided = []
    for alike, found in (*_check_convolutions(net, scope, progress), *_check_others(net, scope)):
        if found is None:
            undecided += alike
        elif not found.passed:
            wrong = dict.fromkeys(alike, found) | wrong
    wrong = {kernel: wrong[kernel] for kernel in net.kernels if kernel in wrong}
    return Findings(
        # A user's layer may mean to stray from its slope, as a straight-through estimator does.
        wrong={k.step: found for k, found in wrong.items() if not isinstance(k.layer, PluginLayer)},
        dropped_engines={engine for kernel in net.kernels for engine in kernel.dropped},
        warnings=[*_about_wrong(wrong), *_about_undecided(undecided), *_about_dropped(net)],
        was_checked=scope is not Scope.UNTRUSTED,
    )


def _check_convolutions(net: BoundNet, scope: Scope, progress: Progress) -> Checks:
    due: dict[Step, list[tuple[Method, Alike]]] = defaultdict(list)
    for method, alike in _methods(net, scope):
        due[alike[0].step].append((method, alike))
    if not due:
        return
    with net.running():
        for done, (kernel, t) in enumerate(net.visit(due)):
            progress("checking", done, len(due))
            for method, alike in due[kernel.step]:
                found = with_fold(kernel, t, method(net.plan, *convolution_of(kernel, t)))
                if found and method is check_first_images:
                    _show_error(alike, f"{found.error:.1e}, with {found.tolerance:.0e} allowed")
                yield alike, found
        fill_loss_weights(net)


def _methods(net: BoundNet, scope: Scope) -> Iterator[tuple[Method, Alike]]:
    """Each check that is due, and of which convolutions."""
    groups = _alike_convolutions(net)
    costs = accumulate(on_first_images(first.step).layer.macs for first, *_ in groups)
    for alike, cost in zip(groups, costs, strict=True):
        _show_error(alike, "not checked")
        if net.device.needs_verifying and cost <= MOST_MACS:
            yield check_first_images, alike
        if scope is not Scope.UNTRUSTED and not alike[0].in_fp32:
            yield check_mix, alike
    for kernel in net.kernels:
        if kernel.is_plugin and not isinstance(kernel.layer, PluginLayer):
            yield check_engine, [kernel]  # one that keeps what it has seen is right only once
        elif kernel.dropped:  # the last engine that remained may be wrong too
            yield check_convolution, [kernel]


def _show_error(alike: Alike, text: str) -> None:
    for kernel in alike:
        if kernel.algorithms:  # a library chose them, and some round far more than others
            kernel.details["error"] = text


def _check_others(net: BoundNet, scope: Scope) -> Checks:
    for kernel in net.kernels:
        if isinstance(kernel.layer, PluginLayer) and kernel.step.runs_backward:
            yield [kernel], check_slope(kernel)
    doubts_fusions = scope is not Scope.UNTRUSTED or net.device.needs_verifying
    for alike in _alike_others(net):
        if scope is Scope.EVERY_LAYER or (doubts_fusions and alike[0].step.members):
            step = _smaller(alike[0].step)
            norm = getattr(step.layer, "norm", step.layer)
            if not (isinstance(norm, Normalizing) and norm.count < LEAST_STATISTICS):
                yield alike, with_margin(layer_agreement(net.plan, step, net.device.options))


def _smaller(step: Step) -> Step:
    if math.prod(step.bottoms[0].shape) > MOST_VALUES and all(e.shape for e in step.bottoms):
        with contextlib.suppress(InputError):  # it works along its first axis
            return on_first_images(step)
    return step


def _alike_convolutions(net: BoundNet) -> list[Alike]:
    """The built-in ones, the smallest first."""
    groups: dict[object, Alike] = defaultdict(list)
    for kernel, t in net.layers():
        head, _ = convolution_of(kernel, t)
        layer = head.layer
        if isinstance(layer, Convolution) and layer.on_images and not kernel.is_plugin:
            tail = tuple(map(_settings_of, kernel.step.members[1:]))
            code = (head.engine, head.step.wanted, tail, *head.algorithms.values())
            groups[type(layer), layer.conv, code].append(kernel)
    return sorted(groups.values(), key=lambda group: group[0].layer.macs)


def _alike_others(net: BoundNet) -> list[Alike]:
    """The tuned kernels other than convolutions."""
    groups: dict[str, Alike] = defaultdict(list)
    for kernel in net.kernels:
        step, convolves = kernel.step, isinstance(kernel.layer, Convolution | FusedConvolution)
        if not (isinstance(kernel, Plain | Idle) or convolves or kernel.is_plugin):
            key = (type(kernel), step.layer.bottoms, step.wanted, _settings_of(step))
            groups[repr(key)].append(kernel)
    return list(groups.values())


def _settings_of(step: Step) -> str:
    """Equal for the steps that compute the same function of their bottoms and parameters."""
    layers = [member.layer for member in step.members or [step]]
    return repr([(type(x), x.config.values if x.block else len(x.tops)) for x in layers])


def _about_wrong(wrong: dict[AnyKernel, CheckResult]) -> Iterator[str]:
    by_culprit: dict[str, Alike] = defaultdict(list)
    for kernel, found in wrong.items():
        by_culprit[_culprit(kernel, found)].append(kernel)
    for culprit, kernels in by_culprit.items():
        names, first = [kernel.step.name for kernel in kernels], wrong[kernels[0]]
        yield (
            f"{culprit} is wrong in {listing(names)}: the {first.array} of {names[0]} is "
            f"{first.fault}."
        )


def _culprit(kernel: AnyKernel, found: CheckResult) -> str:
    if kernel.is_plugin:
        return plugin_behind(kernel)
    if found.engine == Kernel.engine:
        return "The tuned kernel"
    return f"The engine {found.engine}" + (f" ({found.algorithm})" if found.algorithm else "")


def _about_undecided(kernels: list[AnyKernel]) -> Iterator[str]:
    """Of plug-ins only: for our own kernels, the cause gets a warning as it arises."""
    plugins = {k.step.name: isinstance(k.layer, PluginLayer) for k in kernels if k.is_plugin}
    if names := [name for name, is_layer in plugins.items() if not is_layer]:
        yield f"The engine could not be checked in {listing(names)}: a bias is not finite."
    if names := [name for name, is_layer in plugins.items() if is_layer]:
        yield (
            f"The plug-in's backward could not be checked in {listing(names)}. That needs a "
            "forward whose results are finite, in float64 and not random."
        )


def _about_dropped(net: BoundNet) -> Iterator[str]:
    names: dict[tuple[str, str], list[str]] = defaultdict(list)
    for kernel in net.kernels:
        for engine_and_fault in kernel.dropped.items():
            names[engine_and_fault].append(kernel.step.name)
    for (engine, fault), layers in names.items():
        yield f"auto dropped {engine} for {listing(layers)}, because {fault}."
