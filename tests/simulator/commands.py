"""What holds for every command on the simulated card."""

import contextlib
from gc import collect  # by name, because some tests replace gc.collect

from tests.simulator.plain_layers import plain_layers_in_numpy


@contextlib.contextmanager
def command_on(card, words):
    """The command must give back all the memory that it takes."""
    before = set(card.blocks)
    with contextlib.ExitStack() as stack:
        if words[:1] == ["check"]:
            stack.enter_context(plain_layers_in_numpy(card))
        yield
    for generation in (1, 2):  # the younger is far quicker, and often enough
        if card.blocks.keys() - before:
            collect(generation)
    leaked = [len(card.blocks[address]) for address in card.blocks.keys() - before]
    assert not leaked, f"the command left {sum(leaked)} bytes on the card"
