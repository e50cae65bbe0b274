"""What is said around the im2col picture. It is Caffe's algorithm, whichever kernel ran."""

from __future__ import annotations

from layertime.layers.conv_products import ConvShape
from layertime.reports.document import printable
from layertime.reports.pages.measured_stages import about_stand_in
from layertime.reports.shortening import shortened
from layertime.results.explanation import Explanation
from layertime.units import plural

LONGEST_ENGINE = 24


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
