"""The steps from a `NetSpec` to a `Plan`."""

from __future__ import annotations

from dataclasses import replace

from layertime.errors import InputError, Kind, Problem
from layertime.graph import storage
from layertime.graph.batch import connect_at_batch
from layertime.graph.fusion import fuse
from layertime.graph.gradients import assign_loss_weights, choose_gradients, insert_splits
from layertime.graph.layout import assign_layouts
from layertime.graph.packing import lifetimes, pack
from layertime.graph.plan import Edge, Plan, Step
from layertime.graph.refusals import check_wiring, likely_causes, with_advice
from layertime.graph.remarks import lead_with_what_remains
from layertime.graph.shared_blobs import check_shared_blobs
from layertime.graph.storage import mark_views
from layertime.graph.weights import attach_weights, slots_to_fill
from layertime.graph.wiring import Wiring
from layertime.layers.base import Values
from layertime.layers.inputs import Input
from layertime.options.records import NetOptions
from layertime.spec.netspec import NetSpec
from layertime.support.gc_pause import collector_paused


@collector_paused()
def make_plan(net: NetSpec, options: NetOptions) -> Plan:
    net = net.read_again(options)
    wiring, batching = connect_at_batch(net, options)
    try:
        plan = _plan(wiring)
    except InputError as error:
        raise with_advice(error, likely_causes(wiring) + _other_phase(net, options)) from None
    plan.spec, plan.options, plan.batching, plan.origin = net, options, batching, net.origin
    attach_weights(plan, net.weights)
    return plan


def with_fusion(plan: Plan, fuse: bool | None) -> Plan:
    """The same net, fused or not. None leaves it as it is."""
    if fuse is None or fuse == plan.options.fuse:
        return plan
    assert plan.spec
    return make_plan(plan.spec, replace(plan.options, fuse=fuse))


def _other_phase(net: NetSpec, options: NetOptions) -> list[Problem]:
    """Advice to switch phases, if the net does work in the other one."""
    if not any(layer["include"] or layer["exclude"] for layer in net.fields["layer"]):
        return []
    other = "TEST" if options.phase == "TRAIN" else "TRAIN"
    try:
        wiring, _ = connect_at_batch(net, replace(options, phase=other))
        _plan(wiring)
    except InputError:
        return []
    advice = Problem(Kind.NOTE, f"The net works in the {other} phase.", f"Pass -phase {other}.")
    return [advice] if wiring.computes else []


def _plan(wiring: Wiring) -> Plan:
    net, options = wiring.net, wiring.options
    check_wiring(wiring)
    check_shared_blobs(wiring.steps)
    assign_loss_weights(wiring.steps)
    steps = insert_splits(wiring.steps)
    assign_layouts(steps)
    read = {edge for step in steps for edge in step.bottoms}
    outputs = [edge for step in steps for edge in step.tops if edge not in read]
    force = net.fields["force_backward"]
    choose_gradients(steps, outputs, options.backward, force, net.origin)
    running = fuse(steps, inference=options.backward == "none") if options.fuse else steps
    mark_views(running, keeps_every_blob=not options.share_arrays)
    plan = _with_storage(net.name, options, running, steps, outputs)
    if options.share_arrays:
        plan.offsets = pack(lifetimes(plan))
    plan.skipped = wiring.skipped
    plan.kept = sum(not isinstance(step.layer, Input) for step in wiring.steps)
    plan.warnings = [*net.warnings, *wiring.warnings]
    plan.notes = [*net.notes, *wiring.notes]
    lead_with_what_remains(plan)
    trains = force or any(edge.loss_weight for step in steps for edge in step.tops)
    if not any(step.runs_backward for step in steps):
        plan.gradients = "none"
    elif options.backward == "caffe" and not trains:
        plan.gradients = "parameters"
    return plan


def isolate(plan: Plan, step: Step) -> Plan:
    """One layer alone, with the same shapes, layouts and gradients to compute."""
    bottoms = [Edge(edge.name, edge.shape, layout=edge.layout) for edge in step.bottoms]
    tops = [Edge(edge.name, edge.shape, layout=edge.layout) for edge in step.tops]
    members = [replace(member, weights=[]) for member in step.members]
    steps = [replace(step, bottoms=bottoms, tops=tops, weights=[], members=members)]
    if bottoms:
        names = tuple(edge.name for edge in bottoms)
        spec = replace(step.layer.spec, type="Input", bottoms=(), tops=names)
        source = Input(spec, [edge.shape for edge in bottoms])
        steps.insert(0, Step("input", "Input", source, [], bottoms))
    unfused = [member for each in steps for member in each.members or [each]]
    alone = _with_storage(plan.name, plan.options, steps, unfused, tops)
    alone.batching, alone.origin = plan.batching, plan.origin
    for own, original in zip(slots_to_fill(steps[-1]), slots_to_fill(step), strict=True):
        own.stored = None if original.stored is None else original.stored.reshape(own.shape)
    return alone


def _with_storage(
    name: str, options: NetOptions, steps: list[Step], unfused: list[Step], outputs: list[Edge]
) -> Plan:
    storage.assign_blobs(steps, keeps_every_blob=not options.share_arrays)
    storage.assign_weights(unfused)
    for step in steps:
        step.weights += [weight for member in step.members for weight in member.weights]
    storage.assign_gradients(steps)
    inputs = _input_values(steps)
    # A name stands for its last value, except that an input's stays where a user writes it.
    edges = [edge for step in unfused for edge in step.tops]
    named = {name: edge for edge in (*edges, *inputs, *outputs) for name in edge.names}
    inside = {member.tops[0]: step for step in steps for member in step.members[:-1]}
    blobs = {name: edge for name, edge in named.items() if edge not in inside}
    given_diffs = storage.find_given_diffs(steps)
    plan = Plan(name, options, steps, inputs, outputs, blobs, given_diffs, unfused)
    plan.fused_away = {name: inside[edge] for name, edge in named.items() if edge in inside}
    return plan


def _input_values(steps: list[Step]) -> dict[Edge, Values]:
    """What each input must hold: labels need a range, for one, which their readers know."""
    demands: dict[Edge, Values] = {}
    for step in reversed(steps):
        layer = step.layer
        passed_on = [demands[edge] for edge in step.tops if layer.moves_values and edge in demands]
        for index, edge in enumerate(step.bottoms):
            strictest = min(passed_on, key=_breadth, default=None)
            if demand := layer.accepts(index):
                demands[edge] = demand
            elif strictest and layer.passes_gradient(index):
                demands[edge] = strictest
    return {
        edge: demands.get(edge) or step.layer.values(index)
        for step in steps
        if isinstance(step.layer, Input)
        for index, edge in enumerate(step.tops)
    }


def _breadth(values: Values) -> tuple[bool, float]:
    return not values.whole, max(values.high) if isinstance(values.high, tuple) else values.high
