"""cuDNN that fails, refuses, rounds coarsely or ranks misleadingly."""

import json
import shutil

import pytest

from tests.gpu.helpers import apart, convolutions
from tests.helpers import conv, inputs
from tests.simulator import builds

FORWARD_GEMM, FORWARD_FFT = 2, 4


@pytest.fixture
def time_conv(card, cli, write):
    def run(flags="", size=3):
        text = inputs(x=(2, 2, 9, 9)) + conv("x", "y", f"num_output: 4 kernel_size: {size}")
        line = f"time -gpu 0 -conv cudnn -iterations 1 -format json {flags} -model"
        return cli(line, write("force_backward: true\n" + text))

    return run


@pytest.fixture
def fail(card, monkeypatch):
    from layertime.backends.cuda.convolution.cudnn import handle_for

    def set_status(call, status):
        handle_for.cache_clear()
        monkeypatch.setenv("STAND_IN_FAILS", call)
        monkeypatch.setenv("STAND_IN_STATUS", str(status))

    return set_status


@pytest.mark.parametrize(
    ("call", "status", "message"),
    [
        ("Create", 1001, "NOT_INITIALIZED"),
        ("Create", 3007, "driver is recent"),
        ("WorkspaceSize", 1002, "SUBLIBRARY_VERSION_MISMATCH"),
        ("WorkspaceSize", 3005, "INCOMPATIBLE_CUDA_DRIVER"),
        ("WorkspaceSize", 3009, "SUBLIBRARY_UNAVAILABLE"),
        ("WorkspaceSize", 4000, "INTERNAL_ERROR"),
        ("Find", 4004, "lower -batch or -workspace"),
        ("Find", 5003, "EXECUTION_FAILED_CUDART"),
        ("Convolution", 3000, "Try another -workspace"),
        ("Convolution", 5000, "EXECUTION_FAILED"),
    ],
)
def test_a_broken_cudnn_is_never_timed_as_im2col(time_conv, fail, call, status, message):
    fail(call, status)
    done = time_conv()
    assert (done.status, done.out) == (1, "")
    assert done.err.startswith("error: layer y: cudnn") and message in done.err


@pytest.mark.parametrize("status", [2000, 2008, 3000, 3004, 3007, 3010])
def test_a_refusal_falls_back_with_a_note(time_conv, fail, status):
    fail("WorkspaceSize", status)
    result = time_conv().json
    assert convolutions(result)[0]["engine"] == "im2col"
    assert any(note.startswith("cudnn refused y") for note in result["notes"])


@pytest.mark.parametrize("call", ["Create", "WorkspaceSize", "Find", "Convolution"])
def test_explain_goes_on_without_a_broken_cudnn_unless_it_was_asked_for(cli, card, fail, call):
    fail(call, 5000)
    line = "explain -gpu 0 -input 2,2,9,9 -kernel 3 -filters 4 -iterations 1 -format json -conv"
    report = cli(f"{line} im2col").json
    [run] = report["runs"]
    assert run["layers"][-1]["engine"] == "im2col" and report["fallbacks"] == {}
    [warning] = [text for text in run["warnings"] if "cudnn" in text]
    assert warning.startswith("cudnn failed, so it is left out") and "EXECUTION_FAILED" in warning
    assert cli(f"{line} cudnn").status == 1


def test_the_workspace_is_blamed_only_if_more_would_help(card, cli, write):
    def note(dilation):
        settings = f"num_output: 4 kernel_size: 3 dilation: {dilation}"
        model = write(inputs(x=(1, 4, 7, 7)) + conv("x", "y", settings))
        flags = "-gpu 0 -conv cudnn -workspace 1KiB -inference -precision int8 -iterations 1"
        notes = cli(f"time {flags} -format json -model", model).json["notes"]
        return next(each for each in notes if each.startswith("cudnn refused"))

    assert "(no algorithm within 1.00 KiB of workspace)" in note(dilation=1)
    assert "(no algorithm for this shape in int8, channels-last)" in note(dilation=2)


def test_explain_does_not_put_the_refusal_in_the_row_of_im2col(card, cli, fail):
    fail("WorkspaceSize", 3000)
    done = cli("explain -input 1,2,5,5 -kernel 3 -filters 4 -gpu 0 -conv cudnn -iterations 1")
    [row] = [line for line in done.out.splitlines() if line.startswith("im2col  ")]
    assert "algorithm" not in row and "no algorithm" in done.err


def test_one_faulty_algorithm_costs_a_warning_not_the_run(time_conv, fail, monkeypatch):
    fail("WorkspaceSize", 3008)
    monkeypatch.setenv("STAND_IN_ALGORITHM", "7")
    result = time_conv().json
    assert convolutions(result)[0]["details"]["forward"].startswith("WINOGRAD,")
    expected = "could not try WINOGRAD_NONFUSED (CUDNN_STATUS_NOT_SUPPORTED_RUNTIME_PREREQ"
    assert any(expected in warning for warning in result["warnings"])


def test_an_algorithm_that_the_card_lacks_is_no_fault(time_conv, fail, monkeypatch):
    fail("WorkspaceSize", 3007)
    monkeypatch.setenv("STAND_IN_ALGORITHM", "7")
    result = time_conv().json
    assert convolutions(result)[0]["details"]["forward"].startswith("WINOGRAD,")
    assert not [warning for warning in result["warnings"] if "cudnn" in warning]


