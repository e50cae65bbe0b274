"""The node tests and the light models that ship in the onnx package."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

import layertime
from layertime.readers.onnx.operators import TRANSLATIONS
from tests.helpers import ROOT

LIGHT = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))
LEFT_OUT = "training|cubic|antialias|crop_and_resize|not_larger|not_smaller"


def is_in_scope(case):
    nodes, (inputs, outputs) = case.model.graph.node, case.data_sets[0]
    if len(nodes) != 1 or nodes[0].op_type not in TRANSLATIONS or re.search(LEFT_OUT, case.name):
        return False
    if not all(isinstance(array, np.ndarray | np.generic) for array in (*inputs, *outputs)):
        return False
    return all(a.dtype == np.float32 and a.ndim and a.size for a in (inputs[0], outputs[0]))


def run_case(case):
    """All inputs but the first are stored in the model."""
    model, (inputs, outputs) = onnx.ModelProto(), case.data_sets[0]
    model.CopyFrom(case.model)
    graph = model.graph
    for info, array in list(zip(graph.input, inputs, strict=True))[1:]:
        graph.initializer.append(numpy_helper.from_array(np.asarray(array), info.name))
    del graph.input[1:]
    onnx.save(model, "case.onnx")
    net = layertime.Net("case.onnx", layertime.TEST, threads=1)
    got = net.forward(**{graph.input[0].name: inputs[0]})
    net.backward()
    for index, (info, wanted) in enumerate(zip(graph.output, outputs, strict=True)):
        if index == 0 or info.name in got:
            np.testing.assert_allclose(got[info.name], wanted, 1e-3, 1e-5, strict=True)


@pytest.mark.filterwarnings("ignore")
def test_node_tests_pass_or_are_refused_by_name(subtests):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        cases = list(filter(is_in_scope, collect_testcases(None)))
    refused = []
    for case in cases:
        with subtests.test(case.name):
            try:
                run_case(case)
            except layertime.InputError as error:
                assert f"unsupported: {case.model.graph.node[0].op_type}" in str(error)
                refused.append(case.name)
    print(f"{len(cases) - len(refused)} of {len(cases)} pass; refused: {refused}")
    assert len(cases) > 300 and len(refused) < 0.02 * len(cases)


def test_there_are_nine_light_models():
    assert len(LIGHT) == 9


@pytest.mark.parametrize("path", LIGHT, ids=lambda path: path.stem)
def test_a_light_model_has_the_work_that_its_graph_implies(path, cli):
    graph = onnx.shape_inference.infer_shapes(onnx.load(path), data_prop=True).graph
    shapes = {
        info.name: [dim.dim_value for dim in info.type.tensor_type.shape.dim]
        for info in (*graph.value_info, *graph.output, *graph.input)
    }
    macs = 0
    for node in graph.node:
        if node.op_type in ("Conv", "Gemm"):
            settings = {item.name: helper.get_attribute_value(item) for item in node.attribute}
            assert node.op_type == "Conv" or settings["transB"]
            macs += np.prod(shapes[node.output[0]]) * np.prod(shapes[node.input[1]][1:])
    assert cli("inspect -format json -model", path).json["forward_macs"] == macs > 0


@pytest.mark.parametrize("name", ["squeezenet", "shufflenet"])
def test_a_light_model_is_timed(name, cli):
    [path] = [path for path in LIGHT if name in path.stem]
    line = "time -backward full -iterations 1 -warmup 0 -format json -model"
    totals = cli(line, path).json["totals"]
    assert totals["images_per_s"] > 0 and totals["backward_samples_ms"]


def test_the_manual_lists_every_operator():
    table = (ROOT / "docs/models.md").read_text(encoding="utf-8").split("| Kind |")[1]
    assert set(re.findall(r"`(\w+)`", table.split("\n\n")[0])) == set(TRANSLATIONS)
