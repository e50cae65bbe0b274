"""`time -repeats`, with real processes."""

import json
import os
import tempfile
from datetime import datetime, timedelta, timezone

import psutil
import pytest

import layertime
from layertime.api import repeats
from tests.helpers import SMALL_CAFFENET, layer
from tests.readers.onnx.graphs import small_cnn

RUN = "time -model small.prototxt -iterations 4 -warmup 0 -output a.json"
QUICK = """
from layertime.backends.cpu import ceilings
ceilings.GEMM_SIDE, ceilings.STREAM_BYTES = 96, 2**22
ceilings.GEMM_SECONDS = ceilings.STREAM_SECONDS = 0
import os, signal, time
from layertime.measure.sampler import Sampler
with open("pids", "a+") as file:
    print(os.getpid(), file=file)
    file.seek(0)
    number = len(file.readlines())
sample, calls = Sampler.sample, []
def counted(self):
    calls.append(self)
    print("a library talks")
    if (number, len(calls)) == {when}:
        {action}
    return sample(self)
Sampler.sample = counted
"""


@pytest.fixture
def children(monkeypatch, small):
    """In the given process and iteration, they do as told."""

    def call(when=None, action="pass"):
        hook = QUICK.format(when=when, action=action)
        monkeypatch.setattr(repeats, "_START", repeats._START.replace("work()", f"{hook}work()"))

    return call


def saved(tmp_path):
    return json.loads((tmp_path / "a.json").read_text())


def test_each_repeat_is_a_fresh_process_and_all_are_kept(children, cli, tmp_path):
    children()
    done = cli(f"{RUN} -repeats 3 -label mine")
    result = saved(tmp_path)
    assert done.status == 0 and result["settings"]["iterations"] == 12
    assert len(set((tmp_path / "pids").read_text().split())) == 3
    assert [process["iterations"] for process in result["processes"]] == [4, 4, 4]
    assert len(result["layers"][1]["backward"]["stage_samples_ms"]["weight_gemm"]) == 12
    age = datetime.now(timezone.utc) - datetime.fromisoformat(result["date"])
    assert result["label"] == "mine" and timedelta(0) <= age < timedelta(hours=1)
    report = cli("compare a.json a.json")
    assert "mine (2)" in report.out and "single run" not in report.out


def test_an_onnx_model_keeps_its_batch(children, cli, tmp_path):
    children()
    line = "time -iterations 1 -repeats 2 -batch 3 -output a.json -model"
    assert cli(line, small_cnn().save()).status == 0 and saved(tmp_path)["net"]["batch"] == 3


@pytest.mark.skipif(os.name != "posix", reason="needs /dev/fd")
def test_a_model_in_a_pipe_is_read_once(children, cli, tmp_path):
    children()
    reader, writer = os.pipe()
    os.write(writer, SMALL_CAFFENET.encode())
    os.close(writer)
    done = cli(f"time -model /dev/fd/{reader} -iterations 1 -repeats 2 -output a.json")
    os.close(reader)
    assert done.status == 0 and len(saved(tmp_path)["processes"]) == 2


def test_python_gets_the_processes_that_finished_and_a_warning(children, cli):
    children((2, 1), "1 / 0")
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        result = layertime.time(SMALL_CAFFENET, repeats=3, iterations=2, warmup=0)
    assert [process.iterations for process in result.processes] == [2]


def test_a_layer_that_only_this_process_has_is_not_left_out(children, cli, plugins):
    children()
    layertime.register_layer("Twice", lambda x: 2 * x)
    net = SMALL_CAFFENET + layer("Twice", "prob", "more")
    with pytest.raises(layertime.InputError, match="lack Twice"):
        layertime.time(net, repeats=2, iterations=1, skip_unsupported=True)


def test_a_signal_keeps_the_finished_iterations_and_leaves_nothing(
    children, cli, tmp_path, monkeypatch
):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    look = "open('seen', 'w').write(' '.join(os.listdir('temporary')))"
    children((2, 3), f"{look}; os.kill(os.getppid(), signal.SIGINT); time.sleep(60)")
    assert cli(f"{RUN} -repeats 3").status == 130
    assert [process["iterations"] for process in saved(tmp_path)["processes"]] == [4, 2]
    assert (tmp_path / "seen").read_text() == ""  # so not even SIGKILL would leave a file
    assert not any(psutil.pid_exists(int(pid)) for pid in (tmp_path / "pids").read_text().split())


@pytest.mark.parametrize(
    ("action", "message"),
    [("os.kill(os.getpid(), 9)", "ended with status -9"), ("1 / 0", "ZeroDivisionError")],
)
def test_a_process_that_dies_does_not_cost_the_earlier_ones(
    action, message, children, cli, tmp_path
):
    children((3, 1), action)
    done = cli(f"{RUN} -repeats 4")
    assert done.status == 1 and message in done.err and len(saved(tmp_path)["processes"]) == 2


def test_errors_keep_their_status(children, cli):
    children()
    done = cli(f"{RUN} -repeats 2 -memory 1KiB")
    assert done.status == 1 and "needs" in done.err
    assert cli(f"{RUN} -repeats 0").status == 2
