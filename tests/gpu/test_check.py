"""`check -gpu`. On the simulated card NumPy computes its plain layers: see `plain_layers.py`."""

import getpass
import json
import math
import platform
import threading

import numpy as np
import pytest

from layertime.backends.device import TimerCheck
from layertime.errors.places import anonymous
from layertime.graph.planner import make_plan
from layertime.layers.base import Layer
from layertime.layers.inputs import Constant, Input
from layertime.measure.sampler import Sampler
from layertime.measure.setup import set_up
from layertime.options.records import LAYOUTS, DeviceOptions, NetOptions
from layertime.support.progress import silent
from layertime.verify.cases import CASES, OTHER_CASES
from layertime.verify.check import check_device
from tests.helpers import inputs, layer

CHECK = "check -gpu 0 -precision fp32"
# Data layers are filled once, and compute nothing.
COMPUTING_TYPES = {name for name, kind in Layer.registry.items() if kind not in (Input, Constant)}


@pytest.fixture
def few_cases(monkeypatch):
    wanted = {("Convolution", "3×3"), ("Tile", "twice"), ("Softmax", "each pixel")}
    few = [case for case in CASES if (case.type, case.title) in wanted]
    monkeypatch.setattr("layertime.verify.check.CASES", few)


def failed_report(cli, layout="nchw"):
    done = cli(f"{CHECK} -layout {layout} -format json")
    assert done.status == 1
    return json.loads(done.out, parse_constant=pytest.fail)


def failed(report):
    return [(check["type"], check["engine"]) for check in report["checks"] if not check["passed"]]


def test_every_layer_type_has_a_case():
    missing = COMPUTING_TYPES - {case.type for case in CASES}
    assert not missing, "add a line to layertime/measure/check_cases.py"


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.type}, {case.title}")
def test_no_case_could_be_passed_by_doing_nothing(case):
    net = set_up(make_plan(case.spec(), NetOptions()), DeviceOptions())
    net.run(Sampler(net).calls())
    t = net.tensors[-1]
    if case.type in ("Equal", "IsInf", "IsNaN"):  # which no synthetic value makes true
        assert not np.any(t.y)
        return
    is_flat = case.type in ("Ceil", "Floor", "Round", "Sign")
    assert all(np.any(array) for array in t.tops)
    assert all(np.any(array) != is_flat for array in t.gradients[: len(t.tops)])


def test_check_reports_every_type_the_timers_and_a_block_to_paste(gpu, cli):
    done = cli(f"check -gpu {gpu} -precision fp32 -conv im2col -layout nchw -output report.json")
    with open("report.json", encoding="utf-8") as file:
        report = json.load(file)
    types = {kind for check in report["checks"] for kind in check["type"].split("+")}
    assert done.status == 0 and types == COMPUTING_TYPES
    assert len(report["timers"]) == 8 and report["problems"] == []
    block = done.out.split("To report a problem, paste these lines\n")[1]
    assert block.split() == " ".join(report["bug_report"]).split()
    for fact in ("layertime", "CuPy 14", "NVRTC", "compute capability", "8 of 8 times", "plain"):
        assert fact in block


def test_each_part_is_reported_as_it_ends_and_the_defaults_go_first(
    card, cli, few_cases, monkeypatch
):
    from layertime.verify import check

    def interrupted_in_tf32(case, plan, device, *rest, real=check._check_case):
        if device.options.precision == "tf32":
            raise KeyboardInterrupt
        return real(case, plan, device, *rest)

    monkeypatch.setenv("STAND_IN_IS_WRONG", "1")
    monkeypatch.setattr(check, "_check_case", interrupted_in_tf32)
    assert cli("check -gpu 0").err.splitlines()[:3] == [
        "timers: 8 of 8 passed",
        "fp32, nchw: 3 of 4 passed; not Convolution (3×3, cudnn)",
        "fp32, nhwc: 3 of 4 passed; not Convolution (3×3, cudnn)",
    ]


