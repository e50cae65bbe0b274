"""Whoever waits for a command's work: a program, a notebook, or the command line."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from layertime.errors import Interrupted, LayertimeError
from layertime.options.keywords import with_keywords
from layertime.reports.kinds import wrong_results_in
from layertime.support.progress import Bar, is_interactive

Outcome = TypeVar("Outcome")
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Listener:
    """A program's, which gets Python warnings and a bar. The command line's extends it."""

    def __init__(self) -> None:
        self.bar = Bar()

    def progress(self, task: str, done: int, total: int) -> None:
        self.bar.show(task, done, total)

    def remark(self, warnings: Sequence[str], notes: Sequence[str] = ()) -> None:
        """What is known of a net before it runs."""
        for warning in warnings:
            warn(warning)

    def fail(self, error: LayertimeError) -> None:
        """The work has failed, but its result is still worth having."""
        warn(str(error))

    def say(self, line: str) -> None:
        """A part of a long job has ended. A program has only the result."""

    def protect(self, inputs: Iterable[str]) -> None:
        """These files are being read. The functions write none."""

    def expect_runs(self, labels: Sequence[str]) -> None:
        """These rivals are about to run. A program asks for a run's figure only afterwards."""


def run_with_listener(work: Callable[[Listener], Outcome]) -> Outcome:
    """Do the work for a program or a notebook.

    An interrupt must still end a program, so there it stays an exception, which holds what had
    finished. At a prompt, that is returned.
    """
    listener = Listener()
    try:
        outcome = work(listener)
    except Interrupted as stop:
        if not is_interactive():
            raise
        outcome = stop.partial
        listener.bar.clear()
        warn("Interrupted. The result holds only what had finished.")
    finally:
        listener.bar.clear()
    if wrong := wrong_results_in(outcome):  # a program gets the result, to see where the fault lies
        warn(wrong)
    return outcome


def warn(message: str) -> None:
    """A Python warning, at the line that called layertime."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(with_keywords(message), stacklevel=level)
