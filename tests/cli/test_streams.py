"""Redirected, closed and full streams, in real processes."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import layertime
from layertime.backends.cpu import device as cpu_device
from layertime.cli import interrupts

GATE = "compare old.json new.json -fail-if-slower 10"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc or /dev/full")


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize(
    "ending",
    [
        "/dev/stdout >> all.csv",
        "/dev/stderr 2>> all.csv",
        "/dev/fd/5 5>> all.csv",
        pytest.param("/proc/self/fd/5 5>> all.csv", marks=linux_only),
        "link 5>> all.csv",
        "all.csv >> all.csv",
    ],
)
def test_a_descriptor_is_appended_to(shell, cli, saved, write, tmp_path, ending):
    file = write("earlier\n", "all.csv")
    (tmp_path / "link").symlink_to("/dev/fd/5")
    assert shell(f"report old.json -format csv -output {ending}").returncode == 0
    assert file.read_bytes().decode() == "earlier\n" + cli("report old.json -format csv").out


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("/dev/stdout >> old.json", "already in use as an input"),
        ("/dev/stdin < new.json", "open only for reading"),
        ("/dev/fd/9 9>&-", "it is not open"),
    ],
)
def test_an_unfit_descriptor_is_refused(shell, saved, ending, message):
    done = shell(f"report old.json -output {ending}")
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.parametrize(
    ("line", "status"),
    [(GATE, 1), (f"{GATE} -output /dev/stdout", 1), ("models lenet", 0), ("time -help", 0)],
)
def test_a_closed_pipe_keeps_the_status(shell, saved, closed_pipe, line, status):
    done = shell(line, stdout=closed_pipe)
    assert done.returncode == status
    assert (
        done.stderr.startswith("error: new.json takes 100.0% longer") if status else not done.stderr
    )


def test_a_closed_pipe_costs_no_file(shell, saved, closed_pipe, tmp_path):
    done = shell(f"{GATE} -output a.json -plot a.svg", stdout=closed_pipe, stderr=closed_pipe)
    assert done.returncode == 1
    assert (tmp_path / "a.json").exists() and (tmp_path / "a.svg").exists()


def test_a_closed_pipe_does_not_pass_a_failed_check(spawn, closed_pipe):
    script = """
from types import SimpleNamespace as Fake
from layertime.cli import main
from layertime.verify import check
found = check.CheckResult("tuned", "fp32", error=1.0, tolerance=0.1)
check.run_checks = lambda *_: [("fp32", [(Fake(type="ReLU", title="small"), found)])]
main.main()
"""
    done = spawn([sys.executable, "-c", script, "check"], stdout=closed_pipe)
    assert done.returncode == 1 and "1 of 1 checks failed" in done.stderr


@linux_only
@pytest.mark.parametrize("line", ["report old.json -output a.csv", "--version", "--help"])
def test_a_full_disk_on_stdout_is_named(shell, saved, tmp_path, line):
    done = shell(f"{line} > /dev/full")
    assert (done.returncode, done.stderr) == (
        1,
        "error: cannot write to stdout: No space left on device. Send stdout somewhere else.\n",
    )
    assert (tmp_path / "a.csv").exists() == ("a.csv" in line)


def test_a_closed_stdout_fails_only_if_the_report_goes_there(shell, saved, tmp_path):
    done = shell("report old.json >&-")
    assert done.returncode == 1 and "cannot write to stdout: it is closed" in done.stderr
    assert shell("report old.json -output a.csv >&- 2>&-").returncode == 0
    assert (tmp_path / "a.csv").read_text().startswith("layer,")


@pytest.mark.parametrize("ending", ["2>&-", pytest.param("2>/dev/full", marks=linux_only)])
def test_lost_messages_change_nothing(shell, cli, saved, ending):
    done = shell(f"report old.json -format csv -format json {ending}")
    assert (done.returncode, done.stdout) == (0, cli("report old.json -format json").out)
    assert shell(f"report gone.json {ending}").returncode == 2
    assert shell(f"report old.json -format caffe {ending}").returncode == 1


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
    assert "name of the file to write is empty" in cli("report old.json -output=").err
    with pytest.raises(layertime.InputError, match="is a folder"):
        layertime.save_result(layertime.load_result(tmp_path / "old.json"), f"{tmp_path}/sub/")
