"""What the reader works on: values, nodes, draft layers, and an index for rewriting drafts."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from layertime.layers.base import Array, Shape
from layertime.spec.batching import BatchPlace

HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE, *HALF_TYPES)
_TYPE_NAMES = {number: name for name, number in TensorProto.DataType.items()}


@dataclass(eq=False)
class Value:
    name: str
    shape: Shape
    element: int = TensorProto.FLOAT  # ONNX's number for its type
    is_constant: bool = False  # it does not depend on what the inputs hold
    data: Array = None  # a constant's, unless the file that has it is absent
    from_weights: bool = False  # stored in the file as numbers, or computed from such
    batch: BatchPlace | None = None  # if it grows with the batch, and that has been worked out
    transpose_of: Value | None = None  # the constant matrix that it is, turned over
    reach: float = 256  # how large its integers may be; this much is assumed of an input's
    items: list[Value] | None = None  # a sequence has the first `shape[0]` of these
    needs_no_input: bool = False  # layers compute it, from parameters or random numbers alone

    @classmethod
    def of(cls, name: str, data: Array, from_weights: bool = False) -> Value:
        data = np.asarray(data)
        element = helper.np_dtype_to_tensor_dtype(data.dtype)
        return cls(name, data.shape, element, True, data, from_weights)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def type(self) -> str:
        """Such as FLOAT or UINT8."""
        return _TYPE_NAMES.get(self.element, "UNDEFINED")

    @property
    def is_integer(self) -> bool:
        return "INT" in self.type

    @property
    def tensors(self) -> list[Value]:
        return [self] if self.items is None else self.items[: self.shape[0]]

    @property
    def number(self) -> float | None:
        """What it holds, if that is one number."""
        if self.data is None or self.size != 1:
            return None
        return float(self.data.reshape(()))

    def reshaped(self, shape: Shape) -> Value:
        data = None if self.data is None else self.data.reshape(shape)
        return replace(self, shape=shape, data=data, transpose_of=None)

    def aligned(self, rank: int) -> Shape:
        """Its shape as broadcasting sees it, beside a tensor of this rank."""
        return (1,) * (rank - self.rank) + self.shape

    def spans(self, shape: Shape, axes: Sequence[int]) -> bool:
        """Whether, beside a tensor of this shape, it has one value for each place on these axes."""
        wanted = tuple(length if axis in axes else 1 for axis, length in enumerate(shape))
        return self.aligned(len(shape)) == wanted

    @property
    def unrepeated(self) -> Array:
        """Its data without the copies that an Expand stands for, which take no memory."""
        return self.data[(*(slice(None if step else 1) for step in self.data.strides), ...)]

    def holds_only(self, number: float) -> bool:
        return self.data is not None and all(
            bool((values == number).all()) for values in (self.data.flat[:8], self.unrepeated)
        )

    @property
    def is_uniform(self) -> bool:
        return self.data is not None and self.holds_only(self.data.flat[0])

    @property
    def looks_like_a_table(self) -> bool:
        """Masks and grids hold several values, all multiples of ½. Training never gives that."""
        if self.data is None or self.is_uniform:
            return False
        with np.errstate(all="ignore"):
            for values in (self.data.flat[:64], self.unrepeated):  # most weights fail at once
                doubled = 2 * values.astype(np.float32)
                if (doubled != np.round(doubled)).any():
                    return False
        return True

    @property
    def is_weights(self) -> bool:
        return self.from_weights and self.size > 1 and not self.looks_like_a_table


IDENTITY = "Identity"  # a draft that changes nothing, and that will not become a layer
LEFT_OUT = "left out"  # a draft for a node that layertime cannot run
IN_ABSENT_FILE = "in an absent file"  # one reason for that, which the user can put right
TOO_LARGE = "2²⁴, which floats would round"  # and another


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
    axis_names: Sequence[str] = ()  # as a `Layer` has them
    parts: Sequence[Draft] = ()  # what the file has, if this computes the same but rounds otherwise

    @property
    def x(self) -> Value:
        return self.bottoms[0]

    @property
    def y(self) -> Value:
        return self.tops[0]


@dataclass
class DraftNet:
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


# It looks back from a draft, and gives the draft that has taken its place, if any.
Rule = Callable[["DraftIndex", Draft], Draft | None]


class DraftIndex:
    def __init__(self, net: DraftNet) -> None:
        self.net, self.outputs = net, set(net.outputs)
        self.order: dict[Draft, int] = {}
        # Each with the places among its bottoms, so that a wide Concat is never searched.
        self.readers: dict[Value, dict[Draft, list[int]]] = defaultdict(dict)
        self.examined: set[object] = set()  # by rules that look at all of a value's readers
        self._makers: dict[Value, Draft] = {}
        self._places_among_tops: dict[Value, int] = {}
        for position, draft in enumerate(net.drafts):
            self.add(draft, position)

    def rewrite(self, rules: Sequence[Rule]) -> None:
        """One pass from the inputs on, so a rule finds all that lies behind it rewritten."""
        for first in self.net.drafts:
            draft = first if first in self.order else None
            while draft in self.order:
                draft = next((new for rule in rules if (new := rule(self, draft))), None)
        self.net.drafts = sorted(self.order, key=self.order.__getitem__)

    def maker(self, value: Value, *types: str) -> Draft | None:
        """The draft that makes a value, if it has one of these types."""
        draft = self._makers.get(value)
        return draft if draft and (draft.type in types or not types) else None

    def is_closed(self, group: Sequence[Draft]) -> bool:
        """Whether, of all that the group makes, only its last draft's tops are seen outside it."""
        inner = [top for draft in group if draft is not group[-1] for top in draft.tops]
        return self.outputs.isdisjoint(inner) and all(
            reader in group for top in inner for reader in self.readers[top]
        )

    def swap(self, group: Sequence[Draft], new: Draft) -> Draft | None:
        """Put `new` in the place of the group's last draft, if the group is closed."""
        if not self.is_closed(group):
            return None
        position = self.order[group[-1]]
        for draft in dict.fromkeys(group):
            self.remove(draft)
        self.add(new, position)
        return new

    def add(self, draft: Draft, position: int) -> None:
        self.order[draft] = position
        draft.bottoms = list(draft.bottoms)  # its own, since `redirect` writes into it
        self._makers.update(dict.fromkeys(draft.tops, draft))
        self._places_among_tops.update((value, place) for place, value in enumerate(draft.tops))
        for place, value in enumerate(draft.bottoms):
            self.readers[value].setdefault(draft, []).append(place)

    def remove(self, draft: Draft) -> None:
        del self.order[draft]
        for value in draft.tops:
            del self._makers[value]
        for value in draft.bottoms:
            self.readers[value].pop(draft, None)

    def redirect(self, old: Value, new: Value) -> None:
        """The readers of one value get another."""
        for reader, places in self.readers.pop(old, {}).items():
            for place in places:
                reader.bottoms[place] = new
            self.readers[new].setdefault(reader, []).extend(places)

    def give_top(self, maker: Draft, old: Value, new: Value) -> None:
        place = self._places_among_tops[new] = self._places_among_tops.pop(old)
        maker.tops[place] = new
        self._makers[new] = self._makers.pop(old)
