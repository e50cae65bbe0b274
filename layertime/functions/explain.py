"""`layertime.explain`"""

from __future__ import annotations

from typing import Any

from layertime import arguments
from layertime.functions import lone_convolution as lone
from layertime.functions.keywords import ONE_RUN, Model, check_keywords, load_plugins, request_for
from layertime.functions.listeners import Listener, attended
from layertime.measure.explain import LONE_LAYER, explain_layer, explain_net, find_step
from layertime.results.explanation import Explanation, NetExplanation

ITERATIONS, TIME_LIMIT_S = "auto", 5


def explain(
    model: Model | None = None, layer: str | None = None, **flags: Any
) -> Explanation | NetExplanation:
    """Show why a layer, or a whole net, costs what it does.

    `model` is a file, a bundled name, a prototxt's text or a `Net`. The keywords are the command's
    flags:

        explain("caffenet", batch=16)
        explain("caffenet", layer="conv2", conv="dft")
        explain(input=(16, 96, 27, 27), kernel=5, filters=256, pad=2, group=2)
    """
    check_keywords("explain", flags, [*ONE_RUN, *lone.KEYWORDS])
    if layer is not None and not isinstance(layer, str):
        raise arguments.wrong_type("layer", "a layer's name", layer)
    load_plugins(flags)
    request = request_for(model, flags, iterations=ITERATIONS, time_limit=TIME_LIMIT_S)
    schedule = request.schedule()

    def work(listener: Listener) -> Explanation | NetExplanation:
        name = layer
        if described := lone.description_in(flags):
            device = request.device_options()
            plan = lone.lone_plan(described, request, listener, request.net_options())
            name = layer or LONE_LAYER
        else:
            plan, device = request.prepared(listener)
        if name is None:
            return explain_net(plan, device, schedule, listener.progress)
        return explain_layer(plan, find_step(plan, name), device, schedule, listener.progress)

    return attended(work)
