"""Reading a model costs time and memory in proportion to the model."""

import numpy as np
import pytest

from layertime.graph.planner import make_plan
from layertime.options.records import NetOptions
from layertime.readers.loading import load_spec
from layertime.readers.onnx.drafts import Value
from layertime.readers.onnx.patterns import restore_layers
from layertime.readers.onnx.reader import OnnxReader
from layertime.readers.onnx.tracing import Tracer
from tests.readers.costs import lines_run, peak_bytes
from tests.readers.onnx.graphs import Graph, small_cnn


def peak_of_planning(path):
    load_spec(path)  # imports are not the model's cost
    return peak_bytes(lambda: make_plan(load_spec(path), NetOptions()))


def test_a_small_model_is_read_in_little_memory():
    assert peak_of_planning(small_cnn().save()) < 2**20


def test_a_gathers_indices_take_about_the_memory_of_an_array():
    g, count = Graph(x=(1, 1000)), 2**17
    g.Gather("x", g.Expand([999], [count]), axis=1)
    assert peak_of_planning(g.save()) < 4 * 8 * count


def test_an_expanded_constant_is_examined_without_its_copies():
    value = Value.of("table", np.broadcast_to(np.float32([0.5, 1]), (2**20, 2)))
    assert peak_bytes(lambda: value.looks_like_a_table) < 2**16 and value.looks_like_a_table


def test_a_sequence_that_grows_one_by_one_takes_memory_in_proportion():
    def peak(count):
        g = Graph(x=(1, 2))
        sequence = g.SequenceEmpty()
        for _ in range(count):
            sequence = g.SequenceInsert(sequence, "x")
        raw = g.model(g.SequenceAt(sequence, np.int64(0))).SerializeToString()
        return peak_bytes(Tracer(OnnxReader(raw, "model").model, g.shapes, assume=False).trace)

    assert peak(1600) < 1.5 * 8 * peak(200)


def prefixes(g, count):
    return [g.Slice("x", [0], [end + 1], [1]) for end in range(count)]


def wide_concat(g, count):
    return [g.Concat(*(g.Identity("x") for _ in range(count)), axis=1)]


@pytest.mark.parametrize("build", [prefixes, wide_concat])
def test_restoring_layers_takes_steps_in_proportion_to_the_nodes(build):
    def steps(count):
        g = Graph(x=(1, 999))
        model = OnnxReader(g.model(*build(g, count)).SerializeToString(), "model").model
        net = Tracer(model, g.shapes, assume=False).trace()
        return lines_run(lambda: restore_layers(net))

    assert steps(200) < 1.2 * 8 * steps(25)
