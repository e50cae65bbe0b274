"""-runtime onnxruntime, with the real one."""

import json
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import layertime
from layertime.runtimes import onnx_runtime, translation
from tests.helpers import SMALL_CAFFENET, conv, inputs, layer
from tests.readers.onnx.graphs import Graph
from tests.runtimes.translating import translated_cases

ORT = {"runtime": "onnxruntime", "iterations": 2, "threads": 1}
FLAGS = "-runtime onnxruntime -iterations 2 -threads 1"


@pytest.fixture(autouse=True)
def _leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield
    assert not [*folder.iterdir(), *tmp_path.glob("*profile*")]


def block(batch=2, size=12, **options):
    """Two convolutions with a sum, in nodes that have no names."""
    g = Graph(x=(batch, 16, size, size))
    first = g.Relu(g.Conv("x", g.weights(16, 16, 3, 3, name="a.weight"), pads=[1] * 4))
    second = g.Conv(first, g.weights(16, 16, 1, 1, name="b.weight"))
    g.GlobalAveragePool(g.Relu(g.Add(second, first)))
    return g.save(**options)


def timed_rows(result):
    return {row.type: row for row in result.layers if row.forward.mean_ms and row.type != "Runtime"}


def test_rows_are_the_models_layers_and_what_it_fused_is_one():
    result, ours = layertime.time(block(), **ORT), layertime.inspect(block())
    assert (result.settings.runtime, result.settings.translated) == ("onnxruntime", False)
    assert {row.engine for row in result.layers} == {"onnxruntime"}
    first = timed_rows(result)["Convolution+ReLU"]
    assert first.members == ["a", "relu"] and first.shape == [2, 16, 12, 12]
    assert first.forward.flops == 2 * 16 * 144 * (2 * 16 * 9 + 1)
    named = [name for x in result.layers if x.type != "Runtime" for name in x.members or [x.name]]
    assert sorted(named) == sorted(each.name for each in ours.layers)
    [second] = [row for row in result.layers if "b" in (row.members or [row.name])]
    assert second.forward.mean_ms and "a" not in second.members


@pytest.mark.parametrize("name", ["resnet20", "mobilenet_v1", "googlenet"])
def test_each_convolution_leads_a_row_that_has_a_time(name):
    result = layertime.time(name, batch=1, width=0.5, inference=True, **ORT)
    rows = [row for row in result.layers if "Convolution" in row.type]
    assert rows and all(row.type.rfind("Convolution") == 0 < row.forward.mean_ms for row in rows)
    assert not any(row.type.startswith(("BatchNorm", "Scale")) for row in result.layers)


def test_each_row_gets_its_own_nodes_time_in_each_iteration(monkeypatch):
    """Its profile is replaced by one in which a node's time tells its kind and its run."""
    loads = json.loads

    def marked(text):
        events, run = loads(text), 0
        for event in sorted(events, key=lambda event: (event["ts"], event["name"] != "model_run")):
            run += event["name"] == "model_run"
            if event["cat"] == "Node":
                event["dur"] = (
                    1000 * run * {"Softmax": 7, "Tanh": 3}.get(event["args"]["op_name"], 0)
                )
        return events

    monkeypatch.setattr(onnx_runtime.json, "loads", marked)
    monkeypatch.setattr("layertime.measure.sampler.SHORT_S", 0)
    g = Graph(x=(2, 8))
    g.Softmax(g.Tanh("x"))
    rows = timed_rows(result := layertime.time(g.save(), **ORT))
    # The first two runs open the session and warm it up.
    assert rows["Softmax"].forward.samples_ms == pytest.approx([21, 28])
    assert rows["TanH"].forward.samples_ms == pytest.approx([9, 12])
    assert result.totals.forward_samples_ms != pytest.approx([30, 40])


def test_a_long_run_reads_its_profile_in_parts(monkeypatch):
    monkeypatch.setattr(onnx_runtime, "MOST_EVENTS", 5)
    result = layertime.time(block(), **ORT | {"iterations": 4})
    assert all(timed_rows(result)["Convolution+ReLU"].forward.samples_ms)


