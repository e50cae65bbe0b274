"""A net's memory goes back to the card. `conftest.py` asserts that for every command, too."""

import gc

import pytest

from layertime.binding.memory import open_device
from layertime.cli.help import COMMANDS
from layertime.options.records import DeviceOptions
from layertime.options.table import options_of
from tests.helpers import SMALL_CAFFENET
from tests.simulator.commands import command_on

TIMED = "-model small.prototxt -iterations 1"
LINES = [
    f"time {TIMED} -conv auto",
    f"compare {TIMED}",
    f"sweep {TIMED} -over batch=1,2",
    f"explain {TIMED} -layer conv2",
    "inspect -model small.prototxt",
    "device_query",
]


@pytest.fixture
def start(card):
    gc.collect()
    return card.used


@pytest.mark.parametrize("line", LINES)
def test_a_command_leaves_nothing_on_the_card(card, start, cli, small, line):
    assert cli(f"{line} -gpu 0").status == 0
    assert card.used == start


def test_no_command_that_takes_a_gpu_is_forgotten():
    on_gpu = {name for name in COMMANDS if "gpu" in options_of(name)}
    assert on_gpu == {line.split()[0] for line in LINES} | {"check"}  # in test_check.py


def test_the_simulator_notices_a_leak(card):
    import cupy

    with pytest.raises(AssertionError, match="left 1024 bytes"), command_on(card, []):
        kept = cupy.cuda.Memory(1024)
    del kept


def test_a_dropped_net_needs_no_further_call_to_go(card, start, make_net):
    net = make_net(SMALL_CAFFENET, gpu=0)
    net.forward()
    assert card.used > start
    del net
    gc.collect()
    assert card.used == start


def test_an_array_may_outlive_its_device(card, start):
    device = open_device(DeviceOptions(gpu=0))
    with device.running():
        device.bytes(2**20)  # cached, and then split by the next
        survivor = device.bytes(512)
    del device
    gc.collect()
    assert not survivor.get().any()
    del survivor
    assert card.used == start


def test_the_cap_is_for_each_net(card):
    devices = [open_device(DeviceOptions(gpu=0, memory="8MiB")) for _ in range(2)]
    held = []
    for device in devices:
        with device.running():
            held.append(device.bytes(6 * 2**20))
    with pytest.raises(MemoryError), devices[0].running():
        devices[0].bytes(6 * 2**20)
