"""What each layer of a log had to do, found by planning the echoed net as `caffe time` runs it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from layertime.errors import LayertimeError
from layertime.graph.plan import Plan, Step
from layertime.graph.planner import make_plan
from layertime.options.records import NetOptions
from layertime.readers.prototxt.reader import spec_from_text
from layertime.results.matching import counted
from layertime.results.result import LayerResult
from layertime.saved.caffe_log.messages import key_of
from layertime.saved.caffe_log.runs import Echo, EchoedLayer, value_of, values_of

Key = tuple[str, int]  # Caffe lets layers share a name, so a key also counts earlier ones
Tops = dict[Key, list[list[int] | None]]


def keys_of(names: Sequence[str]) -> list[Key]:
    return counted([key_of(name) for name in names])


def add_work(layers: dict[Key, LayerResult], echo: Echo, tops: Tops, phase: str) -> Plan | None:
    """Fill in the layers' geometry, parameters and gradients, wherever the plan fits the log.

    Returns the whole net's plan, if there is one.
    """
    echoed = dict(zip(keys_of([layer.name for layer in echo.layers]), echo.layers, strict=True))
    plan = _whole_net(echo, echoed, tops, phase) if echo.is_whole else None
    planned = plan.steps if plan else []
    steps = dict(zip(keys_of([step.name for step in planned]), planned, strict=True))
    knows_gradients = bool(steps) and all(
        _agrees(steps[key], layer) for key, layer in layers.items() if key in steps
    )
    if not knows_gradients:
        steps = _each_alone(echo, echoed, tops, phase)
    for key, layer in layers.items():
        step = steps.get(key)
        if step is None or not _has_shape(step, layer):
            continue
        layer.geometry = step.layer.geometry()
        layer.parameters = step.parameters
        if knows_gradients:
            wanted = {"data": step.wanted.data, "parameters": any(step.wanted.params)}
            layer.gradients = [name for name in wanted if wanted[name] and layer.backward]
    return plan


def _has_shape(step: Step, layer: LayerResult) -> bool:
    """By size, because until 2015 every blob had four axes."""
    if layer.shape is None or not step.tops:
        return True
    return math.prod(step.tops[0].shape) == math.prod(layer.shape)


def _agrees(step: Step, layer: LayerResult) -> bool:
    """A layer that "does not need backward" is timed all the same, but passes no gradient down."""
    if layer.needs_backward is False and step.wanted.data:
        return step.layer.ignores_propagate_down
    return step.runs_backward or not layer.needs_backward


def _whole_net(echo: Echo, echoed: dict[Key, EchoedLayer], tops: Tops, phase: str) -> Plan | None:
    inputs: dict[str, list[int]] = {}
    for key, layer in echoed.items():
        if not values_of(layer.fields, "bottom"):
            inputs |= _top_shapes(layer, tops.get(key, []))
    text = echo.head + "".join(layer.text for layer in echo.layers)
    return _plan(text, echo, phase, inputs)


def _each_alone(
    echo: Echo, echoed: dict[Key, EchoedLayer], tops: Tops, phase: str
) -> dict[Key, Step]:
    """On the shapes that the log gives, so that a fork's layer hides nothing about the others."""
    shapes = _old_inputs(echo)
    steps = {}
    for key, layer in echoed.items():
        bottoms = list(dict.fromkeys(values_of(layer.fields, "bottom")))
        if bottoms and all(name in shapes for name in bottoms):
            inputs = "".join(_input_text(name, shapes[name]) for name in bottoms)
            plan = _plan(inputs + layer.text, echo, phase, {})
            for step in plan.steps if plan else ():
                if step.name == layer.name:
                    steps[key] = step
        shapes |= _top_shapes(layer, tops.get(key, []))
    return steps


def _top_shapes(layer: EchoedLayer, shapes: list[list[int] | None]) -> dict[str, list[int]]:
    named = zip(values_of(layer.fields, "top"), shapes, strict=False)
    return {name: shape for name, shape in named if shape}


def _old_inputs(echo: Echo) -> dict[str, list[int]]:
    """Until 2016 an input was no layer, so the log has no `Top shape` for it."""
    sizes = values_of(echo.fields, "input_dim") or values_of(echo.fields, "input_shape", "dim")
    names = values_of(echo.fields, "input")
    if len(sizes) != 4 * len(names) or not all(size.isdigit() for size in sizes):
        return {}
    return {name: list(map(int, sizes[4 * i : 4 * i + 4])) for i, name in enumerate(names)}


def _input_text(name: str, shape: list[int]) -> str:
    escaped = name.replace("\\", "\\\\").replace('"', '\\"')
    return f'input: "{escaped}" input_shape {{ dim: {shape} }}\n'


def _plan(text: str, echo: Echo, phase: str, shapes: dict[str, list[int]]) -> Plan | None:
    """None if layertime could not run this net."""
    level = value_of(echo.fields, "state", "level")
    try:
        options = NetOptions(
            phase="TEST" if phase == "TEST" else "TRAIN",
            stage=values_of(echo.fields, "state", "stage"),
            level=int(level) if level.isdigit() else 0,
            shape=shapes,
            backward="caffe",
        )
        return make_plan(spec_from_text(text), options)
    except LayertimeError:
        return None
