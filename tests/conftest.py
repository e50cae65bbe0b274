import contextlib
import gc
import json
import sys
from dataclasses import dataclass
from functools import cache
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

import layertime
from layertime.backends.cpu.device import Cpu
from layertime.cli.main import run
from layertime.layers.base import Layer
from layertime.options.engines import ENGINES
from tests.helpers import QUICK_CEILINGS, SMALL_CAFFENET

# All the tests in these are slow. Elsewhere a test says so with `pytest.mark.slow`.
SLOW_FILES = (
    "tests/gpu/*",
    "test_*browser.py",
    "test_legibility.py",  # in a browser too
    "test_*torch*.py",
    "tests/readers/test_modules.py",
    "test_ladder.py",  # one of its engines imports PyTorch
    # These start process after process, or a notebook's kernel.
    "tests/cli/test_interrupts.py",
    "tests/cli/test_repeats.py",
    "tests/cli/test_streams.py",
    "tests/cli/test_terminal.py",
    "tests/api/test_waiting.py",
    "tests/plugins/test_engines.py",
    "tests/readers/onnx/test_standard.py",  # builds all of ONNX's own cases
    "tests/reports/test_im2col_picture.py",  # draws dozens of figures
)
WITH_BLAS_THREADS = ("tests/backends/cpu/*", "tests/plugins/*")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
gc.set_threshold(20_000)  # figures and plans make many objects, and few are garbage


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: `make test-slow` runs it, and `make test` does not")


def _is_slow(file):
    return any(map(file.match, SLOW_FILES))


@cache
def _marks_slow_tests(file):
    return "mark.slow" in file.read_text(encoding="utf-8")


def pytest_ignore_collect(collection_path, config):
    """Neither half of the tests pays for importing the other."""
    if not collection_path.match("test_*.py"):
        return None
    if _is_slow(collection_path):
        return config.option.markexpr == "not slow" or None
    if config.option.markexpr == "slow":
        return not _marks_slow_tests(collection_path) or None
    return None


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if _is_slow(item.path):
            item.add_marker("slow")
        elif item.get_closest_marker("slow") and not _marks_slow_tests(item.path):
            raise pytest.UsageError(f"neither half would run {item.nodeid}: mark it in its file")
    # The longest goes first, or the other worker would stand idle at the end.
    items.sort(key=lambda item: item.path.name != "test_lesson.py")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Or every full garbage collection would walk all the tests, and all that they import."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def quick_ceilings(monkeypatch):
    """Every run measures them twice. No test depends on their being accurate."""
    monkeypatch.setattr("layertime.measure.ceilings._latest", {})
    for name, value in QUICK_CEILINGS.items():
        monkeypatch.setattr(f"layertime.backends.cpu.ceilings.{name}", value)


@pytest.fixture(autouse=True)
def one_blas_thread(request, monkeypatch):
    """Its threads spin while they wait for each other, and for a core that another test has.

    Our own kernels keep their threads.
    """
    if not any(map(request.path.match, WITH_BLAS_THREADS)):
        monkeypatch.setattr(Cpu, "for_plain_products", lambda _: contextlib.nullcontext())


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
