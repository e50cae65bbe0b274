"""`layertime.inspect`"""

from __future__ import annotations

from typing import Any

from layertime.functions.keywords import ONE_RUN, Model, check_keywords, load_plugins, request_for
from layertime.functions.listeners import Listener, attended
from layertime.results.inspection import Inspection
from layertime.runtime.inspection import inspect_plan

_ONLY_FOR_RUNS = ("iterations", "warmup", "time_limit", "seed", "weights")
_KEYWORDS = [name for name in ONE_RUN if name not in _ONLY_FOR_RUNS]


def inspect(model: Model, **flags: Any) -> Inspection:
    """Show shapes, parameters, MACs, gradients and memory, without running.

    `model` is a file, a bundled name, a prototxt's text or a `Net`. The keywords are the command's
    flags:

        inspect("caffenet", batch=16, inference=True)
    """
    check_keywords("inspect", flags, _KEYWORDS)
    load_plugins(flags)
    request = request_for(model, flags)

    def work(listener: Listener) -> Inspection:
        return inspect_plan(*request.prepared(listener))

    return attended(work)
