"""Runs the notebook's code cells. layertime runs on the simulated card; pip is only recorded."""

import json
import os
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest

from layertime.backends.cuda.startup import newest_cuda
from layertime.errors import RunError
from tests.helpers import ROOT

TEXT = (ROOT / "examples" / "gpu.ipynb").read_text(encoding="utf-8")
CELLS = ["".join(c["source"]) for c in json.loads(TEXT)["cells"] if c["cell_type"] == "code"]


class Finished(SimpleNamespace):
    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass


@pytest.fixture
def notebook(card, cli, small, monkeypatch):
    """Gives a function that runs some cells, and the commands that they have started."""
    started = []

    def start(words, **_):
        started.append(words)
        if words[1:3] == ["-m", "layertime"]:
            with monkeypatch.context() as patch:
                patch.setattr(subprocess, "run", real_run)
                patch.setattr(subprocess, "Popen", real_popen)
                if words[0] == sys.executable and not machine.has_cupy:
                    patch.setitem(sys.modules, "cupy", None)
                done = cli(" ".join(words[3:]))
            return Finished(returncode=done.status, stdout=done.out, stderr=done.err)
        if words[1] == "-c":
            assert f"from {newest_cuda.__module__} import {newest_cuda.__name__};" in words[2]
            try:
                return Finished(returncode=0, stdout=f"{newest_cuda(0)}\n")
            except RunError:
                return Finished(returncode=1)
        return Finished(returncode=0, stdout="")

    def run_cells(count):
        scope = {}
        exec(CELLS[0], scope)
        scope |= {"CHECKOUT": machine.checkout, "MODEL": small.name, "BATCH": 2, "ITERATIONS": 2}
        for cell in CELLS[1:count]:
            exec(cell, scope)

    real_run, real_popen = subprocess.run, subprocess.Popen
    monkeypatch.setattr(subprocess, "run", start)
    monkeypatch.setattr(subprocess, "Popen", start)
    monkeypatch.setenv("PYTHONPATH", "")  # the notebook sets it
    machine = SimpleNamespace(run=run_cells, started=started, has_cupy=True, checkout=ROOT)
    return machine


def installed(notebook):
    return [words[-1] for words in notebook.started if "install" in words]


def test_every_cell_runs_on_the_cupy_that_is_there(notebook, tmp_path):
    notebook.run(len(CELLS))
    commands = [words[3] for words in notebook.started if words[2:3] == ["layertime"]]
    assert commands == ["device_query", "device_query", "time", "compare"]
    assert [sys.executable, str(ROOT / "benchmarks" / "gpu_report.py")] in notebook.started
    assert installed(notebook) == []
    assert json.loads((tmp_path / "engines.json").read_text())["labels"] == ["im2col", "cudnn"]


def test_without_cupy_the_suitable_extra_gets_a_fresh_environment(notebook):
    notebook.has_cupy = False
    notebook.run(2)
    assert installed(notebook) == [f"{ROOT}[cuda13]"]
    assert notebook.started[-1][0].endswith("layertime-env/bin/python")


def test_a_cudnn_that_loads_but_does_not_start_does_not_serve(notebook, monkeypatch):
    from layertime.backends.cuda.convolution.cudnn import handle_for

    handle_for.cache_clear()
    monkeypatch.setenv("STAND_IN_FAILS", "Create")
    monkeypatch.setenv("STAND_IN_STATUS", "3007")
    notebook.run(2)
    assert installed(notebook) == [f"{ROOT}[cuda13]"]


def test_without_a_card_no_extra_is_installed(card, notebook, monkeypatch):
    monkeypatch.setattr(card.driver, "status", 100)
    with pytest.raises(SystemExit, match="Choose a GPU"):
        notebook.run(2)
    assert installed(notebook) == []


def test_a_zip_of_the_source_is_unpacked(notebook, tmp_path):
    with zipfile.ZipFile(notebook_zip := tmp_path / "source.zip", "w") as archive:
        archive.writestr("layertime-main/setup.cfg", "")
    notebook.checkout = notebook_zip
    notebook.run(2)
    assert os.environ["PYTHONPATH"] == str(tmp_path / "layertime-source" / "layertime-main")


def test_without_the_source_nothing_is_installed(notebook):
    notebook.checkout = "missing.zip"
    with pytest.raises(SystemExit, match="Upload layertime's source"):
        notebook.run(2)
    assert notebook.started == []


def test_it_holds_no_address_and_no_output():
    assert "://" not in TEXT and "simulation only" in TEXT
    assert not any(cell.get("outputs") for cell in json.loads(TEXT)["cells"])
