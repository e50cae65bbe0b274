"""Traces the graph of a captured PyTorch module, which tells what a file leaves to be guessed.

Its parameters are known, so what it computes from them is work to time, and no constant to fold.
Each BatchNorm and Dropout has a mode of its own, and `detach` stops gradients.
"""

from __future__ import annotations

from onnx import NodeProto

from layertime.readers.onnx.captured import LAYER_FIELDS, Parameter, as_parameter, aten_op
from layertime.readers.onnx.drafts import FLOAT_TYPES, DraftNet, Value
from layertime.readers.onnx.model import names_read
from layertime.readers.onnx.tracing import Tracer

_RESHAPES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_RECURRENT = ("lstm", "gru")  # whose weights the exporter packs into ONNX's order
# The exporter sets no training_mode, so only the operator that a BatchNorm came from tells.
_ON_BATCH_STATISTICS = ("_native_batch_norm_legit", "_native_batch_norm_legit_functional")


class ModuleTracer(Tracer):
    def trace(self) -> DraftNet:
        self._operands = {  # all but the matrices that a product can take turned over
            name
            for node in self.model.graph.nodes
            for index, name in enumerate(names_read(node))
            if (node.op_type, index) != ("MatMul", 1)
        }
        net = super().trace()
        for draft in net.drafts:
            if aten_op(draft.node) == "detach":
                draft.type, draft.settings = "Split", {LAYER_FIELDS: {"propagate_down": False}}
            elif draft.type in ("BatchNorm", "Dropout"):
                trains = draft.type == "Dropout" or aten_op(draft.node) in _ON_BATCH_STATISTICS
                draft.settings[LAYER_FIELDS] = {"phase": "TRAIN" if trains else "TEST"}
        return net

    def _visit(self, proto: NodeProto) -> None:
        proto = self._without_idle_parts(proto)
        names = proto.input[:1] if proto.op_type == "CastLike" else proto.input
        read = [self.values[name] for name in names if name]
        is_constant = all(value.is_constant for value in read)
        held = [value for value in read if isinstance(value, Parameter)]
        if not is_constant or proto.op_type in ("Shape", "Size"):
            super()._visit(proto)
        elif held and self._only_arranges(proto, read[0]):
            super()._visit(proto)
            self._keep_identity(proto, held)
            return
        else:
            super()._visit(self._unfoldable(proto) if held or proto.op_type == "Dropout" else proto)
        for value in filter(None, map(self.values.get, proto.output)):
            value.from_weights = False  # nothing is guessed

    def _without_idle_parts(self, proto: NodeProto) -> NodeProto:
        """The exporter gives every convolution a bias, and keeps some dropout that is off."""
        last = self.values.get(proto.input[2]) if len(proto.input) == 3 else None
        if not (last and last.is_constant and last.holds_only(0)):
            return proto
        if proto.op_type == "Dropout":
            return _changed(proto, proto.input[:1], op_type="Identity")
        is_convolution = proto.op_type in ("Conv", "ConvTranspose")
        return _changed(proto, proto.input[:2]) if is_convolution else proto

    def _only_arranges(self, proto: NodeProto, first: Value) -> bool:
        if proto.op_type == "Transpose" and first.rank == 2 and not first.transpose_of:
            return proto.output[0] not in self._operands
        if proto.op_type in ("Cast", "CastLike"):
            to = [item.i for item in proto.attribute if item.name == "to"]
            return (to[0] if to else self.values[proto.input[1]].element) in FLOAT_TYPES
        return proto.op_type in _RESHAPES or aten_op(proto) in _RECURRENT

    def _keep_identity(self, proto: NodeProto, held: list[Parameter]) -> None:
        name = "+".join(dict.fromkeys(part for each in held for part in each.name.split("+")))
        learns = any(each.learns for each in held) and aten_op(proto) != "detach"
        for output in proto.output:
            self.values[output] = as_parameter(self.values[output], name, learns)

    def _unfoldable(self, proto: NodeProto) -> NodeProto:
        looks_up_words = aten_op(proto) == "embedding" and proto.op_type == "Gather"
        return self._with_blob(proto, 1 if looks_up_words else 0)


def _changed(proto: NodeProto, inputs: list[str], op_type: str = "") -> NodeProto:
    node = NodeProto()
    node.CopyFrom(proto)
    node.input[:] = inputs
    if op_type:
        node.op_type, node.output[:] = op_type, proto.output[:1]
        del node.attribute[:]
    return node
