"""Plans one operation of `kernels/strided.cu` at set-up, and launches it when called."""

from __future__ import annotations

import functools
from typing import Any

from layertime.backends.cuda.base import GpuKernel
from layertime.backends.cuda.sources import enumerator
from layertime.backends.cuda.teams import Teams
from layertime.backends.cuda.views import ABSENT, Axis, View, of_axes
from layertime.layers.base import Array, Shape
from layertime.layers.broadcasting import broadcast_shape
from layertime.units import ceil_div

OPERANDS = 3
TILE = 32


class Strided:
    """out = factor · operation(operands), summed along the axes on which `out` would broadcast.

    `out` is dense in some order of its axes. If anything is summed, so is the first operand, and
    it has the whole shape.
    """

    def __init__(
        self,
        kernel: GpuKernel[Any],
        operation: str,
        out: View,
        *operands: View,
        factor: float = 1,
        reduction: str = "SUM",
    ) -> None:
        self.kernel, self.factor = kernel, factor
        shape: Shape = functools.reduce(_together, [view.shape for view in operands], out.shape)
        sums = out.size < View.dense(shape).size or reduction != "SUM"
        out, views = out.broadcast_to(shape), [view.broadcast_to(shape) for view in operands]
        self.teams: Teams | None = None
        self.tiles: tuple[int, tuple[Any, ...]] | None = None
        if sums:
            axes = [axis for axis, stride in enumerate(out.strides) if stride == 0]
            self.teams = Teams(kernel, views[0], axes)
            arguments = [self.teams.by_value(view) for view in views]
            self.ending = (enumerator(reduction), self.teams.by_set(out))
        else:
            views = [view.transpose(out.memory_order()) for view in views]
            arguments = [view.argument() for view in views]
            if operation == "COPY" and factor == 1:
                self.tiles = _tiles(views[0])
        self.constants = (enumerator(operation), *arguments, *[ABSENT] * (OPERANDS - len(views)))

    def __call__(self, out: Array, *operands: Array) -> None:
        launch = self.kernel.launch
        arguments = (out, *operands, *[None] * (OPERANDS - len(operands)), self.factor)
        arguments += self.constants
        if self.teams:
            self.teams.launch("reduce_values", 1, *arguments, *self.ending, writes_terms=False)
        elif self.tiles:
            blocks, geometry = self.tiles
            launch.blocks("transpose_tiles", blocks, operands[0], out, *geometry)
        else:
            launch.each("map_values", out.size, *arguments)


def _together(first: Shape, second: Shape) -> Shape:
    shape = broadcast_shape(first, second)
    assert shape is not None
    return shape


def _tiles(source: View) -> tuple[int, tuple[Any, ...]] | None:
    """The blocks and the geometry of a copy by tiles, if it transposes."""
    read = source.merged()
    innermost = next((place for place, axis in enumerate(read) if axis.stride == 1), 0)
    rows, columns = read[0].size, read[innermost].size
    if innermost == 0 or read[0].stride == 0:
        return None
    if min(rows, TILE) * min(columns, TILE) < TILE * TILE // 4:  # most threads would stand idle
        return None
    target = View.dense(of_axes(read).shape)
    written = [Axis(*axis) for axis in zip(target.shape[::-1], target.strides[::-1], strict=True)]
    matrices = [of_axes(axes[1:innermost] + axes[innermost + 1 :]) for axes in (read, written)]
    blocks = matrices[0].size * ceil_div(rows, TILE) * ceil_div(columns, TILE)
    pitches = (read[0].stride, written[innermost].stride)
    return blocks, (*(view.argument() for view in matrices), rows, columns, *pitches)
