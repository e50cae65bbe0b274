"""A layer's measured stages, as its figures list them."""

from __future__ import annotations

from dataclasses import dataclass

from layertime.reports.document import printable
from layertime.reports.pages.layer_explanation import LEAST_WAIT_SHOWN
from layertime.reports.pages.timing import STAGE_NAMES
from layertime.results.result import LayerResult, Timing

MOST_STAGES = 9  # a plug-in may name any number


@dataclass(frozen=True)
class MeasuredStage:
    key: str  # as the kernel names it
    name: str
    ms: float


def about_stand_in(layer: LayerResult) -> list[str]:
    """A plug-in may bring only a forward pass."""
    if "stand_in" not in layer.details or layer.backward is None:
        return []
    stand_in = layer.details["stand_in"]
    return [printable(f"{layer.engine} has no backward, so {stand_in} was timed.")]


def measured_stages(timing: Timing) -> list[MeasuredStage]:
    """In the kernel's order. A kernel that times no stages has none."""
    stages = [
        MeasuredStage(key, STAGE_NAMES.get(key, key), ms)
        for key, ms in timing.stages_ms.items()
        if key != "wait" or ms > LEAST_WAIT_SHOWN * timing.mean_ms
    ]
    if len(stages) <= MOST_STAGES:
        return stages
    shortest = sorted(stages, key=lambda stage: -stage.ms)[MOST_STAGES - 1 :]
    rest = MeasuredStage("other", f"{len(shortest)} more", sum(stage.ms for stage in shortest))
    return [*(stage for stage in stages if stage not in shortest), rest]
