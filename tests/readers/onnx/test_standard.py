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
from layertime.readers.onnx.operators.composites import COMPOSITES
from tests.helpers import ROOT

LIGHT = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))
LEFT_OUT = "training|cubic|antialias|crop_and_resize|not_larger|not_smaller"
OPERATORS = {*TRANSLATIONS, *(op for _, op in COMPOSITES)}
NUMBERS = r"bool|u?int\d+|b?float(16|32|64)"
ALL_COMPUTED = r"Clip|Where|Div|Mod|Equal|And|\w*uantizeLinear|\w*MatMul\w*"


def as_array(given):
    return numpy_helper.to_array(given) if isinstance(given, onnx.TensorProto) else given


def is_in_scope(case):
    nodes, (inputs, outputs) = case.model.graph.node, case.data_sets[0]
    if len(nodes) != 1 or nodes[0].op_type not in OPERATORS or re.search(LEFT_OUT, case.name):
        return False
    arrays = list(map(as_array, (*inputs, *outputs)))
    if not inputs or not all(isinstance(array, np.ndarray | np.generic) for array in arrays):
        return False
    ends = (arrays[0], arrays[len(inputs)])
    return all(array.size and re.fullmatch(NUMBERS, array.dtype.name) for array in ends)


def run_case(case, computed):
    """The inputs after the first few are stored in the model."""
    model, (inputs, outputs) = onnx.ModelProto(), case.data_sets[0]
    model.CopyFrom(case.model)
    graph = model.graph
    feeds = {info.name: as_array(array) for info, array in zip(graph.input, inputs, strict=True)}
    for info in graph.input[computed:]:
        graph.initializer.append(numpy_helper.from_array(feeds.pop(info.name), info.name))
    del graph.input[computed:]
    onnx.save(model, "case.onnx")
    net = layertime.Net("case.onnx", layertime.TEST, threads=1)
    got = net.forward(**{name: array.astype(float) for name, array in feeds.items()})
    net.backward()
    for index, (info, wanted) in enumerate(zip(graph.output, map(as_array, outputs), strict=True)):
        if index == 0 or info.name in got:
            loose = 1e-2 if "float16" in wanted.dtype.name else 0
            margins = (1e-3, 1e-5 + loose) if "float" in wanted.dtype.name else (0, 0)
            wanted = wanted.astype(np.float32)
            np.testing.assert_allclose(got[info.name], wanted, *margins, strict=True)


@pytest.mark.filterwarnings("ignore")
def test_node_tests_pass_or_are_refused_by_name(subtests):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        cases = list(filter(is_in_scope, collect_testcases(None)))
    refused = []
    for case in cases:
        op = case.model.graph.node[0].op_type
        with subtests.test(case.name):
            try:
                run_case(case, computed=1)
                if re.fullmatch(ALL_COMPUTED, op) and case.model.graph.input[1:]:
                    run_case(case, computed=len(case.model.graph.input))
            except layertime.InputError as error:
                assert f"unsupported: {op}" in str(error)
                refused.append(case.name)
    print(f"{len(cases) - len(refused)} of {len(cases)} pass; refused: {refused}")
    assert len(cases) > 700 and len(refused) < 0.05 * len(cases)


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
    assert set(re.findall(r"`(\w+)`", table.split("\n\n")[0])) == OPERATORS
