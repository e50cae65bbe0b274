"""Reads a command's words as Caffe reads them: `-model x`, `--model x`, `-model=x`, `--model=x`."""

from __future__ import annotations

import os
import shlex
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from layertime.api.request import RACED, SWEPT, Request, list_refusal
from layertime.cli.help import COMMANDS, Command
from layertime.errors import InputError, did_you_mean
from layertime.options.table import Option, flag_of, options_of, switch
from layertime.support.arguments import one_or_more
from layertime.support.files import format_for
from layertime.support.units import listing

# Scripts pass these to Caffe's logging. True marks those that take a value.
LOGGING_FLAGS = {
    "logtostderr": False,
    "alsologtostderr": False,
    "colorlogtostderr": False,
    "minloglevel": True,
    "stderrthreshold": True,
    "log_dir": True,
    "v": True,
}
OTHER_SPELLINGS = {"forward_only": "inference", "h": "help"}  # the first is Intel Caffe's
HELP = Option("help", "", "", "Show this message and exit.", switch)
_WANTED: dict[object, str] = {int: "a whole number", float: "a number", switch: "true or false"}


@dataclass(frozen=True)
class Line:
    """A command line, once it has been read."""

    request: Request
    formats: Sequence[str]  # those that the command can write
    inputs: Sequence[str]  # every file that it names to be read, even if a later flag overrides it
    remarks: Sequence[str]  # about what it says in vain


def read_line(command: Command, words: Sequence[str]) -> Line:
    options = {**options_of(command.name), "help": HELP}
    typed, arguments = _sort_words(command, options, words)
    wants_help = "help" in typed and _value(HELP, typed["help"][-1])
    if command.name == "time" and not wants_help:
        _refuse_lists(typed)
    given, inputs = {}, list(arguments)
    for name, written in typed.items():
        if wants_help and name not in ("help", "plugin"):  # whatever is wrong with the rest
            continue
        option = options[name]
        if option.is_input:
            inputs += [file for word in written for file in one_or_more(_value(option, word))]
        if option.repeatable:
            given[name] = [_value(option, word) for word in written]
        elif (value := _value(option, written[-1])) not in (None, []) and value is not False:
            given[name] = value
    if "help" not in given:
        _check_arguments(command, arguments)
    request = Request(command.name, given, tuple(arguments))
    return Line(request, command.formats, inputs, list(_remarks(options, typed, request)))


def _sort_words(
    command: Command, options: dict[str, Option], line: Sequence[str]
) -> tuple[dict[str, list[str]], list[str]]:
    """Each option's words, and those that belong to none."""
    typed: dict[str, list[str]] = {}
    arguments: list[str] = []
    words = deque(line)
    while words and (word := words.popleft()) != "--":
        written, has_value, value = word.lstrip("-").partition("=")
        name = written.replace("-", "_")
        name = OTHER_SPELLINGS.get(name, name)
        if not word.startswith("-") or word == "-":
            arguments.append(word)
        elif name in LOGGING_FLAGS:
            if LOGGING_FLAGS[name] and not has_value and words:
                words.popleft()
        elif name in options:
            value = value if has_value else _next_word(command, options[name], words)
            typed.setdefault(name, []).append(value)
        elif name == "devices" and command.name == "time":
            raise InputError(
                "time runs on one device.", remedy="-devices is for `layertime compare`."
            )
        else:
            hint = did_you_mean(flag_of(name), map(flag_of, options))
            raise _misuse(command, f"{command.name} has no flag -{written}. {hint}".rstrip())
    return typed, [*arguments, *words]


def _refuse_lists(typed: dict[str, list[str]]) -> None:
    """With the whole command that takes them, to be pasted."""
    lists = {name: typed[name][-1].split(",") for name in (*RACED, *SWEPT) if name in typed}
    if not (several := [name for name, values in lists.items() if values[1:]]):
        return
    name, command, words = several[0], "compare", dict(typed)
    if swept := [each for each in several if each in SWEPT]:
        name, command = swept[0], "sweep"
        words["over"] = [f"{name}={words.pop(name)[-1]}"]
    line, left_out = ["layertime", command], []
    lacking = set(COMMANDS["time"].formats) - set(COMMANDS[command].formats)
    for key, written in words.items():
        if not (option := options_of(command).get(key)):
            left_out.append(flag_of(key))
            continue
        for word in written if option.repeatable else written[-1:]:
            if {"format": word, "output": format_for(word)}.get(key) in lacking:
                left_out.append(f"{option.flag} {word}")
            elif not option.metavar:  # its value cannot stand apart
                line.append(option.flag + f"={word}" * (word != "on"))
            else:
                line += [option.flag, word]
    without = f"without {listing(left_out, most=len(left_out))}, which {command} does not take, "
    raise list_refusal(name, lists[name], f"{without * bool(left_out)}run: {shlex.join(line)}")


def _next_word(command: Command, option: Option, words: deque[str]) -> str:
    is_optional = option.metavar.startswith("[")
    if not option.metavar or (is_optional and not (words and _is_value(words[0]))):
        return "on"
    if not words:
        raise _misuse(command, f"{option.flag} needs a value.")
    return words.popleft()


def _is_value(word: str) -> bool:
    """Whether the word after a switch is its value, and not a flag or a saved result."""
    if word.lower() in ("on", "off"):
        return True
    return not (word.startswith("-") or "." in word or os.path.exists(word))


def _value(option: Option, word: str) -> Any:
    try:
        return option.parse(word)
    except ValueError:
        if option.parse not in _WANTED:  # it has said what is wrong
            raise
        raise InputError(f"{option.flag} must be {_WANTED[option.parse]}, not {word!r}.") from None


def _check_arguments(command: Command, arguments: Sequence[str]) -> None:
    if command.arguments[:1].isalpha() and not arguments:
        raise _misuse(command, f"{command.name} needs {command.arguments.rstrip('.')}.")
    if "..." not in command.arguments and (extra := arguments[1 if command.arguments else 0 :]):
        raise _misuse(command, f"{extra[0] or 'An empty word'} belongs to no flag.")


def _misuse(command: Command, cause: str) -> InputError:
    return InputError(cause, remedy=f"See `layertime {command.name} --help`.")


def _remarks(
    options: dict[str, Option], typed: dict[str, list[str]], request: Request
) -> Iterator[str]:
    single = {options[name].flag: typed[name] for name in typed if not options[name].repeatable}
    for word in typed.get("shape", ()):
        blob, _, sizes = word.rpartition("=")
        single.setdefault(f"-shape {blob}", []).append(sizes)
    for flag, words in single.items():
        if len(words) > 1:
            last = words[-1] or "an empty value"
            yield f"warning: {flag} is given {len(words)} times; only the last is used: {last}."
    if (gpu := request["gpu"]) is not None and not (word := typed["gpu"][-1]).isdigit():
        yield f"note: of -gpu {word}, only GPU {gpu} is used, as in `caffe time`."
