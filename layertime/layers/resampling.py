"""Layers from forks that change a map's resolution."""

from __future__ import annotations

import math

import numpy as np

from layertime.layers.axes import rearranged
from layertime.layers.base import (
    Array,
    Arrays,
    Layer,
    Shape,
    Tensors,
    Values,
    count_values,
    labels,
)
from layertime.layers.dense import indices
from layertime.layers.resize_tables import Table
from layertime.layers.work import (
    Wanted,
)


class Upsample(Layer):
    """YOLO's repeats each pixel. SegNet's puts each where a pooling mask, its bottom 2, says."""

    types = ("Upsample",)
    on_images = True
    block = "upsample_param"
    bottom_count = (1, 2)
    flops_per_element = (0, 1)

    def setup(self) -> list[Shape]:
        batch, channels, height, width = shape = self.image()
        config, scale = self.config, self.config["scale"]
        if scale < 1 or not float(scale).is_integer():
            raise self.error(
                f"scale is {scale:g}.", "scale", remedy="It must be a whole number from 1."
            )
        self.scales = (int(scale), int(scale))
        if "scale_h" in config or "scale_w" in config:
            self.scales = (self.positive("scale_h"), self.positive("scale_w"))
        size = (height * self.scales[0], width * self.scales[1])
        self.reads_bottoms = self.unpools = len(self.bottoms) == 2
        self.resized_axes = [] if self.unpools else [3, 2]  # the larger copy has the longer runs
        if self.unpools:
            self.require_shape(1, shape)
            self.traits = ("indexing",)
            self.flops_per_element = (0, 0)
            size = (size[0] - config["pad_out_h"], size[1] - config["pad_out_w"])
            if "upsample_h" in config or "upsample_w" in config:
                size = (self.positive("upsample_h"), self.positive("upsample_w"))
        return [(batch, channels, *size)]

    def passes_gradient(self, bottom: int) -> bool:
        return bottom == 0

    def accepts(self, bottom: int) -> Values | None:
        return labels(math.prod(self.tops[0][2:])) if bottom == 1 else None

    def values_read_backward(self, wanted: Wanted) -> int:
        """Unpooling reads the mask, and only as many values of dy."""
        return count_values(self.bottoms if self.unpools else self.tops)

    def table(self, axis: int) -> Table:
        return Table.picking(np.arange(self.tops[0][axis]) // self.scales[axis - 2])

    def _targets(self, t: Tensors) -> Array:
        """Where each value goes in the flattened top."""
        maps, pixels = math.prod(self.tops[0][:2]), math.prod(self.tops[0][2:])
        within = indices(t, t.bottoms[1], pixels).reshape(maps, -1)
        return (within + t.xp.arange(maps)[:, None] * pixels).ravel()

    def forward(self, t: Tensors) -> Arrays:
        if not self.unpools:
            return [t.x.repeat(self.scales[1], 3).repeat(self.scales[0], 2)]
        y = t.xp.zeros(math.prod(self.tops[0]), t.x.dtype)
        y[self._targets(t)] = t.x.ravel()
        return [y]

    def backward(self, t: Tensors) -> Arrays:
        if self.unpools:
            return [t.dy.ravel()[self._targets(t)]]
        rows, columns = self.scales
        return [sum(t.dy[:, :, i::rows, j::columns] for i, j in np.ndindex(rows, columns))]


class Interp(Layer):
    """Bilinear resizing with the corners aligned, one axis after the other."""

    types = ("Interp",)
    on_images = True
    block = "interp_param"
    bottom_count = (1, 2)
    moves_values = True
    flops_per_element = (8, 8)
    traits = ("indexing",)

    def setup(self) -> list[Shape]:
        batch, channels, *size = self.image()
        config = self.config
        self.cropped = [length + config["pad_beg"] + config["pad_end"] for length in size]
        if max(config["pad_beg"], config["pad_end"]) > 0 or min(self.cropped) < 1:
            raise self.error("pad_beg and pad_end crop: use 0 or a small negative.", "pad_beg")
        factors = [name for name in ("shrink_factor", "zoom_factor") if name in config]
        if len(self.bottoms) == 2:
            size = list(self.image(1)[2:])
        elif len(factors) == 1 or (factors and "height" not in config):
            shrink, zoom = self.positive("shrink_factor"), self.positive("zoom_factor")
            size = [(length - 1) // shrink * zoom + 1 for length in self.cropped]
        else:
            size = [self.positive("height"), self.positive("width")]
        first = -config["pad_beg"]
        self.kept = (slice(None), *(slice(first, first + length) for length in self.cropped))
        # The axis that grows less goes first, so that the map in between is no larger than both.
        # Of equals, the rows are resized on the larger map, because their runs are the longer.
        usual = (1, 0) if size[0] > self.cropped[0] else (0, 1)
        self.axes = sorted(usual, key=lambda axis: size[axis] / self.cropped[axis])
        self.resized_axes = [2 + axis for axis in self.axes]
        return [(batch, channels, *size)]

    def passes_gradient(self, bottom: int) -> bool:
        return bottom == 0

    def elements(self) -> int:
        return math.prod(self.tops[0])

    def values_read(self) -> int:
        """Four neighbours for each output. A second bottom lends only its shape."""
        return min(math.prod(self.bottoms[0]), 4 * self.elements())

    def table(self, axis: int) -> Table:
        """Its places count from the edge of the bottom, before any cropping."""
        length = self.cropped[axis - 2]
        outputs = np.linspace(0, length - 1, self.tops[0][axis])
        neighbours, shares = _neighbours(outputs, np.arange(length))
        return Table(neighbours - self.config["pad_beg"], shares)

    def constants(self) -> dict[str, Array]:
        tables = {}
        for axis, length in enumerate(self.cropped):
            pixels = np.arange(length)
            outputs = np.linspace(0, length - 1, self.tops[0][2 + axis])
            passes = {"forward": (outputs, pixels), "backward": (pixels, outputs)}
            for direction, (targets, sources) in passes.items():
                neighbours, shares = _neighbours(targets, sources)
                tables[f"{direction} neighbours {axis}"] = neighbours
                tables[f"{direction} shares {axis}"] = shares
        return tables

    def _mixed(self, t: Tensors, maps: Array, direction: str, axis: int) -> Array:
        """N, H, W, C maps, resized along their rows (0) or columns (1)."""
        mixed = maps.take(t.constants[f"{direction} neighbours {axis}"], 1 + axis)
        shares = t.constants[f"{direction} shares {axis}"]
        mixed *= shares[:, :, None, None] if axis == 0 else shares[:, :, None]
        return mixed.sum(1 + axis)

    def forward(self, t: Tensors) -> Arrays:
        maps = rearranged(t.x, "n c h w -> n h w c")[self.kept]
        for axis in self.axes:
            maps = self._mixed(t, maps, "forward", axis)
        return [rearranged(maps, "n h w c -> n c h w")]

    def backward(self, t: Tensors) -> Arrays:
        maps = rearranged(t.dy, "n c h w -> n h w c")
        for axis in reversed(self.axes):
            maps = self._mixed(t, maps, "backward", axis)
        dx = t.xp.zeros_like(t.x)
        rearranged(dx, "n c h w -> n h w c")[self.kept] = maps
        return [dx]

    def temporary_elements(self) -> int:
        """About two neighbours for each value, their sum, and the map in between."""
        return 4 * count_values([self.bottoms[0], self.tops[0]])


def _neighbours(targets: Array, sources: Array) -> tuple[Array, Array]:
    """For each target, in a column: the sources less than a pixel away, and the share of each."""
    first = np.searchsorted(sources, targets - 1, side="right")
    stop = np.searchsorted(sources, targets + 1, side="left")
    wanted = first + np.arange((stop - first).max())[:, None]
    neighbours = np.minimum(wanted, len(sources) - 1)  # short columns are filled with no share
    return neighbours, (1 - abs(sources[neighbours] - targets)) * (wanted < stop)
