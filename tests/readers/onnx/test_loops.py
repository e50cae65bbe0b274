"""A Loop whose steps can be counted is unrolled, and any other is refused by name."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import layertime
from layertime.errors import Kind
from layertime.readers.onnx import tracing
from tests.helpers import assert_close
from tests.readers.onnx.graphs import (
    Graph,
    agreeing_net,
    parameter_shapes,
    random_feeds,
    runtime_outputs,
    steps_of,
)

STEPS, WIDTH = 4, 6
TYPES = {"step": TensorProto.INT64, "go": TensorProto.BOOL, "again": TensorProto.BOOL}


def loop(g, most, go, first, body, **attributes):
    """`body` adds the nodes from `step`, `go` and `h` to `again`, `next` and `kept`."""
    most, go, first = (x if isinstance(x, str) else g.exactly(x) for x in (most, go, first))
    start = len(g.nodes)
    body(g)
    g.Tanh("next", out="kept", name="while/Tanh")
    shapes = {"step": [], "go": []}
    ends = [
        [helper.make_tensor_value_info(n, TYPES.get(n, g.element), shapes.get(n)) for n in names]
        for names in (("step", "go", "h"), ("again", "next", "kept"))
    ]
    inner, g.nodes[start:] = helper.make_graph(g.nodes[start:], "body", *ends), []
    g.nodes.append(
        helper.make_node("Loop", [most, go, first], ["last", "all"], body=inner, **attributes)
    )
    return g.save("last", "all")


def cell(g):
    g.Add(g.MatMul("h", g.weights(WIDTH, WIDTH)), g.Gather("x", "step"), out="next")
    g.Less(g.Add("step", np.int64(1)), np.int64(STEPS), out="again")


def recurrent(most="", go=True, batch=2):
    g = Graph(x=(STEPS, batch, WIDTH))
    return loop(g, most, go, g.ReduceMean("x", axes=[0], keepdims=0), cell)


@pytest.mark.parametrize(
    ("most", "go", "steps"), [("", True, STEPS), (3, "", 3), (2**63 - 1, True, STEPS)]
)
def test_it_ends_at_its_count_or_its_condition_and_its_steps_share_weights(most, go, steps):
    net = agreeing_net(recurrent(most, go))
    assert net.blobs["all"].shape == (steps, 2, WIDTH)
    first, *others = (weights.data for [weights] in net.params.values())
    assert len(others) == steps - 1 and all(np.shares_memory(first, each) for each in others)


def test_its_batch_can_change():
    net = layertime.Net(recurrent(), layertime.TEST, batch=3)
    feeds = random_feeds(net)
    assert_close(
        net.forward(**feeds)["all"], runtime_outputs(recurrent(batch=3), feeds)["all"], 1e-5
    )


def test_weights_that_a_step_picks_from_a_stack_are_its_own():
    def layer(g):
        g.MatMul("h", g.Gather(g.weights(3, WIDTH, WIDTH), "step"), out="next")
        g.Identity("go", out="again")

    net = agreeing_net(loop(Graph(x=(2, WIDTH)), 3, True, "x", layer))
    assert parameter_shapes(net) == [(WIDTH, WIDTH)] * 3


def test_its_steps_belong_to_its_module():
    g = Graph(x=(STEPS, 2, WIDTH))
    first = g.ReduceMean("x", axes=[0], keepdims=0, name="model/pool/Mean")
    net = layertime.Net(loop(g, "", True, first, cell, name="model/lstm/while_loop"))
    assert {step.module for step in steps_of(net) if step.type == "TanH"} == {"lstm.while"}


def until_small(g):
    g.Mul("h", 0.5, out="next")
    g.Greater(g.ReduceMax("next", keepdims=0), 0.1, out="again")


def endless(g):
    g.Neg("h", out="next")
    g.Identity("go", out="again")


def with_unknown_shapes(g):
    g.Cast(g.NonZero("h"), to=TensorProto.FLOAT, out="next")
    g.Identity("go", out="again")


@pytest.mark.parametrize(
    ("most", "body", "named"),
    [(9, until_small, "Loop"), ("", endless, "Loop"), (2, with_unknown_shapes, "NonZero")],
)
@pytest.mark.filterwarnings("ignore:these figures leave out")
def test_what_cannot_be_unrolled_is_named_and_the_rest_can_be_timed(most, body, named, monkeypatch):
    monkeypatch.setattr(tracing, "MOST_UNROLLED", 50)
    g = Graph(x=(2, WIDTH))
    path = loop(g, most, True, g.Relu("x"), body)
    with pytest.raises(layertime.InputError) as caught:
        layertime.Net(path)
    [problem] = [each for each in caught.value.problems if each.kind is Kind.UNKNOWN_TYPE]
    assert named in problem.cause
    assert [step.type for step in steps_of(layertime.Net(path, skip_unsupported=True))] == ["ReLU"]


def test_whole_sequences_are_reversed_and_shorter_ones_refused():
    g = Graph(x=(2, 3, 4))
    agreeing_net(g.save(g.ReverseSequence("x", [3, 3], time_axis=1, batch_axis=0)))
    with pytest.raises(layertime.InputError, match="ReverseSequence"):
        layertime.Net(g.save(g.ReverseSequence("x", [3, 2], time_axis=1, batch_axis=0)))
