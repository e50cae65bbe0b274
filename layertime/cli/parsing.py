"""Reads a command's words as Caffe reads them."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Sequence
from typing import Any

import click
from click.core import ParameterSource

from layertime.cli.output import tell
from layertime.errors import InputError, did_you_mean
from layertime.support.streams import STDOUT

# Scripts pass these to Caffe's logging. True marks those that take a value.
LOGGING_FLAGS = {
    "logtostderr": False,
    "alsologtostderr": False,
    "colorlogtostderr": False,
    "minloglevel": True,
    "stderrthreshold": True,
    "log-dir": True,
    "v": True,
}
FORK_SPELLINGS = {"forward-only": "inference"}  # Intel Caffe's


class CarefulHelp(click.Command):
    """Prints its help as a report is printed, in case stdout is closed or full."""

    def get_help_option(self, ctx: click.Context) -> click.Option | None:
        option = super().get_help_option(ctx)
        if option is not None:
            option.callback = _show_help
        return option


def _show_help(ctx: click.Context, option: click.Parameter, wanted: Any) -> None:
    if wanted:
        STDOUT.write(ctx.get_help() + "\n")
        ctx.exit()


class Switch(click.Option):
    """A flag that takes on or off, and means on without a value."""


class Group(CarefulHelp, click.Group):
    """The program itself."""


class Command(CarefulHelp):
    """Takes `-model x`, `--model x`, `-model=x` and `--model=x` alike.

    Its function also gets `input_files`: what -model and -weights name, overridden values too.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        given, arguments = self._sort_words(ctx, args)
        normal = []
        for option, values in given.items():
            flag = option.opts[0]
            if not option.multiple and len(values) > 1:
                last = values[-1] or "an empty value"
                tell(
                    f"warning: {flag} is given {len(values)} times; only the last is used: {last}."
                )
            for value in values if option.multiple else values[-1:]:
                if not option.is_flag:
                    normal += [flag, value]
                elif click.BOOL.convert(value, option, ctx):
                    normal.append(flag)
        rest = super().parse_args(ctx, [*normal, "--", *arguments])
        ctx.params["input_files"] = _input_files({o.opts[0]: given[o] for o in given})
        return rest

    def _sort_words(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[dict[click.Option, list[str]], list[str]]:
        """Each flag's values, and the words that belong to no flag."""
        options = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        known = {spelling.lstrip("-"): option for option in options for spelling in option.opts}
        known |= {theirs: known[ours] for theirs, ours in FORK_SPELLINGS.items() if ours in known}
        given: dict[click.Option, list[str]] = {}
        arguments: list[str] = []
        words = deque(args)
        while words:
            word = words.popleft()
            written, has_value, value = word.lstrip("-").partition("=")
            name = written.replace("_", "-")
            if word == "--":
                arguments += words
                words.clear()
            elif not word.startswith("-") or word == "-":
                arguments.append(word)
            elif name in LOGGING_FLAGS:
                if LOGGING_FLAGS[name] and not has_value and words:
                    words.popleft()
            elif name not in known:
                hint = did_you_mean(f"-{name}", [f"-{flag}" for flag in known])
                raise click.UsageError(f"{self.name} has no flag -{written}. {hint}".rstrip(), ctx)
            elif has_value:
                given.setdefault(known[name], []).append(value)
            elif known[name].is_flag:
                given.setdefault(known[name], []).append("true")
            elif isinstance(known[name], Switch) and not (words and _is_value(words[0])):
                given.setdefault(known[name], []).append("on")
            elif words:
                given.setdefault(known[name], []).append(words.popleft())
            else:
                raise click.UsageError(f"-{name} needs a value.", ctx)
        return given, arguments


def _is_value(word: str) -> bool:
    """Whether the word after a switch is its value, and not a flag or a saved result."""
    if word.lower() in ("on", "off"):
        return True
    return not (word.startswith("-") or "." in word or os.path.exists(word))


def _input_files(given: dict[str, list[str]]) -> Sequence[str]:
    files = list(given.get("-model", []))
    for weights in given.get("-weights", []):
        files.append(weights)
        files += [name.strip() for name in weights.split(",")]  # Caffe takes a list
    return files


def typed_flags() -> list[str]:
    """Those on the running command's line, even if they repeat a default."""
    context = click.get_current_context()
    return [
        option.opts[0]
        for option in context.command.params
        if isinstance(option, click.Option)
        and context.get_parameter_source(option.name or "") is ParameterSource.COMMANDLINE
    ]


def refuse_if_typed(flag: str, because: str, remedy: str = "Leave it out.") -> None:
    if flag in typed_flags():
        raise InputError(f"{flag} has no effect, because {because}.", remedy=remedy)
