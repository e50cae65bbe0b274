"""Keeps Python's cycle collector out of the way."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """A collection would be billed to some layer, and it slows the reading of a large file."""
    was_enabled = gc.isenabled()
    if was_enabled:  # otherwise another thread may be just about to enable it for good
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
