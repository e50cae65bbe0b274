"""The same net in ONNX Runtime, with the same weights, and every optimisation that it has."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from layertime.binding.bound import BoundNet
from layertime.graph.plan import Edge, Plan, Step
from layertime.measure.setup import set_up
from layertime.options.records import DeviceOptions

OPSET, IR_VERSION = 17, 8


class Graph:
    """A BatchNorm and its Scale become one node, as an exporter would write them."""

    def __init__(self, net: BoundNet) -> None:
        self.net, self.nodes, self.constants = net, [], []
        self.names = {edge: f"input{index}" for index, edge in enumerate(net.plan.inputs)}
        steps = net.plan.steps
        for before, step, after in zip(steps, steps[1:], [*steps[2:], None], strict=False):
            values = [self.names[edge] for edge in step.bottoms]
            is_passed_on = step.type in ("Split", "Dropout")
            if is_passed_on or (before.type, step.type) == ("BatchNorm", "Scale"):
                self.names |= dict.fromkeys(step.tops, values[0])
            else:
                self.names[step.tops[0]] = self._translate(step, after, values)

    def node(self, kind: str, inputs: list[str], **attributes: object) -> str:
        name = f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def constant(self, values: np.ndarray) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.ascontiguousarray(values), name))
        return name

    def params(self, step: Step) -> list[np.ndarray]:
        return [self.net.arrays[weight.data] for weight in step.weights]

    def _translate(self, step: Step, after: Step | None, values: list[str]) -> str:
        layer = step.layer
        if step.type == "Convolution":
            window = layer.conv.window
            inputs = [*values, *map(self.constant, self.params(step))]
            geometry = {"dilations": window.dilation, "group": layer.conv.groups}
            return self.node("Conv", inputs, **_window(window), **geometry)
        if step.type == "Pooling":
            pool = layer.pool
            if pool.method == "AVE" and pool.output_size == (1, 1):
                return self.node("GlobalAveragePool", values)
            kind = "MaxPool" if pool.method == "MAX" else "AveragePool"
            return self.node(kind, values, **_window(pool.window), **_rounding(step))
        if step.type == "BatchNorm" and after is not None and after.type == "Scale":
            statistics = layer.stored_statistics(np, self.params(step), np.float32)
            constants = map(self.constant, [*self.params(after), *statistics])
            return self.node("BatchNormalization", [*values, *constants], epsilon=layer.eps)
        if step.type == "InnerProduct":
            inputs = [self.node("Flatten", values), *map(self.constant, self.params(step))]
            return self.node("Gemm", inputs, transB=1)
        if step.type == "LRN":
            settings = {"alpha": layer.alpha * layer.size, "beta": layer.beta, "bias": layer.k}
            return self.node("LRN", values, size=layer.size, **settings)
        if step.type == "Concat":
            return self.node("Concat", values, axis=layer.along)
        simple = {"ReLU": "Relu", "Eltwise": "Add", "Softmax": "Softmax"}
        if step.type not in simple:
            raise SystemExit(f"The ONNX Runtime peer has no {step.type} layer.")
        return self.node(simple[step.type], values)

    def serialized(self) -> bytes:
        def described(edge: Edge) -> object:
            return helper.make_tensor_value_info(self.names[edge], TensorProto.FLOAT, edge.shape)

        plan = self.net.plan
        inputs, outputs = (list(map(described, edges)) for edges in (plan.inputs, plan.outputs))
        graph = helper.make_graph(self.nodes, plan.name, inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
        return model.SerializeToString()


def _window(window: object) -> dict[str, object]:
    pads = [*window.pad, *window.pad_after]
    return {"kernel_shape": window.kernel, "strides": window.stride, "pads": pads}


def _rounding(step: Step) -> dict[str, int]:
    """Only where it changes the size, since it keeps some of ONNX Runtime's fast paths away."""
    pool, size = step.layer.pool, step.bottoms[0].shape[2:]
    axes = zip(size, pool.window.pad, pool.window.kernel, pool.window.stride, strict=True)
    is_exact = all((n + 2 * pad - kernel) % stride == 0 for n, pad, kernel, stride in axes)
    return {} if is_exact else {"ceil_mode": int(pool.window.round_up)}


def inference(plan: Plan, threads: int) -> Callable[[], None]:
    """One forward pass. Its outputs must be those of layertime, or the race would mean nothing."""
    net = set_up(plan, DeviceOptions())
    net.forward()
    graph = Graph(net)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = onnxruntime.InferenceSession(graph.serialized(), options, ["CPUExecutionProvider"])
    feeds = {graph.names[edge]: net.arrays[edge.data].copy("C") for edge in plan.inputs}
    for edge, theirs in zip(plan.outputs, session.run(None, feeds), strict=True):
        np.testing.assert_allclose(theirs, net.arrays[edge.data], rtol=1e-2, equal_nan=False)

    def step() -> None:
        session.run(None, feeds)

    return step
