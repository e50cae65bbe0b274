import gc
import json
import sys
from dataclasses import dataclass
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

import layertime
from layertime.cli.main import run
from layertime.layers.base import Layer
from layertime.options.engines import ENGINES
from tests.helpers import QUICK_CEILINGS, SMALL_CAFFENET

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Or every full garbage collection would walk all the tests, and all that they import."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def quick_ceilings(monkeypatch):
    """Every run measures them twice. No test depends on their being accurate."""
    monkeypatch.setattr("layertime.measure.ceilings._latest", {})
    for name, value in QUICK_CEILINGS.items():
        monkeypatch.setattr(f"layertime.backends.cpu.ceilings.{name}", value)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command line in a scratch folder. An unforeseen exception fails the test."""
    monkeypatch.setenv("LAYERTIME_DEBUG", "1")
    monkeypatch.chdir(tmp_path)

    def call(line, *more):
        status = run([*line.split(), *map(str, more)])
        return Outcome(status, *capsys.readouterr())

    return call


@pytest.fixture
def write(tmp_path):
    def write_file(content, name="net.prototxt"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


@pytest.fixture
def small(write):
    """The command line knows it as small.prototxt."""
    return write(SMALL_CAFFENET, "small.prototxt")


@pytest.fixture
def make_net(write):
    return lambda text, *phase, **options: layertime.Net(write(text), *phase, **options)


@pytest.fixture
def plugins():
    """What a test registers or imports is gone afterwards."""
    with (
        mock.patch.dict(ENGINES),
        mock.patch.dict(Layer.plugins),
        mock.patch.object(sys, "path", list(sys.path)),
        mock.patch("layertime.plugins.loading._tried", set()),
    ):
        yield
