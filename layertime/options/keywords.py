"""Messages are written once, with flags. For a caller in Python, those become keywords here."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import ParamSpec, TypeVar

from layertime.errors import LayertimeError
from layertime.options.engines import AUTO, ENGINES, PRECISIONS, RUNTIMES
from layertime.options.records import BACKWARD_MODES, LAUNCHES, LAYOUTS
from layertime.options.table import OPTIONS
from layertime.support.arguments import listed

Given = ParamSpec("Given")
Outcome = TypeVar("Outcome")

_KEYWORDS = {option.flag: option for option in OPTIONS if not option.in_python}
_WORD_ENDS = r"(?=[.,:;)]*(?:\s|$))"
_FLAG = rf"(?<![^\s(])({'|'.join(_KEYWORDS)}){_WORD_ENDS}"
_QUOTED = r"""`[^`\n]*`|"[^"\n]*"|(?<!\w)'[^'\n]*'(?!\w)"""  # a shell's command, or a value
_NEXT_WORD = rf" ({_QUOTED}|[^\s-]\S*?){_WORD_ENDS}"
_CHOICES = {*PRECISIONS["gpu"], *RUNTIMES, *BACKWARD_MODES, *LAUNCHES, *LAYOUTS, AUTO, "caffenet"}
_SWITCHES = {"on": "True", "off": "False"}

# Whatever holds the caller's own text, which may look like a flag. It is read only for a message.
_theirs: ContextVar[list[object]] = ContextVar("theirs")


def takes_keywords(function: Callable[Given, Outcome]) -> Callable[Given, Outcome]:
    """For each public function."""

    @functools.wraps(function)
    def public(*given: Given.args, **keywords: Given.kwargs) -> Outcome:
        words = {name: x for name, x in keywords.items() if isinstance(x, str | list | tuple)}
        stated = [f"{name}={x}" for name in words for x in _strings_in(listed(words[name]))]
        with naming_keywords(given, list(keywords.values()), stated):
            return function(*given, **keywords)

    return public


@contextmanager
def naming_keywords(*theirs: object) -> Iterator[None]:
    token = _theirs.set([*_theirs.get([]), *theirs])
    try:
        yield
    except LayertimeError as error:
        keep_as_written(str(error.__cause__), [(each.layer, each.place) for each in error.problems])
        say = _rewriter()
        error.args = (say(str(error)),)
        error.problems = [
            replace(each, cause=say(each.cause), remedy=say(each.remedy)) for each in error.problems
        ]
        raise
    finally:
        _theirs.reset(token)


def keep_as_written(*theirs: object) -> None:
    """Until the public function returns."""
    _theirs.get([]).extend(theirs)


def with_keywords(message: str) -> str:
    return _rewriter()(message)


def _rewriter() -> Callable[[str], str]:
    theirs = set(_strings_in(_theirs.get([])))
    names = theirs | set(map(os.path.basename, theirs))
    kept = sorted((name for name in names if re.search(_FLAG, name)), key=len, reverse=True)
    whole = [rf"{re.escape(name)}(?![\w-])" for name in kept]
    pattern = "|".join([*whole, _QUOTED, f"{_FLAG}(?:{_NEXT_WORD})?"])
    return lambda text: re.sub(pattern, lambda x: _keyword(x, theirs) if x[1] else x[0], text)


def _keyword(found: re.Match[str], theirs: set[str]) -> str:
    """`-conv dft` is `conv="dft"`, but in `-conv must` the next word is the sentence's own."""
    option, word = _KEYWORDS[found[1]], found[2] or ""
    is_switch, rest = option.default is False, found[0].removeprefix(option.flag)
    values = {*_CHOICES, *ENGINES, *(_SWITCHES if is_switch else ())}
    if "=" in option.metavar:
        key, _, sizes = word.rpartition("=")
        if key:
            return f'{option.name}={{"{key}": [{sizes.replace(",", ", ")}]}}'
    elif word in values or f"{option.name}={word}" in theirs or not re.fullmatch("[a-z]*", word):
        return f"{option.name}={_literal(word)}"
    if is_switch and word not in ("must", "out"):
        return f"{option.name}=True{rest}"
    return f"`{option.name}`{rest}" if found.start() else option.name + rest


def _literal(word: str) -> str:
    if re.fullmatch(rf"-?[\d.]+|[A-Z]|{_QUOTED}", word):
        return word
    if "," in word:
        return f"[{', '.join(map(_literal, word.split(',')))}]"
    return _SWITCHES.get(word, f'"{word}"')


def _strings_in(value: object) -> Iterator[str]:
    """A block of a net's fields has them in its `values`."""
    if isinstance(value, str | bytes | os.PathLike):
        yield os.fsdecode(value)
    elif isinstance(value, Mapping):
        yield from _strings_in(list(value.items()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings_in(item)
    elif isinstance(fields := getattr(value, "__dict__", {}).get("values"), dict):
        yield from _strings_in(list(fields.values()))
