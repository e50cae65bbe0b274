"""An ONNX model is timed in the mode that it was exported for, and says what it stores."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

import layertime
from tests.helpers import conv, inputs
from tests.readers.onnx.graphs import Graph, small_cnn

ONCE = {"iterations": 1, "warmup": 0}
PROTOTXT = inputs(x=(1, 3, 8, 8)) + conv("x", "y")


def modes(runs):
    return {(run.settings.phase, run.settings.backward) for run in runs}


@pytest.mark.parametrize(
    ("flags", "phase", "backward"),
    [
        ("", "TEST", "none"),
        ("-phase TEST", "TEST", "none"),
        ("-backward none", "TEST", "none"),
        ("-backward caffe", "TRAIN", "caffe"),
        ("-phase TRAIN", "TRAIN", "full"),
        ("-phase TEST -backward full", "TEST", "full"),
    ],
)
def test_an_export_runs_forward_only_unless_training_is_asked_for(cli, flags, phase, backward):
    done = cli(f"time -iterations 10 -output run.json {flags} -model", small_cnn().save())
    assert modes([layertime.load_result("run.json")]) == {(phase, backward)}
    for words in ("Latency", "exported for inference; -backward full"):
        assert (words in done.out) == (backward == "none")


def test_so_do_the_functions_but_not_a_net():
    path = small_cnn().save()
    runs = layertime.explain(path, **ONCE).runs + layertime.sweep(path, "batch=2", **ONCE).runs
    runs += layertime.compare(PROTOTXT, layertime.Net(path), path, **ONCE).runs
    assert modes(runs) == {("TEST", "none")}
    assert not any(layer.parameter_gradient for layer in layertime.inspect(path).layers)
    assert modes(layertime.explain(layertime.Net(path), **ONCE).runs) == {("TRAIN", "full")}


def dropout(g, mode):
    g.stored.append(numpy_helper.from_array(np.array(mode), "mode"))
    return g.Dropout("x", 0.5, g.Identity("mode"))


def batch_norm(g, mode):
    statistics = [np.ones(3)] * 4
    if not mode:
        return g.BatchNormalization("x", *statistics)
    return g.BatchNormalization("x", *statistics, training_mode=1, parts=3)[0]


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("build", [dropout, batch_norm])
def test_an_export_for_training_trains(build, trains):
    g = Graph(x=(2, 3, 4, 4))
    net = layertime.inspect(g.save(g.Conv(build(g, trains), g.weights(2, 3, 1, 1))))
    assert net.layers[-1].parameter_gradient == trains != net.exported_for_inference


@pytest.mark.parametrize(("backward", "says_it"), [("none", True), ("full", False)])
def test_a_sweep_says_latency_only_of_forward(backward, says_it):
    sweep = layertime.sweep(PROTOTXT, "batch=1", backward=backward, **ONCE)
    assert ("latency" in str(sweep)) == ("latency_ms" in sweep.records()[0]) == says_it


@pytest.mark.parametrize(
    ("element", "stored"), [(TensorProto.FLOAT16, "fp16"), (TensorProto.FLOAT, "fp32")]
)
def test_the_result_says_how_the_weights_are_stored(element, stored):
    [run] = layertime.explain(small_cnn(element=element).save(), **ONCE).runs
    assert (run.net.stored_precision, run.settings.precision) == (stored, "fp32")
    assert f"stored in {stored}" in str(run)
    assert layertime.inspect(PROTOTXT).stored_precision is None


def test_a_converted_export_says_how_to_time_it(cli):
    model = small_cnn().save()
    done = cli("convert -batch-axis 0 -model", model)
    comment = done.out.splitlines()[0]
    assert comment.startswith("#") and "with -batch-axis 0" in comment
    assert done.err == f"note: {comment.removeprefix('# ')}\n"
    assert cli("convert -phase TRAIN -model", model).out.startswith("name")


def mode_of(model, **options):
    result = layertime.time(model, **ONCE, **options)
    return result.settings.phase, result.backward_s is not None


def test_a_converted_export_runs_in_its_sources_mode(cli, write):
    model = small_cnn().save()
    converted = write(cli("convert -model", model).out)
    assert mode_of(converted) == mode_of(model) == ("TEST", False)
    assert mode_of(converted.read_text()) == ("TEST", False)
    assert mode_of(converted, phase="TRAIN") == ("TRAIN", True)
    assert mode_of(write(cli("convert -batch 2 -model", converted).out)) == ("TEST", False)
    assert mode_of(write(cli("convert -phase TRAIN -model", model).out)) == ("TRAIN", True)


@pytest.mark.parametrize(
    "state", ["state { phase: TEST }", 'state { stage: "inference" }', "# layertime:inference"]
)
def test_any_other_state_trains_as_in_caffe_time(write, state):
    """`caffe time` passes its own phase to `Net`, which writes it over the file's."""
    assert mode_of(write(f"{state}\n{PROTOTXT}")) == ("TRAIN", True)


def test_a_rival_that_fails_in_an_exports_phase_is_told_whose_that_is(cli, write):
    write(PROTOTXT.replace("input_param", "include { phase: TRAIN } input_param"))
    done = cli("compare -model net.prototxt -model", small_cnn().save())
    assert done.status == 2 and "One model is for inference" in done.err
