"""Parses an ONNX file, reads its tensors, and checks that its graph holds together."""

from __future__ import annotations

import math
import os
import re
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError, Message
from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    TypeProto,
    helper,
    numpy_helper,
)

from layertime.errors import InputError, Place
from layertime.readers.files import LFS_REMEDY, is_lfs_pointer
from layertime.readers.onnx.drafts import Value, describe
from layertime.readers.onnx.naming import UniqueNames
from layertime.support.units import ceil_div, shape_text

MOST_IN_SPARSE = 2**28  # values, with the zeros: a few bytes in the file can ask for any number


class TensorReader:
    def __init__(self, place: Place, path: Path | None) -> None:
        """`path` is the model's, if it came from a file."""
        self.place, self.path = place, path
        self.files: dict[str, Path | None] = {}  # by the name written; None if absent

    @property
    def absent(self) -> list[str]:
        return [name for name, file in self.files.items() if file is None]

    def read(self, name: str, tensor: TensorProto) -> Value:
        shape = tuple(tensor.dims)
        is_weights = math.prod(shape) > 1 and tensor.data_type not in _INDEX_TYPES
        value = Value(name, shape, tensor.data_type, is_constant=True, from_weights=is_weights)
        if min(shape, default=0) < 0:
            raise self._damaged(value, "a size is negative")
        if tensor.data_location == TensorProto.EXTERNAL:
            raw = self._external_bytes(name, tensor)
            if raw is None:
                return value
            tensor = TensorProto(dims=shape, data_type=tensor.data_type, raw_data=raw)
        try:
            value.data = numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError, RuntimeError) as error:
            raise self._damaged(value, "its data does not fit that shape and its type") from error
        return value

    def read_sparse(self, name: str, tensor: SparseTensorProto) -> Value:
        """Layers compute with its zeros too."""
        values, places = self.read(name, tensor.values), self.read(name, tensor.indices).data
        shape, element = tuple(tensor.dims), values.element
        value = Value(name, shape, element, True, from_weights=element not in _INDEX_TYPES)
        if min(shape, default=0) < 0 or value.size > MOST_IN_SPARSE:
            raise self._damaged(value, f"a sparse one may have from 0 to {MOST_IN_SPARSE:,} values")
        if values.data is not None and places is not None:
            value.data = np.zeros(shape, values.data.dtype)
            try:  # each place is a number, or a row of coordinates
                flat = np.ravel_multi_index(places.T, shape) if places.ndim == 2 else places
                value.data.reshape(-1)[flat] = values.data
            except (ValueError, TypeError, IndexError):
                raise self._damaged(value, "its indices do not fit that shape") from None
        return value

    def _damaged(self, value: Value, cause: str) -> InputError:
        return InputError(
            f"tensor {value.name} is {shape_text(value.shape)}, but {cause}.",
            self.place,
            remedy="The model is damaged: copy or export it again.",
        )

    def _external_bytes(self, name: str, tensor: TensorProto) -> bytes | None:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if location not in self.files:
            self.files[location] = self._locate(name, location)
        if (path := self.files[location]) is None:
            return None
        try:
            with open(path, "rb") as file:
                if is_lfs_pointer(file.read(100)):
                    cause = f"its data file {location} is a Git LFS pointer, not the weights."
                    raise InputError(cause, self.place, remedy=LFS_REMEDY)
                size, start = os.fstat(file.fileno()).st_size, int(entries.get("offset", 0))
                length = int(entries.get("length", 0)) or _byte_count(tensor)
                if min(start, length) < 0 or start + length > size:
                    raise InputError(
                        f"its data file {location} has {size:,} bytes, but tensor {name} is said "
                        f"to lie from byte {start:,} to {start + length:,}.",
                        self.place,
                        remedy="Copy that file again, or remove it to time synthetic weights.",
                    )
                file.seek(start)
                return file.read(length)
        except InputError:
            raise
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or "its offset or length is not a number"
            cause = f"tensor {name} cannot be read from {location}: {reason}."
            raise InputError(cause, self.place, remedy="Check that file.") from None

    def _locate(self, name: str, location: str) -> Path | None:
        if self.path is None:
            return None
        # Download caches link a model and its data into one other folder, which is its own too.
        folders = (self.path.parent.resolve(), self.path.resolve().parent)
        try:
            file = (folders[0] / location.replace("\\", "/")).resolve()
            is_inside = any(folder in file.parents for folder in folders)
        except (OSError, ValueError, TypeError, RuntimeError):
            is_inside = False
        if not is_inside:
            raise InputError(
                f"tensor {name} is said to be in {location!r}, which is not a file inside the "
                "model's folder. Data is read only from there.",
                self.place,
                remedy="Save the model with its data beside it.",
            )
        return file if os.path.isfile(file) else None


_INDEX_TYPES = (TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL, TensorProto.STRING)


