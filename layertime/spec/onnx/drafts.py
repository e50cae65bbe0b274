"""A node of the graph, and the draft layers that it becomes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from layertime.layers.base import Array, Shape
from layertime.spec.onnx.values import Value

IDENTITY = "Identity"  # a draft that changes nothing, and that will not become a layer
LEFT_OUT = "left out"  # a draft for a node that layertime cannot run
IN_ABSENT_FILE = "in an absent file"  # one reason for that, which the user can put right


class UnsupportedNodeError(Exception):
    """Its text completes the operator's name, as in "Resize in cubic mode"."""


class InvalidNodeError(Exception):
    """The node contradicts ONNX's rules, or the shapes of its inputs."""


@dataclass(eq=False)
class Draft:
    """A layer in the making. Its axes count from 0, and a bottom may still be a constant."""

    type: str
    node: NodeProto
    bottoms: list[Value]
    tops: list[Value]
    settings: dict[str, Any] = field(default_factory=dict)
    params: list[Value] = field(default_factory=list)

    @property
    def x(self) -> Value:
        return self.bottoms[0]

    @property
    def y(self) -> Value:
        return self.tops[0]


@dataclass
class Sketch:
    """A whole net in the making."""

    inputs: list[Value]
    outputs: list[Value]
    drafts: list[Draft]
    dropped: list[str] = field(default_factory=list)  # the graph's outputs that no layer makes

    def prune(self) -> None:
        """Drop the drafts that no output needs, such as those that only lent a shape."""
        needed, kept = set(self.outputs), []
        for draft in reversed(self.drafts):
            if not needed.isdisjoint(draft.tops):
                needed.update(draft.bottoms)
                kept.append(draft)
        self.drafts = kept[::-1]


def describe(proto: NodeProto) -> str:
    """A node, for messages."""
    return f"node {proto.name or next(iter(proto.output), '')} ({proto.op_type})"


class Node:
    """What an operator's translation reads, and where it adds its drafts."""

    def __init__(
        self, proto: NodeProto, opset: int, inputs: Sequence[Value | None], outputs: list[Value]
    ) -> None:
        self.proto, self.opset, self.op = proto, opset, proto.op_type
        self._inputs, self.outputs = inputs, outputs
        self.inputs = [value for value in inputs if value]
        self._attributes = {attribute.name: attribute for attribute in proto.attribute}
        self.drafts: list[Draft] = []

    @property
    def x(self) -> Value:
        return self.inputs[0]

    @property
    def y(self) -> Value:
        return self.outputs[0]

    def get(self, name: str, default: Any = None) -> Any:
        if name not in self._attributes:
            return default
        value = helper.get_attribute_value(self._attributes[name])
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def input(self, index: int) -> Value | None:
        """None for an optional input that is left out. Old exporters write an empty one."""
        value = self._inputs[index] if index < len(self._inputs) else None
        return value if value and value.size else None

    def weight(self, index: int, what: str) -> Value:
        value = self.input(index)
        if value is None:
            raise InvalidNodeError(f"it has no {what}")
        if not value.is_constant:
            raise UnsupportedNodeError(f"with its {what} computed from the input")
        return value

    def setting(self, name: str, index: int, default: Any = None) -> Any:
        """An attribute that later opsets made an input, which is then a flat list."""
        if name in self._attributes or self.input(index) is None:
            return self.get(name, default)
        data: Array = self.weight(index, name).data
        if data is None:
            raise UnsupportedNodeError(f"with its {name} {IN_ABSENT_FILE}")
        return (data if data.dtype.kind in "iub" else data.astype(float)).ravel().tolist()

    def number(self, name: str, index: int, default: float) -> float:
        return float(np.ravel(self.setting(name, index, default))[0])

    def axis_of(self, axis: int, rank: int | None = None) -> int:
        rank = self.x.rank if rank is None else rank
        if not -rank <= axis < rank:
            raise InvalidNodeError(f"its axis is {axis}, but its input has {rank} axes")
        return axis % rank

    def add(
        self,
        type: str,
        bottoms: Sequence[Value] = (),
        top: Value | None = None,
        params: Sequence[Value] = (),
        **settings: Any,
    ) -> Value:
        """A draft that, by default, goes from the node's first input to its first output."""
        top = top or self.y
        draft = Draft(type, self.proto, list(bottoms or [self.x]), [top], settings, list(params))
        self.drafts.append(draft)
        return top

    def between(self, shape: Shape) -> Value:
        """A value that passes between two of this node's drafts."""
        return Value(f"{self.y.name}/step{len(self.drafts) + 1}", shape, self.y.element)
