"""Makes an engine or a layer type of a user's functions, once their names and arguments fit."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

from layertime.errors import InputError
from layertime.layers.base import Layer, Strict, find_type
from layertime.options.engines import AUTO, ENGINES, WIDE_TOLERANCES, Engine, register
from layertime.plugins.calling import UserFunction
from layertime.plugins.kernels import (
    EngineFunctions,
    PluginConvolution,
    PluginLayer,
    PluginLayerKernel,
)
from layertime.support import arguments

Function = Callable[..., Any]
# Results use these for other kernels, and a prototxt's `engine:` may say the last two.
_OTHER_ENGINES = (
    AUTO,
    "depthwise",
    "mixed",
    "none",
    "plain",
    "plugin",
    "tuned",
    "caffe",
    "default",
)
_NAME = re.compile(r"\w[\w.+-]{0,39}")


def register_engine(
    name: str,
    forward: Function,
    backward: Function | None = None,
    *,
    supports: Function | None = None,
    flops: Function | None = None,
) -> None:
    """Make `forward(x, w, conv)` a convolution engine. See docs/plugins.md."""
    _check_name("name", name)
    taken = [*_OTHER_ENGINES, *(each.name for each in ENGINES.values() if not each.is_plugin)]
    if name.lower() in taken:
        raise InputError(
            f"{name} is a built-in name.", remedy=f"Choose another, such as my_{name}."
        )
    owner = f"engine {name}"
    user = EngineFunctions(
        forward=_function(forward, owner, "forward", "x, w, conv"),
        backward=_optional(backward, owner, "backward", "x, w, dy, conv"),
        supports=_optional(supports, owner, "supports", "conv"),
        flops=_optional(flops, owner, "flops", "conv"),
    )
    kernel = type(PluginConvolution.__name__, (PluginConvolution,), {"user": user})
    kernels = {"cpu": [kernel], "gpu": [kernel]}
    register(Engine(name, kernels, tolerances=WIDE_TOLERANCES, is_plugin=True))


def register_layer(name: str, forward: Function, backward: Function | None = None) -> None:
    """Make `forward(x)` the layer type `name`. See docs/plugins.md."""
    _check_name("name", name)
    if (found := find_type(name)) and not issubclass(found[1], PluginLayer | Strict):
        remedy = "Give yours another type name, here and in the model."
        raise InputError(f"{found[0]} is a built-in layer type.", remedy=remedy)
    owner = f"layer type {name}"
    user_forward, user_backward = _function(forward, owner, "forward"), None
    if backward is not None:
        user_backward = _function(backward, owner, "backward", may_give_none=True)
    members = {
        "types": (name,),  # which registers it
        "own_kernel": PluginLayerKernel,
        "user_forward": user_forward,
        "user_backward": user_backward,
    }
    type(PluginLayer.__name__, (PluginLayer,), members)


def registered() -> list[object]:
    """Every plug-in. Registering a name again gives a new object."""
    layers = Layer.plugins.values()
    return [*(engine for engine in ENGINES.values() if engine.is_plugin), *layers]


@contextlib.contextmanager
def keeping_registered() -> Iterator[None]:
    """Installed plug-ins load late, and must not replace what the user has registered by then."""
    engines, layers = dict(ENGINES), dict(Layer.plugins)
    try:
        yield
    finally:
        ENGINES.update(engines)
        Layer.plugins.update(layers)


def _check_name(what: str, name: object) -> None:
    if not isinstance(name, str):
        raise arguments.wrong_type(what, 'a string such as "mine"', name)
    if not _NAME.fullmatch(name):
        remedy = "Use up to 40 letters, digits and _ . + -, with no spaces or commas."
        raise InputError(f"{name!r} cannot be a plug-in's name.", remedy=remedy)


def _optional(function: object, owner: str, role: str, takes: str = "") -> UserFunction | None:
    return None if function is None else _function(function, owner, role, takes)


def _function(
    function: object,
    owner: str,
    role: str,
    takes: str = "",
    may_give_none: bool = False,
) -> UserFunction:
    if not callable(function):
        raise arguments.wrong_type(role, f"a function of ({takes or 'arrays'})", function)
    if takes and not _accepts(function, takes.count(",") + 1):
        raise InputError(
            f"The {role} of {owner} takes {inspect.signature(function)}.",
            remedy=f"It must take ({takes}).",
        )
    return UserFunction(function, owner, role, may_give_none)


def _accepts(function: Function, count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # a compiled function may not tell
        pass
    return True
