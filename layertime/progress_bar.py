"""A progress bar that stays on one line of stderr, however narrow the window."""

from __future__ import annotations

from datetime import timedelta
from time import monotonic

from layertime.streams import STDERR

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
