"""How long work tells whoever is waiting where it stands."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

from layertime.support.streams import STDERR

Progress = Callable[[str, int, int], None]  # what is going on, steps done, steps in all

WIDEST_LINE = 80


def silent(task: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


class Bar:
    """One line in a terminal or a notebook, and nothing anywhere else."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._shown = ("", 0)  # a bar that TQDM_DISABLE has turned off does not keep them
        self._cell_output: Any = None

    def show(self, task: str, done: int, total: int) -> None:
        in_notebook = hasattr(_shell(), "kernel")
        if not total or not (in_notebook or STDERR.is_terminal):
            return
        done = min(done, total)
        # The last column stays empty, because writing there wraps on some terminals.
        columns = min(STDERR.columns or WIDEST_LINE, WIDEST_LINE) - 1
        bar = self._bar
        if bar is not None and self._shown == (task, total) and done >= bar.n:
            bar.ncols = columns
            bar.update(done - bar.n)
            return
        self.clear()
        write = self._display if in_notebook else STDERR.write_if_possible
        self._shown = task, total
        self._bar = _tqdm()(
            desc=task,
            total=total,
            initial=done,
            file=SimpleNamespace(write=write, encoding=STDERR.encoding),
            ncols=columns,
            bar_format="{l_bar}{bar}| {remaining} left",
            position=0,
            leave=False,
            miniters=0,
            # In a notebook, each update wakes the kernel's other threads and the browser.
            mininterval=1 if in_notebook else 0.1,
        )

    def clear(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _display(self, line: str) -> None:
        """What a cell prints stays in the notebook, but what it displays can be replaced."""
        content = {"text/plain": line.strip()}
        if self._cell_output:
            self._cell_output.update(content, raw=True)
        else:
            display = sys.modules["IPython"].display.display
            self._cell_output = display(content, raw=True, display_id=True)


@cache
def _tqdm() -> Any:
    """A subclass, so that a program's own bars keep their settings."""
    from tqdm import tqdm  # only once there is a bar to show

    # No thread may wake during timing, and tqdm's own lock may start a helper process.
    unwatched: Any = type("Unwatched", (tqdm,), {"monitor_interval": 0})
    unwatched.set_lock(threading.RLock())
    return unwatched


def is_interactive() -> bool:
    """Whether a person types at this Python."""
    return _shell() is not None or hasattr(sys, "ps1")


def _shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()
