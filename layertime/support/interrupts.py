"""Ctrl-C, SIGTERM and SIGHUP. Each raises `KeyboardInterrupt`, so that finished work is reported.

An exception can get lost on its way up, so the signal is also remembered: `stop_if_asked` raises
it again, and the exit status shows it.
"""

from __future__ import annotations

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# A terminal sends SIGHUP as it closes. Windows has no such signal.
SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
# `timeout` and some launchers send a signal twice, and the second must not cut off the report.
REPEAT_S = 1.0

_received: int | None = None
_received_at = 0.0
_postponing = False


def catch() -> None:
    for number in SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under `nohup`, or in a background job
            signal.signal(number, _on_signal)
    sys.unraisablehook = _on_unraisable


def ignore() -> None:
    """For when the work is done, and only Python's own shutdown is left."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def was_asked() -> bool:
    return _received is not None


def stop_if_asked() -> None:
    if was_asked():
        raise KeyboardInterrupt


def exit_status() -> int:
    """What a shell shows for a process that the signal ended."""
    return 128 + (_received or signal.SIGINT)


@contextmanager
def postponed() -> Iterator[None]:
    """Let a short piece of work finish in spite of a first signal."""
    global _postponing
    _postponing = True
    try:
        yield
    finally:
        _postponing = False


def _on_signal(number: int, frame: FrameType | None) -> None:
    global _received, _received_at
    if _received is None:
        _received = number
        _received_at = time.monotonic()
        if not _postponing and not _is_importing(frame):
            raise KeyboardInterrupt
    elif time.monotonic() - _received_at > REPEAT_S:
        raise KeyboardInterrupt


def _is_importing(frame: FrameType | None) -> bool:
    """A library that is being imported may swallow the exception, or call itself broken."""
    while frame is not None:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return True
        frame = frame.f_back
    return False


def _on_unraisable(lost: sys.UnraisableHookArgs) -> None:
    """Python prints and drops what a finalizer raises."""
    if not isinstance(lost.exc_value, KeyboardInterrupt):
        sys.__unraisablehook__(lost)