@pytest.mark.parametrize(
    "line",
    [
        "check -gpu 0 -precision fp32 -layout nchw",
        "time -gpu 0 -model small.prototxt -iterations 1",
        "time -gpu 0 -model small.prototxt -iterations 1 -inference -fuse -precision int8",
    ],
)
def test_a_layers_programs_are_compiled_by_other_threads(
    card, cli, small, few_cases, monkeypatch, line
):
    from layertime.backends.cuda import compiling, launcher

    first_users = {}

    def compiled(variant, real=launcher.compiled):
        first_users.setdefault(variant, threading.current_thread())
        return real(variant)

    monkeypatch.setattr(compiling, "_done", set())
    for module in (launcher, compiling):
        monkeypatch.setattr(module, "compiled", compiled)
    assert cli(line).status == 0
    in_set_up = ["pad_filters", "scale_shift"] if "-fuse" in line else []
    late = {v.name for v, thread in first_users.items() if thread is threading.main_thread()}
    assert len(first_users) > 8 and late <= {"uniform", "survey", "weighted_sum", *in_set_up}


def test_plain_layers_reduce_without_cub_whatever_cupy_would_do(card, make_net, monkeypatch):
    from cupy import _core as core

    def accelerators():
        return core.get_reduction_accelerators() + core.get_routine_accelerators()

    seen = []
    monkeypatch.setattr(
        Layer.registry["Tile"], "forward", lambda *_: seen.append(accelerators()) or []
    )
    make_net(inputs(x=(1, 2)) + layer("Tile", "x", "y", "tile_param { tiles: 2 }"), gpu=0)
    assert seen and not any(seen) and len(accelerators()) == 2  # the user's own CuPy code keeps it


def test_plain_layers_are_really_compared(card, few_cases):
    """Without NumPy standing in they compute nothing here, and the product must notice."""
    findings = check_device(DeviceOptions(gpu=0), "fp32")
    wrong = [(case.type, found.engine) for case, found in findings.checks if not found.passed]
    assert wrong == [("Tile", "plain")] * len(LAYOUTS) and card.logged("foreign")


def test_cupy_itself_accepts_every_case(card, monkeypatch):
    monkeypatch.setattr("layertime.verify.check.CASES", OTHER_CASES)
    findings = check_device(DeviceOptions(gpu=0, conv="im2col"), "fp32")
    assert {found.failure for _, found in findings.checks} == {""}
    layouts = [found.layout for _, found in findings.checks]
    assert layouts.count("nchw") == len(OTHER_CASES) and "nhwc" in layouts


def test_wrong_numbers_fail(card, cli, few_cases, monkeypatch):
    monkeypatch.setenv("STAND_IN_IS_WRONG", "1")
    report = failed_report(cli)
    assert failed(report) == [("Convolution", "cudnn")]
    assert report["bug_report"][-1].startswith("wrong: Convolution (3×3, cudnn, ")


def test_both_layouts_are_checked_and_named(card, cli, few_cases, monkeypatch):
    rows = [line.split() for line in cli(CHECK).out.splitlines() if line.startswith("Softmax")]
    assert [row[-4] for row in rows] == list(LAYOUTS)
    monkeypatch.setenv("STAND_IN_IS_WRONG", "1")
    report = failed_report(cli, "nhwc")
    assert {check["layout"] for check in report["checks"]} == {"nhwc"}
    assert "fp32, nhwc)" in report["bug_report"][-1]


@pytest.mark.parametrize(("status", "failures"), [(3000, []), (1002, [("Convolution", "cudnn")])])
def test_an_engine_that_never_ran_fails(card, cli, few_cases, monkeypatch, status, failures):
    monkeypatch.setenv("STAND_IN_FAILS", "WorkspaceSize")
    monkeypatch.setenv("STAND_IN_STATUS", str(status))
    report = failed_report(cli)
    assert failed(report) == failures and report["problems"] == ["cudnn never ran in fp32."]
    assert cli(f"{CHECK} -conv im2col").status == 0


def test_an_engine_must_run_in_each_layout(card, cli, few_cases, monkeypatch):
    monkeypatch.setenv("STAND_IN_REFUSES_NHWC", "1")
    done = cli(f"{CHECK} -format json")
    assert done.status == 1
    assert json.loads(done.out)["problems"] == ["cudnn never ran in fp32 under nhwc."]


