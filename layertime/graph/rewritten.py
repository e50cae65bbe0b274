"""What `convert` changes in a prototxt before it prints it."""

from __future__ import annotations

from dataclasses import replace

from layertime.graph.plan import Plan
from layertime.graph.width import scale_width
from layertime.layers.base import find_type
from layertime.layers.inputs import Input
from layertime.options.records import NetOptions
from layertime.readers.prototxt.parser import Field, Token
from layertime.spec.build import build_message, input_layer
from layertime.spec.netspec import Message, NetSpec


def with_planned_inputs(net: NetSpec, plan: Plan) -> NetSpec:
    """Each layer that feeds the plan becomes an Input with the planned shapes."""
    inputs = {}
    for step in plan.steps:
        if isinstance(step.layer, Input):
            old, shapes = step.layer.spec.fields, {edge.name: edge.shape for edge in step.tops}
            new = build_message("layer", {"name": step.name, **input_layer(shapes)}, old.place)
            new.values |= {rules: old[rules] for rules in ("include", "exclude") if rules in old}
            inputs[id(old)] = new
    layers = [inputs.pop(id(layer), layer) for layer in net.fields["layer"]]
    return _with_layers(net, [*inputs.values(), *layers])


def with_width(net: NetSpec, options: NetOptions) -> NetSpec:
    """The layers of this phase, scaled."""
    specs = net.layers(options.phase, options.stage, options.level)
    scaled = {
        id(old.fields): _rewritten(old.fields, new.fields)
        for old, new in zip(specs, scale_width(specs, options.width), strict=True)
        if old.fields != new.fields
    }
    return _with_layers(net, [scaled.get(id(layer), layer) for layer in net.fields["layer"]])


def _rewritten(old: Message, new: Message) -> Message:
    """`new`, with its changed numbers put into the text, which also has the forks' fields."""

    def updated(item: Field, before: Message, after: Message) -> Field:
        if before.values.get(item.name) == after.values.get(item.name):
            return item
        if isinstance(item.value, Token):
            return item._replace(value=item.value._replace(text=str(after[item.name])))
        block = [updated(entry, before[item.name], after[item.name]) for entry in item.value]
        return item._replace(value=block)

    return replace(new, written=[updated(item, old, new) for item in old.written])


def with_proper_types(net: NetSpec) -> NetSpec:
    """Old files write INNER_PRODUCT for InnerProduct."""
    layers = [
        replace(layer, written=[_proper_type(item) for item in layer.written])
        for layer in net.fields["layer"]
    ]
    return _with_layers(net, layers)


def _proper_type(item: Field) -> Field:
    if (
        item.name == "type"
        and isinstance(item.value, Token)
        and (found := find_type(item.value.text))
    ):
        return item._replace(value=item.value._replace(text=found[0]))
    return item


def _with_layers(net: NetSpec, layers: list[Message]) -> NetSpec:
    return replace(net, fields=replace(net.fields, values=net.fields.values | {"layer": layers}))
