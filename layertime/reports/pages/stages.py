"""What the figures of one layer say: its measured stages, and notes on the im2col picture."""

from __future__ import annotations

from dataclasses import dataclass

from layertime.layers.window import ConvShape
from layertime.reports.document import printable, shortened
from layertime.reports.pages.timing import STAGE_NAMES
from layertime.results.explanation import Explanation
from layertime.results.result import LayerResult, Timing
from layertime.support.units import plural

MOST_STAGES = 9  # a plug-in may name any number
LEAST_WAIT_SHOWN = 0.02
LONGEST_ENGINE = 24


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
        if is_worth_a_row(key, ms, timing)
    ]
    if len(stages) <= MOST_STAGES:
        return stages
    shortest = sorted(stages, key=lambda stage: -stage.ms)[MOST_STAGES - 1 :]
    rest = MeasuredStage("other", f"{len(shortest)} more", sum(stage.ms for stage in shortest))
    return [*(stage for stage in stages if stage not in shortest), rest]


def is_worth_a_row(stage: str, ms: float, timing: Timing) -> bool:
    return stage != "wait" or ms > LEAST_WAIT_SHOWN * timing.mean_ms


def kernel_name(facts: Explanation) -> str:
    return shortened(printable(facts.layer.engine), LONGEST_ENGINE)


def picture_notes(facts: Explanation, conv: ConvShape) -> list[str]:
    """How the picture relates to what was timed."""
    notes = _about_the_kernel(facts) + about_stand_in(facts.layer)
    if len(conv.size) == 1:
        notes.append("A 1-D map is drawn as one row.")
    if conv.is_pointwise:
        notes.append(_about_pointwise(facts))
    if facts.layer.members:
        notes.append("The stages also include the layers that are fused with the convolution.")
    return notes


def _about_the_kernel(facts: Explanation) -> list[str]:
    layer, kernel = facts.layer, kernel_name(facts)
    if facts.column_bytes is None:
        ran = f"The measured stages are those of the {kernel} kernel, which ran instead"
        if layer.engine == "depthwise":
            ran += " and makes no column matrix and no GEMM"
        return ["This is what im2col would do, for one image and one group.", f"{ran}."]
    notes = ["This is forward as Caffe does it, for one image and one group."]
    if "regroups_gemms" in layer.traits:
        notes.append(
            "The kernel that ran joins or cuts these products into BLAS calls of other sizes, and "
            "may store channels last."
        )
    return notes


def _about_pointwise(facts: Explanation) -> str:
    reason = "The windows are the pixels themselves, so the input already is the column matrix"
    if facts.forward_copy == "none":
        return f"{reason}, and forward copies no columns."
    if facts.forward_copy == "im2col":
        return f"{reason}, though this kernel still copies it."
    return f"{reason}."


def how_often(facts: Explanation, conv: ConvShape) -> str:
    needs = "would need" if facts.column_bytes is None else "needs"
    images, groups = plural(conv.batch, "image"), plural(conv.groups, "group")
    return f"A batch {needs} {plural(conv.batch * conv.groups, 'GEMM')}: {images} × {groups}."


def readout(conv: ConvShape) -> str:
    """A sentence with the fields `row`, `column` and `index`, which say where the window is."""
    output = "({column})" if len(conv.size) == 1 else "({row}, {column})"
    filters = plural(conv.group_filters, "filter")
    return f"This window → column {{index}} of {conv.pixels:,} → output {output} of {filters}"
