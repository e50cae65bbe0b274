"""Ctrl-C, SIGTERM and SIGHUP. A process signals itself at a chosen point, so no test waits."""

import configparser
import json
import pathlib
import signal
import sys

import pytest

from layertime.cli import output
from layertime.measure.sampler import Sampler
from layertime.support import interrupts
from layertime.support.streams import Stream
from tests.helpers import ROOT

# Like many libraries, this one hides whatever goes wrong while it is imported.
ON_IMPORT = """
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
class Finder:
    def find_spec(self, name, *_):
        if name == "{module}":
            try:
                signal.raise_signal(signal.{name})
            except BaseException:
                print("a library is broken", file=sys.stderr)
sys.meta_path.insert(0, Finder())
"""
AS_MODULE = 'runpy.run_module("layertime", run_name="__main__")'
RUN = "-model small.prototxt -warmup 0 -iterations 5 -output a.json"


def as_console_script():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    module, function = setup["options.entry_points"]["console_scripts"].split()[-1].split(":")
    return f"from {module} import {function}; sys.exit({function}())"


@pytest.mark.parametrize(
    ("start", "name", "status"),
    [(AS_MODULE, "SIGINT", 130), (as_console_script(), "SIGTERM", 143)],
    ids=["module", "script"],
)
def test_a_signal_during_start_up_is_quiet(spawn, start, name, status):
    script = ON_IMPORT.format(module="numpy", name=name) + start
    done = spawn([sys.executable, "-c", script, "models"])
    assert (done.returncode, done.stdout, done.stderr) == (status, "", "Interrupted.\n")


def test_a_lazy_import_cannot_swallow_ctrl_c(spawn, saved, tmp_path):
    script = ON_IMPORT.format(module="matplotlib.figure", name="SIGINT") + AS_MODULE
    done = spawn([sys.executable, "-c", script, "report", "old.json", "-plot", "a.svg"])
    assert done.returncode == 130 and done.stderr.endswith("Interrupted.\n")
    assert "broken" not in done.stderr and not (tmp_path / "a.svg").exists()


@pytest.fixture
def before(monkeypatch, small):
    """Catches signals as the program does, and acts just before a function's nth call."""
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in interrupts.SIGNALS}
    monkeypatch.setattr(interrupts, "_received", None)
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    interrupts.catch()

    def arrange(owner, name, call=1, action=terminate):
        function, calls = getattr(owner, name), []

        def counted(*arguments):
            calls.append(1)
            if len(calls) == call:
                action()
            return function(*arguments)

        monkeypatch.setattr(owner, name, counted)

    yield arrange
    for number, handler in handlers.items():
        signal.signal(number, handler)


def terminate():
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(
    ("command", "call", "iterations"),
    [
        ("time", 3, [2]),
        ("explain", 4, [3]),
        ("compare -conv im2col,dft", 5, [2, 2]),
        ("sweep -over batch=1,2", 7, [5]),
    ],
)
def test_sigterm_reports_what_had_finished(cli, before, tmp_path, command, call, iterations):
    before(Sampler, "sample", call)
    done = cli(f"{command} {RUN}")
    report = json.loads((tmp_path / "a.json").read_text())
    assert [run["settings"]["iterations"] for run in report.get("runs", [report])] == iterations
    assert done.status == 143 and "small" in done.out


def test_a_signal_that_python_drops_still_stops_the_run(cli, before, tmp_path):
    class Finalizer:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    before(Sampler, "sample", 2, Finalizer)
    done = cli(f"time {RUN}")
    assert done.status == 130 and "Traceback" not in done.err
    assert json.loads((tmp_path / "a.json").read_text())["settings"]["iterations"] == 2


@pytest.mark.parametrize(("repeat_s", "written"), [(1000, True), (-1, False)])
def test_only_a_later_signal_cuts_off_the_report(
    cli, before, monkeypatch, tmp_path, repeat_s, written
):
    monkeypatch.setattr(interrupts, "REPEAT_S", repeat_s)
    before(Sampler, "sample", 3)
    before(output, "write_file")
    assert cli(f"time {RUN}").status == 143
    assert (tmp_path / "a.json").exists() == written


def test_a_first_signal_waits_for_a_finished_runs_files(cli, before, tmp_path):
    before(output, "write_file")
    assert cli(f"time {RUN} -output b.csv").status == 143
    assert (tmp_path / "a.json").exists() and (tmp_path / "b.csv").exists()


def test_but_not_for_a_stream_whose_reader_may_stall(cli, before, tmp_path):
    before(Stream, "write_bytes")
    done = cli(f"time -output - {RUN}")
    assert (done.status, done.out) == (143, "") and (tmp_path / "a.json").exists()


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="Windows has no SIGHUP")
@pytest.mark.parametrize(("disposition", "status"), [(signal.SIG_DFL, 129), (signal.SIG_IGN, 0)])
def test_a_hangup_leaves_no_draft_and_nohup_holds(
    cli, saved, before, tmp_path, disposition, status
):
    signal.signal(signal.SIGHUP, disposition)
    interrupts.catch()
    before(pathlib.Path, "replace", action=lambda: signal.raise_signal(signal.SIGHUP))
    assert cli("report old.json -output a.md").status == status
    assert (tmp_path / "a.md").exists() == (status == 0) and not list(tmp_path.glob(".*"))
