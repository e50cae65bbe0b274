"""Ctrl-C, SIGTERM and SIGHUP. Each process signals itself at a chosen point, so no test waits."""

import configparser
import json
import signal
import sys

import pytest

from tests.helpers import ROOT

PRELUDE = """
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
def send():
    signal.raise_signal(signal.{name})
"""
AS_MODULE = 'runpy.run_module("layertime", run_name="__main__")'
# Like many libraries, this one hides whatever goes wrong while it is imported.
ON_IMPORT = """
class Finder:
    def find_spec(self, name, *_):
        if name == "{module}":
            try:
                send()
            except BaseException:
                print("a library is broken", file=sys.stderr)
sys.meta_path.insert(0, Finder())
"""
ON_SAMPLE = """
from layertime.backends.cpu import ceilings
from layertime.measure.sampler import Sampler
ceilings.GEMM_SIDE, ceilings.STREAM_BYTES = 96, 2**22
ceilings.GEMM_SECONDS = ceilings.STREAM_SECONDS = 0
sample, calls = Sampler.sample, []
class Finalizer:
    def __del__(self):
        send()
def counted(self):
    calls.append(self)
    if len(calls) == {call}:
        {action}
    return sample(self)
Sampler.sample = counted
"""
ON_WRITE = """
from layertime.cli import interrupts, output
interrupts.REPEAT_S = {repeat_s}
write_file = output.write_file
output.write_file = lambda *arguments: (send(), write_file(*arguments))
"""
ON_RENAME = """
import pathlib
signal.signal(signal.SIGHUP, signal.{disposition})
replace = pathlib.Path.replace
pathlib.Path.replace = lambda *arguments: (send(), replace(*arguments))
"""
SIGNALS = [("SIGINT", 130), ("SIGTERM", 143)]
RUN = "-model small.prototxt -warmup 0 -iterations 5 -output a.json"


def as_console_script():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    module, function = setup["options.entry_points"]["console_scripts"].split()[-1].split(":")
    return f"from {module} import {function}; sys.exit({function}())"


@pytest.fixture
def signalled(spawn, small):
    def call(line, name, hook, start=AS_MODULE):
        script = PRELUDE.format(name=name) + hook + start
        return spawn([sys.executable, "-c", script, *line.split()])

    return call


@pytest.mark.parametrize("start", [AS_MODULE, as_console_script()], ids=["module", "script"])
@pytest.mark.parametrize(("name", "status"), SIGNALS)
def test_a_signal_during_start_up_is_quiet(signalled, start, name, status):
    done = signalled("models", name, ON_IMPORT.format(module="numpy"), start)
    assert (done.returncode, done.stdout, done.stderr) == (status, "", "Interrupted.\n")


def test_a_lazy_import_cannot_swallow_ctrl_c(signalled, saved, tmp_path):
    hook = ON_IMPORT.format(module="matplotlib.figure")
    done = signalled("report old.json -plot a.svg", "SIGINT", hook)
    assert done.returncode == 130 and done.stderr.endswith("Interrupted.\n")
    assert "broken" not in done.stderr and not (tmp_path / "a.svg").exists()


@pytest.mark.parametrize(
    ("command", "call", "iterations"),
    [
        ("time", 3, [2]),
        ("explain", 4, [3]),
        ("compare -conv im2col,dft", 5, [2, 2]),
        ("sweep -over batch=1,2", 7, [5]),
    ],
)
def test_sigterm_reports_what_had_finished(signalled, tmp_path, command, call, iterations):
    done = signalled(f"{command} {RUN}", "SIGTERM", ON_SAMPLE.format(call=call, action="send()"))
    report = json.loads((tmp_path / "a.json").read_text())
    assert [run["settings"]["iterations"] for run in report.get("runs", [report])] == iterations
    assert done.returncode == 143 and "small" in done.stdout


def test_a_signal_that_python_drops_still_stops_the_run(signalled):
    done = signalled(f"time {RUN}", "SIGINT", ON_SAMPLE.format(call=2, action="Finalizer()"))
    assert done.returncode == 130 and "2 iterations" in done.stdout
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(("repeat_s", "written"), [(1000, True), (-1, False)])
def test_only_a_later_signal_cuts_off_the_report(signalled, tmp_path, repeat_s, written):
    hook = ON_SAMPLE.format(call=3, action="send()") + ON_WRITE.format(repeat_s=repeat_s)
    assert signalled(f"time {RUN}", "SIGTERM", hook).returncode == 143
    assert (tmp_path / "a.json").exists() == written


def test_a_first_signal_waits_for_a_finished_runs_files(signalled, tmp_path):
    hook = ON_SAMPLE.format(call=0, action="pass") + ON_WRITE.format(repeat_s=1000)
    assert signalled(f"time {RUN}", "SIGTERM", hook).returncode == 143
    assert (tmp_path / "a.json").exists()


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="Windows has no SIGHUP")
@pytest.mark.parametrize(("disposition", "status"), [("SIG_DFL", 129), ("SIG_IGN", 0)])
def test_a_hangup_leaves_no_draft_and_nohup_holds(signalled, saved, tmp_path, disposition, status):
    hook = ON_RENAME.format(disposition=disposition)
    assert signalled("report old.json -output a.md", "SIGHUP", hook).returncode == status
    assert (tmp_path / "a.md").exists() == (status == 0) and not list(tmp_path.glob(".*"))
