"""What `explain` and `inspect` find: the shapes and the work of a layer, or of a net's layers."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from layertime.layers.window import ConvShape, Window
from layertime.results.displayable import Displayable
from layertime.results.limits import judge
from layertime.results.result import GemmShape, LayerResult, Result, StageWork


@dataclass(kw_only=True)
class ConvGeometry:
    """The lists have one value for each spatial axis."""

    images: int  # in all of the layer's inputs
    channels: int
    filters: int
    groups: int
    size: list[int]
    kernel: list[int]
    stride: list[int]
    dilation: list[int]
    pad: list[int]
    pad_end: list[int]

    @staticmethod
    def of(conv: ConvShape, inputs: int) -> ConvGeometry:
        window = conv.window
        return ConvGeometry(
            images=conv.batch * inputs,
            channels=conv.channels,
            filters=conv.filters,
            groups=conv.groups,
            size=list(conv.size),
            kernel=list(window.kernel),
            stride=list(window.stride),
            dilation=list(window.dilation),
            pad=list(window.pad),
            pad_end=list(window.pad_after),
        )

    @property
    def conv(self) -> ConvShape:
        window = Window(
            kernel=tuple(self.kernel),
            stride=tuple(self.stride),
            pad=tuple(self.pad),
            dilation=tuple(self.dilation),
            pad_end=tuple(self.pad_end),
        )
        size = tuple(self.size)
        return ConvShape(self.images, self.channels, size, self.filters, self.groups, window)

    def is_possible(self) -> bool:
        per_axis = [self.size, self.kernel, self.stride, self.dilation, self.pad, self.pad_end]
        if len({len(values) for values in per_axis}) > 1:
            return False
        counts = [self.images, self.channels, self.filters, self.groups]
        if 0 in counts + self.size + self.kernel + self.stride + self.dilation:
            return False
        if self.channels % self.groups or self.filters % self.groups:
            return False
        return all(length > 0 for length in self.conv.output_size)

    def matches(
        self, inputs: list[list[int]], outputs: list[list[int]], params: list[list[int]]
    ) -> bool:
        """Whether a layer of these shapes can be this convolution."""
        if not (inputs and outputs and params):
            return False
        conv, image_axes = self.conv, 1 + len(self.size)
        return (
            inputs[0][-image_axes:] == [self.channels, *self.size]
            and outputs[0][-image_axes:] == [self.filters, *conv.output_size]
            and sum(map(math.prod, outputs)) == conv.output_values
            and tuple(params[0]) == conv.weight_shape
        )


@dataclass(kw_only=True, repr=False)
class Explanation(Displayable):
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
    def labels(self) -> list[str]:
        """The kernel that really ran in each run."""
        return [run.layers[-1].engine for run in self.runs]

    @property
    def limit(self) -> str | None:
        return judge([self.layer], self.runs[0]).limit


@dataclass(kw_only=True, repr=False)
class NetExplanation(Displayable):
    runs: list[Result]

    @property
    def limit(self) -> str | None:
        return judge(self.runs[0].layers, self.runs[0]).limit


@dataclass(kw_only=True)
class PlannedLayer:
    name: str
    type: str
    engine: str
    precision: str
    shape: list[int] | None
    parameters: int
    forward_macs: int
    data_gradient: bool
    parameter_gradient: bool
    members: list[str]  # the names of a fused step's layers
    module: str
    shared_parameters: int  # those of its parameters that an earlier layer also has


@dataclass(kw_only=True, repr=False)
class Inspection(Displayable):
    """MACs are for a batch. `parameters` counts a shared one once."""

    name: str
    batch: int | None
    batch_axis: int | None
    stored_precision: str | None
    exported_for_inference: bool
    fuse: bool
    blobs: dict[str, list[int]]
    params: dict[str, list[list[int]]]
    layers: list[PlannedLayer]
    parameters: int
    forward_macs: int
    memory_bytes: int
    memory: dict[str, int]
    skipped: list[str]
    kept: int = 0  # the file's layers that run, not counting inputs
    warnings: list[str]
    notes: list[str]
