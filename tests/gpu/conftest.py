"""These tests run on the simulated card, or on the real one that LAYERTIME_TEST_GPU numbers."""

import importlib.util
import os
import shutil
import sys
from functools import cache

import pytest
from threadpoolctl import ThreadpoolController

from tests.gpu.helpers import REAL_GPU, ROUND
from tests.simulator.card import Card
from tests.simulator.commands import command_on


@cache
def _installed():
    return Card().install()


@cache
def _blas():
    return ThreadpoolController()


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
def card(simulator_parts):
    simulated = _installed()
    simulated.log.clear()
    simulated.queue.stalls.clear()
    with _blas().limit(limits=1):  # its products are small, and more threads would only spin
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
def quick(gpu, monkeypatch):
    monkeypatch.setattr("layertime.backends.cuda.device.Gpu.ceilings", lambda *_: ROUND)
    monkeypatch.setattr("layertime.backends.cuda.sensors.MEASURING_S", 0.01)
    monkeypatch.setattr("layertime.backends.cuda.sensors.SETTLING_S", 0)
    monkeypatch.setattr("gc.collect", lambda: 0)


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
