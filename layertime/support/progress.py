"""How long work tells whoever is waiting where it stands."""

from __future__ import annotations

import html
import sys
from collections.abc import Callable
from datetime import timedelta
from time import monotonic
from typing import Any

from layertime.support.streams import STDERR

Progress = Callable[[str, int, int], None]  # what is going on, steps done, steps in all


def silent(task: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


WIDEST_BAR = 30
NARROWEST_BAR = 8
ASSUMED_COLUMNS = 80
ESTIMATE_AFTER_S = 1.0


class TimeLeft:
    """Estimates it from the pace of the task so far."""

    def __init__(self) -> None:
        self._task = ""
        self._done = 0
        self._started = 0.0

    def after(self, task: str, done: int, total: int) -> float | None:
        if task != self._task or done < self._done:
            self._task = task
            self._started = monotonic()
        self._done = done
        share = min(done / total, 1)
        elapsed = monotonic() - self._started
        return elapsed * (1 - share) / share if share and elapsed > ESTIMATE_AFTER_S else None


class ProgressBar:
    def __init__(self) -> None:
        self._time_left = TimeLeft()
        self._shown = ""

    def show(self, task: str, done: int, total: int) -> None:
        if not STDERR.is_terminal or not total:
            return
        left_s = self._time_left.after(task, done, total)
        line = bar_line(task, min(done / total, 1), left_s, _room())
        if line != self._shown:
            self._draw(line)

    def clear(self) -> None:
        if self._shown:
            self._draw("")
        self._time_left = TimeLeft()

    def _draw(self, line: str) -> None:
        covered = min(len(self._shown), _room())  # the window may have shrunk
        self._shown = line
        STDERR.write_if_possible(f"\r{line:{covered or 1}}\r")


def _room() -> int:
    """The last column stays empty, because writing there wraps on some terminals."""
    return (STDERR.columns or ASSUMED_COLUMNS) - 1


def left_text(left_s: float | None) -> str:
    return "" if left_s is None else f"  {timedelta(seconds=round(left_s))} left"


def bar_line(task: str, share: float, left_s: float | None, room: int) -> str:
    """As room runs out, the bar shrinks and goes, then the time left, then the task's name."""
    percent = f"{int(100 * share):3}%"
    left = left_text(left_s)
    width = min(room - len(f"{task}  []  {percent}{left}"), WIDEST_BAR)
    if width >= NARROWEST_BAR:
        filled = "#" * int(share * width)
        return f"{task}  [{filled:-<{width}}]  {percent}{left}"
    for line in (f"{task} {percent}{left}", f"{task} {percent}", percent):
        if len(line) <= room:
            return line
    return ""


# Each update wakes the kernel's other threads and the browser, which would disturb the timing.
UPDATE_EVERY_S = 1.0


def _shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def is_notebook() -> bool:
    return hasattr(_shell(), "kernel")


def is_interactive() -> bool:
    """Whether a person types at this Python."""
    return _shell() is not None or hasattr(sys, "ps1")


class NotebookBar:
    def __init__(self) -> None:
        self._time_left = TimeLeft()
        self._output: Any = None
        self._task = ""
        self._shown_at = 0.0

    def show(self, task: str, done: int, total: int) -> None:
        if not total:
            return
        left_s = self._time_left.after(task, done, total)
        if task == self._task and monotonic() - self._shown_at < UPDATE_EVERY_S:
            return
        self._task, self._shown_at = task, monotonic()
        percent = min(100 * done // total, 100)
        text = f"{task}: {percent}%{left_text(left_s)}"
        bar = f'<progress value="{percent}" max="100"></progress> {html.escape(text)}'
        self._display({"text/html": bar, "text/plain": text})

    def clear(self) -> None:
        if self._output:
            self._display({"text/html": "", "text/plain": ""})

    def _display(self, content: dict[str, str]) -> None:
        if self._output:
            self._output.update(content, raw=True)
        else:
            self._output = sys.modules["IPython"].display.display(
                content, raw=True, display_id=True
            )
