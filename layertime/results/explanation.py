"""The facts about one layer that `explain` turns into a lesson."""

from __future__ import annotations

from dataclasses import dataclass, field

from layertime.results.conv_geometry import ConvGeometry
from layertime.results.limits import judge
from layertime.results.result import GemmShape, LayerResult, Result, StageWork
from layertime.results.shown import Shown


@dataclass(kw_only=True, repr=False)
class Explanation(Shown):
    """`runs` time the layer alone, one for each engine; the first is the one explained."""

    inputs: list[list[int]]
    outputs: list[list[int]]
    params: list[list[int]]
    frozen_parameters: int = 0  # values that could learn, but get no gradient here
    geometry: str = ""
    convolution: ConvGeometry | None = None  # None for other layers, deconvolutions among them
    macs: int = 0
    gemms: list[GemmShape] = field(default_factory=list)
    input_bytes: int = 0
    column_bytes: int | None = None  # of the whole batch's im2col matrix, if the kernel has one
    forward_copy: str = ""  # how forward comes by that matrix: im2col, col2im or none
    stages: dict[str, StageWork] = field(default_factory=dict)
    runs: list[Result]
    fallbacks: dict[str, str] = field(default_factory=dict)  # engines that hand the layer on

    @property
    def layer(self) -> LayerResult:
        return self.runs[0].layers[-1]

    @property
    def limit(self) -> str | None:
        return judge([self.layer], self.runs[0]).limit


@dataclass(kw_only=True, repr=False)
class NetExplanation(Shown):
    runs: list[Result]

    @property
    def limit(self) -> str | None:
        return judge(self.runs[0].layers, self.runs[0]).limit
