"""How reports name files. They get shared, and a folder may name a person or a secret project."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import PurePath


def shown_name(path: str, among: Iterable[str] = ()) -> str:
    """The file's name, after only such folders as tell it from its namesakes `among` others."""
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
