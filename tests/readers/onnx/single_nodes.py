"""Graphs whose inputs have values and types, checked for outputs, gradients and other batches."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import layertime
from layertime.graph.planner import make_plan
from layertime.measure.setup import set_up
from layertime.options.records import DeviceOptions, NetOptions
from layertime.readers.loading import load_spec
from tests.helpers import slope_by_differences
from tests.readers.onnx.graphs import runtime_outputs


class Case:
    """`case.add("Op", a, None, b)` adds a node. Each operand is a name, or None to leave it out."""

    def __init__(self, seed=0, opset=18):
        self.random, self.opset = np.random.default_rng(seed), opset
        self.feeds, self.stored, self.nodes = {}, {}, []

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def sizes(self, count, least=1, most=4):
        return tuple(self.random.integers(least, most + 1, count).tolist())

    def given(self, values, stored=False):
        name = f"in{len(self.feeds) + len(self.stored)}"
        (self.stored if stored else self.feeds)[name] = np.asarray(values)
        return name

    def floats(self, *shape, stored=False, scale=1):
        return self.given(self.random.uniform(-scale, scale, shape).astype(np.float32), stored)

    def add(self, op, *operands, outputs="y", **attributes):
        """A dash is an output that is left out, and so is an attribute of None."""
        names = [name.strip("-") for name in outputs.split()]
        inputs = [name or "" for name in operands]
        self.nodes.append(helper.make_node(op, inputs, names, **attributes))
        return names[0]

    def set(self, **attributes):
        """More for the latest node."""
        self.nodes[-1].attribute.extend(helper.make_attribute(*item) for item in attributes.items())

    def save(self, outputs=None, dynamic=None):
        """`dynamic` has, by input, an axis that the file leaves open."""
        inputs = []
        for name, array in self.feeds.items():
            open_axis = (dynamic or {}).get(name)
            dims = ["count" if axis == open_axis else n for axis, n in enumerate(array.shape)]
            element = helper.np_dtype_to_tensor_dtype(array.dtype)
            inputs.append(helper.make_tensor_value_info(name, element, dims))
        names = outputs.split() if outputs else filter(None, self.nodes[-1].output)
        results = [onnx.ValueInfoProto(name=name) for name in names]
        stored = [numpy_helper.from_array(array, name) for name, array in self.stored.items()]
        graph = helper.make_graph(self.nodes, "graph", inputs, results, stored)
        opsets = [helper.make_opsetid("", self.opset)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), "model.onnx")
        return "model.onnx"

    def check(self, wanted=None, outputs=None, slopes=True):
        """`wanted` are the outputs, where they do not come from ONNX Runtime."""
        path = self.save(outputs)
        wanted = wanted or runtime_outputs(path, self.feeds)
        net = layertime.Net(path, layertime.TEST, threads=1)
        assert_outputs(net.forward(**self.feeds), wanted)
        if slopes:
            self.check_slopes(path, [name for name in wanted if wanted[name].dtype.kind == "f"])
        return net

    def check_slopes(self, path, outputs):
        """Those of all floats, against finite differences. Nothing else may get a gradient."""
        spec = replace(load_spec(path).read_again(NetOptions()), source=None)
        spec.fields.add("force_backward", True, spec.fields.place)
        plan = make_plan(spec, NetOptions(share_arrays=False))
        net = set_up(plan, DeviceOptions(precision="fp64", threads=1))
        for edge in plan.inputs:
            net.arrays[edge.data][...] = self.feeds[edge.name]
        edges = [edge for edge in plan.outputs if edge.name in outputs]
        weights = {edge: self.random.standard_normal(edge.shape) for edge in edges}

        def objective():
            net.forward()
            values = {edge: np.nan_to_num(net.arrays[edge.data], neginf=0) for edge in edges}
            return sum((values[edge] * weights[edge]).sum() for edge in edges)

        objective()
        for edge in edges:
            net.arrays[edge.diff][...] = weights[edge] * np.isfinite(net.arrays[edge.data])
        net.backward()
        computed = {slot.owner for step in plan.steps for slot in step.gradients}
        floats = [edge for edge in plan.inputs if self.feeds[edge.name].dtype.kind == "f"]
        assert not any(edge.diff.owner in computed for edge in plan.inputs if edge not in floats)
        for variable in (*floats, *plan.weights()):
            values = net.arrays[variable.data]
            direction = self.random.standard_normal(values.shape)
            wanted = slope_by_differences(objective, values, direction)
            slope = (net.arrays[variable.diff] * direction).sum()
            assert slope == pytest.approx(wanted, rel=1e-4, abs=1e-6)


def assert_outputs(got, wanted):
    assert got.keys() == wanted.keys()
    for name, values in wanted.items():
        lowest = np.where(values < -1e30, -np.inf, values)  # ONNX Runtime's mask is finite
        np.testing.assert_allclose(
            got[name].astype(float), lowest.astype(float), 2e-4, 2e-5, strict=True
        )


def seeds(count):
    return pytest.mark.parametrize("seed", range(count))
