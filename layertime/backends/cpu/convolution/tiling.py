"""How a transformed convolution cuts its map into tiles, and a strided one into subgrids too."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from layertime.layers.base import Array
from layertime.layers.window import ConvShape, Window
from layertime.support.units import ceil_div

# Rough costs in units of one GEMM FLOP. They only rank tilings; -conv auto measures engines.
COST_OF_WRITING = 35  # one element, by a small GEMM
COST_OF_A_WEIGHT = 70  # one transformed weight, which has to come from memory
LEAST_SAVING_FROM_SUBGRIDS = 1.5


class Axis(NamedTuple):
    """The tiles along one axis, after any stride has been split into subgrids."""

    taps: int
    length: int  # of the transform
    inputs: int
    outputs: int
    tiles: int
    wrapped_pad: int = 0  # padding that the transform supplies, so that none is copied


class Transform(NamedTuple):
    """Tile to planes, in two steps: `down` mixes rows, then `across[i]` makes plane row i."""

    down: Array
    across: Array


class Method(Hashable, Protocol):
    parts: int  # real numbers in one value between the two steps

    def axes(
        self, taps: int, size: int, pad: int | None, outputs: int, down: bool
    ) -> Iterable[Axis]:
        """The ways to tile one axis. `pad` is None if the transform must not supply it."""

    def is_accurate(self, rows: Axis, columns: Axis) -> bool: ...

    def plane_grid(self, rows: Axis, columns: Axis) -> tuple[int, int]: ...

    def matrices(self, rows: Axis, columns: Axis) -> tuple[Transform, Array, Transform]:
        """B, G and the transpose of A, in float64. Plane 0 must add 1 to every output."""

    def describe(self, rows: Axis, columns: Axis) -> str: ...


@dataclass(frozen=True)
class Tiling:
    method: Method
    axes: tuple[Axis, Axis]
    window: Window

    @property
    def planes(self) -> int:
        return math.prod(self.method.plane_grid(*self.axes))

    @property
    def room(self) -> int:
        """The most values that one tile of one channel takes on its way to the planes."""
        rows, columns = self.axes
        height = max(rows.length + 1, rows.outputs)
        return height * max(columns.length, columns.outputs)

    @property
    def subgrids(self) -> int:
        return math.prod(self.window.stride)

    @property
    def tiles(self) -> int:
        """In one image."""
        return math.prod(axis.tiles for axis in self.axes)

    def describe(self) -> str:
        text = self.method.describe(*self.axes)
        return f"{text}, {self.subgrids} subgrids" if self.subgrids > 1 else text

    def input_window(self) -> Window:
        axes = list(zip(self.axes, self.window.stride, self.window.pad, strict=True))
        return Window(
            kernel=tuple(axis.inputs * stride for axis, stride, _ in axes),
            stride=tuple(axis.outputs * stride for axis, stride, _ in axes),
            pad=tuple(pad - axis.wrapped_pad for axis, _, pad in axes),
            dilation=(1, 1),
        )

    def transforms(self, dtype: Any) -> tuple[Transform, Array, Transform]:
        b, g, a = self.method.matrices(*self.axes)
        b, a = (Transform(*(np.ascontiguousarray(m, dtype) for m in pair)) for pair in (b, a))
        return b, np.ascontiguousarray(g, dtype), a

    # The FLOPs of each stage, for the whole batch. `writing` adds a cost for each value written.

    def input_flops(self, conv: ConvShape, writing: int = 0) -> int:
        rows, columns = self.axes
        tiles = conv.batch * self.tiles * conv.channels * self.subgrids
        return tiles * self._tile_flops(rows.inputs, columns.inputs, writing)

    def output_flops(self, conv: ConvShape, writing: int = 0) -> int:
        rows, columns = self.axes
        tiles = conv.batch * self.tiles * conv.filters
        return tiles * self._tile_flops(rows.outputs, columns.outputs, writing)

    def weight_flops(self, conv: ConvShape) -> int:
        rows, columns = self.axes
        return 2 * rows.taps * columns.taps * self.transformed_weights(conv)

    def gemm_flops(self, conv: ConvShape) -> int:
        return 2 * conv.batch * self.tiles * self.transformed_weights(conv)

    def transformed_weights(self, conv: ConvShape) -> int:
        return self.planes * conv.group_channels * self.subgrids * conv.filters

    def _tile_flops(self, height: int, width: int, writing: int) -> int:
        parts = self.method.parts
        halfway_rows = self.method.plane_grid(*self.axes)[0] * parts
        down = halfway_rows * width * (2 * height + writing)
        return down + self.planes * (2 * parts * width + writing)

    def estimated_cost(self, conv: ConvShape, has_fixed_weights: bool) -> int:
        """Roughly, for forward and both gradients; or for forward, with the weights transformed."""
        if has_fixed_weights:
            return (
                self.output_flops(conv, COST_OF_WRITING)
                + self.input_flops(conv, COST_OF_WRITING)
                + self.gemm_flops(conv)
                + self.transformed_weights(conv) * COST_OF_A_WEIGHT
            )
        return (
            self.output_flops(conv, COST_OF_WRITING)
            + 2 * self.input_flops(conv, COST_OF_WRITING)
            + 2 * self.weight_flops(conv)
            + 3 * self.gemm_flops(conv)
            + 3 * self.transformed_weights(conv) * COST_OF_A_WEIGHT
        )


@lru_cache(maxsize=4096)
def best_tiling(method: Method, conv: ConvShape, has_fixed_weights: bool) -> Tiling | None:
    """The cheapest tiling, or None where the method does not apply or cannot pay."""
    window = conv.window
    taps = [ceil_div(k, stride) for k, stride in zip(window.kernel, window.stride, strict=True)]
    if window.dilation != (1, 1) or max(taps) == 1:
        return None
    choices = [
        method.axes(
            taps[axis],
            conv.size[axis],
            window.pad[axis] if window.stride[axis] == 1 else None,
            conv.output_size[axis],
            down=axis == 0,
        )
        for axis in (0, 1)
    ]
    pairs = [(rows, columns) for rows, columns in itertools.product(*choices)]
    tilings = [Tiling(method, pair, window) for pair in pairs if method.is_accurate(*pair)]
    best = min(
        tilings, key=lambda tiling: tiling.estimated_cost(conv, has_fixed_weights), default=None
    )
    if best is None or window.stride == (1, 1):
        return best
    products = best.planes * best.tiles * best.subgrids
    return best if conv.pixels * window.taps >= LEAST_SAVING_FROM_SUBGRIDS * products else None


# Turns a strided convolution into an unstrided one with more channels.
#
# At stride 2, a kernel's even taps meet only even pixels, and its odd taps only odd ones. So the
# map falls into 2 × 2 subgrids, each with a small kernel of its own, and the results add up just as
# those of channels do. At stride 1 there is one subgrid, and all of this is a view.


def pair_taps(weights: Array, unstrided: Array, tiling: Tiling) -> list[tuple[Array, Array]]:
    """For each subgrid: its taps in the weights, and their place in the unstrided kernel."""
    _, _, channels, filters = weights.shape
    (rows, columns), (down, across) = tiling.axes, tiling.window.stride
    split = unstrided.reshape(rows.taps, columns.taps, down, across, channels, filters)
    pairs = []
    for dy, dx in np.ndindex(down, across):
        taps = weights[dy::down, dx::across]
        height, width, _, _ = taps.shape
        pairs.append((taps, split[:height, :width, dy, dx]))
    return pairs
