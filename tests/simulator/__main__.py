"""The real command line on the simulated GPU: python -m tests.simulator time -gpu 0 ..."""

import os
import signal
import sys

from layertime.cli.main import run
from tests.simulator.card import Card
from tests.simulator.commands import command_on

if (fatal := os.environ.get("SIMULATED_CRASH")) and fatal in " ".join(sys.argv):
    os.kill(os.getpid(), signal.SIGKILL)  # a command with these words dies
card = Card().install(tuple(map(int, os.environ.get("SIMULATED_CAPABILITY", "9.0").split("."))))
with command_on(card, sys.argv[1:]):
    status = run(sys.argv[1:])
assert not card.faults, card.faults[0]
sys.exit(status)
