"""Nearest and linear resizing of any axes: ONNX's coordinates, and the layers that use them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from layertime.layers.axes import for_each_axis, memory_order, rearranged, required_axes, restored
from layertime.layers.base import (
    Array,
    Arrays,
    Layer,
    Shape,
    Strict,
    Tensors,
    Values,
    count_values,
    labels,
)
from layertime.layers.dense import indices
from layertime.layers.work import Wanted
from layertime.spec.schema import LARGEST_INTEGER


class Table(NamedTuple):
    """Value j of a result is Σ over i of shares[i, j] · source[places[i, j]]."""

    places: Array
    shares: Array

    @classmethod
    def picking(cls, places: Array) -> Table:
        """Each value is a copy of the one at its place."""
        return cls(places[None], np.ones((1, len(places))))

    def transposed(self, length: int) -> Table:
        """The gradient's table, for a source of this length. It gathers, so nothing collides."""
        rows, readers = np.nonzero(self.shares)
        by_place = np.argsort(self.places[rows, readers], kind="stable")
        rows, readers = rows[by_place], readers[by_place]
        read = self.places[rows, readers]
        turn = np.arange(len(read)) - np.searchsorted(read, read)  # among the readers of a place
        shape = (turn.max() + 1, length)
        table = Table(np.zeros(shape, np.int64), np.zeros(shape))  # short columns have no share
        table.places[turn, read] = readers
        table.shares[turn, read] = self.shares[rows, readers]
        return table


@dataclass(frozen=True)
class Stretch:
    """One axis of a Resize."""

    axis: int
    length: int
    outputs: int
    scale: float  # need not be outputs / length, since outputs is rounded down

    def coordinates(self, mode: str) -> Array:
        """Where each output lies among the pixels.

        This is in single precision, as in ONNX Runtime, so that near ties round the same way.
        """
        index, scale = np.arange(self.outputs, dtype=np.float32), np.float32(self.scale)
        if self.outputs == 1 and mode in ("ALIGN_CORNERS", "PYTORCH_HALF_PIXEL"):
            return index
        if mode == "ALIGN_CORNERS":
            return index * (self.length - 1) / (self.outputs - 1)
        if mode == "ASYMMETRIC":
            return index / scale
        if mode == "TF_HALF_PIXEL_FOR_NN":
            return (index + 0.5) / scale
        if mode == "HALF_PIXEL_SYMMETRIC":
            covered = np.float32(self.outputs) / (scale * np.float32(self.length))
            offset = np.float32(self.length / 2) * (np.float32(1) - covered)
            return (offset + (index.astype(np.float64) + 0.5) / scale - 0.5).astype(np.float32)
        return (index + 0.5) / scale - 0.5

    def nearest(self, mode: str, rounding: str) -> Table:
        at = self.coordinates(mode).astype(np.float64)
        if rounding == "ROUND_PREFER_FLOOR":
            pixels = np.ceil(at - 0.5)
        elif rounding == "ROUND_PREFER_CEIL":
            pixels = np.floor(at + 0.5)
        else:
            pixels = np.floor(at) if rounding == "FLOOR" else np.ceil(at)
        return Table.picking(np.clip(pixels, 0, self.length - 1).astype(np.int64))

    def linear(self, mode: str) -> Table:
        at = np.clip(self.coordinates(mode).astype(np.float64), 0, self.length - 1)
        before = at.astype(np.int64)
        after = np.minimum(before + 1, self.length - 1)
        return Table(np.stack([before, after]), np.stack([1 - (at - before), at - before]))


class Resize(Strict):
    """Resizes one axis after the other, in whatever order the blob's axes lie in memory."""

    types = ("Resize",)
    block = "resize_param"
    settings = """axis:int* size:uint* scale:float* mode:ResizeMode coordinates:Coordinates
        rounding:Rounding"""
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
    bottoms_with_values = 1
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