@pytest.mark.parametrize(
    ("model", "flags", "is_translated"),
    [
        ({"batch": "N"}, {"batch": 3}, False),
        ({"size": "side"}, {"shape": {"x": (2, 16, 9, 9)}}, False),
        ({}, {"batch": 2}, False),
        ({}, {"batch": 3}, True),
        ({}, {"precision": "fp16"}, True),
    ],
)
def test_only_a_changed_model_is_translated(model, flags, is_translated):
    result = layertime.time(block(**model), **ORT, **flags)
    assert result.settings.translated == result.was_checked == is_translated
    assert ("a translation" in str(result)) == is_translated
    assert result.net.batch == flags.get("batch", 2)


@pytest.mark.parametrize("is_there", [True, False])
def test_weights_may_be_in_another_file_or_absent(is_there):
    model = block(save_as_external_data=True, location="data", size_threshold=0)
    if not is_there:
        Path("data").unlink()
    result = layertime.time(model, **ORT)
    assert "Convolution+ReLU" in timed_rows(result) and bool(result.notes) != is_there


def test_a_layer_that_we_lack_has_a_time_and_no_flops(cli):
    g = Graph(x=(2, 4, 32, 32))
    g.Tanh(g.Det(g.Conv("x", g.weights(4, 4, 1, 1))))
    done = cli(f"time {FLAGS} -format json -model", g.save())
    rows = {row["type"]: row["forward"] for row in done.json["layers"]}
    assert rows["Det"]["mean_ms"] > 0 and rows["Det"]["flops"] is None
    assert rows["Convolution"]["flops"] and rows["TanH"]["flops"]
    assert done.json["net"]["skipped"] == done.json["notes"] == []
    refused = cli(f"time {FLAGS} -model model.onnx -width 2")
    assert refused.status == 2 and "Det" in refused.err


def test_a_model_of_nothing_that_we_have_runs_too():
    g = Graph(x=(2, 32, 32))
    g.Det("x")
    assert list(timed_rows(layertime.time(g.save(), **ORT))) == ["Det"]


def test_translations_give_our_outputs():
    assert len(list(translated_cases("onnxruntime", phase="TEST", backward="none"))) > 150


def test_a_wrong_translation_fails(cli, small, monkeypatch):
    monkeypatch.setitem(translation.LAYERS, "ReLU", translation.LAYERS["TanH"])
    done = cli(f"time -model small.prototxt -inference {FLAGS}")
    assert done.status == 1 and "prob differs" in done.err and not done.out


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("-model small.prototxt", 2, "no backward"),
        ("-model small.prototxt -inference -conv dft", 2, "-conv"),
        ("-model small.prototxt -inference -fuse", 2, "-fuse"),
        ("-model net.prototxt -inference", 2, "net.prototxt:2:1: layer y: MVN cannot be"),
    ],
)
def test_what_it_cannot_do_is_refused(cli, small, write, flags, status, cause):
    write(inputs(x=(1, 2, 3, 3)) + layer("MVN", "x", "y"))
    done = cli(f"time {FLAGS} {flags}")
    assert done.status == status and cause in done.err


def test_a_gpu_is_never_a_silent_cpu():
    options = layertime.options.records.DeviceOptions(runtime="onnxruntime", gpu=0)
    with pytest.raises(layertime.RunError, match="cannot use the GPU"):
        onnx_runtime._Session(Path(block()), None, options, {"x": np.zeros((2, 16, 12, 12), "f")})


def test_a_missing_runtime_names_its_extra(cli, monkeypatch):
    monkeypatch.setattr("layertime.runtimes.opening._PACKAGES", {"onnxruntime": ["no_such_one"]})
    done = cli(f"time {FLAGS} -model", block())
    assert done.status == 1 and ".[onnxruntime]" in done.err


