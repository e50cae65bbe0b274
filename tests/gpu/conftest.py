"""These tests run on the simulated card, or on the real one that LAYERTIME_TEST_GPU numbers."""

import importlib.util
import os
import shutil
import sys
from functools import cache

import pytest

from tests.simulator.card import Card
from tests.simulator.commands import command_on

REAL_GPU = os.environ.get("LAYERTIME_TEST_GPU")


@cache
def _installed():
    return Card().install()


@pytest.fixture
def simulator_parts():
    ready = importlib.util.find_spec("cupy") and shutil.which("g++") and sys.platform == "linux"
    if REAL_GPU:
        pytest.skip("needs the simulated card")
    if not ready:
        (pytest.fail if os.environ.get("LAYERTIME_TEST_ALL") else pytest.skip)(
            "needs Linux, g++ and the simulator extra"
        )


@pytest.fixture
def card(simulator_parts, monkeypatch):
    simulated = _installed()
    # Every run measures the ceilings twice, and simulated ones mean nothing.
    for name, value in {"LARGEST_SIDE": 256, "LARGEST_COPY": 2**20, "LAUNCHES": 10}.items():
        monkeypatch.setattr(f"layertime.backends.cuda.ceilings.{name}", value)
    monkeypatch.setattr("layertime.backends.cuda.timeline.TRIALS", 1)  # its lengths never vary
    simulated.log.clear()
    simulated.queue.stalls.clear()
    yield simulated
    faults, simulated.faults = simulated.faults, []
    assert not faults, faults[0]


@pytest.fixture
def gpu(request):
    """The number of the card to test."""
    if REAL_GPU:
        return int(REAL_GPU)
    request.getfixturevalue("card")
    return 0


@pytest.fixture
def cli(cli, request):
    """On the simulated card, every command must also give its memory back."""
    if REAL_GPU or not {"card", "gpu"} & set(request.fixturenames):
        return cli
    card = request.getfixturevalue("card")

    def call(line, *more):
        with command_on(card, line.split()):
            return cli(line, *more)

    return call