def test_the_best_three_of_the_search_are_timed_again(card, time_conv, monkeypatch):
    """The search ranks them 7, 6, 5, 4. The third is the quickest, but for two slow turns."""
    from layertime.backends.cuda import timeline

    class Lengths:
        turns = iter([1e-4, 9e-4, 1e-4, 9e-4])

        def get(self, algorithm, usual):
            return next(self.turns, 1e-4) if algorithm == 5 else {4: 1e-5}.get(algorithm, 2e-4)

    monkeypatch.setattr(timeline, "TRIALS", 5)
    monkeypatch.setattr(card, "cudnn_seconds", Lengths())
    assert convolutions(time_conv().json)[0]["details"]["forward"].startswith("FFT_TILING,")


@pytest.mark.parametrize(
    ("precision", "size", "error", "is_wrong"),
    [
        ("fp32", 5, 4e-3, False),
        ("tf32", 3, 8e-3, False),
        ("fp16", 3, 1.2e-2, False),
        ("fp32", 3, 4e-3, True),
        ("fp64", 5, 4e-3, True),
        ("fp16", 5, 0.1, True),
    ],
)
def test_winograd_has_tolerances_of_its_own(
    time_conv, monkeypatch, precision, size, error, is_wrong
):
    monkeypatch.setenv("STAND_IN_WINOGRAD_ERROR", str(error))
    done = time_conv(f"-precision {precision}", size)
    result = json.loads(done.out)
    warned = any("cudnn (WINOGRAD_NONFUSED) is wrong" in w for w in result["warnings"])
    shown = float(convolutions(result)[0]["details"]["error"].split(",")[0])
    assert done.status == warned == is_wrong and shown == pytest.approx(error, rel=0.15)


def test_winograd_in_one_product_does_not_excuse_another(time_conv, monkeypatch):
    """The stand-in's weight gradient is FFT_TILING, beside Winograd in the other two."""
    from layertime.backends.cuda.convolution.cudnn import Cudnn

    def spoilt(self, x, w, dy, dx, dw, gradients=Cudnn.gradients):
        gradients(self, x, w, dy, dx, dw)
        dw.set(dw.get() * 1.004)

    monkeypatch.setattr(Cudnn, "gradients", spoilt)
    assert "cudnn (FFT_TILING) is wrong" in time_conv(size=5).err


def test_a_nan_is_computed_wrongly(time_conv, monkeypatch):
    from layertime.backends.cuda.convolution.cudnn import Cudnn

    monkeypatch.setattr(Cudnn, "convolve", lambda self, x, w, y: y.set(y.get() * float("nan")))
    assert "is wrong in y" in time_conv().err


def test_an_unchecked_layer_says_so(time_conv, monkeypatch):
    monkeypatch.setattr("layertime.verify.net.MOST_MACS", 0)
    assert convolutions(time_conv().json)[0]["details"]["error"] == "not checked"


def test_a_rank_won_with_tf32_does_not_count_in_fp32(card, time_conv, monkeypatch):
    monkeypatch.setenv("STAND_IN_SEARCHES_TF32", "1")
    seconds = dict.fromkeys(range(8), 3e-4) | {FORWARD_GEMM: 1e-4, FORWARD_FFT: 2e-4}
    monkeypatch.setattr(card, "cudnn_seconds", seconds)
    strict = convolutions(time_conv().json)[0]["details"]
    assert strict["forward"].startswith("GEMM,") and float(strict["error"].split(",")[0]) < 1e-6
    allowed = convolutions(time_conv("-precision tf32").json)[0]["details"]
    assert allowed["forward"].startswith("WINOGRAD_NONFUSED,")


@pytest.mark.parametrize(("fastest", "is_fewer"), [(FORWARD_GEMM, False), (FORWARD_FFT, True)])
def test_only_a_transform_may_execute_fewer_flops(card, time_conv, monkeypatch, fastest, is_fewer):
    monkeypatch.setenv("STAND_IN_SEARCHES_TF32", "1")  # so that the candidates are timed
    monkeypatch.setattr(card, "cudnn_seconds", dict.fromkeys(range(8), 3e-4) | {fastest: 1e-4})
    work = convolutions(time_conv().json)[0]["forward"]["stage_work"]
    assert work["convolution"]["may_execute_fewer"] == is_fewer


def test_im2col_never_loads_cudnn(card, cli, small, monkeypatch):
    monkeypatch.setattr("layertime.backends.cuda.convolution.cudnn_library.library", pytest.fail)
    result = cli("time -model small.prototxt -iterations 1 -gpu 0 -format json").json
    assert result["machine"]["cudnn"] is None


def test_a_cudnn_that_aborts_does_not_take_the_process_along(simulator_parts, tmp_path):
    """NVIDIA's own library, without the parts that it loads."""
    alone = shutil.copy(builds.nvidia_folder() / "cudnn" / "lib" / "libcudnn.so.9", tmp_path)
    done = apart("tests.simulator", "device_query -gpu 0 -format json", LAYERTIME_CUDNN=alone)
    assert done.returncode == 0 and json.loads(done.stdout)["machine"]["cudnn"] is None
    assert "crashes as it loads" in done.stderr
