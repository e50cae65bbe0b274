"""Messages and progress, on stderr."""

from __future__ import annotations

from collections.abc import Iterable

from layertime.cli import interrupts
from layertime.progress_bar import ProgressBar
from layertime.reports.formats.terminal import for_terminal
from layertime.streams import STDERR


def tell(message: str) -> None:
    for line in message.split("\n"):
        STDERR.write_if_possible(for_terminal(line, STDERR.encoding) + "\n")


class Console:
    """Says each remark once, and shows a progress bar while it is used as a context."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._bar = ProgressBar()

    def __enter__(self) -> Console:
        interrupts.stop_if_asked()
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.clear()

    def remark(self, lines: Iterable[str]) -> None:
        self._bar.clear()
        for line in lines:
            if line not in self._said:
                self._said.add(line)
                tell(line.replace("\n", "\\n"))

    def progress(self, task: str, done: int, total: int) -> None:
        interrupts.stop_if_asked()
        self._bar.show(task, done, total)
