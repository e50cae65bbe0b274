"""Builds small ONNX models, and compares layertime with ONNX Runtime on them."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import layertime
from tests.helpers import assert_close

onnxruntime.set_default_logger_severity(4)


class Graph:
    """`g.Conv("x", g.weights(4, 3, 1, 1), strides=[2, 2])` adds a node and gives its output.

    A number or an array is stored as floats, and a list as indices.
    """

    def __init__(self, opset=17, element=TensorProto.FLOAT, **shapes):
        self.opset, self.element, self.shapes = opset, element, shapes
        self.nodes, self.stored, self.random = [], [], np.random.default_rng(0)
        self.types = {}  # of the inputs and outputs that are not of `element`

    def __getattr__(self, op):
        def add(*operands, out=None, parts=1, **attributes):
            outputs = [out] if out else [f"v{len(self.nodes)}_{part}" for part in range(parts)]
            names = [self.store(x) if not isinstance(x, str) else x for x in operands]
            self.nodes.append(helper.make_node(op, names, outputs, **attributes))
            return outputs if parts > 1 else outputs[0]

        return add

    def store(self, values, name=None):
        is_index = isinstance(values, list) or np.asarray(values).dtype == np.int64
        is_index = is_index and not isinstance(values, int)
        dtype = np.int64 if is_index else helper.tensor_dtype_to_np_dtype(self.element)
        name = name or f"stored{len(self.stored)}"
        self.stored.append(numpy_helper.from_array(np.asarray(values).astype(dtype), name))
        return name

    def exactly(self, values, name=None):
        """Stored in the array's own type."""
        name = name or f"stored{len(self.stored)}"
        self.stored.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def weights(self, *shape, name=None):
        return self.store(self.random.uniform(-0.6, 0.6, shape), name)

    def model(self, *outputs):
        def declared(name, shape=None):
            return helper.make_tensor_value_info(name, self.types.get(name, self.element), shape)

        inputs = [declared(name, shape) for name, shape in self.shapes.items()]
        outputs = outputs or self.nodes[-1].output[:1]
        results = [declared(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "graph", inputs, results, self.stored)
        opsets = {"": self.opset} | {node.domain: 1 for node in self.nodes if node.domain}
        imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
        return helper.make_model(graph, opset_imports=imports, ir_version=9)

    def save(self, *outputs, path="model.onnx", **options):
        onnx.save(self.model(*outputs), path, **options)
        return path


def runtime_outputs(path, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, feeds), strict=True))


def random_feeds(net, scale=2):
    random = np.random.default_rng(1)
    shapes = {name: net.blobs[name].shape for name in net.inputs}
    return {n: scale * random.standard_normal(shape, np.float32) for n, shape in shapes.items()}


def agreeing_net(path, **options):
    net = layertime.Net(path, layertime.TEST, **options)
    feeds = random_feeds(net)
    got, wanted = net.forward(**feeds), runtime_outputs(path, feeds)
    assert got.keys() == wanted.keys()
    for name in wanted:
        assert_close(got[name], wanted[name], 2e-5)
    return net


def steps_of(net):
    return [step for step in net._bound.plan.steps[1:] if step.type != "Split"]


def types_of(net):
    return " ".join(step.type for step in steps_of(net))


def parameter_shapes(net):
    return [blob.shape for blobs in net.params.values() for blob in blobs]


def small_cnn(shape=(1, 3, 8, 8), **options):
    g = Graph(x=shape, **options)
    y = g.Conv("x", g.weights(4, 3, 3, 3), g.weights(4), pads=[0, 0, 1, 1], name="/conv/Conv")
    y = g.GlobalAveragePool(g.Mul(y, g.Sigmoid(y, name="/act/Sigmoid"), name="/act/Mul"))
    g.Gemm(g.Flatten(y), g.weights(5, 4), g.weights(5), transB=1, name="/fc/Gemm", out="y")
    return g
