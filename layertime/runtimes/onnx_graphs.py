"""The graph that ONNX Runtime is given: the user's own, or a translation.

Either comes with the step that each of its nodes belongs to, and with its inputs' values.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper

from layertime.graph.plan import Plan, Step
from layertime.layers.base import Array
from layertime.layers.inputs import Input
from layertime.readers.onnx.model import Model
from layertime.runtimes.operations import Operand, Translation

OPSET, IR_VERSION = 21, 10


@dataclass
class Graph:
    model: onnx.ModelProto
    steps: list[Step | None]  # by node; None where layertime has no layer
    inputs: dict[str, Array]


def own_graph(file: Model, plan: Plan, inputs: dict[str, Array]) -> Graph:
    """Weights that are absent are drawn, since their values hardly bear on the time."""
    model = copy.deepcopy(file.proto)
    graph, random = model.graph, np.random.default_rng(plan.options.seed)
    for tensor in _tensors_in(graph):
        if external_data_helper.uses_external_data(tensor):
            values = file.tensors.read(tensor.name, tensor).data
            if values is None:
                tensor.CopyFrom(_drawn(tensor.name, tensor.data_type, tensor.dims, random))
            else:
                tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    stored, typed = {tensor.name for tensor in graph.initializer}, {}
    for value in list(graph.input):
        kind = value.type.tensor_type
        if value.name in inputs:
            dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
            typed[value.name] = inputs[value.name].astype(dtype)
        elif value.name not in stored:  # a weight that is listed as an input
            dims = [dim.dim_value for dim in kind.shape.dim]
            graph.initializer.append(_drawn(value.name, kind.elem_type, dims, random))
            graph.input.remove(value)
    return Graph(model, _steps_of_nodes(graph, plan), typed)


def _tensors_in(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for attribute in (each for node in graph.node for each in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("g"):
            yield from _tensors_in(attribute.g)


def _drawn(name: str, kind: int, dims: Any, random: np.random.Generator) -> onnx.TensorProto:
    """Outputs stay near 1, and so clear of the denormal numbers. A list may be of variances."""
    dtype, shape = helper.tensor_dtype_to_np_dtype(kind), tuple(dims)
    values: Array = random.random(shape, np.float32)
    if dtype.kind in "iub":
        values = values.round()
    elif sum(length > 1 for length in shape) > 1:
        values = (2 * values - 1) * math.sqrt(3 * shape[0] / values.size)
    else:
        values = values / 2 + 0.5
    return numpy_helper.from_array(np.asarray(values, dtype), name)


def _steps_of_nodes(graph: onnx.GraphProto, plan: Plan) -> list[Step | None]:
    """Blobs have the file's names. So a step has the nodes between its tops and other blobs."""
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    blobs = {name for step in plan.steps for edge in step.tops for name in edge.names}
    steps: list[Step | None] = [None] * len(graph.node)
    made_by = {edge: step for step in plan.steps for edge in step.tops}
    for step in plan.steps:
        waiting = [] if isinstance(step.layer, Input) else [edge.name for edge in step.tops]
        if step.type == "Split":  # it names a value that is both read and an output
            step = made_by[step.bottoms[0]]
        while waiting:
            index = makers.get(waiting.pop())
            if index is not None and steps[index] is None:
                steps[index] = step
                waiting += [name for name in graph.node[index].input if name not in blobs]
    return steps


def translated_graph(translation: Translation, dtype: Any) -> Graph:
    def typed(values: Array) -> Array:
        return values.astype(dtype, copy=False) if values.dtype.kind == "f" else values

    constants = {name: typed(values) for name, values in translation.constants.items()}
    nodes, steps = [], list[Step | None]()

    def named(operand: Operand) -> str:
        if operand is None or isinstance(operand, str):
            return operand or ""
        name = f"literal{len(constants)}"
        with np.errstate(over="ignore"):
            constants[name] = np.array(operand, np.int64 if isinstance(operand, tuple) else dtype)
        return name

    for node in translation.nodes:
        inputs, attributes = list(map(named, node.inputs)), dict(node.attributes)
        if node.operator == "Cast":
            attributes["to"] = _element_type(
                dtype if attributes["to"] is float else attributes["to"]
            )
        if node.operator == "Swish":  # as exporters write it
            scaled, gate = (f"{node.outputs[0]}.{part}" for part in ("scaled", "gate"))
            if attributes["beta"] != 1:
                nodes.append(
                    helper.make_node("Mul", [*inputs, named(attributes["beta"])], [scaled])
                )
            nodes.append(
                helper.make_node("Sigmoid", inputs if attributes["beta"] == 1 else [scaled], [gate])
            )
            nodes.append(helper.make_node("Mul", [*inputs, gate], node.outputs))
        else:
            nodes.append(helper.make_node(node.operator, inputs, node.outputs, **attributes))
        steps += [node.step] * (len(nodes) - len(steps))

    def described(name: str, shape: Any = None) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, _element_type(dtype), shape)

    graph = helper.make_graph(
        nodes,
        "net",
        [described(name, values.shape) for name, values in translation.inputs.items()],
        list(map(described, translation.outputs)),
        [numpy_helper.from_array(values, name) for name, values in constants.items()],
    )
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
    return Graph(model, list(steps), {name: typed(x) for name, x in translation.inputs.items()})


def _element_type(dtype: Any) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
