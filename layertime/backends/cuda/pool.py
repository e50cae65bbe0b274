"""One net's memory on a card: capped while the net lives, and given back when it goes.

CuPy never frees the blocks that a dropped `MemoryPool` has cached, so the pool must be emptied
after its last array has gone. Each array therefore holds a lease, which tells us when that is.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import cupy

SMALLEST_CAP = 2**22  # room for the ceilings, which are measured before a net is refused


class Pool:
    """Make and use it while `card` is the current device. It serves until `owner` goes.

    Its blocks come from `source`, or else from the driver.
    """

    def __init__(
        self, owner: object, card: Any, cap: int | None, source: Callable[[int], Any] | None = None
    ) -> None:
        self._card, self._blocks = card, cupy.cuda.MemoryPool(source)
        self._has_owner = True
        if cap is not None:
            self._blocks.set_limit(size=max(cap, SMALLEST_CAP))
        weakref.finalize(owner, self._lose_owner).atexit = False

    def allocate(self, size: int) -> Any:
        block = self._blocks.malloc(size)
        if size == 0:
            return block
        memory = cupy.cuda.UnownedMemory(block.ptr, size, _Lease(self, block), self._card.id)
        return cupy.cuda.MemoryPointer(memory, 0)

    def trim(self) -> None:
        """Give the card back every block that no array uses."""
        self._blocks.free_all_blocks()

    def empty_if_finished(self) -> None:
        if not self._has_owner:
            with self._card:
                if self._blocks.used_bytes() == 0:
                    self.trim()

    def _lose_owner(self) -> None:
        self._has_owner = False
        self.empty_if_finished()


class _Lease:
    def __init__(self, pool: Pool, block: Any) -> None:
        self._pool, self._block = pool, block

    def __del__(self) -> None:
        self._block = None  # which returns it to CuPy's pool
        self._pool.empty_if_finished()
