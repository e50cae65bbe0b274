"""Parses an ONNX file, and checks that its graph holds together."""

from __future__ import annotations

import heapq
import math
import os
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, inliner, numpy_helper

from layertime.errors import InputError, Place
from layertime.readers.files import LFS_REMEDY, decode_name, is_lfs_pointer
from layertime.readers.onnx.drafts import Value, describe
from layertime.support.units import shape_text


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
                length = int(entries.get("length", size - start))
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


EXPORT_AGAIN = "The graph is invalid: export the model again."


class Declared(NamedTuple):
    """What the file says of a tensor. A size that is not fixed is a name, perhaps empty."""

    element: int
    dims: tuple[int | str, ...] | None


@dataclass
class Graph:
    """The model's, or one branch of an If."""

    nodes: list[NodeProto]  # each after those that it reads; Constants are in `stored`
    stored: dict[str, Value]
    outputs: list[str]
    branches: dict[tuple[str, str], Graph] = field(default_factory=dict)  # by output and attribute


@dataclass
class Model:
    name: str
    place: Place
    opsets: dict[str, int]
    graph: Graph
    inputs: dict[str, Declared]
    declared: dict[str, Declared]  # of inner tensors, which only matters after an unknown node
    tensors: TensorReader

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
    if not proto.graph.output or not opsets:
        raise InputError(
            f"this file has no ONNX {'opset' if proto.graph.output else 'graph with outputs'}, "
            "so it is cut short or in another format.",
            place,
            remedy="Copy or export it again. For TensorFlow's formats, use tf2onnx.",
        )
    if proto.functions:
        proto = _inlined(proto, place)
    tensors = TensorReader(place, path)
    top = proto.graph
    graph = _read_graph(top, {info.name for info in top.input}, tensors)
    if proto.producer_name == "pytorch" and top.initializer:
        # Its parameters are all initializers. Constant nodes hold what `forward` made up.
        for constant in graph.stored.keys() - {tensor.name for tensor in top.initializer}:
            graph.stored[constant].from_weights = False
    inputs = {i.name: declared_by(i.type) for i in top.input if i.name not in graph.stored}
    declared = {info.name: declared_by(info.type) for info in (*top.value_info, *top.output)}
    return Model(path.stem if path else name, place, opsets, graph, inputs, declared, tensors)


def _decode_names(message: Any) -> None:
    """Protobuf hands over as bytes any text that is not UTF-8."""
    for declared in message.DESCRIPTOR.fields:
        if declared.type not in (declared.TYPE_STRING, declared.TYPE_MESSAGE):
            continue
        value = getattr(message, declared.name)
        if isinstance(value, bytes):
            setattr(message, declared.name, decode_name(value))
        elif isinstance(value, Message):
            if message.HasField(declared.name):
                _decode_names(value)
        elif not isinstance(value, str):
            for index, item in enumerate(value):
                if isinstance(item, bytes):
                    value[index] = decode_name(item)
                elif isinstance(item, Message):
                    _decode_names(item)


def declared_by(type: TypeProto) -> Declared:
    tensor = type.tensor_type
    if not tensor.HasField("shape"):
        return Declared(tensor.elem_type, None)
    dims = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim]
    names = [dim.dim_param for dim in tensor.shape.dim]
    sizes = (size if size >= 0 else name for size, name in zip(dims, names, strict=True))
    return Declared(tensor.elem_type, tuple(sizes))


def names_read(node: NodeProto) -> Iterator[str]:
    """Its inputs, and what its subgraphs read from around it."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        if attribute.HasField("g"):
            graph = attribute.g
            own = {item.name for item in graph.input} | {item.name for item in graph.initializer}
            own.update(name for inner in graph.node for name in inner.output)
            read = [name for inner in graph.node for name in names_read(inner)]
            read += [output.name for output in graph.output]
            yield from (name for name in read if name not in own)


def _domain(written: str) -> str:
    return "" if written == "ai.onnx" else written


def _inlined(proto: ModelProto, place: Place) -> ModelProto:
    try:
        return inliner.inline_local_functions(proto)
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        cause = f"its functions cannot be inlined: {error}."
        raise InputError(cause, place, remedy=EXPORT_AGAIN) from None


def _read_graph(proto: GraphProto, given: set[str], tensors: TensorReader) -> Graph:
    stored = {tensor.name: tensors.read(tensor.name, tensor) for tensor in proto.initializer}
    known, nodes = given | stored.keys(), []
    made: set[str] = set()
    for original in proto.node:
        node = NodeProto()  # a copy, so that the file's bytes can be freed
        for name in filter(None, original.output):
            if name in known or name in made:
                cause = f"{describe(original)} writes {name}, which already has a value."
                raise InputError(cause, tensors.place, remedy=EXPORT_AGAIN)
            made.add(name)
        if constant := _constant(original, tensors):
            stored[constant.name] = constant
        else:
            node.CopyFrom(original)
            node.domain = _domain(node.domain)
            nodes.append(node)
    known |= stored.keys()
    graph = Graph(_in_order(nodes, known, tensors.place), stored, [o.name for o in proto.output])
    for name in graph.outputs:
        if name not in known and name not in made:
            cause = f"no node makes the output {name}."
            raise InputError(cause, tensors.place, remedy=EXPORT_AGAIN)
    for node in nodes:
        for attribute in node.attribute if node.op_type == "If" and node.output else ():
            branch = _read_graph(attribute.g, set(names_read(node)), tensors)
            graph.branches[node.output[0], attribute.name] = branch
    return graph


def _constant(node: NodeProto, tensors: TensorReader) -> Value | None:
    if node.op_type != "Constant" or _domain(node.domain) or not (node.attribute and node.output):
        return None
    name, attribute = node.output[0], node.attribute[0]
    if attribute.name == "value":
        return tensors.read(name, attribute.t)
    if attribute.name in ("value_float", "value_floats", "value_int", "value_ints"):
        is_float = "float" in attribute.name
        data = np.array(
            onnx.helper.get_attribute_value(attribute), np.float32 if is_float else np.int64
        )
        element = TensorProto.FLOAT if is_float else TensorProto.INT64
        return Value(name, data.shape, element, True, data, is_float and data.size > 1)
    return None


def _in_order(nodes: list[NodeProto], known: Container[str], place: Place) -> list[NodeProto]:
    """The file's order, except that a node waits for those that it reads."""
    made = {name for node in nodes for name in node.output}
    readers: dict[str, list[int]] = defaultdict(list)
    waits = []
    for index, node in enumerate(nodes):
        awaited = [name for name in dict.fromkeys(names_read(node)) if name not in known]
        for name in awaited:
            if name not in made:
                cause = f"{describe(node)} reads {name}, which nothing makes."
                raise InputError(cause, place, remedy=EXPORT_AGAIN)
            readers[name].append(index)
        waits.append(len(awaited))
    ready, ordered = [index for index, count in enumerate(waits) if not count], []
    while ready:
        ordered.append(nodes[heapq.heappop(ready)])
        for name in ordered[-1].output:
            for index in readers[name]:
                waits[index] -= 1
                if not waits[index]:
                    heapq.heappush(ready, index)
    if len(ordered) < len(nodes):
        stuck = next(node for node, count in zip(nodes, waits, strict=True) if count)
        cause = f"{describe(stuck)} waits for a cycle of nodes that read each other."
        raise InputError(cause, place, remedy=EXPORT_AGAIN)
    return ordered
