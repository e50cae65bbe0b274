"""Tells whether a notebook is waiting, and shows it progress. It never imports IPython itself."""

from __future__ import annotations

import html
import sys
from time import monotonic
from typing import Any

from layertime.progress_bar import TimeLeft, left_text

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
