"""Turns samples, and what the kernels declare, into a `Result`."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import datetime, timezone
from statistics import fmean

from layertime.backends.device import Device, Profile
from layertime.backends.kernel import AnyKernel
from layertime.binding.bound import BoundNet
from layertime.binding.calibration import QuantizedNet
from layertime.binding.filling import about_denormal_weights
from layertime.binding.memory import about_fp32_layers
from layertime.graph.plan import Edge, Plan, Step
from layertime.layers.work import Work
from layertime.measure.schedule import Iteration
from layertime.options.engines import DEFAULT_ENGINE, ENGINES, INT8
from layertime.options.records import DeviceOptions
from layertime.results.result import (
    GemmShape,
    LayerResult,
    NetInfo,
    Process,
    Result,
    RunSettings,
    StageWork,
    Timing,
    Totals,
    WrongLayer,
)
from layertime.saved.json_form import LARGEST
from layertime.support.units import listing
from layertime.support.version import VERSION
from layertime.verify.net import Findings
from layertime.verify.reference import CheckResult, relative_error

ERROR_DECIMALS = 12


def whole_run(
    plan: Plan,
    options: DeviceOptions,
    device: Device,
    iterations: Sequence[Iteration],
    layers: list[LayerResult],
) -> Result:
    """All that does not depend on whose kernels ran."""
    forwards, backwards = zip(*iterations, strict=True)
    totals = Totals(forward_samples_ms=[1e3 * profile.total for profile in forwards])
    if plan.options.backward != "none":
        totals.backward_samples_ms = [1e3 * profile.total for profile in backwards]
    warnings, notes = plan.remarks(options)
    return Result(
        net=NetInfo(
            name=plan.name,
            digest=digest_of(plan),
            batch=plan.batch,
            batch_axis=plan.batching.axis,
            stored_precision=plan.origin.stored_precision,
            exported_for_inference=plan.origin.is_for_inference,
            skipped=list(plan.skipped),
        ),
        settings=RunSettings(
            iterations=len(iterations),
            runtime=options.runtime,
            conv=options.conv or DEFAULT_ENGINE,
            backward=plan.options.backward,
            precision=options.precision,
            layout=options.gpu_layout,
            launch=options.gpu_launch,
            gradients=plan.gradients,
            phase=plan.options.phase,
            width=plan.options.width,
            fuse=plan.options.fuse,
        ),
        date=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        processes=[Process(iterations=len(iterations))],
        machine=device.describe() | {"tool": "layertime", "layertime": VERSION},
        layers=layers,
        totals=totals,
        warnings=warnings,
        notes=notes,
    )


def digest_of(plan: Plan) -> str | None:
    """The same for one model at one size, however a runtime folds and parts it."""
    layers = [
        (step.type, [top.shape for top in step.tops], step.parameters, step.layer.geometry())
        for step in plan.unfused
    ]
    text = repr((layers, list(plan.skipped)))
    return hashlib.sha256(text.encode()).hexdigest()[:16] if layers[1:] else None


def to_result(net: BoundNet, findings: Findings, iterations: Sequence[Iteration]) -> Result:
    plan, layers = net.plan, _layers(net, *zip(*iterations, strict=True))
    result = whole_run(plan, net.device.options, net.device, iterations, layers)
    result.net.memory_bytes, result.was_checked = net.memory_bytes, findings.was_checked
    wrong = findings.wrong
    result.wrong_layers = [_wrong_layer(step, wrong[step]) for step in plan.steps if step in wrong]
    result.dropped_engines = sorted(findings.dropped_engines)
    result.output_errors = {edge.name: _error(net, edge) for edge in _sampled(net, plan.outputs)}
    result.warnings += about_set_up(net, findings)
    result.notes += about_fp32_layers(net.kernels) + _layout_notes(net) + _plugin_notes(net)
    return result


def about_set_up(net: BoundNet, findings: Findings) -> list[str]:
    return findings.warnings + about_denormal_weights(net)


def _wrong_layer(step: Step, found: CheckResult) -> WrongLayer:
    return WrongLayer(
        layer=step.name,
        engine=found.engine,
        array=found.array,
        error=found.error if found.error < LARGEST else None,
        tolerance=found.tolerance,
    )


def _sampled(net: BoundNet, edges: list[Edge]) -> list[Edge]:
    """Those that have been compared with fp32."""
    return [edge for edge in edges if isinstance(net, QuantizedNet) and edge in net.samples]


def _error(net: BoundNet, edge: Edge) -> float | None:
    """Against fp32, within the range of numbers that a result file may hold."""
    assert isinstance(net, QuantizedNet)
    error = relative_error(*net.samples[edge])
    return round(error, ERROR_DECIMALS) if error < LARGEST else None


def _plugin_notes(net: BoundNet) -> list[str]:
    names: dict[str, list[str]] = {}
    for kernel in net.kernels:
        if kernel.note:
            names.setdefault(kernel.note.format(engine=kernel.engine), []).append(kernel.step.name)
    return [f"In {listing(layers)}, {note}." for note, layers in names.items()]


def _layout_notes(net: BoundNet) -> list[str]:
    """Only for someone who has not chosen a layout."""
    options = net.device.options
    convolves = any(
        kernel.engine in ENGINES and kernel.precision == options.precision for kernel in net.kernels
    )
    if options.layout or options.precision not in ("tf32", "fp16", INT8) or not convolves:
        return []
    if options.precision == INT8:
        return [
            "Images are stored as nchw, but int8 convolutions work channels-last, so quantize and "
            "dequantize also reorder them, and may be faster with -layout nhwc."
        ]
    return [
        f"Images are stored as nchw, but tensor cores work channels-last, so {options.precision} "
        "convolutions may be faster with -layout nhwc."
    ]


def _layers(
    net: BoundNet, forwards: Sequence[Profile], backwards: Sequence[Profile]
) -> list[LayerResult]:
    backward_call = {step: call for call, step in enumerate(net.backward_calls)}
    layers, shared = [], net.plan.shared_parameters()
    for call, kernel in enumerate(net.kernels):
        step = kernel.step
        layer = _layer(kernel, _timing(kernel, forwards, call, backward=False))
        if kernel.in_fp32:
            layer.error_against_fp32 = _error(net, step.tops[0])
        if step.runs_backward:
            layer.backward = _timing(kernel, backwards, backward_call[step], backward=True)
        layer.shared_parameters = shared[step]
        layers.append(layer)
    return layers


def facts_of(steps: Sequence[Step], forward: Timing) -> LayerResult:
    """What the model says of the layers that ran as one."""
    first, last = steps[0], steps[-1]
    learns = any(any(step.wanted.params) for step in steps)
    gradients = {"data": first.wanted.data, "parameters": learns}
    return LayerResult(
        name=first.name,
        type="+".join(step.type for step in steps),
        members=[step.name for step in steps] if steps[1:] else first.member_names,
        module=first.module,
        shape=list(last.tops[0].shape) if last.tops else None,
        outputs=sum(math.prod(edge.shape) for edge in last.tops),
        parameters=sum(step.parameters for step in steps),
        geometry=first.layer.geometry(),
        gradients=[name for name, wanted in gradients.items() if wanted],
        weight_uses=[uses for step in steps for uses in step.layer.weight_uses()],
        forward=forward,
    )


def _layer(kernel: AnyKernel, forward: Timing) -> LayerResult:
    return replace(
        facts_of([kernel.step], forward),
        engine=kernel.engine,
        precision=kernel.precision,
        why_not_int8=kernel.why_not_int8,
        details=dict(kernel.details),
        functions=list(kernel.functions),
        traits=list(kernel.traits),
    )


def _timing(kernel: AnyKernel, passes: Sequence[Profile], call: int, backward: bool) -> Timing:
    work = kernel.backward_work() if backward else kernel.forward_work()
    stages = kernel.backward_stages() if backward else kernel.forward_stages()
    timed = dict.fromkeys(stage for profile in passes for stage in profile.stages[call])
    size = kernel.dtype.itemsize
    return Timing(
        samples_ms=[1e3 * profile.calls[call] for profile in passes],
        flops=work.flops,
        executed_flops=sum(s.flops for s in stages.values()) if kernel.knows_its_flops else None,
        bytes=work.values * size,
        stage_samples_ms={
            stage: [1e3 * profile.stages[call].get(stage, 0.0) for profile in passes]
            for stage in timed
        },
        launch_ms=1e3 * fmean(p.launches[call] for p in passes) if passes[0].launches else None,
        stage_work={name: _stage_work(kernel, name, stage) for name, stage in stages.items()},
    )


def _stage_work(kernel: AnyKernel, name: str, work: Work) -> StageWork:
    return StageWork(
        flops=work.flops,
        may_execute_fewer=work.flops > 0 and not kernel.executes_declared_flops(name),
        bytes=work.values * kernel.dtype.itemsize,
        gemms=[GemmShape(**asdict(gemm)) for gemm in work.gemms],
    )
