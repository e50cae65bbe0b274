"""The command line with -gpu. Simulated times are never asserted on."""

import gc
import json
import re

import pytest

from layertime.binding.memory import choose_kernels, fit_memory, footprint, open_device
from layertime.graph.planner import make_plan
from layertime.measure.sampler import Sampler
from layertime.measure.setup import set_up
from layertime.options.records import DeviceOptions, NetOptions
from layertime.readers.loading import load_spec
from layertime.reports.pages.header import gpu_facts
from tests.gpu.helpers import apart, convolutions
from tests.helpers import SMALL_CAFFENET, conv, inputs, plan_of, result_of

QUICK = "-model small.prototxt -iterations 3"


@pytest.mark.parametrize("precision", ["fp32", "fp16", "fp64"])
@pytest.mark.parametrize("engine", ["im2col", "cudnn"])
def test_time(gpu, cli, small, engine, precision):
    result = cli(f"time {QUICK} -gpu {gpu} -conv {engine} -precision {precision} -format json").json
    assert result["machine"]["device"] == f"gpu {gpu}" and result["totals"]["images_per_s"] > 0
    assert not [w for w in result["warnings"] if "is wrong in" in w or "not finite" in w]
    last = convolutions(result)[-1]
    assert last["engine"] == engine
    if engine == "im2col":
        assert last["forward"]["stages_ms"].keys() >= {"im2col", "gemm", "bias"}
        assert last["backward"]["stages_ms"].keys() >= {
            "im2col",
            "weight_gemm",
            "data_gemm",
            "col2im",
            "bias",
        }
    else:
        assert last["details"].keys() == {"forward", "data_gradient", "weight_gradient", "error"}
        assert last["forward"]["executed_flops"] is None


def test_compare_sweep_explain_and_query(gpu, cli, small):
    report = cli(f"compare {QUICK} -gpu {gpu} -format json").json
    assert (
        report["labels"] == ["im2col", "cudnn"]
        and report["comparisons"][0]["largest_difference"] < 1e-3
    )
    report = cli(f"compare {QUICK} -devices cpu,{gpu} -format json").json
    assert (
        report["labels"] == ["cpu", f"gpu {gpu}"]
        and report["comparisons"][0]["largest_difference"] < 1e-4
    )
    assert (
        len(cli(f"sweep {QUICK} -devices cpu,{gpu} -over batch=1,2 -format json").json["runs"]) == 4
    )
    assert re.search(
        r"\ncudnn .* workspace +unknown", cli(f"explain {QUICK} -gpu {gpu} -layer conv2").out
    )
    assert "Convolution has" in cli(f"explain {QUICK} -gpu {gpu}").out
    machine = cli(f"device_query -gpu {gpu} -format json").json["machine"]
    assert all(
        machine[key]
        for key in (
            "name",
            "compute_capability",
            "free_memory_bytes",
            "clock_mhz",
            "driver_cuda",
            "cuda",
            "cudnn",
        )
    )
    assert {
        layer["engine"]
        for layer in convolutions(cli(f"time {QUICK} -gpu {gpu} -conv auto -format json").json)
    } <= {"im2col", "cudnn"}


@pytest.mark.parametrize("engine", ["im2col", "cudnn"])
@pytest.mark.parametrize("model", ["small", "resnet20", "mobilenet_v1"])
def test_timed_passes_neither_allocate_nor_synchronise(card, model, engine):
    import cupy

    plan = plan_of(SMALL_CAFFENET)
    if model != "small":
        options = NetOptions(shape={"data": (1, 3, 16, 16)}, width=0.25)
        plan = make_plan(load_spec(model), options)
    net = set_up(plan, DeviceOptions(gpu=0, conv=engine))
    calls, requests = Sampler(net).calls(), []
    with net.running():
        net.device.profile(calls)
        card.log.clear()
        with cupy.cuda.using_allocator(requests.append):
            net.device.profile(calls)
    assert requests == [] and card.logged("malloc", "copy", "foreign") == []
    waits = [kind for kind, _ in card.log if kind in ("spin", "sync")]
    assert waits == ["spin", "sync"] * (len(waits) // 2), "only the end of a stretch waits"
    assert (card.log[0][0], card.log[-1][0]) == ("spin", "sync")


def test_im2col_has_no_loop_over_images(card):
    counts = []
    for batch in (2, 16):
        net = set_up(plan_of(inputs(x=(batch, 4, 6, 6)) + conv("x", "y")), DeviceOptions(gpu=0))
        card.log.clear()
        net.forward()
        net.backward()
        counts.append(len(card.log))
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ("workspace", "forward"),
    [
        ("1GiB", "WINOGRAD_NONFUSED, 28.0 KiB"),
        ("13KiB", "GEMM, 8.00 KiB"),
        ("0", "IMPLICIT_GEMM, 0 B"),
    ],
)
def test_the_search_keeps_to_the_workspace(card, cli, small, workspace, forward):
    done = cli(f"time {QUICK} -gpu 0 -conv cudnn -workspace {workspace} -details")
    assert f"forward: {forward} workspace" in done.out and "cuDNN workspace up to" in done.out


