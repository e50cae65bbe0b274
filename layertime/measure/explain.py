"""Times one layer alone under each engine, and gathers the facts behind its cost."""

from __future__ import annotations

import gc
import math
from dataclasses import asdict, replace

from layertime.backends.device import Device
from layertime.backends.fused import FusedConvolutionKernel
from layertime.backends.kernel import AnyKernel
from layertime.binding.memory import open_device
from layertime.errors import InputError, Kind, Problem, RunError, did_you_mean, partial_as
from layertime.graph.plan import Plan, Step
from layertime.graph.planner import isolate
from layertime.layers.base import Layer, Shape, count_values
from layertime.layers.convolution import Convolution, Deconvolution
from layertime.layers.fused import FusedConvolution
from layertime.layers.work import WHOLE, Wanted
from layertime.measure.rivals import Rival, time_rivals
from layertime.measure.schedule import Schedule
from layertime.measure.setup import set_up
from layertime.measure.timing import time_plan
from layertime.options.engines import AUTO, DEFAULT_ENGINE
from layertime.options.records import DeviceOptions
from layertime.results.explanation import ConvGeometry, Explanation, NetExplanation
from layertime.results.matching import distinct
from layertime.results.names import short_names
from layertime.results.result import GemmShape, Result
from layertime.spec.build import Fields, build_spec, input_layer
from layertime.spec.netspec import NetSpec
from layertime.support.progress import Progress, silent
from layertime.support.units import listing
from layertime.verify.net import verify_net

LONE_LAYER = "conv"


def lone_convolution(shape: Shape, fields: Fields) -> NetSpec:
    """A net of one convolution, with these fields in its `convolution_param`."""
    layer = {"name": LONE_LAYER, "type": "Convolution", "bottom": "x", "top": "y"}
    layers = [input_layer({"x": shape}), {**layer, "convolution_param": fields}]
    return build_spec("one convolution", layers, force_backward=True)


def find_step(plan: Plan, name: str) -> Step:
    """Layers may share a name. Then `name (2)` is the second, as `explain` calls it.

    A fused step goes by its own name, and by that of each of its members. A Split goes by
    the name that tables show, and by Caffe's.
    """
    owners = {member: step for step in plan.steps for member in step.members}
    shown = short_names([step.name for step in (*plan.steps, *plan.unfused)])
    for steps in (plan.steps, plan.unfused):
        for step, label in zip(steps, distinct([step.name for step in steps]), strict=True):
            if name in (label, shown.get(label)):
                return owners.get(step, step)
    if name in plan.skipped:
        raise InputError(f"layer {name} is left out of this partial net.", remedy="Choose another.")
    names = [shown[step.name] for step in plan.unfused]
    hint = did_you_mean(name, names) or f"Its layers: {listing(names, most=12)}."
    raise InputError(f"{plan.name} has no layer named {name}.", remedy=hint)


def explain_net(
    plan: Plan, options: DeviceOptions, schedule: Schedule, progress: Progress = silent
) -> NetExplanation:
    with partial_as(lambda result: NetExplanation(runs=[result])):
        return NetExplanation(runs=[time_plan(plan, options, schedule, progress)])


def explain_layer(
    plan: Plan, step: Step, options: DeviceOptions, schedule: Schedule, progress: Progress = silent
) -> Explanation:
    options.check_can_compute(plan.options)
    device = open_device(options)
    first = DEFAULT_ENGINE if options.conv == AUTO else options.conv
    kernels, failures = _kernels_by_engine(device, step, first)
    asked: dict[str, str | None] = {}
    for engine, kernel in kernels.items():
        asked.setdefault(kernel.engine, engine)
    rivals = [Rival(name, replace(options, conv=engine)) for name, engine in asked.items()]

    def explanation(runs: list[Result]) -> Explanation:
        facts = _facts(kernels[first], runs)
        if isinstance(step.layer, Convolution | FusedConvolution):
            facts.fallbacks = {e: kernels[e].engine for e in kernels if e and e not in asked}
        return facts

    alone = isolate(plan, step)
    if step.overwrites_bottom and not step.forward_work().values:
        lone = alone.steps[-1]  # it changes nothing, so it may work in place here too
        lone.tops[0].data = lone.bottoms[0].data
    causes = _caveats(plan, step, alone.steps[-1])
    if options.conv == AUTO and len(rivals) > 1:
        causes.append(f"{rivals[0].label} is explained. For another engine, name it with -conv.")
    alone.notes = [Problem(Kind.NOTE, cause) for cause in causes]

    def timed() -> Explanation:
        working = [rival for rival in rivals if rival.label not in failures]
        alone.warnings = [
            Problem(Kind.MACHINE, f"{engine} failed, so it is left out: {why}")
            for engine, why in failures.items()
        ]
        with partial_as(lambda comparison: explanation(comparison.runs)):
            return explanation(time_rivals(alone, working, schedule, progress).runs)

    try:
        return timed()
    except RunError:
        # A library can also fail as it searches or runs, and the error does not say whose it was.
        culprits = _failures_in_set_up(alone, rivals[1:])
        if not culprits:
            raise
    failures |= culprits
    return timed()


