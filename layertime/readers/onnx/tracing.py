"""Walks the graph at given input shapes: infers shapes, folds constants, and drafts the rest."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, defs, helper, numpy_helper, shape_inference

from layertime.errors import InputError, Kind
from layertime.layers.base import Shape
from layertime.readers.onnx.constants import RANDOM, SELECTING, ConstantEvaluator, TooLargeError
from layertime.readers.onnx.drafts import (
    IN_ABSENT_FILE,
    LEFT_OUT,
    Draft,
    DraftNet,
    InvalidNodeError,
    Node,
    UnsupportedNodeError,
    Value,
    describe,
)
from layertime.readers.onnx.export import quantizes_blobs
from layertime.readers.onnx.inputs import holding
from layertime.readers.onnx.integers import keep_exact
from layertime.readers.onnx.model import Graph, Model, declared_by, names_read
from layertime.readers.onnx.operators import TRANSLATIONS, composites
from layertime.readers.onnx.operators.composites import Steps
from layertime.support.units import listing, shape_text

OLDEST_OPSET = 7
# Runtimes take negative and unsorted axes in these before opset 11 too. ONNX's old rules do not.
_CHECKED_AS_IN = dict.fromkeys(("Concat", "Squeeze", "Unsqueeze"), 11)
MOST_SHAPE_VALUES = 4096  # a larger constant is not a list of sizes, so only its shape is passed


def schema_of(node: NodeProto, opsets: Mapping[str, int]) -> defs.OpSchema:
    if node.domain:
        raise UnsupportedNodeError(f"from the domain {node.domain}")
    opset = min(opsets.get("", 0), defs.onnx_opset_version())
    opset = max(opset, _CHECKED_AS_IN.get(node.op_type, 0))
    if node.op_type == "Split" and all(item.name != "num_outputs" for item in node.attribute):
        opset = min(opset, 17)  # later ones require that, but some files leave it out
    try:
        schema = defs.get_schema(node.op_type, opset)
    except (defs.SchemaError, TypeError):
        raise UnsupportedNodeError(f"(not an operator of opset {opset})") from None
    if schema.since_version < defs.get_schema(node.op_type, max(opset, OLDEST_OPSET)).since_version:
        raise UnsupportedNodeError(f"as it was before opset {OLDEST_OPSET}")
    return schema


def infer_outputs(
    node: NodeProto, schema: defs.OpSchema, inputs: Sequence[Value | None], opset: int
) -> list[Value | None]:
    """None for an output whose shape depends on data, or that is not a tensor."""
    given = {name: value for name, value in zip(node.input, inputs, strict=True) if value}
    if any(value.items is not None for value in given.values()):
        raise UnsupportedNodeError("on a sequence")
    if node.op_type == "GroupNormalization" and schema.deprecated and len(given) == 3:
        x = given[node.input[0]]  # onnx disowns its first form, which runtimes still take
        return [Value(name, x.shape, x.element) for name in node.output]
    swap = _stand_in_type(schema, given.values())
    try:
        types = {
            name: helper.make_tensor_type_proto(swap.get(value.element, value.element), value.shape)
            for name, value in given.items()
        }
        data = {
            name: numpy_helper.from_array(value.data)
            for name, value in given.items()
            if value.data is not None and value.rank <= 1 and value.size <= MOST_SHAPE_VALUES
        }
        if node.op_type == "Pad":  # its axes may be int32, but ONNX's rule cannot read those
            for name in data.keys() & node.input[3:]:
                data[name] = numpy_helper.from_array(given[name].data.astype(np.int64))
        imports = [helper.make_opsetid("", opset)]
        found = shape_inference.infer_node_outputs(schema, node, types, data, None, imports)
    except _REFUSALS as error:
        first_line = next(iter(str(error).strip().splitlines()), "ONNX's checks refuse it")
        raise InvalidNodeError(re.sub(r"\[\w+Error\] ?", "", first_line).rstrip(". ")) from None
    outputs: list[Value | None] = []
    for name in node.output:
        element, dims = declared_by(found[name]) if name in found else (0, None)
        sizes = tuple(size for size in dims or () if isinstance(size, int))
        element = next((real for real in swap if swap[real] == element), element)
        outputs.append(Value(name, sizes, element) if sizes == dims else None)
    return outputs


def _stand_in_type(schema: defs.OpSchema, inputs: Iterable[Value]) -> dict[int, int]:
    """Most operators got bfloat16 only in opset 22, but PyTorch writes it in any."""
    if all(value.element != TensorProto.BFLOAT16 for value in inputs):
        return {}
    if any("tensor(bfloat16)" in operand.types for operand in schema.inputs):
        return {}
    return {TensorProto.BFLOAT16: TensorProto.FLOAT16}


_REFUSALS = (
    shape_inference.InferenceError,
    onnx.checker.ValidationError,
    RuntimeError,
    ValueError,
    IndexError,
    KeyError,
)


_CONTROL_FLOW = ("If", "Loop", "Scan", "SequenceMap")


class Tracer:
    """`shapes` has the inputs', and any that the user gave for what an unsupported node makes.

    With `assume`, an unknown node with one input and one output is taken to keep its shape.
    """

    def __init__(self, model: Model, shapes: Mapping[str, Shape], assume: bool) -> None:
        self.model, self.shapes, self.assume = model, shapes, assume
        self.opset = min(model.opsets.get("", 0), defs.onnx_opset_version())
        self.values = {
            name: Value(name, shapes[name], declared.element)
            for name, declared in model.inputs.items()
        }
        for value in self.values.values():
            if holding(value) == "MASK":
                value.reach = 1
        self.net = DraftNet(list(self.values.values()), [], [])
        self.shapeless: set[Value] = set()  # what follows a node whose shapes are unknown
        self.has_assumed = False
        self._read: set[str] = set()
        self._quantizes_blobs = quantizes_blobs(model.graph)
        self._constants = ConstantEvaluator(list(model.graph.stored.values()))

    def trace(self) -> DraftNet:
        self._walk(self.model.graph)
        for name in dict.fromkeys(self.model.graph.outputs):
            tensors = self.values[name].tensors if name in self.values else []
            computed = [value for value in tensors if not value.is_constant]
            self.net.outputs += computed
            if not computed:
                self.net.dropped.append(name)
        self.net.prune()
        return self.net

    def _walk(self, graph: Graph) -> None:
        self.values |= graph.stored
        self._read.update(name for node in graph.nodes for name in names_read(node))
        for proto in graph.nodes:
            try:
                if not self._take_branch(graph, proto):
                    self._visit(proto)
            except InvalidNodeError as error:
                raise self._invalid(proto, str(error)) from None
            except TooLargeError as error:
                raise self.model.error(
                    f"{describe(proto)} computes a constant that is too large to fold: {error}.",
                    "Use a smaller -shape, or export the model with that constant stored.",
                ) from None

    def _take_branch(self, graph: Graph, proto: NodeProto) -> bool:
        """An If whose condition is constant is no control flow."""
        if (proto.op_type, proto.domain, len(proto.input)) != ("If", "", 1) or not proto.output:
            return False
        condition = self.values[proto.input[0]].number if proto.input[0] else None
        branch = graph.branches.get(
            (proto.output[0], "then_branch" if condition else "else_branch")
        )
        if condition is None or branch is None:
            return False
        self._read.update(branch.outputs)
        self._walk(branch)
        for inner, outer in zip(branch.outputs, proto.output, strict=False):
            self._visit(helper.make_node("Identity", [inner], [outer], proto.name))
        return True

    def _with_blob(self, proto: NodeProto, index: int) -> NodeProto:
        """So that it is not folded. A Parameter or a Constant layer will hold that operand."""
        node = NodeProto()
        node.CopyFrom(proto)
        node.input[index] += "/blob"
        blob = replace(self.values[proto.input[index]], is_constant=False, needs_no_input=True)
        self.values.setdefault(node.input[index], blob)
        return node

    def _visit(self, proto: NodeProto) -> None:
        """With no integer product to feed, a runtime dequantises weights in every pass."""
        if proto.op_type == "DequantizeLinear" and not self._quantizes_blobs:
            weights = self.values.get(next(iter(proto.input), ""))
            if weights and weights.is_constant and weights.rank > 1:
                proto = self._with_blob(proto, 0)
        self._read_node(proto)
        read = [
            self.values[name]
            for name in proto.input[: 1 if proto.op_type == "CastLike" else None]
            if name
        ]
        if all(value.is_constant or value.needs_no_input for value in read):
            for value in filter(None, map(self.values.get, proto.output)):
                value.needs_no_input = not value.is_constant

    def _read_node(self, proto: NodeProto) -> None:
        inputs = [self.values[name] if name else None for name in proto.input]
        outputs: list[Value | None] = []
        try:
            if (proto.domain, proto.op_type) in composites.COMPOSITES:
                self._spell_out(proto, inputs)
                return
            schema = schema_of(proto, self.model.opsets)
            if proto.op_type in _CONTROL_FLOW:
                raise UnsupportedNodeError("(control flow)")
            if not self.shapeless.isdisjoint(inputs):
                is_known = proto.op_type in TRANSLATIONS or proto.op_type in ("Shape", "Size")
                self._leave_out(proto, [], None if is_known else "")
            elif (
                proto.op_type == "Identity" and inputs and inputs[0] and inputs[0].items is not None
            ):
                self.values |= dict.fromkeys(proto.output, inputs[0])
            else:
                outputs = infer_outputs(proto, schema, inputs, self.opset)
                self._fold_or_draft(proto, inputs, outputs, self.opset)
        except UnsupportedNodeError as reason:
            self._leave_out(proto, outputs, str(reason))

    def _spell_out(self, proto: NodeProto, inputs: list[Value | None]) -> None:
        if not self.shapeless.isdisjoint(inputs):
            self._leave_out(proto, [], None)
            return
        node = Node(proto, self.opset, inputs, [])
        try:
            made = composites.COMPOSITES[proto.domain, node.op](Steps(node, self._step), node)
            results = made if isinstance(made, list) else [made]
            named = {name: results[index] for index, name in enumerate(proto.output) if name}
        except (IndexError, TypeError, ValueError, AssertionError, AttributeError):
            # Most of these operators have no schema that could have been checked first.
            raise InvalidNodeError("its inputs or attributes are not this operator's") from None
        for name, value in named.items():
            value.name, self.values[name] = name, value

    def _step(self, proto: NodeProto, inputs: list[Value | None]) -> list[Value]:
        opset = composites.OPSET
        outputs = infer_outputs(proto, schema_of(proto, {"": opset}), inputs, opset)
        self._fold_or_draft(proto, inputs, outputs, opset)
        return [self.values.pop(name) for name in proto.output]

    def _fold_or_draft(
        self, proto: NodeProto, inputs: list[Value | None], inferred: list[Value | None], opset: int
    ) -> None:
        op = proto.op_type
        node = Node(proto, opset, inputs, [value for value in inferred if value])
        shapeless = {name for name in proto.output if name} - {value.name for value in node.outputs}
        first = next(compress(inferred, proto.output), None)  # an LSTM may leave out output 0
        has_shapes = bool(first) and self._read.isdisjoint(shapeless)
        read = node.inputs[:1] if op == "CastLike" else node.inputs
        is_constant = all(value.is_constant for value in read) and not op.startswith(RANDOM)
        if op == "CastLike" and is_constant:
            proto = helper.make_node("Cast", proto.input[:1], proto.output, to=node.y.element)
            node = Node(proto, opset, read, node.outputs)
        if op in ("Shape", "Size") or (is_constant and (has_shapes or op in SELECTING)):
            folded = {value.name: value for value in self._constants.fold(node)}
            if any(name in self._read and name not in folded for name in proto.output):
                raise UnsupportedNodeError(f"on a tensor {IN_ABSENT_FILE}, or with extra outputs")
            self.values |= folded
        elif op not in TRANSLATIONS:
            raise UnsupportedNodeError("")
        elif not first or (op == "Split" and shapeless):
            raise UnsupportedNodeError(_why_shapeless(node))
        else:
            self._draft(node)

    def _draft(self, node: Node) -> None:
        if any(value.size for value in node.outputs):
            TRANSLATIONS[node.op](node)
            keep_exact(node)
        made = {top for draft in node.drafts for top in draft.tops}
        for value in node.outputs:
            if not value.size:  # as the part that a roll by 0 cuts off
                empty = np.zeros(value.shape, helper.tensor_dtype_to_np_dtype(value.element))
                self.values[value.name] = replace(value, is_constant=True, data=empty)
            elif value in made:
                self.values[value.name] = value
        if any(name in self._read and name not in self.values for name in node.proto.output):
            raise UnsupportedNodeError("whose extra outputs are used")
        self.net.drafts += node.drafts

    def _leave_out(self, proto: NodeProto, inferred: list[Value | None], why: str | None) -> None:
        """`why` is None for a node whose only fault is that it follows an unsupported one."""
        read = [self.values[name] for name in dict.fromkeys(names_read(proto))]
        tensors = dict.fromkeys(tensor for value in read for tensor in value.tensors)
        bottoms = [value for value in tensors if not value.is_constant]
        known = {value.name: value for value in inferred if value}
        tops = [
            known.get(name) or self._guess(name, proto, bottoms, why is not None)
            for name in filter(None, proto.output)
        ]
        self.values |= {top.name: top for top in tops}
        self.net.drafts.append(Draft(LEFT_OUT, proto, bottoms, tops, {"why": why}))

    def _guess(self, name: str, proto: NodeProto, bottoms: list[Value], is_cause: bool) -> Value:
        element, dims = self.model.declared.get(name, (0, None))
        like = bottoms[0].element if bottoms else TensorProto.FLOAT
        value = Value(name, (), element or like or TensorProto.FLOAT)
        sizes = tuple(size for size in dims or () if isinstance(size, int) and size)
        inputs = self.model.inputs.items()
        as_exported = all(self.shapes[blob] == declared.dims for blob, declared in inputs)
        follows_shapes = self.shapeless.isdisjoint(bottoms)
        is_foreign = is_cause and (proto.domain or not defs.has(proto.op_type))
        if name in self.shapes:
            value.shape = self.shapes[name]
        elif sizes == dims and as_exported and follows_shapes:
            value.shape = sizes
        elif (
            self.assume and is_foreign and follows_shapes and len(bottoms) == len(proto.output) == 1
        ):
            value.shape, self.has_assumed = bottoms[0].shape, True
        else:
            self.shapeless.add(value)
        return value

    def _invalid(self, proto: NodeProto, cause: str) -> InputError:
        shapes = [shape_text(self.values[name].shape) for name in proto.input if name]
        inputs = f" Its inputs are {listing(shapes, most=6)}." if shapes else ""
        cause = f"{describe(proto)} cannot run: {cause}.{inputs}"
        return InputError(cause, self.model.place, kind=Kind.BAD_SETTING)


def _why_shapeless(node: Node) -> str:
    settings = node.inputs[1:]
    if any(not value.is_constant for value in settings):
        return "whose output's shape depends on the data"
    if any(value.data is None and not value.from_weights for value in settings):
        return f"with its sizes {IN_ABSENT_FILE}"
    raise InvalidNodeError("its settings give its output no valid shape")
