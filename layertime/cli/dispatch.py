"""Finds the command, shows its help or runs it, and turns every error into an exit status."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence

from layertime.cli.help import COMMANDS, Command, command_help, program_help, show_help
from layertime.errors import InputError, LayertimeError, did_you_mean
from layertime.support import interrupts
from layertime.support.streams import STDOUT
from layertime.support.version import VERSION


def dispatch(words: Sequence[str]) -> int:
    """Run a command line and give its exit status."""
    try:
        interrupts.stop_if_asked()
        status = _status_of(list(words))
        interrupts.stop_if_asked()
    except KeyboardInterrupt:
        # OpenBLAS sends itself Ctrl-C's signal if its threads can't start as NumPy is imported.
        if not _thread_can_start():
            tell(
                "error: the system would not start a thread. Set OPENBLAS_NUM_THREADS=1, and retry."
            )
            return 1
        tell("Interrupted.")
        return interrupts.exit_status()
    return status


def tell(message: str) -> None:
    from layertime.cli import output

    output.tell(message)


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
    show_help(program_help(), "layertime")


def _run_command(command: Command, words: list[str]) -> None:
    from layertime.cli import commands  # and with them NumPy, and all the rest
    from layertime.cli.parsing import read_line
    from layertime.plugins.calling import printing_to_stderr
    from layertime.plugins.loading import load_files

    interrupts.stop_if_asked()
    line = read_line(command, words)
    for remark in line.remarks:
        tell(remark)
    if "help" not in line.request.given:
        with printing_to_stderr():
            getattr(commands, command.name)(line)
        return
    if plugins := line.request["plugin"]:  # the help lists their engines
        load_files(plugins)
    show_help(command_help(command), f"layertime {command.name}")