def _kernels_by_engine(
    device: Device, step: Step, first: str | None
) -> tuple[dict[str | None, AnyKernel], dict[str, str]]:
    """And why any engine failed. Only the one that is explained has to work."""
    kernels, failures = {first: device.kernel(step, first)}, {}
    for engine in device.engines:
        try:
            kernels[engine] = device.kernel(step, engine)
        except RunError as error:
            failures[engine] = str(error)
    return kernels, failures


def _failures_in_set_up(plan: Plan, rivals: list[Rival]) -> dict[str, str]:
    failures = {}
    for rival in rivals:
        gc.collect()  # the nets that were set up before must not take this one's memory
        try:
            verify_net(set_up(plan, rival.options))
        except RunError as error:
            failures[rival.label] = str(error)
    return failures


def _caveats(plan: Plan, step: Step, lone: Step) -> list[str]:
    caveats = []
    if step.overwrites_bottom and not lone.overwrites_bottom:
        caveats.append(
            f"In the net, {step.name} overwrites its input. Timed alone it writes to a second "
            "array, so that every iteration gets the same input, and that can cost more."
        )
    namesakes = [other for other in plan.steps if other.name == step.name]
    if len(namesakes) > 1:
        caveats.append(
            f"{len(namesakes)} layers are named {step.name}, and this is number "
            f'{namesakes.index(step) + 1}. Choose one as in -layer "{step.name} (2)".'
        )
    return caveats


def _facts(kernel: AnyKernel, runs: list[Result]) -> Explanation:
    layer = kernel.step.layer
    size = 1 if kernel.in_fp32 else kernel.dtype.itemsize  # of the values that it multiplies
    inputs = layer.folded.bottoms if isinstance(layer, FusedConvolution) else layer.bottoms
    facts = Explanation(
        inputs=[list(shape) for shape in layer.bottoms],
        outputs=[list(shape) for shape in layer.tops],
        params=[list(param.shape) for param in layer.params],
        frozen_parameters=sum(
            math.prod(param.shape)
            for param, wanted in zip(layer.params, kernel.step.wanted.params, strict=False)
            if param.learned and not wanted
        ),
        geometry=layer.geometry(),
        convolution=_conv_geometry(layer),
        macs=layer.macs,
        gemms=_gemms(kernel),
        input_bytes=count_values(inputs) * size,
        runs=runs,
    )
    if kernel.columns:
        facts.column_bytes = kernel.columns.values * size
        facts.forward_copy = kernel.columns.forward_copy
    for timing in reversed(facts.layer.timings):
        facts.stages |= {name: work for name, work in timing.stage_work.items() if name != WHOLE}
    return facts


def _conv_geometry(layer: Layer) -> ConvGeometry | None:
    if isinstance(layer, FusedConvolution):
        layer = layer.convolution
    if not isinstance(layer, Convolution) or isinstance(layer, Deconvolution):
        return None
    return ConvGeometry.of(layer.conv, len(layer.bottoms))


def _gemms(kernel: AnyKernel) -> list[GemmShape]:
    """The products that the kernel declares, and those that other gradients would add."""
    if isinstance(kernel, FusedConvolutionKernel):
        kernel = kernel.head
    step, layer = kernel.step, kernel.step.layer
    running = [gemm for work in kernel.forward_stages().values() for gemm in work.gemms]
    if not running:
        return []
    possible = list(running)
    if step.runs_backward:
        running += [gemm for work in kernel.backward_stages().values() for gemm in work.gemms]
    everything = Wanted(
        bottoms=tuple(map(layer.passes_gradient, range(len(layer.bottoms)))),
        params=tuple(param.learned for param in layer.params),
    )
    training = type(kernel)(replace(step, wanted=everything), kernel.device)
    possible += [gemm for work in training.backward_stages().values() for gemm in work.gemms]
    by_purpose = {gemm.purpose: gemm for gemm in possible + running}
    return [GemmShape(**asdict(gemm), runs=gemm in running) for gemm in by_purpose.values()]
