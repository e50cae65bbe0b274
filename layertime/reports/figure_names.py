"""The names of figures, and why each kind of result may lack one. It needs no matplotlib."""

from __future__ import annotations

from collections.abc import Sequence

from layertime.errors import InputError, did_you_mean
from layertime.results.comparison import Comparison
from layertime.results.explanation import Explanation
from layertime.results.result import Result
from layertime.results.sweep import Sweep
from layertime.support.units import listing

OF_A_RUN = ("layers", "shares", "roofline", "samples")
OF_A_COMPARISON = ("speedup", "samples")  # and those of each run, as in roofline:LABEL
OF_A_SWEEP = ("stages", "throughput", "latency", "samples")
OF_A_LAYER = ("im2col", "stages", "roofline", "samples")
OF_A_GRID = ("grid",)
EVERY_NAME = tuple(dict.fromkeys(OF_A_RUN + OF_A_COMPARISON + OF_A_SWEEP + OF_A_LAYER + OF_A_GRID))


def kind_of(name: str) -> str:
    """A name without its run, whose label may have colons of its own."""
    return name.partition(":")[0]


def label_of(name: str, labels: Sequence[str]) -> str:
    """The run that `roofline:RUN` means. RUN is a label, or else a place, counted from 1."""
    wanted = name.partition(":")[2]
    places = {str(place): label for place, label in enumerate(labels, 1)}
    if wanted in labels:
        return wanted
    if wanted in places:
        return places[wanted]
    remedy = (
        f"{did_you_mean(wanted, labels)} The runs are {listing(labels, most=20)}; "
        f"a number also names one, as in {kind_of(name)}:1."
    )
    raise InputError(f"The figure {name} names no run of this comparison.", remedy=remedy.lstrip())


def why_not_in_run(run: Result, name: str) -> str:
    if name not in OF_A_RUN:
        return "A single run of a net never has it."
    lacking = []
    if not any(layer.flops for layer in run.layers):
        lacking.append("a layer with counted FLOPs")
    if name == "roofline" and not run.ceilings:
        lacking.append("the device's measured ceilings")
    return f"That needs {listing(lacking)}, which the run lacks." if lacking else ""


def why_not_in_comparison(comparison: Comparison, name: str) -> str:
    kind, has_run, _ = name.partition(":")
    if has_run:
        place = comparison.labels.index(label_of(name, comparison.labels))
        return why_not_in_run(comparison.runs[place], kind)
    if name == "speedup":
        return "No layer or total of its runs has a speed-up."
    if name not in OF_A_RUN:
        return "A comparison never has it."
    return f"It is drawn for one run, as in {name}:{comparison.labels[0]}."


def why_not_in_sweep(sweep: Sweep, name: str) -> str:
    reasons = {
        "stages": "A sweep has it only for a lone convolution.",
        "samples": f"Its {len(sweep.runs)} runs are too many to tell apart.",
    }
    return reasons.get(name, "A sweep never has it.")


def why_not_in_layer(facts: Explanation, name: str) -> str:
    if name not in OF_A_LAYER:
        return "The explanation of one layer never has it."
    if name != "im2col":
        return why_not_in_run(facts.runs[0], name) if name in OF_A_RUN else ""
    if "Convolution" not in facts.layer.type:
        return f"It is drawn for a convolution, and this layer's type is {facts.layer.type}."
    return "That needs the recorded geometry of a 1-D or 2-D convolution."
