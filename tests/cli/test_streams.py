"""Redirected, closed and full streams."""

import contextlib
import errno
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import layertime
from layertime.backends.cpu import device as cpu_device
from layertime.support import interrupts
from layertime.verify import check

GATE = "compare old.json new.json -fail-if-slower 10"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc or /dev/full")


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.fixture
def opened(tmp_path):
    """Gives a file's descriptor."""
    with contextlib.ExitStack() as stack:
        yield lambda name, mode: stack.enter_context(open(tmp_path / name, mode)).fileno()


@pytest.mark.parametrize(
    ("path", "stream"),
    [
        ("/dev/stdout", "stdout"),
        ("/dev/stderr", "stderr"),
        ("all.csv", "stdout"),
        ("/dev/fd/{}", None),
        pytest.param("/proc/self/fd/{}", None, marks=linux_only),
    ],
)
def test_a_descriptor_is_appended_to(redirected, opened, cli, saved, write, path, stream):
    file, descriptor = write("earlier\n", "all.csv"), opened("all.csv", "a")
    line = f"report old.json -format csv -output {path.format(descriptor)}"
    assert redirected(line, **{stream: descriptor} if stream else {}).status == 0
    assert file.read_bytes().decode() == "earlier\n" + cli("report old.json -format csv").out


def test_an_unfit_descriptor_is_refused(redirected, opened, saved, tmp_path):
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    done = redirected("report old.json -output /dev/stdout", stdout=opened("old.json", "a"))
    assert done.status == 2 and "input" in done.err
    for descriptor in (opened("new.json", "r"), 999):
        done = redirected(f"report old.json -output /dev/fd/{descriptor}")
        assert done.status == 2 and "not open for writing" in done.err
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("line", "status"),
    [(GATE, 1), (f"{GATE} -output /dev/stdout", 1), ("models lenet", 0), ("time -help", 0)],
)
def test_a_closed_pipe_keeps_the_status(redirected, saved, closed_pipe, line, status):
    done = redirected(line, stdout=closed_pipe)
    assert done.status == status
    assert done.err.startswith("error: new.json") if status else not done.err


def test_a_closed_pipe_costs_a_process_no_file_and_not_its_status(
    shell, saved, closed_pipe, tmp_path
):
    done = shell(f"{GATE} -output a.json -output a.csv", stdout=closed_pipe, stderr=closed_pipe)
    assert done.returncode == 1
    assert (tmp_path / "a.json").exists() and (tmp_path / "a.csv").exists()


def test_a_closed_pipe_does_not_pass_a_failed_check(redirected, closed_pipe, monkeypatch):
    found = check.CheckResult("tuned", "fp32", error=1.0, tolerance=0.1)
    case = SimpleNamespace(type="ReLU", title="small")
    monkeypatch.setattr(check, "run_checks", lambda *_: [("fp32", [(case, found)])])
    done = redirected("check", stdout=closed_pipe)
    assert done.status == 1 and "1 of 1 checks failed" in done.err


@linux_only
@pytest.mark.parametrize("line", ["report old.json -output a.csv", "--version", "--help"])
def test_a_full_disk_on_stdout_is_named(redirected, opened, saved, tmp_path, line):
    done = redirected(line, stdout=opened("/dev/full", "w"))
    assert done.status == 1 and "stdout" in done.err and os.strerror(errno.ENOSPC) in done.err
    assert (tmp_path / "a.csv").exists() == ("a.csv" in line)


def test_a_closed_stdout_fails_only_if_the_report_goes_there(redirected, shell, saved, tmp_path):
    done = redirected("report old.json", stdout=None)
    assert done.status == 1 and "stdout" in done.err
    assert shell("report old.json -output a.csv >&- 2>&-").returncode == 0
    assert (tmp_path / "a.csv").read_text().startswith("layer,")


@pytest.mark.parametrize("file", [None, pytest.param("/dev/full", marks=linux_only)])
def test_lost_messages_change_nothing(redirected, opened, cli, saved, file):
    lost = file and opened(file, "w")
    done = redirected("report old.json -format csv -format json", stderr=lost)
    assert (done.status, done.out) == (0, cli("report old.json -format json").out)
    assert redirected("report gone.json", stderr=lost).status == 2
    assert redirected("report old.json -format caffe", stderr=lost).status == 1


@linux_only
def test_files_are_written_while_a_pipe_still_waits_for_its_reader(cli, saved, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        report = pool.submit(cli, "report old.json -output pipe -output copy.json")
        deadline = time.monotonic() + 20
        while not (tmp_path / "copy.json").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        was_written = (tmp_path / "copy.json").exists()
        assert "images/s" in (tmp_path / "pipe").read_text()
    assert was_written and report.result().status == 0


def test_a_signal_from_a_blas_without_threads_is_not_called_ctrl_c(cli, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(interrupts, "_received", signal.SIGINT)
    assert cli("models").status == 130
    monkeypatch.setattr(threading.Thread, "start", refuse)
    done = cli("models")
    assert done.status == 1 and "OPENBLAS_NUM_THREADS=1" in done.err


def test_running_out_of_memory_is_foreseen(cli, monkeypatch):
    def exhausted(*arguments):
        raise MemoryError

    monkeypatch.setattr(cpu_device, "measure_ceilings", exhausted)
    done = cli("device_query")
    assert done.status == 1 and "memory ran out" in done.err and "foresee" not in done.err


def test_a_name_that_is_no_files_is_refused(cli, saved, tmp_path):
    done = cli("report old.json -output=")
    assert done.status == 2 and "empty" in done.err
    with pytest.raises(layertime.InputError, match="is a folder"):
        layertime.save_result(layertime.load_result(tmp_path / "old.json"), f"{tmp_path}/sub/")
