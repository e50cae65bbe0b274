"""`layertime.stage`: how a plug-in's function names the parts of its time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from layertime.backends.device import UNBILLED
from layertime.errors import InputError
from layertime.layers.work import WHOLE

REST = "other"  # the time outside every stage, of a function that has some
_RESERVED = (WHOLE, UNBILLED, "wait")


class _Timed:
    def __init__(self, lap: Callable[[str], None]) -> None:
        self.lap, self.open, self.has_stages = lap, [REST], False


_current: ContextVar[_Timed | None] = ContextVar("stages", default=None)


@contextlib.contextmanager
def stage(name: str) -> Iterator[None]:
    """Shows the time spent inside as a stage of the layer. Outside a plug-in it does nothing."""
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise InputError(f"A stage's name must be one line of text, not {name!r}.")
    if name in _RESERVED:
        raise InputError(f"layertime uses the stage name {name} itself.", remedy="Choose another.")
    if (timed := _current.get()) is None:
        yield
        return
    timed.lap(timed.open[-1])
    timed.open.append(name)
    timed.has_stages = True
    try:
        yield
    finally:
        timed.lap(timed.open.pop())


@contextlib.contextmanager
def timing_stages(lap: Callable[[str], None], whole: str) -> Iterator[None]:
    """Around a plug-in's function. If that names no stage, its time is billed to `whole`."""
    timed = _Timed(lap)
    token = _current.set(timed)
    try:
        yield
    finally:
        _current.reset(token)
    lap(REST if timed.has_stages else whole)