def test_an_interrupt_keeps_what_was_timed(monkeypatch):
    calls, run = [], onnx_runtime.OnnxRunner.run

    def interrupted(runner):
        calls.append(1)
        if len(calls) > 8:
            raise KeyboardInterrupt
        return run(runner)

    monkeypatch.setattr(onnx_runtime.OnnxRunner, "run", interrupted)
    with pytest.raises(KeyboardInterrupt) as stop:
        layertime.time(block(), **ORT | {"iterations": 50})
    result = stop.value.partial
    samples = timed_rows(result)["Convolution+ReLU"].forward.samples_ms
    assert all(samples) and len(samples) == result.settings.iterations < 50


def test_it_races_our_kernels_layer_by_layer(cli, small):
    flags = "-runtime layertime,onnxruntime -conv im2col,dft -iterations 3 -output race.json"
    assert cli(f"compare -model small.prototxt -inference {flags}").status == 0
    race = layertime.report("race.json")
    assert race.labels == ["layertime im2col", "layertime dft", "onnxruntime"]
    pair = race.comparisons[-1]
    assert pair.low and not pair.nets_differ and pair.agrees
    [row] = [each for each in pair.layers if each.name == "conv1+relu1"]
    assert row.baseline_ms == pytest.approx(sum(x.mean_ms for x in race.runs[0].layers[1:3]))
    for kind in ("table", "markdown", "csv", "trace"):
        assert "onnxruntime" in cli(f"report race.json -format {kind}").out


def test_it_gates_and_sweeps(cli, write):
    write(SMALL_CAFFENET)
    write(
        inputs(x=(4, 64, 64, 64)) + conv("x", "y", "num_output: 64 kernel_size: 5"), "big.prototxt"
    )
    gate = "-inference -runtime onnxruntime -iterations 8 -fail-if-slower 5"
    assert cli(f"compare -model net.prototxt -model big.prototxt {gate}").status != 0
    sweep = layertime.sweep(block("N"), {"batch": [1, 2]}, runtime="onnxruntime", iterations=3)
    assert [(run.net.batch, run.settings.translated) for run in sweep.runs] == [
        (1, False),
        (2, False),
    ]
    assert " 0 B" not in str(sweep) and "fused" not in str(sweep)  # those are of our kernels


@pytest.mark.slow
def test_it_repeats_in_fresh_processes(cli):
    result = cli(f"time {FLAGS} -repeats 2 -format json -model", block()).json
    assert len(result["processes"]) == 2 and not result["settings"]["translated"]


def parsed(text):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}'), "m.onnx")
    return "m.onnx"


def test_a_loops_events_count_towards_the_profiles_limit(monkeypatch):
    model = parsed("""g (float[2, 8] x) => (float[2, 8] y) <int64 n = {100}, bool go = {1}> {
        y = Loop(n, go, x) <body = b (int64 i, bool on, float[2, 8] v) => (bool r, float[2, 8] w)
            { r = Identity(on)  w = Sin(v) }> }""")
    counts, loads = [], json.loads
    monkeypatch.setattr(onnx_runtime, "MOST_EVENTS", 500)
    monkeypatch.setattr(json, "loads", lambda text: counts.append(len(x := loads(text))) or x)
    [loop] = timed_rows(layertime.time(model, **ORT | {"iterations": 8})).values()
    assert all(loop.samples_ms) and loop.type.split("+") == ["Sin"] * 100
    assert max(counts) < 1500


@pytest.mark.parametrize(
    ("nodes", "kind", "name"),
    [
        ("[baked] y = Reshape(x, one)", "float", "'baked'"),
        ("[wide] y = Conv(x, x)", "double", "'wide'"),
    ],
)
def test_its_errors_name_the_models_own_node(nodes, kind, name):
    model = parsed(f"g ({kind}[N, 4, 4] x) => ({kind}[] y) <int64[2] one = {{1, 16}}> {{{nodes}}}")
    with pytest.raises(layertime.InputError, match=name):
        layertime.time(model, batch=3, **ORT)


def test_a_fused_row_is_in_the_module_of_its_product():
    model = parsed("""g (float[2, 2] x) => (float[] y) <float by = {3}> {
        ["/a/Mul"] scaled = Mul(x, by)  ["/b/MatMul"] y = MatMul(scaled, x) }""")
    [row] = timed_rows(layertime.time(model, **ORT)).values()
    assert (len(row.members), row.module) == (2, "b")