def _byte_count(tensor: TensorProto) -> int:
    """Types of fewer than 8 bits are packed."""
    type = TensorProto.DataType.Name(tensor.data_type)
    bits, unnumbered = re.search(r"\d+", type), {"BOOL": 8, "DOUBLE": 64}.get(type, 32)
    return ceil_div(math.prod(tensor.dims) * (int(bits[0]) if bits else unnumbered), 8)


EXPORT_AGAIN = "The graph is invalid: export the model again."


class Declared(NamedTuple):
    """What the file says of a tensor. A size that is not fixed is a name, perhaps empty."""

    element: int
    dims: tuple[int | str, ...] | None


@dataclass
class Graph:
    """The model's, one branch of an If, or a Loop's body."""

    nodes: list[NodeProto]  # each after those that it reads; Constants are in `stored`
    stored: dict[str, Value]
    inputs: list[str]
    outputs: list[str]
    branches: dict[tuple[str, str], Graph] = field(default_factory=dict)  # by an output and role

    def branch(self, node: NodeProto, role: str) -> Graph | None:
        return self.branches.get((max(node.output, default=""), role))


@dataclass
class Model:
    name: str
    place: Place
    opsets: dict[str, int]
    graph: Graph
    inputs: dict[str, Declared]
    declared: dict[str, Declared]  # of inner tensors, which only matters after an unknown node
    tensors: TensorReader
    proto: ModelProto  # with its functions inlined

    def error(self, cause: str, remedy: str = EXPORT_AGAIN) -> InputError:
        return InputError(cause, self.place, remedy=remedy)


def parse_model(raw: bytes, name: str, path: Path | None) -> Model:
    place, proto = Place(name), ModelProto()
    try:
        proto.ParseFromString(raw)
    except (DecodeError, UnicodeDecodeError):
        cause = f"this ONNX file is cut short or damaged: its {len(raw):,} bytes do not parse."
        raise InputError(cause, place, remedy="Copy or download it again.") from None
    _decode_names(proto)
    opsets = {_domain(entry.domain): entry.version for entry in proto.opset_import}
    if not proto.graph.output:
        raise InputError(
            "this file has no ONNX graph with outputs, so it is cut short or in another format.",
            place,
            remedy="Copy or export it again. For TensorFlow's formats, use tf2onnx.",
        )
    if not opsets.get("") and not all(_domain(node.domain) for node in proto.graph.node):
        raise InputError(
            "it names no opset, and what an operator computes depends on that version.",
            place,
            remedy="Export it again, or add the opset that it was made for to its opset_import.",
        )
    if proto.functions or not _is_sorted(proto.graph):
        proto = _inlined_and_sorted(proto, place)
    tensors = TensorReader(place, path)
    top = proto.graph
    if any(map(_subgraphs, top.node)):
        _name_apart(top, UniqueNames(), ChainMap())
    graph = _read_graph(top, set(), tensors)
    if proto.producer_name == "pytorch" and top.initializer:
        # Its parameters are all initializers. Constant nodes hold what `forward` made up.
        for constant in graph.stored.keys() - {tensor.name for tensor in top.initializer}:
            graph.stored[constant].from_weights = False
    inputs = {i.name: declared_by(i.type) for i in top.input if i.name not in graph.stored}
    declared = {info.name: declared_by(info.type) for info in (*top.value_info, *top.output)}
    return Model(
        path.stem if path else name, place, opsets, graph, inputs, declared, tensors, proto
    )


def _decode_names(message: Any) -> None:
    """Protobuf hands over as bytes any text that is not UTF-8."""
    for name in _fields_with_text(message.DESCRIPTOR):
        value = getattr(message, name)
        if isinstance(value, bytes):
            setattr(message, name, _as_text(value))
        elif isinstance(value, Message):
            if message.HasField(name):
                _decode_names(value)
        elif not isinstance(value, str):
            for index, item in enumerate(value):
                if isinstance(item, bytes):
                    value[index] = _as_text(item)
                elif isinstance(item, Message):
                    _decode_names(item)


def _as_text(name: str | bytes) -> str:
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


@cache
def _fields_with_text(descriptor: Any) -> list[str]:
    """Types, which are most of a file's messages, have text only where `declared_by` reads it."""
    unread = ("type", "tp", "type_protos", "doc_string", "device_configurations", "segment")
    fields = [each for each in descriptor.fields if each.name not in unread]
    return [each.name for each in fields if each.type in (each.TYPE_STRING, each.TYPE_MESSAGE)]


def declared_by(type: TypeProto) -> Declared:
    tensor = type.tensor_type
    if not tensor.HasField("shape"):
        return Declared(tensor.elem_type, None)
    dims = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim]
    names = [_as_text(dim.dim_param) for dim in tensor.shape.dim]
    sizes = (size if size >= 0 else name for size, name in zip(dims, names, strict=True))
    return Declared(tensor.elem_type, tuple(sizes))