def test_a_refused_geometry_falls_back_by_name(card, cli, write, monkeypatch):
    monkeypatch.setenv("STAND_IN_REFUSES_DILATION", "1")
    path = write(
        inputs(x=(1, 2, 9, 9))
        + conv("x", "a")
        + conv("a", "b", "num_output: 2 kernel_size: 3 dilation: 2")
    )
    result = cli("time -gpu 0 -conv cudnn -iterations 1 -format json -model", path).json
    first, second = convolutions(result)
    assert (first["engine"], second["engine"]) == ("cudnn", "im2col")
    assert "not_cudnn" in second["details"]
    assert any(re.match("cudnn refused b .* so im2col ran", w) for w in result["notes"])


def test_cudnn_leaves_uneven_pads_to_im2col(card, cli, write):
    path = write(
        inputs(x=(1, 2, 8, 8))
        + conv("x", "a", "num_output: 2 kernel_size: 3 pad: 1 pad_end: 1")
        + conv("a", "b", "num_output: 2 kernel_size: 3 stride: 2 pad_end: 1")
    )
    result = cli("time -gpu 0 -conv cudnn -iterations 1 -format json -model", path).json
    even, uneven = convolutions(result)
    assert (even["engine"], uneven["engine"]) == ("cudnn", "im2col")
    assert "unevenly" in uneven["details"]["not_cudnn"]


def test_a_layers_own_engine_counts_only_without_the_flag(card, cli, write):
    path = write(
        inputs(x=(1, 2, 9, 9)) + conv("x", "a", "num_output: 2 kernel_size: 3 engine: CUDNN")
    )
    engines = [
        cli(f"inspect -format json {flags} -model", path).json["layers"][1]["engine"]
        for flags in ("-gpu 0", "-gpu 0 -conv im2col", "")
    ]
    assert engines == ["cudnn", "im2col", "im2col"]


@pytest.mark.parametrize("command", ["compare", "sweep -over batch=1"])
def test_a_race_names_its_card_once_and_the_settings_that_all_share(gpu, cli, small, command):
    def facts(flags):
        out = cli(f"{command} -model small.prototxt -gpu {gpu} -iterations 1 {flags}").out
        return [" ".join(line.split()) for line in out.split("\n\n")[0].splitlines()]

    said = facts("-conv im2col,cudnn -precision fp16 -layout nhwc")
    [device] = [line for line in said if line.startswith("device")]
    assert "cuDNN" in device and {"precision fp16", "layout nhwc"} <= set(said)
    said = facts("-precision fp16,fp32")
    assert not any(line.startswith(("precision", "layout")) for line in said)


@pytest.mark.parametrize(
    "command", ["time", "compare", "sweep -over batch=1", "explain -layer fc4"]
)
def test_the_header_says_what_is_not_the_cards_best(card, cli, small, command):
    def facts(flags):
        out = cli(f"{command} -model small.prototxt -gpu 0 -batch 1 -iterations 1 {flags}").out
        return dict(line.split(None, 1) for line in out.split("\n\n")[0].splitlines())

    assert "-precision tf32" in facts("")["fp32"] and "fp32" not in facts("-precision tf32")


def test_only_a_card_with_tf32_is_told_of_it_and_only_cudnn_of_its_int8():
    result = result_of({"a": [1.0]}, launch="graph")
    for capability, facts in (("7.5", ["launch"]), ("12.0", ["launch", "fp32"])):
        result.machine["compute_capability"] = capability
        assert [name for name, _ in gpu_facts([result])] == facts
    result.settings.precision = result.layers[0].precision = "int8"
    for engine, count in (("im2col", 0), ("cudnn", 1)):
        result.layers[0].engine = engine
        assert sum("with fp32 output" in text for _, text in gpu_facts([result])) == count


def test_wrong_results_are_caught(card, cli, small, monkeypatch):
    monkeypatch.setenv("STAND_IN_IS_WRONG", "1")
    assert re.search(r"cudnn \(.*\) is wrong in conv2", cli(f"time {QUICK} -gpu 0 -conv cudnn").err)


