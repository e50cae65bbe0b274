"""Shapes, work and memory of a net, found without running it."""

from __future__ import annotations

from layertime.binding.memory import (
    about_fp32_layers,
    choose_kernels,
    footprint,
    open_device,
    remedy,
)
from layertime.graph.plan import Plan
from layertime.options.records import DeviceOptions
from layertime.results.explanation import Inspection, PlannedLayer
from layertime.support.gc_pause import collector_paused
from layertime.support.units import bytes_text


@collector_paused()
def inspect_plan(plan: Plan, options: DeviceOptions) -> Inspection:
    options.check_can_compute(plan.options)
    device = open_device(options)
    kernels = choose_kernels(plan, device)
    memory = footprint(plan, device, kernels)
    warnings, notes = plan.remarks(options)
    notes += about_fp32_layers(kernels)
    if sum(memory.values()) > (limit := device.memory_limit()):
        warnings.append(
            f"This is more than the {bytes_text(limit)} at hand. {remedy(plan, device, limit)}"
        )
    shared = plan.shared_parameters()
    return Inspection(
        name=plan.name,
        batch=plan.batch,
        batch_axis=plan.batching.axis,
        stored_precision=plan.origin.stored_precision,
        exported_for_inference=plan.origin.is_for_inference,
        fuse=plan.options.fuse,
        blobs={
            name: list(edge.shape)
            for step in plan.steps
            for edge in step.tops
            for name in edge.names
        },
        params={
            step.name: [list(param.shape) for param in step.layer.params]
            for step in plan.unfused
            if step.weights
        },
        layers=[
            PlannedLayer(
                name=step.name,
                type=step.type,
                engine=kernel.engine,
                precision=kernel.precision,
                shape=list(step.tops[0].shape) if step.tops else None,
                parameters=step.parameters,
                forward_macs=step.layer.macs,
                data_gradient=step.wanted.data,
                parameter_gradient=any(step.wanted.params),
                members=step.member_names,
                module=step.module,
                shared_parameters=shared[step],
            )
            for step, kernel in zip(plan.steps, kernels, strict=True)
        ],
        parameters=plan.parameters,
        forward_macs=sum(step.layer.macs for step in plan.steps),
        memory_bytes=sum(memory.values()),
        memory=memory,
        skipped=plan.skipped,
        kept=plan.kept,
        warnings=warnings,
        notes=notes,
    )
