"""What the commands say in int8. Simulated times are never asserted on."""

import json
import re
from types import SimpleNamespace

import pytest

from layertime.saved.files import load_result
from tests.helpers import conv, dense, inputs, layer
from tests.reports.claims import _check_declaration

INT8 = "-inference -precision int8"
QUICK = f"-model small.prototxt -iterations 1 {INT8}"
CEILINGS = {"gemm_flops_per_s": 8e8, "memory_bytes_per_s": 1e8, "call_overhead_s": 1e-5}
MIXED = (
    inputs(x=(2, 8, 9, 9))
    + conv("x", "plain", "num_output: 8 kernel_size: 3")
    + conv("plain", "dw", "num_output: 8 kernel_size: 5 group: 8")
    + conv("dw", "up", "num_output: 4 kernel_size: 2", kind="Deconvolution")
    + dense("up", "fc")
)


@pytest.fixture
def mixed(gpu, write, monkeypatch):
    def ceilings(device, *_):
        in_fp32 = {"fp32_gemm_flops_per_s": 2e8}
        return CEILINGS | (in_fp32 if device.options.precision == "int8" else {})

    monkeypatch.setattr("layertime.backends.cuda.device.Gpu.ceilings", ceilings)
    return f"-model {write(MIXED).name} -gpu {gpu} {INT8}"


def prose(done):
    assert done.status == 0, done.err
    return " ".join(f"{done.out} {done.err}".split())


@pytest.mark.parametrize(("engine", "product"), [("im2col", "gemm"), ("cudnn", "convolution")])
def test_time_shows_stages_and_errors_and_reads_back(gpu, cli, small, engine, product):
    done = cli(f"time {QUICK} -gpu {gpu} -conv {engine} -details -output r.json -output r.csv")
    with open("r.json", encoding="utf-8") as file:
        result = json.load(file)
    quantized = {x["name"]: x for x in result["layers"] if x["precision"] == "int8"}
    assert list(quantized) == ["conv1", "conv2", "fc3", "fc4"]
    assert {x["precision"] for x in result["layers"]} == {"int8", "fp32"}
    assert quantized["conv2"]["forward"]["stages_ms"].keys() >= {"quantize", product, "dequantize"}
    for name, each in quantized.items():
        _check_declaration(each)
        assert 1e-4 < each["error_against_fp32"] < 0.1
        assert re.search(rf"\n{name} +int8 .* {each['error_against_fp32']:.1e}\n", done.out)
    assert f"the error is {result['output_errors']['prob']:.1e} in prob" in prose(done)
    assert "-layout nhwc" in done.err and "is wrong in" not in done.err
    assert load_result("r.json").output_errors == result["output_errors"]
    assert cli("report r.json -details").out == done.out
    with open("r.csv", encoding="utf-8") as file:
        assert str(quantized["fc4"]["error_against_fp32"]) in file.read()


@pytest.mark.parametrize("command", ["time -iterations 1", "inspect"])
@pytest.mark.parametrize("engine", ["im2col", "cudnn", "auto"])
def test_layers_left_in_fp32_are_named(mixed, cli, command, engine):
    report = cli(f"{command} {mixed} -conv {engine} -format json").json
    assert [x["precision"] for x in report["layers"][1:]] == ["int8", "fp32", "fp32", "int8"]
    said = [w.split(":")[0] for w in report["notes"] if "in fp32" in w]
    assert said == ["dw runs in fp32, not int8", "up runs in fp32, not int8"]


def test_other_convolutions_stay_in_fp32(gpu, cli, write):
    text = inputs(x=(1, 4, 3, 3, 3)) + conv("x", "y", "num_output: 4 kernel_size: 2")
    text += layer("Pooling3D", "y", "z", "pooling3d_param { kernel_size: 1 kernel_depth: 1 }")
    said = prose(cli(f"inspect -gpu {gpu} {INT8} -model", write(text)))
    assert "y runs in fp32, not int8: an int8 convolution takes one" in said
    assert "In int8" not in said


def test_what_cudnn_refuses_still_runs_in_int8(card, cli, write):
    text = inputs(x=(1, 4, 7, 7)) + conv("x", "y", "num_output: 4 kernel_size: 3 dilation: 2")
    result = cli(
        f"time -gpu 0 {INT8} -conv cudnn -iterations 1 -format json -model", write(text)
    ).json
    assert [result["layers"][-1][key] for key in ("engine", "precision")] == ["im2col", "int8"]
    assert any(note.startswith("cudnn refused y") for note in result["notes"])


def test_a_refusal_by_cublas_names_the_layer(card, cli, small, monkeypatch):
    def gemm(*given, real=card.cublas.gemm):
        filters, compute_type = given[3], given[-2]
        is_refused = compute_type == 72 and filters < 256  # the ceiling's square product is taken
        return status if is_refused else real(*given)

    monkeypatch.setattr(card.cublas, "gemm", gemm)
    status = 15  # CUBLAS_STATUS_NOT_SUPPORTED
    done = cli(f"time {QUICK} -gpu 0")
    assert done.status == 1 and done.err.startswith("error: layer conv1: cuBLAS has no int8")
    assert "-conv cudnn" in done.err and "nvidia-smi" not in done.err
    done = cli(f"time {QUICK} -gpu 0 -conv cudnn")
    assert done.err.startswith("error: layer fc3: cuBLAS") and "-conv" not in done.err
    status = 13  # CUBLAS_STATUS_EXECUTION_FAILED, which says nothing about the shape
    assert "nvidia-smi" in cli(f"time {QUICK} -gpu 0").err


