"""Progress and interrupts: in a program, at a prompt, and in a real notebook kernel."""

import sys
import threading
from types import SimpleNamespace

import nbformat
import pytest
from nbclient import NotebookClient

import layertime
from layertime.measure.sampler import Sampler
from layertime.support import progress
from tests.helpers import ROOT, conv, inputs

NET = inputs(x=(2, 3, 8, 8)) + conv("x", "y")
LONG = {"iterations": 5, "warmup": 0}
# The sample that is interrupted, and the iterations that each run has by then.
CALLS = {
    "time_net": (lambda: layertime.time_net(layertime.Net(NET), **LONG), 3, [2]),
    "time": (lambda: layertime.time(NET, **LONG), 3, [2]),
    "explain": (lambda: layertime.explain(NET, **LONG), 4, [3]),
    "explain a layer": (lambda: layertime.explain(NET, "y", **LONG), 8, [2, 2, 2]),
    "compare": (lambda: layertime.compare(NET, conv="im2col,dft", **LONG), 6, [2, 2]),
    "sweep": (lambda: layertime.sweep(NET, {"batch": [1, 2]}, **LONG), 7, [5]),
}


@pytest.fixture
def interrupt_at(monkeypatch):
    def arrange(call):
        sample, calls = Sampler.sample, []

        def counted(self):
            calls.append(self)
            if len(calls) == call:
                raise KeyboardInterrupt
            return sample(self)

        monkeypatch.setattr(Sampler, "sample", counted)

    return arrange


def iterations_of(result):
    return [run.settings.iterations for run in getattr(result, "runs", [result])]


@pytest.mark.parametrize(("function", "call", "kept"), CALLS.values(), ids=CALLS)
def test_a_program_stops_and_can_get_what_had_finished(interrupt_at, function, call, kept):
    interrupt_at(call)
    with pytest.raises(KeyboardInterrupt) as stop:
        function()
    assert isinstance(stop.value, layertime.Interrupted)
    assert iterations_of(stop.value.partial) == kept


@pytest.mark.parametrize(("function", "call", "kept"), CALLS.values(), ids=CALLS)
def test_a_prompt_gets_what_had_finished(interrupt_at, monkeypatch, function, call, kept):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    interrupt_at(call)
    with pytest.warns(UserWarning, match="Interrupted"):
        assert iterations_of(function()) == kept


def test_with_nothing_finished_a_prompt_is_interrupted_too(interrupt_at, monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    interrupt_at(1)
    with pytest.raises(KeyboardInterrupt):
        layertime.explain(NET, **LONG)


def test_a_notebooks_bar_changes_with_the_task_or_once_a_second_and_has_no_thread(monkeypatch):
    lines, now, threads = [], [0.0], set(threading.enumerate())
    monkeypatch.setattr(progress.Bar, "_display", lambda _, line: lines.append(line))
    monkeypatch.setattr("tqdm.std.time", lambda: now[0])
    monkeypatch.setattr(progress, "_shell", lambda: SimpleNamespace(kernel=None))
    bar = progress.Bar()
    for now[0], task, done in [(0, "a", 0), (0.5, "a", 1), (1.1, "a", 2), (1.2, "b", 3)]:
        bar.show(task, done, 4)
    assert set(threading.enumerate()) <= threads
    bar.clear()
    shown = [line.split("%")[0].split() for line in lines]
    assert list(filter(None, shown)) == [["a:", "0"], ["a:", "50"], ["b:", "75"]]


CELLS = [
    f"""
import sys; sys.path.insert(0, {str(ROOT)!r})
import os, signal, layertime
calls = []

def slope(x):
    calls.append(1)
    if len(calls) == 40:
        os.kill(os.getpid(), signal.SIGINT)  # as the stop button does
    return 2 * x

layertime.register_layer("Twice", slope)
net = layertime.Net('{inputs(x=(2, 3)).strip().replace("'", '"')}'
                    'layer {{ name: "y" type: "Twice" bottom: "x" top: "y" }}')
""",
    "result = layertime.time_net(net, 10**6)",
    "result",
    "[result]",
    "result.plot('samples')",
]


@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
def test_a_real_notebook_shows_progress_keeps_an_interrupted_run_and_displays_it():
    class Watching(NotebookClient):
        def process_message(self, message, *more):
            shown.append(message["content"].get("data", {}).get("text/plain", ""))
            return super().process_message(message, *more)

    shown, book = [], nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    Watching(book, timeout=120).execute()
    _, timing, displayed, listed, figure = (cell.outputs for cell in book.cells)
    assert any(each.startswith("timing:") for each in shown)
    bar, warning = timing
    assert bar.data == {"text/plain": ""} and "UserWarning: Interrupted" in warning.text
    assert "Interrupted after 3" in displayed[0].data["text/html"]
    assert "images/s" in displayed[0].data["text/plain"]
    assert listed[0].data["text/plain"].startswith("[<Result: net")
    assert len(figure) == 1 and "image/png" in figure[0].data
