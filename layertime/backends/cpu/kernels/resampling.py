"""Resizing, one axis after the other. Along one axis it is a product with a banded matrix.

A few rows of that matrix have only a few columns that are not zero, and BLAS multiplies by such a
block in one pass. Where each output is just one input, as in nearest resizing, it is a copy.
Unpooling resizes too, but to places that a mask gives.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from layertime.backends.cpu.base import LEAST_SHARED, PIECE, CpuKernel, flat, nhwc, reduce_into
from layertime.backends.cpu.grid import Box, Boxes
from layertime.backends.cpu.kernels.moves import Copier, filled
from layertime.backends.cpu.threads import Worker
from layertime.backends.kernel import Stages
from layertime.graph.plan import Step
from layertime.layers.base import Array, Shape, Tensors, around
from layertime.layers.resize import Interp, Resize, Table, Upsample
from layertime.layers.selecting import Gather
from layertime.layers.work import WHOLE, Work
from layertime.support.units import ceil_div

BLOCK_OUTPUTS = 2**13  # a smaller product is not worth a call of BLAS
BLOCK_SIDE = 32  # a larger block would be mostly zeros
LEAST_BLOCK_ROWS = 4
LONGEST_RUN = 2  # that additions sum faster than a product does
MOST_PLACES = 256  # of a Gather
LINE = 16  # channels: threads that wrote to the same cache lines would hold each other up


class ResamplingKernel(CpuKernel[Resize | Interp | Upsample | Gather]):
    @classmethod
    def supports(cls, step: Step) -> bool:
        layer, bottom, top = step.layer, step.bottoms[0], step.tops[0]
        assert isinstance(layer, Resize | Interp | Upsample | Gather)
        if isinstance(layer, Gather) and step.runs_backward and len(layer.indices) > MOST_PLACES:
            return False  # places in any order make no band
        in_order = bottom.is_row_major and top.is_row_major
        return bool(layer.resized_axes) and (layer.keeps_layout or layer.on_images or in_order)

    def declare(self) -> None:
        bottom, axes = self.step.bottoms[0], self.layer.resized_axes
        top = self.layer.listed if isinstance(self.layer, Gather) else self.layer.tops[0]
        self.order = list(range(len(top)))
        if not (bottom.is_row_major and self.step.tops[0].is_row_major):
            self.order.append(self.order.pop(1))  # channels last
        self.shapes: list[Shape] = [bottom.shape]  # before and after each axis
        for axis in axes:
            self.shapes.append((*self.shapes[-1][:axis], top[axis], *self.shapes[-1][axis + 1 :]))
        self.between = [self.scratch(math.prod(shape)) for shape in self.shapes[1:-1]]
        self.traits = ("several_passes",) if self.between else ()

    def prepare(self, t: Tensors) -> None:
        self.forwards, self.backwards = [], []
        for axis, shape in zip(self.layer.resized_axes, self.shapes, strict=False):
            stored = tuple(shape[each] for each in self.order)
            outer, length, inner = around(stored, self.order.index(axis))
            table = self.layer.table(axis)
            self.forwards.append(Mixer(self, table, outer, inner))
            if self.step.runs_backward:
                self.backwards.append(Mixer(self, table.transposed(length), outer, inner))

    def _chain(self, bottom: Array, top: Array) -> list[Array]:
        return [bottom.ravel("K"), *(buffer.array for buffer in self.between), top.ravel("K")]

    def forward(self, t: Tensors) -> None:
        arrays = self._chain(t.x, t.y)
        for stage, mix in enumerate(self.forwards):
            mix(arrays[stage], arrays[stage + 1])

    def backward(self, t: Tensors) -> None:
        arrays = self._chain(t.dx, t.dy)
        for stage, mix in reversed(list(enumerate(self.backwards))):
            mix(arrays[stage + 1], arrays[stage])

    def forward_stages(self) -> Stages:
        return self._with_maps_between(self.forward_work())

    def backward_stages(self) -> Stages:
        return self._with_maps_between(self.backward_work())

    def _with_maps_between(self, work: Work) -> Stages:
        written = sum(math.prod(buffer.shape) for buffer in self.between)
        return {WHOLE: replace(work, values=work.values + 2 * written)}


class Block(NamedTuple):
    outputs: slice
    inputs: slice
    shares: Array  # outputs × inputs


class Mixer:
    """Applies a table along the middle axis of outer × length × inner values."""

    def __init__(self, kernel: CpuKernel[Any], table: Table, outer: int, inner: int) -> None:
        self.table = table
        terms, outputs = table.places.shape
        self.outer, self.inner = outer, inner
        self.boxes = Boxes(kernel.thread_pool, (outer, outputs, inner), (0, 1), PIECE, LEAST_SHARED)
        unweighted = bool((table.shares == 1).all())
        self.copies = unweighted and terms == 1
        # The gradient of repeating each pixel is the sum of each run of pixels.
        in_runs = np.array_equal(np.sort(table.places, 0).T.ravel(), np.arange(terms * outputs))
        self.adds = unweighted and in_runs and terms <= LONGEST_RUN
        self.blocks: dict[int, list[Block]] = {}  # for each range of outputs, by its start
        spacing = ceil_div(int(table.places.max()) + 1, outputs)  # inputs for each output
        rows = max(min(BLOCK_OUTPUTS // inner, BLOCK_SIDE // spacing), LEAST_BLOCK_ROWS)
        for box in self.boxes.all:
            part = box.slices[1]
            if not (self.copies or self.adds) and part.start not in self.blocks:
                self.blocks[part.start] = [
                    self._block(slice(start, min(start + rows, part.stop)), kernel.dtype)
                    for start in range(part.start, part.stop, rows)
                ]

    def _block(self, outputs: slice, dtype: Any) -> Block:
        places, shares = self.table.places[:, outputs], self.table.shares[:, outputs]
        terms, rows = np.nonzero(shares)
        read = places[terms, rows]
        inputs = slice(read.min(), read.max() + 1) if len(read) else slice(0, 0)
        matrix = np.zeros((outputs.stop - outputs.start, inputs.stop - inputs.start), dtype)
        np.add.at(matrix, (rows, read - inputs.start), shares[terms, rows])
        return Block(outputs, inputs, matrix)

    def __call__(self, source: Array, target: Array) -> None:
        source, target = (a.reshape(self.outer, -1, self.inner) for a in (source, target))

        def task(worker: Worker, box: Box) -> None:
            outer, part, _ = box.slices
            x, y = source[outer], target[outer]
            if self.copies:  # in the default mode, `take` would go through a buffer
                x.take(self.table.places[0, part], 1, y[:, part], mode="clip")
            elif self.adds:
                run = len(self.table.places)
                x = x[:, part.start * run : part.stop * run]
                reduce_into([x[:, term::run] for term in range(run)], y[:, part])
            elif self.inner == 1:
                for outputs, inputs, shares in self.blocks[part.start]:
                    np.matmul(x[:, inputs, 0], shares.T, out=y[:, outputs, 0])
            else:
                for outputs, inputs, shares in self.blocks[part.start]:
                    np.matmul(shares, x[:, inputs], out=y[:, outputs])

        self.boxes.run(task)


class UnpoolingKernel(CpuKernel[Upsample]):
    """Of values sent to one place the last stays, so one thread goes through a map in order."""

    traits = ("indexing", "several_passes")

    @classmethod
    def supports(cls, step: Step) -> bool:
        assert isinstance(step.layer, Upsample)
        return step.layer.unpools

    def declare(self) -> None:
        batch, self.channels, *size = self.layer.bottoms[0]
        self.copy, self.top_pixels = Copier(self.thread_pool), math.prod(self.layer.tops[0][2:])
        # Long runs of channels are faster, so they are cut only to occupy the threads.
        shape = (batch, ceil_div(self.channels, LINE), LINE * math.prod(size))
        self.boxes = Boxes(self.thread_pool, shape, (0, 1), math.prod(shape), LEAST_SHARED // 2)
        self.most_pixels = min(max(PIECE // 4 // self.channels, 1), math.prod(size))
        self.places = self.per_worker(self.most_pixels * self.channels, np.intp)

    def _pieces(
        self, worker: Worker, box: Box, small: Array, mask: Array
    ) -> Iterator[tuple[Array, Array]]:
        """Parts of the small map, each with its values' places in the flat large one."""
        images, lines, _ = box.slices
        part = slice(lines.start * LINE, lines.stop * LINE)
        small, mask = (nhwc(a).reshape(len(a), -1, self.channels) for a in (small, mask))
        for image in range(images.start, images.stop):
            first_pixel = np.arange(self.channels)[part] + image * self.top_pixels * self.channels
            for start in range(0, mask.shape[1], self.most_pixels):
                index = (image, slice(start, start + self.most_pixels), part)
                places = self.places.like(worker, mask[index])
                np.copyto(places, mask[index], casting="unsafe")
                if places.min() < 0 or places.max() >= self.top_pixels:
                    places.clip(0, self.top_pixels - 1, out=places)
                places *= self.channels
                places += first_pixel
                yield small[index], places

    def forward(self, t: Tensors) -> None:
        y = flat(t.y)

        def task(worker: Worker, box: Box) -> None:
            for x, places in self._pieces(worker, box, t.x, t.bottoms[1]):
                y[places.ravel()] = x.ravel()

        self.copy(*filled([y]))
        self.boxes.run(task)

    def backward(self, t: Tensors) -> None:
        dy = flat(t.dy)

        def task(worker: Worker, box: Box) -> None:
            for dx, places in self._pieces(worker, box, t.dx, t.bottoms[1]):
                dy.take(places, out=dx, mode="clip")

        self.boxes.run(task)
