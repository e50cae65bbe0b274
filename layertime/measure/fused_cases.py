"""The cases of `layertime check` for the steps that `-fuse` makes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from layertime.layers.base import Layer, Shape
from layertime.measure.check_cases import LARGE, MAPS, Case
from layertime.options import NetOptions
from layertime.spec.build import build_spec, input_layer
from layertime.spec.netspec import NetSpec

Member = tuple[str, dict[str, Any]]  # a type, and the settings in its own block


@dataclass(frozen=True)
class FusedCase(Case):
    """Each member reads the one before. A sum also reads the second input."""

    members: tuple[Member, ...]

    def spec(self) -> NetSpec:
        inputs = {f"x{index}": shape for index, shape in enumerate(self.bottoms)}
        layers, latest = [input_layer(inputs)], "x0"
        for index, (type, config) in enumerate(self.members):
            bottoms = [latest, "x1"] if type == "Eltwise" else [latest]
            latest = f"y{index}"
            fields = {Layer.registry[type].block: config} if config else {}
            layers.append({"type": type, "bottom": bottoms, "top": latest, **fields})
        return build_spec(self.title, layers, force_backward=True)

    def options(self) -> NetOptions:
        if self.members[0][0] == "Convolution":  # which is fused only in inference
            return NetOptions(fuse=True, phase="TEST", backward="none")
        return NetOptions(fuse=True)


def _case(title: str, shape: Shape, *members: Member) -> FusedCase:
    types = [type for type, _ in members]
    bottoms = (shape, shape) if "Eltwise" in types else (shape,)
    return FusedCase(title, "+".join(types), {}, bottoms, 1, members)


def _conv(filters: int, kernel: int, **config: Any) -> Member:
    return "Convolution", {
        "num_output": filters,
        "kernel_size": kernel,
        "pad": kernel // 2,
    } | config


NORM: Member = ("BatchNorm", {})
SCALE: Member = ("Scale", {"bias_term": True})
SUM: Member = ("Eltwise", {})
RELU: Member = ("ReLU", {})
PRELU: Member = ("PReLU", {})

FUSED_CASES = (
    _case("batch statistics", LARGE, NORM, SCALE, RELU),
    _case("stored statistics", MAPS, ("BatchNorm", {"use_global_stats": True}), SCALE),
    _case("with its own scale", MAPS, ("BN", {}), ("Swish", {})),
    _case("a leak for each channel", MAPS, SCALE, PRELU),
    _case("two blobs", LARGE, SUM, RELU),
    _case("a leak for each channel", MAPS, SUM, PRELU),
    _case("3×3, residual", MAPS, _conv(12, 3, bias_term=False), NORM, SCALE, SUM, RELU),
    _case("1×1, large map", LARGE, _conv(24, 1), NORM, ("HardSwish", {})),
    _case("depthwise", MAPS, _conv(12, 3, group=12), SCALE, ("ReLU6", {})),
    _case("stride 2, nothing to fold", MAPS, _conv(8, 3, stride=2), PRELU),
)
