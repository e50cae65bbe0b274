"""Turns a function's model and keywords into a `Request`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from layertime.api.listeners import warn
from layertime.api.net import Net
from layertime.api.request import Path, Request, one_or_more
from layertime.errors import InputError, did_you_mean
from layertime.plugins.loading import load_files, load_installed
from layertime.support import arguments

Model = Path | Net  # a file, a bundled name, a prototxt's text, or the model of a net
_EVERY_FLAG = [field.name for field in fields(Request) if field.name != "model"]
ONE_RUN = [name for name in _EVERY_FLAG if name != "devices"]
RIVALS = _EVERY_FLAG
_INSTEAD = {
    "format": "Print the result, or use its records().",
    "output": "Save the result with layertime.save_result.",
    "plot": "Use the result's plot().",
    "top": "Sort the result's records().",
    "fail_if_slower": "Test the speedup and the verdict of the result's comparisons.",
}


class UnknownKeywordError(InputError, TypeError):
    """Python's own is a `TypeError`."""


def check_keywords(function: str, flags: Mapping[str, Any], known: Sequence[str]) -> None:
    for name in flags:
        if name not in known and name != "plugin":
            remedy = _INSTEAD.get(name) or did_you_mean(name, known)
            remedy = remedy or f"It takes {', '.join(known)} and plugin."
            raise UnknownKeywordError(f"{function} has no keyword {name}.", remedy=remedy)


def load_plugins(flags: Mapping[str, Any]) -> None:
    for failure in load_installed():
        warn(failure)
    load_files([arguments.path("plugin", file) for file in one_or_more(flags.get("plugin"))])


def request_for(model: Model | None, flags: Mapping[str, Any], **defaults: Any) -> Request:
    """A `Net` brings the keywords that it was made with, and `flags` replace them."""
    given = defaults | {name: flags[name] for name in _EVERY_FLAG if name in flags}
    if hasattr(model, "state_dict"):
        remedy = "Make a net of it first: layertime.from_torch(module, example_input)."
        raise InputError("The model is a PyTorch module.", remedy=remedy)
    if not isinstance(model, Net):
        return Request(model=model, **given)
    if "inference" in given and arguments.switch("-inference", given["inference"]):
        given = {"phase": None, "backward": None} | given
    if "devices" in given:
        given = {"gpu": None} | given
    return replace(model._request, **given)
