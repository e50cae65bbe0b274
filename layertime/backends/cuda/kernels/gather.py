"""Layers that pick, pad or resize, by `gather.cu`. Each only gives a table for each axis."""

from __future__ import annotations

from typing import Any

import numpy as np

from layertime.backends.cuda.base import GpuKernel
from layertime.backends.kernel import LayerT, UnsupportedError
from layertime.graph.plan import Step
from layertime.layers.base import Array, Shape, Tensors
from layertime.layers.resize import Interp, Resize, Table, Upsample
from layertime.layers.selecting import Gather, Pad
from layertime.layers.shaping import Cutting, Mirroring

MOST_TABLES = 5
LONGEST_AXIS = 2**24  # the tables are made before the net is known to fit in memory
NOWHERE = -1
Tables = dict[int, Table]  # by axis; the others stay as they are


class Lookup:
    """One direction's tables, packed for the kernel. `order` lists the axes, outermost first."""

    def __init__(self, kernel: GpuKernel[Any], source: Shape, order: Shape, tables: Tables) -> None:
        self.kernel = kernel
        axes: list[list[int]] = []  # the fields of each `struct Table`
        places, shares = [np.zeros(0)], [np.zeros(0)]
        for axis in reversed(order):
            if axis in tables:
                table = tables[axis]
                terms, outputs = table.places.shape
                axes.append([outputs, source[axis], terms, sum(map(len, places))])
                places.append(np.where(table.shares == 0, NOWHERE, table.places).ravel())
                shares.append(table.shares.ravel())
            elif axes and axes[-1][2] == 0:  # neighbours without tables count as one
                axes[-1][0] = axes[-1][1] = axes[-1][0] * source[axis]
            elif source[axis] > 1:
                axes.append([source[axis], source[axis], 0, 0])
        if len(axes) > MOST_TABLES:
            raise UnsupportedError(f"the kernel takes at most {MOST_TABLES} axes")
        axes += [[1, 1, 0, 0]] * (MOST_TABLES - len(axes))
        self.axes = tuple(field for fields in axes for field in fields)
        self.entries = (np.concatenate(places), np.concatenate(shares))
        self.places = kernel.scratch(len(self.entries[0]), dtype=np.int32, constant=True)
        self.shares = kernel.scratch(len(self.entries[1]), dtype=kernel.wide, constant=True)

    def upload(self) -> None:
        for buffer, values in zip((self.places, self.shares), self.entries, strict=True):
            if values.size:
                self.kernel.device.upload(buffer.array, values)

    def __call__(self, source: Array, out: Array, fill: float = 0) -> None:
        arrays = (source, out, self.places.array, self.shares.array)
        self.kernel.launch.each("gather", out.size, *arrays, fill, self.axes)


class Gathering(GpuKernel[LayerT]):
    traits = ("indexing",)
    fill = 0.0

    def tables(self) -> Tables:
        raise NotImplementedError

    def declare(self) -> None:
        bottom, top = self.step.bottoms[0], self.step.tops[0]
        self.shape = bottom.shape
        if max(bottom.shape + top.shape, default=1) > LONGEST_AXIS:
            raise UnsupportedError("an axis is too long for a table")
        if self.is_channels_last(bottom) != self.is_channels_last(top):
            self.require_caffe_order(bottom, top)
        order = self.stored_axes(bottom)
        tables = {
            axis: table
            for axis, table in self.tables().items()
            if not _changes_nothing(table, self.shape[axis])
        }
        self.lookups = [Lookup(self, self.shape, order, tables)]
        if self.step.runs_backward:
            sizes = dict(enumerate(self.shape))
            transposed = {axis: table.transposed(sizes[axis]) for axis, table in tables.items()}
            sizes |= {axis: table.places.shape[1] for axis, table in tables.items()}
            self.lookups.append(Lookup(self, tuple(sizes.values()), order, transposed))

    def prepare(self, t: Tensors) -> None:
        for lookup in self.lookups:
            lookup.upload()

    def forward(self, t: Tensors) -> None:
        self.lookups[0](t.x, t.y, self.fill)

    def backward(self, t: Tensors) -> None:
        self.lookups[1](t.dy, t.dx)


def picking(places: Array) -> Table:
    """Each output is a copy of one place, or reads NOWHERE."""
    row = np.asarray(places, np.int64)[None]
    return Table(row, (row != NOWHERE).astype(np.float64))


def _changes_nothing(table: Table, length: int) -> bool:
    return np.array_equal(table.places, [np.arange(length)]) and bool((table.shares == 1).all())


class CuttingKernel(Gathering[Cutting]):
    """Crop and StridedSlice."""

    def tables(self) -> Tables:
        parts = enumerate(self.layer.kept)
        return {axis: picking(np.arange(self.shape[axis])[part]) for axis, part in parts}


class MirroringKernel(Gathering[Mirroring]):
    def tables(self) -> Tables:
        return {axis: picking(np.arange(self.shape[axis])[::-1]) for axis in self.layer.axes}


class GatherKernel(Gathering[Gather]):
    def tables(self) -> Tables:
        if not self.layer.keeps_layout:  # the top's axes are not the bottom's
            self.require_caffe_order(*self.step.bottoms, *self.step.tops)
        return {self.layer.along: self.layer.table(self.layer.along)}


class PadKernel(Gathering[Pad]):
    def tables(self) -> Tables:
        layer, tables = self.layer, {}
        self.fill = layer.config["value"]
        how: dict[str, Any] = {"mode": layer.mode.lower()}  # NumPy has the same four
        if layer.mode == "CONSTANT":
            how["constant_values"] = NOWHERE
        for axis, (kept, inside) in enumerate(zip(layer.kept, layer.inside, strict=True)):
            borders = (inside.start, layer.tops[0][axis] - inside.stop)
            tables[axis] = picking(np.pad(np.arange(kept.start, kept.stop), borders, **how))
        return tables


class ResamplingKernel(Gathering[Resize | Interp | Upsample]):
    @classmethod
    def supports(cls, step: Step) -> bool:
        """Not an Upsample with a mask, whose places depend on the data."""
        return not (isinstance(step.layer, Upsample) and step.layer.unpools)

    def tables(self) -> Tables:
        return {axis: self.layer.table(axis) for axis in self.layer.resized_axes}