def names_read(node: NodeProto) -> Iterator[str]:
    """Its inputs, and what its subgraphs read from around it."""
    yield from filter(None, node.input)
    for graph in _subgraphs(node).values():
        own = {item.name for item in graph.input} | {item.name for item in graph.initializer}
        own.update(sparse.values.name for sparse in graph.sparse_initializer)
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in names_read(inner)]
        read += [output.name for output in graph.output]
        yield from (name for name in read if name not in own)


def _subgraphs(node: NodeProto) -> dict[str, GraphProto]:
    return {attribute.name: attribute.g for attribute in node.attribute if attribute.HasField("g")}


def _domain(written: str) -> str:
    return "" if written == "ai.onnx" else written


def _is_sorted(graph: GraphProto) -> bool:
    to_come = {name for node in graph.node for name in node.output}
    to_come -= {info.name for info in graph.input}
    for node in graph.node:
        if not to_come.isdisjoint(names_read(node)):
            return False
        if not all(map(_is_sorted, _subgraphs(node).values())):
            return False
        to_come.difference_update(node.output)
    return True


def _inlined_and_sorted(proto: ModelProto, place: Place) -> ModelProto:
    # Few files need this, and the import alone takes longer than reading most models.
    import onnx_ir
    from onnx_ir.passes.common import InlinePass, TopologicalSortPass

    try:
        passes = onnx_ir.passes.Sequential(TopologicalSortPass(), InlinePass())
        result = onnx_ir.to_proto(passes(onnx_ir.from_proto(proto)).model)
    except (RuntimeError, ValueError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = str(cause).partition("\n")[0].rstrip(".")
        failure = f"its functions cannot be inlined, or its nodes sorted: {reason}."
        raise InputError(failure, place, remedy="Export the model again.") from None
    result.graph.sparse_initializer.extend(proto.graph.sparse_initializer)  # onnx-ir drops them
    return result


def _name_apart(graph: GraphProto, names: UniqueNames, outer: ChainMap[str, str]) -> None:
    """Each branch has names of its own, but a net has one set: a name stands for one tensor."""
    given: list[Any] = [*graph.input, *graph.initializer]
    given += [sparse.values for sparse in graph.sparse_initializer]
    own = [item.name for item in given] + [name for node in graph.node for name in node.output]
    renamed = outer.new_child({name: names.take(name) for name in dict.fromkeys(own) if name})
    for item in (*given, *graph.output):
        item.name = renamed.get(item.name, item.name)
    for node in graph.node:
        for listed in (node.input, node.output):
            listed[:] = [renamed.get(name, name) for name in listed]
        for inner in _subgraphs(node).values():
            _name_apart(inner, names, renamed)


def _read_graph(proto: GraphProto, given: set[str], tensors: TensorReader) -> Graph:
    def invalid(cause: str) -> InputError:
        return InputError(cause, tensors.place, remedy=EXPORT_AGAIN)

    stored = {tensor.name: tensors.read(tensor.name, tensor) for tensor in proto.initializer}
    for sparse in proto.sparse_initializer:
        stored[sparse.values.name] = tensors.read_sparse(sparse.values.name, sparse)
    graph = Graph([], stored, [x.name for x in proto.input], [y.name for y in proto.output])
    known = {*given, *stored, *graph.inputs}
    for original in proto.node:
        for name in names_read(original):
            if name not in known:
                raise invalid(f"{describe(original)} reads {name}, which nothing makes.")
        for name in filter(None, original.output):
            if name in known:
                raise invalid(f"{describe(original)} writes {name}, which already has a value.")
            known.add(name)
        if constant := _constant(original, tensors):
            stored[constant.name] = constant
            continue
        node = NodeProto()  # a copy, so that the file's bytes can be freed
        node.CopyFrom(original)
        node.domain = _domain(node.domain)
        graph.nodes.append(node)
        for role, inner in _subgraphs(node).items():
            branch = _read_graph(inner, set(names_read(node)), tensors)
            if node.op_type == "Loop":  # TensorFlow's names start afresh in its body
                scope = node.name[: node.name.rfind("/") + 1]
                for step in branch.nodes:
                    step.name = scope + step.name.removeprefix(scope).removeprefix("/")
            graph.branches[max(node.output, default=""), role] = branch
    for name in graph.outputs:
        if name not in known:
            raise invalid(f"no node makes the output {name}.")
    return graph


def _constant(node: NodeProto, tensors: TensorReader) -> Value | None:
    if node.op_type != "Constant" or _domain(node.domain) or not (node.attribute and node.output):
        return None
    name, attribute = node.output[0], node.attribute[0]
    if attribute.name == "value":
        return tensors.read(name, attribute.t)
    if attribute.name == "sparse_value":
        return tensors.read_sparse(name, attribute.sparse_tensor)
    if attribute.name in ("value_float", "value_floats", "value_int", "value_ints"):
        is_float = "float" in attribute.name
        data = np.array(helper.get_attribute_value(attribute), np.float32 if is_float else np.int64)
        element = TensorProto.FLOAT if is_float else TensorProto.INT64
        return Value(name, data.shape, element, True, data, is_float and data.size > 1)
    return None
