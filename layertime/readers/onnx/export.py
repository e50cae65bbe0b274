"""What an ONNX file shows of how it was exported: for which mode, and in which precision."""

from __future__ import annotations

from collections import Counter

from onnx import NodeProto, TensorProto

from layertime.readers.onnx.drafts import Value
from layertime.readers.onnx.model import Graph
from layertime.readers.onnx.operators.composites import QUANTIZED

_PRECISIONS: dict[int, str] = {
    TensorProto.FLOAT: "fp32",
    TensorProto.FLOAT16: "fp16",
    TensorProto.BFLOAT16: "bf16",
    TensorProto.DOUBLE: "fp64",
    TensorProto.INT8: "int8",
    TensorProto.UINT8: "int8",
    TensorProto.INT4: "int4",
    TensorProto.UINT4: "int4",
}


def stored_precision(graph: Graph) -> str | None:
    """That of most of its weights: converters to fp16 leave a few small tensors in fp32."""
    counts: Counter[str | None] = Counter()
    for each in _with_branches(graph):
        for value in each.stored.values():
            if value.from_weights:
                counts[_PRECISIONS.get(value.element)] += value.size
    return max(counts, key=counts.__getitem__, default=None)


def is_quantized(graph: Graph) -> bool:
    nodes = (node for each in _with_branches(graph) for node in each.nodes)
    return quantizes_blobs(graph) or any(node.op_type == "DequantizeLinear" for node in nodes)


def quantizes_blobs(graph: Graph) -> bool:
    """Not only its weights."""
    nodes = (node for each in _with_branches(graph) for node in each.nodes)
    return any(
        "QuantizeLinear" in node.op_type or (node.domain, node.op_type) in QUANTIZED
        for node in nodes
    )


def is_for_training(graph: Graph) -> bool:
    """Only BatchNormalization and Dropout can say so."""
    graphs = _with_branches(graph)
    nodes = [node for each in graphs for node in each.nodes]
    off = {name for each in graphs for name, value in each.stored.items() if _is_false(value)}
    for node in nodes:
        if node.op_type in ("Identity", "Cast") and not off.isdisjoint(node.input):
            off.update(node.output)
    return any(_trains(node, off) for node in nodes)


def _is_false(value: Value) -> bool:
    return value.element != TensorProto.STRING and value.size == 1 and value.holds_only(0)


def _trains(node: NodeProto, off: set[str]) -> bool:
    if node.op_type == "Dropout":
        return any(training_mode not in off for training_mode in node.input[2:] if training_mode)
    if node.op_type != "BatchNormalization":
        return False
    # Before opset 14 there is no such attribute, and training shows in the statistics' outputs.
    modes = [attribute.i for attribute in node.attribute if attribute.name == "training_mode"]
    return any(modes or node.output[1:])


def _with_branches(graph: Graph) -> list[Graph]:
    return [graph, *(each for inner in graph.branches.values() for each in _with_branches(inner))]