def test_cudnn_may_refuse_fp64_channels_last_and_that_is_shown(card, cli, few_cases):
    report = cli("check -gpu 0 -precision fp64 -format json").json
    [refusal] = report["refusals"]
    assert (refusal["engine"], refusal["layout"], report["problems"]) == ("cudnn", "nhwc", [])
    assert report["bug_report"][-1].startswith("refused: Convolution (3×3, cudnn, fp64, nhwc): no")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("precision", ["fp16", "fp32", "fp64", "int8"])
def test_one_case_ends_on_a_shorter_chunk(gpu, monkeypatch, precision, layout):
    from layertime.verify import check
    from layertime.verify import layer as agreement

    chunks = []

    def judge(kernel, *rest, real=agreement.judge):
        chunks.append(kernel.chunk)
        return real(kernel, *rest)

    monkeypatch.setattr(agreement, "judge", judge)
    monkeypatch.setattr(check, "CASES", check.CASES[-1:])
    options = DeviceOptions(gpu=gpu, conv="im2col", layout=layout)
    [(_, [(case, found)])] = check.run_checks(options, [precision], [], silent)
    assert found.passed and case.bottoms[0][0] > chunks[0] and case.bottoms[0][0] % chunks[0]


def test_check_tests_int8_and_its_calibration(card, cli, few_cases, monkeypatch):
    from layertime.backends.cuda.convolution.int8 import Survey

    line = "check -gpu 0 -precision int8 -format json"
    checks = cli(line).json["checks"]
    ran = [(check["engine"], check["precision"], check["layout"]) for check in checks]
    assert ran == [(engine, "int8", each) for each in LAYOUTS for engine in ("im2col", "cudnn")]

    def too_wide(survey, real=Survey.read):
        return [found._replace(largest=1.01 * found.largest) for found in real(survey)]

    monkeypatch.setattr(Survey, "read", too_wide)
    assert "4 of 4 checks failed" in cli(line).err


def test_a_layer_that_raises_is_reported_without_names(card, cli, few_cases, monkeypatch):
    def broken(self, t):
        raise TypeError("ada on lovelace cannot open /home/ada/secret-project/x.h")

    monkeypatch.setattr(Layer.registry["Tile"], "forward", broken)
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(platform, "node", lambda: "lovelace")
    report = failed_report(cli)
    assert failed(report) == [("Tile", "plain")] and len(report["checks"]) == 4
    assert report["bug_report"][-1].endswith("TypeError: USER on HOST cannot open x.h")


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("(/opt/me/lib/libcudnn.so.9: bad)", "(libcudnn.so.9: bad)"),
        (r"no C:\Users\me\cudnn64_9.dll", "no cudnn64_9.dll"),
        ("/Users/Ada King/env/a.so", "a.so"),
        ("either/or at 3 GB/s", "either/or at 3 GB/s"),
    ],
)
def test_folders_are_left_out(text, left, monkeypatch):
    monkeypatch.setattr("os.path.expanduser", lambda _: "/Users/Ada King")
    monkeypatch.setattr("os.sep", "/")
    assert anonymous(text) == left


@pytest.mark.parametrize("factor", [0.8, 1.3, math.nan])
def test_events_that_run_fast_or_slow_fail(card, cli, few_cases, monkeypatch, factor):
    true = card.queue.milliseconds
    monkeypatch.setattr(card.queue, "milliseconds", lambda *events: factor * true(*events))
    monkeypatch.setattr("layertime.backends.cuda.timeline.ATTEMPTS", 1)
    report = failed_report(cli)
    assert failed(report) == []
    assert any(line.startswith("timer: a long layer of 20.0") for line in report["bug_report"])


def test_a_pass_that_does_not_wait_for_the_card_fails(card, cli, few_cases, monkeypatch):
    monkeypatch.setattr("layertime.backends.cuda.device.Gpu.wall_time", lambda *_: 1e-5)
    timers = failed_report(cli)["timers"]
    assert [timer["what"] for timer in timers if not timer["passed"]] == [
        "a whole pass",
        "a replayed pass",
    ]


def test_no_nan_passes_for_a_time():
    assert not TimerCheck("a layer", 1, math.nan, 1).passed