def test_a_host_that_falls_behind_is_reported(card, cli, small, monkeypatch):
    assert "waited for the host" not in cli(f"time {QUICK} -gpu 0").err
    monkeypatch.setattr(card, "host_is_ahead", False)
    assert "In 3 of 3 iterations the card may have waited" in cli(f"time {QUICK} -gpu 0").err


def test_a_launch_bound_net_is_called_so():
    from layertime.measure.warnings import about_launches

    result = result_of({"a": [1.0] * 3}, backward=None)
    result.layers[0].forward.launch_ms = 0.1
    assert about_launches(result) == []
    result.layers[0].forward.launch_ms, result.totals.forward_samples_ms = 3, [3.2] * 3
    assert (
        "launch-bound: the card works for 1.00 ms of an iteration's 3.20 ms"
        in about_launches(result)[0]
    )


@pytest.mark.parametrize("engine", ["im2col", "cudnn"])
def test_caffenet_fits_two_gibibytes(gpu, engine):
    settings = DeviceOptions(gpu=gpu, conv=engine, memory="2GiB")
    plan, device = make_plan(load_spec("caffenet"), NetOptions()), open_device(settings)
    kernels = fit_memory(plan, device, choose_kernels(plan, device))
    assert sum(footprint(plan, device, kernels).values()) <= 2**31
    assert kernels[1].engine == engine


def test_chunks_shrink_to_the_cap_and_the_pool_keeps_to_it(card):
    plan = plan_of(inputs(x=(32, 8, 32, 32)) + conv("x", "y", "num_output: 8 kernel_size: 5"))
    gc.collect()
    before = card.peak = card.used
    net = set_up(plan, DeviceOptions(gpu=0, memory="8MiB"))
    Sampler(net).sample()
    assert 1 < net.kernels[1].chunk < 32 and card.peak - before <= 8 * 2**20


def test_failures_on_a_working_card(card, cli, small, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    done = cli(f"time {QUICK} -gpu 3")
    assert (done.status, done.out) == (
        1,
        "",
    ) and 'no GPU 3: CUDA sees 1. CUDA_VISIBLE_DEVICES is "2"' in done.err
    done = cli("time -model caffenet -gpu all -memory 1GiB")
    assert (
        done.status == 1
        and "only GPU 0 is used" in done.err
        and "largest batch that fits" in done.err
    )


@pytest.mark.parametrize(("flags", "is_advised"), [("", True), ("-inference", False)])
def test_backward_none_is_advised_only_if_backward_runs(gpu, cli, flags, is_advised):
    done = cli(f"time -model caffenet -gpu {gpu} -memory 100MiB {flags}")
    assert done.status == 1 and "a smaller -shape" in done.err
    assert ("-backward none" in done.err) == is_advised


def test_running_out_of_memory_midway_gives_advice(card, cli, small, monkeypatch):
    import cupy

    monkeypatch.setattr(
        "layertime.backends.cuda.device.Gpu.zeros", lambda self, slot: cupy.zeros(2**30)
    )
    done = cli(f"time {QUICK} -gpu 0 -memory 64MiB")
    assert done.status == 1 and "ran out of memory" in done.err and "-batch" in done.err


@pytest.mark.parametrize(
    ("module", "environment", "flags", "message"),
    [
        (
            "layertime",
            {"CUDA_VISIBLE_DEVICES": ""},
            "",
            "No NVIDIA driver was found|There is no GPU 0",
        ),
        (
            "tests.simulator",
            {"LAYERTIME_CUDNN": "missing.so"},
            "-conv cudnn",
            r"cuDNN 9 does not load.*Correct LAYERTIME_CUDNN",
        ),
        (
            "tests.simulator",
            {"SIMULATED_CAPABILITY": "6.1"},
            "",
            r"capability 6.1\) and its driver need CUDA 12.*fresh.*\[cuda12\]",
        ),
        ("tests.simulator", {"SIMULATED_CAPABILITY": "3.5"}, "", "the oldest supported is 5.0"),
        ("tests.simulator", {"SIMULATED_CAPABILITY": "7.5"}, "-precision tf32", "has no TF32"),
    ],
)
def test_a_machine_that_is_not_ready(simulator_parts, module, environment, flags, message):
    done = apart(module, f"time -model lenet -gpu 0 {flags}", **environment)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.search(message, done.stderr) and len(done.stderr.splitlines()) == 1


def test_im2col_needs_no_cudnn(simulator_parts):
    done = apart(
        "tests.simulator",
        "time -model lenet -batch 1 -iterations 1 -gpu 0 -format json",
        LAYERTIME_CUDNN="missing.so",
    )
    assert json.loads(done.stdout)["machine"]["cudnn"] is None
