"""Imports the plug-ins that a user has named or installed. No model can cause an import."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Sequence
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType

from layertime.errors import InputError, Place
from layertime.errors.places import ENTRY_POINTS, innermost_line
from layertime.plugins.calling import describe
from layertime.plugins.registering import keeping_registered, registered

_tried: set[str] = set()  # groups of entry points


def load_installed() -> list[str]:
    """Once in a process. Gives a warning for each that fails, since the user may not need it."""
    if ENTRY_POINTS in _tried:
        return []
    _tried.add(ENTRY_POINTS)
    warnings = []
    with keeping_registered():
        for entry in entry_points(group=ENTRY_POINTS):
            warnings += _load(entry)
    return warnings


def _load(entry: EntryPoint) -> list[str]:
    try:
        with contextlib.redirect_stdout(sys.stderr):
            loaded = entry.load()
            if callable(loaded):
                loaded()
    except (Exception, SystemExit) as error:
        where = f" at {line.full_place}" if (line := innermost_line(error)) else ""
        return [
            f"The installed plug-in {entry.name} ({entry.value}) failed to load{where}: "
            f"{describe(error)} Repair or uninstall it."
        ]
    return []


def load_files(paths: Sequence[str]) -> None:
    for path in dict.fromkeys(paths):
        before = registered()
        _run(path)
        if all(any(now is old for old in before) for now in registered()):
            raise InputError(
                "this plug-in registers nothing.",
                Place(path),
                remedy="Call layertime.register_engine or register_layer at its top level.",
            )


def _run(path: str) -> None:
    """As Python runs a script: it may import the files beside it. What it prints goes to stderr."""
    try:
        source = Path(path).read_bytes()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"-plugin {path} cannot be read: {reason}.") from None
    module = ModuleType(f"layertime_plugin_{len(sys.modules)}")
    module.__file__ = path
    sys.modules[module.__name__] = module  # dataclasses look their module up
    if (folder := os.path.dirname(os.path.abspath(path))) not in sys.path:
        sys.path.append(folder)  # last, so that a file named like a library hides none
    try:
        with contextlib.redirect_stdout(sys.stderr):
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        line, cause = innermost_line(error, path), describe(error)
        if line is None:
            raise InputError(cause, Place(path)) from None
        if isinstance(error, SyntaxError) and error.filename == line.file:
            cause = f"{type(error).__name__}: {error.msg}."  # without its place
        elif isinstance(error, InputError):
            cause = str(error)
        raise InputError(cause, line.full_place, remedy=line.quoted) from None
