"""What the GPU benchmark races, and how it judges. No contestant is really timed."""

import importlib
from types import SimpleNamespace

import pytest

from tests.helpers import ROOT


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.mark.parametrize(
    ("slow", "status"), [(None, 0), (("caffenet", True), 1), (("resnet50", False), 1)]
)
def test_a_win_on_all_of_caffenet_hides_no_loss(script, monkeypatch, slow, status):
    def resident(tool, option, model, only_convolutions, **_):
        seconds = 2.0
        if tool == "layertime":
            seconds = 3.0 if (model, only_convolutions) == slow else 1.0
        return SimpleNamespace(name=f"{tool} {option}", seconds=[seconds])

    benchmark = script("gpu")
    monkeypatch.setattr(benchmark, "Resident", resident)
    monkeypatch.setattr(benchmark, "race", lambda *_: None)
    monkeypatch.setattr(benchmark, "has_pytorch", lambda: True)
    monkeypatch.setattr("sys.argv", ["gpu.py"])
    assert benchmark.main() == status


def test_the_convolutions_race_alone(card, script, small, monkeypatch):
    settings = {"batch": 2, "gpu": 0, "only_convolutions": True, "launch": "eager"}
    step, timed = script("contestants").make_step("layertime", "cudnn", str(small), settings), []
    monkeypatch.setattr(
        "layertime.backends.cuda.device.Gpu.wall_time", lambda _, c: timed.extend(c)
    )
    step()
    names = [(call.func.__self__.step.name, call.func.__name__) for call in timed]
    assert names == [
        ("conv1", "forward"),
        ("conv2", "forward"),
        ("conv2", "backward"),
        ("conv1", "backward"),
    ]


@pytest.mark.parametrize(("only_convolutions", "graphs"), [(True, 1), (False, 2)])
def test_our_contestants_replay_graphs(card, script, small, only_convolutions, graphs):
    settings = {"batch": 1, "gpu": 0, "only_convolutions": only_convolutions}
    step = script("contestants").make_step("layertime", "cudnn", str(small), settings)
    card.log.clear()
    step()
    assert len(card.logged("graph")) == graphs and len(card.logged("cudnn")) == 5
