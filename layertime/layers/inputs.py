"""Layers without bottoms: where blobs enter a net."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from layertime.layers.base import (
    MANY,
    Array,
    Arrays,
    Layer,
    Param,
    Shape,
    Strict,
    Tensors,
    Values,
    mask,
)
from layertime.layers.work import Work
from layertime.spec.netspec import LayerSpec
from layertime.support.units import shape_text

_HOLDINGS = {
    "REALS": Values(),
    "ONES": Values(1, 1),  # valid as a mask, a count or an index, if no reader names a range
    "BYTES": Values(0, 256, whole=True),
    "SIGNED_BYTES": Values(-128, 128, whole=True),
}


class Input(Layer):
    """Stands for any data layer. Its tops are filled once with synthetic data."""

    types = (
        "Input",
        "Data",
        "ImageData",
        "HDF5Data",
        "MemoryData",
        "WindowData",
        "DummyData",
    )
    bottom_count, top_count = (0, 0), (1, MANY)

    def __init__(self, spec: LayerSpec, shapes: Sequence[Shape]) -> None:
        self.shapes = list(shapes)
        super().__init__(spec, [])

    def setup(self) -> list[Shape]:
        return self.shapes

    def forward(self, t: Tensors) -> Arrays:
        return []

    def forward_work(self) -> Work:
        return Work()

    def temporary_elements(self) -> int:
        return 0

    def values(self, top: int) -> Values:
        """What the top is said to hold. A filler's zeros would time unfairly, so do not count."""
        for holds in self.spec.fields["input_param"]["holds"][top : top + 1]:
            return mask(self.shapes[top]) if holds == "MASK" else _HOLDINGS[holds]
        fillers = self.spec.fields["dummy_data_param"]["data_filler"]
        for filler in fillers[top : top + 1] or fillers[:1]:
            mean, std = filler["mean"], filler["std"]
            if filler["type"] == "constant" and filler["value"]:
                return Values(filler["value"], filler["value"])
            if filler["type"] == "uniform":
                return Values(filler["min"], filler["max"])
            if filler["type"] == "gaussian":
                return Values(mean - std, mean + std, gaussian=True)
        return Values()


class Constant(Strict):
    """A blob that is filled once and never learns, such as a mask."""

    types = ("Constant",)
    block = "constant_param"
    settings = "shape:shape value:float*"
    bottom_count = (0, 0)

    def setup(self) -> list[Shape]:
        if "shape" not in self.config:
            raise self.bad_setting("shape is missing.", remedy="Set it in constant_param.")
        shape, written = tuple(self.config["shape"]["dim"]), self.config["value"]
        if len(written) not in (0, 1, math.prod(shape)):
            cause = f"value is given {len(written):,} times for the shape {shape_text(shape)}."
            raise self.bad_setting(cause, "value", remedy="Give one, or one for each element.")
        return [shape]

    def written(self) -> Array:
        """The values in its settings, or None."""
        values = np.array(self.config["value"])
        return values.reshape(self.tops[0] if values.size > 1 else ()) if values.size else None

    def forward(self, t: Tensors) -> Arrays:
        return []

    def forward_work(self) -> Work:
        return Work()

    def temporary_elements(self) -> int:
        return 0


class Parameter(Layer):
    """A learned blob."""

    types = ("Parameter",)
    block = "parameter_param"
    bottom_count = (0, 0)

    def setup(self) -> list[Shape]:
        self.params = [Param(tuple(self.config["shape"]["dim"]), Values())]
        return [self.params[0].shape]

    def forward(self, t: Tensors) -> Arrays:
        return t.params

    def backward(self, t: Tensors) -> Arrays:
        return [t.dy]
