"""The module that each of a prototxt's layers belongs to."""

from layertime.graph.planner import make_plan
from layertime.options.records import NetOptions
from layertime.spec.build import build_spec, input_layer


def test_slashes_part_a_name_and_a_split_belongs_to_its_producer():
    layers = [
        {"name": "data", **input_layer({"x": (1, 2)})},
        {"name": "block/a/relu", "type": "ReLU", "bottom": "x", "top": "a"},
        {"name": "fork", "type": "Split", "bottom": "a", "top": ["b", "c"]},
        {"name": "x0.5/tanh", "type": "TanH", "bottom": "b", "top": "d"},
        {"name": "end/sum", "type": "Eltwise", "bottom": ["c", "d", "d"], "top": "e"},
        {"name": "last", "type": "ReLU", "bottom": "e", "top": "f"},
    ]
    plan = make_plan(build_spec("net", layers), NetOptions(fuse=True))
    assert [(step.type, step.module) for step in plan.steps] == [
        ("Input", "data"),
        ("ReLU", "block.a.relu"),
        ("Split", "block.a.relu"),
        ("TanH", "x0_5.tanh"),
        ("Split", "x0_5.tanh"),
        ("Eltwise+ReLU", "end.sum"),
    ]
