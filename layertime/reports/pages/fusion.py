"""What the pages say about `-fuse`."""

from __future__ import annotations

from collections.abc import Sequence

from layertime.results.result import LayerResult, Result
from layertime.units import listing, plural

_FOLDED = ("BatchNorm", "BN", "Scale")


def fusion_facts(is_on: bool, members: Sequence[Sequence[str]]) -> list[tuple[str, str]]:
    """For a header. `members` are those of each row."""
    if not is_on:
        return []
    fused = [names for names in members if names]
    if not fused:
        return [("fusion", "on, but no layers are fused")]
    layers, steps = plural(sum(map(len, fused)), "layer"), plural(len(fused), "step")
    return [("fusion", f"on: {layers} run as {steps}, named with +")]


def fused_layers(run: Result) -> int:
    """0 also under `-fuse`, if the net has nothing to fuse."""
    return sum(len(layer.members) for layer in run.layers)


def fused_mark(run: Result) -> str:
    return ", fused" if fused_layers(run) else ""


def shared_fusion_facts(labels: Sequence[str], runs: Sequence[Result]) -> list[tuple[str, str]]:
    """For the header of several runs. A sweep's labels repeat."""
    pairs = list(zip(labels, runs, strict=True))
    on = list(dict.fromkeys(label for label, run in pairs if run.settings.fuse))
    off = list(dict.fromkeys(label for label, run in pairs if not run.settings.fuse))
    if not on:
        return []
    text = f"on in {listing(on)}" if off else "on"
    if not any(map(fused_layers, runs)):
        text += ", but no layers are fused"
    return [("fusion", f"{text}; off in {listing(off)}" if off else text)]


def about_fixed_weights(layer: LayerResult, run: Result) -> list[str]:
    stages = layer.forward.stage_work
    if run.settings.fuse and "input_transform" in stages and "weight_transform" not in stages:
        return ["Its weights are transformed once, before timing starts."]
    return []


def about_members(layer: LayerResult) -> list[str]:
    """What becomes of each layer of a fused row."""
    kinds = layer.type.split("+")
    if len(kinds) != len(layer.members):
        return []
    lines = [f"It runs {listing(layer.members, most=len(kinds))} as one step."]
    if "Convolution" not in kinds[0]:
        return lines
    later = list(zip(layer.members, kinds, strict=True))[1:]
    if folded := [name for name, kind in later if kind in _FOLDED]:
        lines.append(
            f"{listing(folded)} {'are' if folded[1:] else 'is'} folded into the weights and the "
            "bias before timing starts. That arithmetic is counted below, but not executed."
        )
    if applied := [name for name, kind in later if kind not in _FOLDED]:
        stage = "The epilogue stage" if "epilogue" in layer.forward.stage_samples_ms else "It then"
        lines.append(f"{stage} applies {listing(applied)} to the convolution's output, in place.")
    return lines
