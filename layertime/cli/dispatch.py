"""Finds the command, and turns every error into a message and an exit status."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence

import click

from layertime.cli import check, commands, interrupts
from layertime.cli.output import tell
from layertime.cli.parsing import Group
from layertime.errors import InputError, LayertimeError, did_you_mean
from layertime.support.streams import STDOUT
from layertime.support.version import VERSION

COMMANDS = {
    "time": commands.time,
    "inspect": commands.inspect,
    "compare": commands.compare,
    "sweep": commands.sweep,
    "explain": commands.explain,
    "report": commands.report,
    "convert": commands.convert,
    "check": check.check,
    "device_query": commands.device_query,
    "models": commands.models,
}
EXAMPLES = """\b
Examples:
  layertime time -model caffenet -iterations 5
  layertime time -model model.onnx -inference
  layertime explain -model caffenet -layer conv2
  layertime compare --help"""


def _show_version(context: click.Context, option: click.Parameter, wanted: bool) -> None:
    if wanted:
        STDOUT.write(f"layertime {VERSION}\n")
        context.exit()


@click.group(
    cls=Group,
    commands=COMMANDS,
    epilog=EXAMPLES,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
)
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_version,
    help="Show the version and exit.",
)
def layertime() -> None:
    """Show where a CNN's time goes: run a Caffe or ONNX model layer by layer, in NumPy or CuPy."""


def _command_first(words: list[str]) -> list[str]:
    """Caffe lets flags stand before the command."""
    if not words or words[0] in ("help", "-help", "-h"):
        return [*words[1:2], "--help"]
    if words[0] in ("-version", "--version"):
        return ["--version"]
    for index, word in enumerate(words if words[0].startswith("-") else words[:1]):
        if (name := word.replace("-", "_")) in COMMANDS:
            return [name, *words[:index], *words[index + 1 :]]
    if words[0] == "--help":
        return words
    hint = did_you_mean(words[0], COMMANDS) or f"The commands are {', '.join(COMMANDS)}."
    raise InputError(f"{words[0]} is not a command.", remedy=hint)


def dispatch(words: Sequence[str]) -> int:
    """Run a command line and give its exit status."""
    # OpenBLAS sends itself Ctrl-C's signal if its threads can't start as NumPy is imported.
    if interrupts.was_asked() and not _thread_can_start():
        tell("error: the system would not start a thread. Set OPENBLAS_NUM_THREADS=1, and retry.")
        return 1
    try:
        interrupts.stop_if_asked()
        status = _run_command(list(words))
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


def _run_command(words: list[str]) -> int:
    try:
        with layertime.make_context("layertime", _command_first(words)) as context:
            layertime.invoke(context)
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "layertime"
        tell(f"error: {error.format_message()} See `{path} --help`.")
        return 2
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
