"""Reads a map at positions that another blob gives, interpolating between its pixels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from layertime.layers.base import Array, Arrays, Shape, Strict, Tensors, Values
from layertime.layers.work import Wanted

TAPS = {"NEAREST": 1, "LINEAR": 2, "CUBIC": 4}  # along each axis
SHARPNESS = -0.75  # of the cubic, as ONNX and PyTorch have it


class Tap(NamedTuple):
    """For every point: one of its neighbours along an axis."""

    pixel: Array
    weight: Array
    slope: Array  # of the weight, as the point's coordinate grows


class GridSample(Strict):
    """The grid is N × points… × coordinates, from -1 to 1 and for the last axis first."""

    types = ("GridSample",)
    block = "grid_sample_param"
    settings = "mode:SampleMode padding:SamplePadding align_corners:bool"
    bottom_count = (2, 2)
    reads_bottoms = True
    traits = ("indexing", "several_passes")

    def setup(self) -> list[Shape]:
        self.require_axes(3)
        (batch, self.channels, *self.size), grid = self.bottoms
        self.require_axes(3, bottom=1)
        self.require_shape(1, (batch, *grid[1:-1], len(self.size)))
        self.mode, self.padding = self.config["mode"], self.config["padding"]
        self.taps: int = TAPS[self.mode] ** len(self.size)
        self.flops_per_element = (0 if self.mode == "NEAREST" else 2 * self.taps, 0)
        points = "." * (len(grid) - 2)
        self.axis_names = ["n." + "." * len(self.size), f"n{points}.", f"n.{points}"]
        return [(batch, self.channels, *grid[1:-1])]

    def accepts(self, bottom: int) -> Values | None:
        return Values(-1, 1) if bottom == 1 else None

    def elements(self) -> int:
        return math.prod(self.tops[0])

    def values_read(self) -> int:
        maps, grid = map(math.prod, self.bottoms)
        return grid + min(maps, self.taps * self.elements())

    def values_read_backward(self, wanted: Wanted) -> int:
        reads_maps = wanted.bottoms[1] and self.mode != "NEAREST"
        return self.elements() + (self.values_read() if reads_maps else math.prod(self.bottoms[1]))

    def backward_flops(self, wanted: Wanted) -> int:
        each = wanted.bottoms[0] if self.mode == "NEAREST" else 2 * self.taps * sum(wanted.bottoms)
        return each * self.elements()

    def _taps(self, xp: Any, coordinate: Array, length: int) -> list[Tap]:
        margin = 0 if self.config["align_corners"] else 0.5  # of -1 and 1, beyond the outer pixels
        span = length - 1 + 2 * margin

        def tap(place: Array, weight: Array, slope: Array) -> Tap:
            inside = (place >= 0) & (place < length) if self.padding == "ZEROS" else 1
            if self.padding == "REFLECTION" and span:
                place = span - abs((place + margin) % (2 * span) - span) - margin
            pixel = xp.clip(place, 0, length - 1).astype(xp.int64) % length  # even NaN
            return Tap(pixel, weight * inside, slope * inside * (span / 2))

        place = (coordinate + 1) * (span / 2) - margin
        one = xp.ones_like(place)
        if self.mode == "NEAREST":
            return [tap(xp.rint(place), one, 0)]
        below = xp.floor(place)
        past = place - below
        if self.mode == "LINEAR":
            return [tap(below, 1 - past, -one), tap(below + 1, past, one)]
        return [tap(below + step, *_cubic(past, step)) for step in (-1, 0, 1, 2)]

    def _neighbours(self, t: Tensors) -> Iterator[tuple[Array, tuple[Tap, ...]]]:
        """Each one's number among all the batch's pixels, and its tap along each axis."""
        grid = t.bottoms[1].reshape(len(t.x), -1, len(self.size))
        by_axis = [self._taps(t.xp, grid[..., -1 - axis], n) for axis, n in enumerate(self.size)]
        for taps in itertools.product(*by_axis):
            rows = t.xp.arange(len(t.x))[:, None]
            for tap, length in zip(taps, self.size, strict=True):
                rows = rows * length + tap.pixel
            yield rows.ravel(), taps

    def _by_pixel(self, t: Tensors, maps: Array) -> Array:
        return t.xp.ascontiguousarray(t.xp.moveaxis(maps, 1, -1)).reshape(-1, self.channels)

    def _by_channel(self, t: Tensors, pixels: Array) -> Array:
        return pixels.reshape(len(t.x), -1, self.channels).swapaxes(1, 2)

    def forward(self, t: Tensors) -> Arrays:
        x, y = self._by_pixel(t, t.x), 0
        for rows, taps in self._neighbours(t):
            weight: Array = math.prod(tap.weight for tap in taps)
            y += x.take(rows, 0) * weight.reshape(-1, 1)
        return [self._by_channel(t, y)]

    def backward(self, t: Tensors) -> Arrays:
        x, dy = self._by_pixel(t, t.x), self._by_pixel(t, t.dy)
        dx, dgrid = t.xp.zeros_like(x), t.xp.zeros((len(dy), len(self.size)), dy.dtype)
        for rows, taps in self._neighbours(t):
            weights = [tap.weight.ravel() for tap in taps]
            if t.dx is not None:
                weight: Array = math.prod(weights)
                t.xp.add.at(dx, rows, dy * weight[:, None])
            if t.bottom_diffs[1] is not None and self.mode != "NEAREST":
                dweight = (dy * x.take(rows, 0)).sum(1)
                for axis, tap in enumerate(taps):
                    others = math.prod(weights[:axis] + weights[axis + 1 :])
                    dgrid[:, -1 - axis] += dweight * others * tap.slope.ravel()
        return [self._by_channel(t, dx), dgrid]

    def temporary_elements(self) -> int:
        tables = (4 * TAPS[self.mode] + 8) * math.prod(self.bottoms[1])
        return super().temporary_elements() + 2 * self.elements() + tables


def _cubic(past: Array, step: int) -> tuple[Array, Array]:
    """The weight and slope of the pixel that is `step` after the one which a point is just past."""
    a, sign = SHARPNESS, 1 if step <= 0 else -1
    d = sign * (past - step)  # their distance
    if step in (0, 1):
        return ((a + 2) * d - (a + 3)) * d * d + 1, sign * (3 * (a + 2) * d - 2 * (a + 3)) * d
    return a * (((d - 5) * d + 8) * d - 4), sign * a * ((3 * d - 10) * d + 8)
