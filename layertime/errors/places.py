"""Where a problem lies: in a model's file, or in a user's own code, in a file or a notebook."""

from __future__ import annotations

import contextlib
import getpass
import linecache
import os
import platform
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePath
from types import FrameType
from typing import NamedTuple

ENTRY_POINTS = "layertime.plugins"
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


class Place(NamedTuple):
    """A position in a text file, counted from 1. A net that was never text has only a name."""

    file: str
    line: int = 0
    column: int = 0

    def __str__(self) -> str:
        if not self.line:
            return self.file
        return (
            f"{self.file}:{self.line}:{self.column}" if self.column else f"{self.file}:{self.line}"
        )


class CellPlace(Place):
    """`file` is the cell's name, such as In[3]."""

    def __str__(self) -> str:
        return f"cell {self.file}, line {self.line}"


@dataclass(frozen=True)
class Line:
    file: str  # as Python's code objects have it
    number: int

    @property
    def place(self) -> Place:
        """Without folders, because even a plug-in's error may become a line of a report."""
        if cell := _cell_name(self.file):
            return CellPlace(cell, self.number)
        return Place(shown_name(self.file), self.number)

    @property
    def full_place(self) -> Place:
        """For a message that no report will hold."""
        return self.place if _cell_name(self.file) else Place(self.file, self.number)

    @property
    def text(self) -> str:
        """Empty if it is not known. A notebook's cells are known to `linecache` too."""
        linecache.checkcache(self.file)
        return linecache.getline(self.file, self.number).strip()

    @property
    def quoted(self) -> str:
        """To end a message."""
        return f"The line is `{self.text}`" if self.text else ""


def shown_name(path: str, among: Iterable[str] = ()) -> str:
    """The file's name, after only such folders as tell it from its namesakes `among` others.

    Reports get shared, and a folder may name a person or a secret project.
    """
    name = os.path.basename(path)
    namesakes = [other for other in among if os.path.basename(other) == name]
    lacking = [_folders_not_of(path, other) for other in namesakes]
    folders = _typed_folders(path)
    shown: list[str] = []
    while lacking := [each for each in lacking if each and each.isdisjoint(shown)]:
        # The folder that sets the most of them apart; of several such, the innermost.
        shown.append(max(reversed(folders), key=lambda one: sum(one in each for each in lacking)))
    return "/".join([*sorted(shown, key=folders.index), name])


def _folders_not_of(path: str, other: str) -> set[str]:
    own, others = (PurePath(os.path.abspath(each)).parent.parts for each in (path, other))
    shared = sum(own[:end] == others[:end] for end in range(1, len(own) + 1))
    return (set(own[shared:]) - set(others[shared:])) & set(_typed_folders(path))


def _typed_folders(path: str) -> list[str]:
    """The working folder is not among them: the user has not named it."""
    typed = PurePath(os.path.normpath(path))
    return [part for part in typed.parent.parts if part not in (typed.anchor, os.pardir)]


def innermost_line(error: BaseException, home: str = "") -> Line | None:
    """`home` is the plug-in's file. If it is a library's, it counts only for want of another."""
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        line = Line(error.filename, error.lineno)  # it never ran, so it has no frame
        if line.file == home or (line.text and not _is_in_a_library(line.file)):
            return line
    installed = _installed_plugins()
    at_home = None
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        line = Line(frame.f_code.co_filename, number or 0)
        if (line.text or line.file == home) and _is_the_users(frame, installed):
            return line
        if line.file == home:
            at_home = at_home or line
    return at_home


def short_traceback(error: BaseException) -> list[str]:
    """Only the user's own lines, the outermost first, and then the message."""
    if os.environ.get("LAYERTIME_DEBUG"):
        return "".join(traceback.format_exception(error)).splitlines()
    frames = list(traceback.walk_tb(error.__traceback__))
    if error.__cause__:  # what a plug-in raised
        frames += traceback.walk_tb(error.__cause__.__traceback__)
    installed = _installed_plugins()
    lines = [
        Line(frame.f_code.co_filename, number or 0)
        for frame, number in frames
        if _is_the_users(frame, installed)
    ]
    shown = [f"{line.full_place}: {line.text}" for line in dict.fromkeys(lines) if line.text]
    return [*shown, f"{type(error).__name__}: {error}"]


def _installed_plugins() -> set[str]:
    from importlib.metadata import entry_points  # slow to import, and seldom needed

    return {entry.module.partition(".")[0] for entry in entry_points(group=ENTRY_POINTS)}


def _is_the_users(frame: FrameType, installed_plugins: set[str]) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    if package in installed_plugins:
        return True
    # Compiled modules name a source file that is not where they are.
    files = (frame.f_code.co_filename, frame.f_globals.get("__file__"))
    return not any(isinstance(file, str) and _is_in_a_library(file) for file in files)


def _is_in_a_library(file: str) -> bool:
    path = Path(file).resolve()
    standard, ours = Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1]
    if any(path.is_relative_to(folder.resolve()) for folder in (standard, ours)):
        return True
    return not _PACKAGE_FOLDERS.isdisjoint(path.parts)


def _cell_name(file: str) -> str:
    """As IPython's tracebacks name it. Empty for a real file, or if IPython does not tell."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    compiler = getattr(get_shell and get_shell(), "compile", None)
    name_of = getattr(compiler, "format_code_name", None)
    if name_of and (found := name_of(file)):
        _label, name = found
        return str(name)
    return ""


# An absolute path up to its last separator.
_FOLDERS = re.compile(r"""(?<![\w.])(?:~|[A-Za-z]:)?[/\\](?:[^\s/\\'"]*[/\\])+""")


def anonymous(text: str) -> str:
    """Without the names of folders, the user and the host, for text that is to be shared."""
    home = os.path.expanduser("~")
    if len(home) > 1:  # first, because it may hold spaces
        text = text.replace(home + os.sep, f"~{os.sep}home{os.sep}")
    text = _FOLDERS.sub("", text)
    names = {platform.node(): "HOST"}
    with contextlib.suppress(KeyError, OSError, ImportError):  # a user may have no name
        names[getpass.getuser()] = "USER"
    for name, mask in names.items():
        if name:
            text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", mask, text)
    return text
