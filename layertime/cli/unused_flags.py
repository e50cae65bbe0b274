"""A flag that can have no effect is an error: its user expects something that will not happen."""

from __future__ import annotations

from typing import Any

import click
from click.core import ParameterSource

from layertime.errors import InputError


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


def refuse_idle_time_limit(flags: dict[str, Any]) -> None:
    if flags["iterations"] != "auto":
        because = f"-iterations is {flags['iterations']}"
        refuse_if_typed("-time-limit", because, "Give -iterations auto, or leave it out.")
