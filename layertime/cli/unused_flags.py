"""A flag that can have no effect is an error: its user expects something that will not happen."""

from __future__ import annotations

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
