"""Finds the command, shows its help or runs it, and turns every error into an exit status."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence

import click

from layertime.cli.commands import COMMANDS
from layertime.cli.output import tell
from layertime.cli.parsing import Command, read_line
from layertime.errors import InputError, LayertimeError, did_you_mean
from layertime.options.engines import ENGINES
from layertime.options.table import Option, options_of
from layertime.plugins.calling import printing_to_stderr
from layertime.plugins.loading import load_files
from layertime.support import interrupts
from layertime.support.streams import STDOUT
from layertime.support.version import VERSION

PURPOSE = (
    "Show where a CNN's time goes: run a Caffe or ONNX model layer by layer, in NumPy or CuPy."
)
EXAMPLES = (
    "time -model caffenet -iterations 5",
    "time -model model.onnx -inference",
    "explain -model caffenet -layer conv2",
    "compare --help",
)


def dispatch(words: Sequence[str]) -> int:
    """Run a command line and give its exit status."""
    # OpenBLAS sends itself Ctrl-C's signal if its threads can't start as NumPy is imported.
    if interrupts.was_asked() and not _thread_can_start():
        tell("error: the system would not start a thread. Set OPENBLAS_NUM_THREADS=1, and retry.")
        return 1
    try:
        interrupts.stop_if_asked()
        status = _status_of(list(words))
        interrupts.stop_if_asked()
    except KeyboardInterrupt:
        tell("Interrupted.")
        return interrupts.exit_status()
    return status


def _thread_can_start() -> bool:
    try:
        threading.Thread().start()
    except RuntimeError:
        return False
    return True


def _status_of(words: list[str]) -> int:
    try:
        _run(words)
    except LayertimeError as error:
        tell(f"error: {error}")
        return 2 if isinstance(error, InputError) else 1
    except MemoryError:
        tell("error: memory ran out. Close other programs, or raise this process's limit.")
        return 1
    except Exception as error:
        interrupts.stop_if_asked()  # a library may have turned the interruption into this error
        if os.environ.get("LAYERTIME_DEBUG"):
            raise
        tell(f"error: {type(error).__name__}: {error}")
        tell("layertime did not foresee this. Set LAYERTIME_DEBUG=1 for details, and report them.")
        return 1
    return 0


def _run(words: list[str]) -> None:
    if not words or words[0] in ("help", "-help", "-h"):
        words = [*words[1:2], "--help"]
    if words[0] in ("-version", "--version"):
        STDOUT.write(f"layertime {VERSION}\n")
        return
    # Caffe lets flags stand before the command.
    for index, word in enumerate(words if words[0].startswith("-") else words[:1]):
        if command := COMMANDS.get(word.replace("-", "_")):
            _run_command(command, [*words[:index], *words[index + 1 :]])
            return
    if words[0] not in ("--help", "-h"):
        hint = did_you_mean(words[0], COMMANDS) or f"The commands are {', '.join(COMMANDS)}."
        raise InputError(f"{words[0]} is not a command.", remedy=hint)
    _show_help(_program_help(), "layertime")


def _run_command(command: Command, words: list[str]) -> None:
    line = read_line(command, words)
    for remark in line.remarks:
        tell(remark)
    if "help" not in line.request.given:
        with printing_to_stderr():
            command.run(line)
        return
    if plugins := line.request["plugin"]:  # the help lists their engines
        load_files(plugins)
    _show_help(_command_help(command), f"layertime {command.name}")


def _show_help(page: click.Command, name: str) -> None:
    """As a report is written, in case stdout is closed or full."""
    context = click.Context(
        page, None, name, help_option_names=["--help", "-h"], max_content_width=100
    )
    STDOUT.write(page.get_help(context) + "\n")


def _program_help() -> click.Command:
    return click.Group(
        commands=[click.Command(name, help=each.run.__doc__) for name, each in COMMANDS.items()],
        params=[click.Option(["--version"], is_flag=True, help="Show the version and exit.")],
        help=PURPOSE,
        epilog=_examples(EXAMPLES),
    )


def _command_help(command: Command) -> click.Command:
    return click.Command(
        command.name,
        params=[_option_help(option, command) for option in options_of(command.name).values()],
        help=command.run.__doc__,
        epilog=_examples([f"{command.name} {example}" for example in command.examples]),
        options_metavar=f"[OPTIONS] {command.arguments}".rstrip(),
    )


def _option_help(option: Option, command: Command) -> click.Option:
    text = option.help.format(engines=", ".join(ENGINES), formats=", ".join(command.formats))
    if option.default_help or (option.metavar and option.default not in (None, "", ())):
        text += f"  [default: {(option.default_help or '{}').format(option.default)}]"
    return click.Option(
        [option.flag], is_flag=not option.metavar, metavar=option.metavar, help=text
    )


def _examples(lines: Sequence[str]) -> str:
    return "\n".join(["\b", "Examples:", *(f"  layertime {line}".rstrip() for line in lines)])
