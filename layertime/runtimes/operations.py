"""A net as a list of ONNX's operators, which both runtimes can run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from layertime.binding.bound import BoundNet
from layertime.errors import InputError
from layertime.graph.plan import Edge, Slot, Step
from layertime.layers.base import Array, Shape

# A value's name, a number, whole numbers such as a shape, or None for an input that is left out.
Operand = str | float | tuple[int, ...] | None


@dataclass
class Node:
    operator: str
    inputs: tuple[Operand, ...]
    outputs: list[str]
    attributes: dict[str, Any]
    step: Step


class NoTranslationError(Exception):
    """Its text completes "a layer of this type …"."""


def refusal(step: Step, runtime: str, error: NoTranslationError) -> InputError:
    kind = f"{step.type} {error}".rstrip()
    return step.layer.spec.error(
        f"{kind} cannot be translated for {runtime}.",
        remedy="Time it without -runtime, or give the runtime a model in its own format.",
    )


class Translation:
    """It takes the values of its inputs and weights from a net that is set up."""

    def __init__(self, net: BoundNet) -> None:
        self.net, plan = net, net.plan
        self.nodes: list[Node] = []
        self.constants: dict[str, Array] = {}
        self.learned: set[str] = set()  # the constants whose gradients are wanted
        self.names = {edge: f"input{index}" for index, edge in enumerate(plan.inputs)}
        self.inputs = {name: self._copy(edge.data) for edge, name in self.names.items()}
        self.absorbed: dict[Step, Step] = {}  # each Scale that has become part of a BatchNorm
        self._readers = {edge: step for step in plan.steps for edge in step.bottoms}
        self._weights: dict[tuple[Slot, Shape], str] = {}
        self.step = plan.steps[0]  # the one that is being written

    @property
    def outputs(self) -> list[str]:
        return [self.names[edge] for edge in self.net.plan.outputs]

    def _copy(self, slot: Slot) -> Array:
        return np.array(self.net.arrays[slot], order="C")

    def op(self, operator: str, *inputs: Operand, **attributes: Any) -> str:
        return self.several(1, operator, *inputs, **attributes)[0]

    def several(self, count: int, operator: str, *inputs: Operand, **attributes: Any) -> list[str]:
        outputs = [f"value{len(self.nodes)}.{index}" for index in range(count)]
        self.nodes.append(Node(operator, inputs, outputs, attributes, self.step))
        return outputs

    def constant(self, values: Array) -> str:
        self.constants[name := f"constant{len(self.constants)}"] = values
        return name

    def param(self, index: int, shape: Shape | None = None, of: Step | None = None) -> str:
        """Layers that share a parameter share its constant."""
        step = of or self.step
        slot = step.weights[index].data
        key = (slot, step.layer.params[index].shape if shape is None else shape)
        if key not in self._weights:
            self._weights[key] = self.constant(self._copy(slot).reshape(key[1]))
        if any(step.wanted.params[index : index + 1]):
            self.learned.add(self._weights[key])
        return self._weights[key]

    def params(self) -> list[str]:
        return [self.param(index) for index in range(len(self.step.weights))]

    def shaped(self, value: str, shape: Shape, new: Shape) -> str:
        return value if shape == new else self.op("Reshape", value, tuple(new))

    def affine(self, x: str, scale: float, shift: float = 0) -> str:
        x = x if scale == 1 else self.op("Mul", x, float(scale))
        return x if shift == 0 else self.op("Add", x, float(shift))

    def reader_of(self, edge: Edge) -> Step | None:
        return self._readers.get(edge)
