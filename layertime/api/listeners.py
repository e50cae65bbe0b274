"""Whoever waits for a function: a command, a notebook or a program."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Protocol, TypeVar

from layertime.errors import Interrupted
from layertime.reports.kinds import wrong_results_in
from layertime.support.progress import NotebookBar, ProgressBar, is_interactive, is_notebook

Outcome = TypeVar("Outcome")
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Listener(Protocol):
    is_command: bool

    def progress(self, task: str, done: int, total: int) -> None: ...

    def remark(self, warnings: Sequence[str], notes: Sequence[str]) -> None:
        """What is known of a net before it runs."""

    def protect(self, inputs: Iterable[str]) -> None:
        """These files are being read."""

    def expect_runs(self, labels: Sequence[str]) -> None:
        """These rivals are about to run."""


class Program:
    """It gets Python warnings, and a progress bar in a notebook or on a terminal."""

    is_command = False

    def __init__(self) -> None:
        self.bar = NotebookBar() if is_notebook() else ProgressBar()

    def progress(self, task: str, done: int, total: int) -> None:
        self.bar.show(task, done, total)

    def remark(self, warnings: Sequence[str], notes: Sequence[str]) -> None:
        for warning in warnings:
            warn(warning)

    def protect(self, inputs: Iterable[str]) -> None:
        """The functions write no file."""

    def expect_runs(self, labels: Sequence[str]) -> None:
        """A program asks for a run's figure only afterwards."""


_command: ContextVar[Listener | None] = ContextVar("command", default=None)


@contextlib.contextmanager
def called_by(command: Listener) -> Iterator[None]:
    token = _command.set(command)
    try:
        yield
    finally:
        _command.reset(token)


def run_with_listener(work: Callable[[Listener], Outcome]) -> Outcome:
    """Do the work for whoever is waiting.

    An interrupt must still end a program, so there it stays an exception, which holds what had
    finished. At a prompt, that is returned.
    """
    if command := _command.get():
        return work(command)
    program = Program()
    try:
        return warned_if_wrong(work(program))
    except Interrupted as stop:
        if not is_interactive():
            raise
        partial: Outcome = stop.partial
    finally:
        program.bar.clear()
    warn("Interrupted. The result holds only what had finished.")
    return warned_if_wrong(partial)


def warned_if_wrong(outcome: Outcome) -> Outcome:
    """A command would fail. A program gets the result, to see where the fault lies."""
    if wrong := wrong_results_in(outcome):
        warn(wrong)
    return outcome


def warn(message: str) -> None:
    """A Python warning, at the line that called layertime."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
