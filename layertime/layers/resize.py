"""Nearest and linear resizing of any axes, as in ONNX. `resize_tables.py` has the coordinates."""

from __future__ import annotations

import math

import numpy as np

from layertime.layers.axes import memory_order, restored
from layertime.layers.axis_lists import for_each_axis, required_axes
from layertime.layers.base import Array, Arrays, Shape, Tensors, count_values
from layertime.layers.forks import Strict
from layertime.layers.resize_tables import Stretch, Table
from layertime.spec.schema import LARGEST_INTEGER


class Resize(Strict):
    """Resizes one axis after the other, in whatever order the blob's axes lie in memory."""

    types = ("Resize",)
    block = "resize_param"
    keeps_layout = moves_values = True

    def setup(self) -> list[Shape]:
        self.is_linear = self.config["mode"] == "LINEAR"
        stretches = [stretch for stretch in self._read_stretches() if stretch.scale != 1]
        if all(stretch.outputs == stretch.length for stretch in stretches):
            stretches = []  # ONNX Runtime then copies, whatever the scales
        # Axes that grow less go first, so that no blob in between is larger than both ends.
        # Of equals the last goes first, which leaves the larger copy with the longer runs.
        self.stretches = sorted(stretches, key=lambda s: (s.outputs / s.length, -s.axis))
        shape, self.values_made = list(self.bottoms[0]), 0
        for stretch in self.stretches:
            shape[stretch.axis] = stretch.outputs
            self.values_made += math.prod(shape)
        self.resized_axes = [stretch.axis for stretch in self.stretches]
        self.traits = ("indexing",) if stretches else ()
        self.flops_per_element = (3, 4) if self.is_linear else (0, 1)
        return [tuple(shape)]

    def _read_stretches(self) -> list[Stretch]:
        if ("size" in self.config) == ("scale" in self.config):
            cause = "either size or scale must be given, but not both."
            raise self.bad_setting(cause, "scale", remedy="Set one of them in resize_param.")
        name = "size" if "size" in self.config else "scale"
        stretches = []
        for axis, value in zip(required_axes(self), for_each_axis(self, name), strict=True):
            length = self.bottoms[0][axis]
            if not 0 < value <= LARGEST_INTEGER:
                remedy = f"It must be above 0, and at most {LARGEST_INTEGER:,}."
                raise self.bad_setting(f"{name} is {value:g}.", name, remedy=remedy)
            if name == "size":
                outputs, scale = value, np.float32(value) / np.float32(length)
            else:
                outputs, scale = int(np.float32(value) * np.float32(length)), np.float32(value)
            if outputs == 0:
                cause = f"scale {value:g} leaves nothing of axis {axis} of {self.describe(0)}."
                raise self.error(cause, name, remedy="Use a larger scale or a larger input.")
            stretches.append(Stretch(axis, length, outputs, float(scale)))
        return stretches

    def elements(self) -> int:
        """The values made along each axis in turn."""
        return self.values_made

    def values_read(self) -> int:
        """When it shrinks, it steps over some pixels."""
        shape, neighbours = list(self.bottoms[0]), 2 if self.is_linear else 1
        for stretch in self.stretches:
            shape[stretch.axis] = min(stretch.length, neighbours * stretch.outputs)
        return math.prod(shape)

    def table(self, axis: int) -> Table:
        stretch, mode = self.stretches[self.resized_axes.index(axis)], self.config["coordinates"]
        if self.is_linear:
            return stretch.linear(mode)
        return stretch.nearest(mode, self.config["rounding"])

    def constants(self) -> dict[str, Array]:
        arrays = {}
        for stretch in self.stretches:
            table = self.table(stretch.axis)
            passes = {"forward": table, "backward": table.transposed(stretch.length)}
            for direction, (places, shares) in passes.items():
                arrays[f"{direction} places {stretch.axis}"] = places
                if (shares != 1).any():
                    arrays[f"{direction} shares {stretch.axis}"] = shares
        return arrays

    def _mixed(self, t: Tensors, blob: Array, direction: str, axis: int) -> Array:
        order = memory_order(blob)
        along = order.index(axis)
        places = t.constants[f"{direction} places {axis}"]
        terms = blob.transpose(order).take(places, along)  # that axis becomes term × output
        if (shares := t.constants.get(f"{direction} shares {axis}")) is not None:
            terms *= shares.reshape(shares.shape + (1,) * (blob.ndim - along - 1))
        return restored(terms.sum(along) if len(places) > 1 else terms.squeeze(along), order)

    def forward(self, t: Tensors) -> Arrays:
        y = t.x
        for stretch in self.stretches:
            y = self._mixed(t, y, "forward", stretch.axis)
        return [y]

    def backward(self, t: Tensors) -> Arrays:
        dx = t.dy
        for stretch in reversed(self.stretches):
            dx = self._mixed(t, dx, "backward", stretch.axis)
        return [dx]

    def temporary_elements(self) -> int:
        """Up to three terms for each value, their sum, and the blob in between."""
        return 5 * count_values(self.bottoms + self.tops)
