"""Stdout and stderr, which may be terminals, files, full, closed, or pipes that nobody reads."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
from dataclasses import dataclass
from typing import TextIO

from layertime.errors import RunError


@dataclass(frozen=True)
class Stream:
    name: str
    descriptor: int

    @property
    def _file(self) -> TextIO | None:
        """None if the stream was closed when Python started."""
        file: TextIO | None = getattr(sys, self.name)
        return file

    @property
    def is_closed(self) -> bool:
        return self._file is None

    @property
    def is_terminal(self) -> bool:
        """Not IDLE's window, or any other stand-in that takes no bytes."""
        return self._file is not None and hasattr(self._file, "buffer") and self._file.isatty()

    @property
    def encoding(self) -> str:
        return getattr(self._file, "encoding", None) or "utf-8"

    @property
    def columns(self) -> int | None:
        """The window's width now. None for a file, a pipe, or a terminal that does not say."""
        if not self.is_terminal:
            return None
        with contextlib.suppress(OSError):
            if columns := os.get_terminal_size(self.descriptor).columns:
                return columns
        with contextlib.suppress(ValueError):
            if (columns := int(os.environ.get("COLUMNS", ""))) > 0:
                return columns
        return None

    def check_open(self) -> None:
        if self.is_closed:
            raise self._failure("it is closed")

    def write(self, text: str) -> None:
        self.write_bytes(text.encode(self.encoding, "backslashreplace"))

    def write_bytes(self, content: bytes) -> None:
        """It is no failure if a reader such as `head` has seen enough."""
        self.check_open()
        file = self._file
        assert file is not None
        try:
            file.flush()
            while content:  # under `python -u`, a write may take only a part
                content = content[file.buffer.write(content) or 0 :]
            file.buffer.flush()
        except OSError as error:
            # Python would try what is left in the buffer again as it exits, and change the status.
            _point_at_nothing(self.descriptor)
            if not _is_closed_pipe(error):
                raise self._failure(error.strerror or str(error)) from None

    def write_if_possible(self, text: str) -> None:
        """For messages and progress, whose loss must not change what a command does."""
        with contextlib.suppress(RunError):
            self.write(text)

    def _failure(self, reason: str) -> RunError:
        return RunError(
            f"cannot write to {self.name}: {reason}.", remedy=f"Send {self.name} somewhere else."
        )


STDOUT = Stream("stdout", 1)
STDERR = Stream("stderr", 2)


def occupy_closed_descriptors() -> None:
    """Otherwise the next file opened takes a closed stream's number, and gets its output."""
    for stream in (STDOUT, STDERR):
        if stream.is_closed:
            _point_at_nothing(stream.descriptor)


def _point_at_nothing(descriptor: int) -> None:
    nothing = os.open(os.devnull, os.O_WRONLY)
    if nothing != descriptor:
        os.dup2(nothing, descriptor)
        os.close(nothing)


def _is_closed_pipe(error: OSError) -> bool:
    if os.name == "nt" and error.errno == errno.EINVAL:
        return True
    return isinstance(error, BrokenPipeError | ConnectionResetError)