@pytest.mark.parametrize("is_wrong", [False, True])
def test_auto_drops_an_int8_engine_only_if_it_is_wrong(card, cli, small, monkeypatch, is_wrong):
    monkeypatch.setattr("layertime.measure.setup.fastest", lambda _, passes: list(passes)[-1])
    if is_wrong:
        monkeypatch.setenv("STAND_IN_IS_WRONG", "1")
    done = cli(f"time {QUICK} -gpu 0 -conv auto")
    assert done.status == ("auto dropped cudnn" in done.err) == is_wrong


def test_a_wrong_int8_convolution_is_caught_before_timing(card, cli, small, monkeypatch):
    monkeypatch.setenv("STAND_IN_IS_WRONG", "1")
    assert "is wrong in conv1" in cli(f"time {QUICK} -gpu 0 -conv cudnn").err


def test_each_layer_is_held_to_the_ceiling_of_its_own_precision(mixed, cli):
    done = cli(f"time {mixed} -iterations 1 -details -output r.json -output r.html")
    assert "int8 GEMM 0.800 GFLOP/s" in prose(done) and "fp32 GEMM 0.200 GFLOP/s" in prose(done)
    with open("r.json", encoding="utf-8") as file:
        layers = json.load(file)["layers"][1:]
    for each, ceiling in zip(layers, (8e8, 2e8, 2e8, 8e8), strict=True):
        timing = each["forward"]
        share = 1e3 * max(timing["flops"] / ceiling, timing["bytes"] / 1e8) / timing["mean_ms"]
        assert timing["roofline_share"] == pytest.approx(share)
        assert re.search(rf"\n{each['name']} .* {share:.0%}\n", done.out)
    with open("r.html", encoding="utf-8") as file:
        assert "fp32 ceiling" in file.read()


def test_a_limit_is_judged_by_the_layers_own_ceiling(mixed, cli):
    from layertime.results.limits import judge

    assert cli(f"time {mixed} -iterations 1 -output r.json").status == 0
    run = load_result("r.json")
    up = run.layers[3]
    up.forward.launch_ms, up.forward.samples_ms = None, [1.0]
    up.forward.stage_samples_ms = {"gemm": [1.0]}
    up.forward.stage_work["gemm"].flops = 150_000
    assert judge([up], run).shares["compute"] == pytest.approx(0.75)


def test_explain(mixed, cli):
    said = prose(cli(f"explain {mixed} -iterations 1 -layer plain"))
    assert "timed alone in int8" in said and "breaks even at 8.00 in int8." in said
    assert "inflates the 8-bit input 5.4×, from 1.27 KiB to 6.89 KiB" in said
    assert re.search(r"forward quantize .* forward dequantize .* cudnn IMPLICIT_PRECOMP", said)
    assert "the error of its output is" in said
    said = prose(cli(f"explain {mixed} -iterations 1 -layer dw"))
    assert "timed alone in fp32" in said and "breaks even at 2.00 in fp32." in said
    said = prose(cli(f"explain {mixed} -iterations 1"))
    assert "breaks even at 8.00 in int8 and 2.00 in fp32." in said and " in fc (the" in said


def test_lists_of_precisions(gpu, cli, small):
    flags = "-model small.prototxt -iterations 1 -inference -precision fp32,int8 -format json"
    report = cli(f"compare {flags} -devices cpu,{gpu}").json
    assert report["labels"] == ["cpu fp32", f"gpu {gpu} fp32", f"gpu {gpu} int8"]
    in_fp32, in_int8 = (pair["largest_difference"] for pair in report["comparisons"])
    assert in_fp32 < 1e-4 < in_int8 < 0.1
    ceilings = [run["ceilings"]["fp32_gemm_flops_per_s"] for run in report["runs"]]
    assert ceilings[:2] == [None, None] and ceilings[2] > 0
    runs = cli(f"sweep {flags} -gpu {gpu} -over batch=1,2").json["runs"]
    assert [run["settings"]["precision"] for run in runs] == ["fp32", "int8"] * 2


def test_device_query_measures_both_ceilings(card, cli):
    said = prose(cli("device_query -gpu 0 -precision int8"))
    assert "GEMM in int8" in said and "GEMM in fp32" in said
    assert set(card.logged("gemm")) == {68, 72}


def test_too_old_a_card_is_refused(card, cli, monkeypatch):
    """Such a card needs the cuda12 extra, so it is put in after start-up has seen a newer one."""
    old = SimpleNamespace(compute_capability="60")
    fake = SimpleNamespace(cuda=SimpleNamespace(Device=lambda _: old))
    monkeypatch.setattr("layertime.backends.cuda.device.cupy", fake)
    done = cli(f"time -model lenet -gpu 0 {INT8}")
    assert done.status == 1 and "compute capability 6.1. Use -precision fp32" in done.err
