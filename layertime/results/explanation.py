"""The facts about one layer that `explain` turns into a lesson."""

from __future__ import annotations

from dataclasses import dataclass, field

from layertime.results.result import LayerResult, Result


@dataclass(kw_only=True)
class Gemm:
    """(M × K) times (K × N), `count` times over."""

    purpose: str
    m: int
    n: int
    k: int
    count: int
    runs: bool


@dataclass(kw_only=True)
class StageWork:
    """What a stage must do: arithmetic if `flops` is set, or else moving `bytes`."""

    flops: int = 0
    bytes: int = 0


@dataclass(kw_only=True)
class Explanation:
    """`runs` time the layer alone, one for each engine; the first is the one explained."""

    inputs: list[list[int]]
    outputs: list[list[int]]
    params: list[list[int]]
    geometry: str = ""
    macs: int = 0
    gemms: list[Gemm] = field(default_factory=list)
    input_bytes: int = 0
    column_bytes: int | None = None  # of the whole batch's im2col matrix
    stages: dict[str, StageWork] = field(default_factory=dict)
    runs: list[Result]
    fallbacks: dict[str, str] = field(default_factory=dict)  # engines that hand the layer on

    @property
    def layer(self) -> LayerResult:
        return self.runs[0].layers[-1]


@dataclass(kw_only=True)
class NetExplanation:
    runs: list[Result]
