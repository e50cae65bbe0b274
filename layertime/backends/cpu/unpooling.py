"""SegNet's pair: max pooling that tells where each maximum was, and putting values back there."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from layertime.backends.cpu.base import LEAST_SHARED, PIECE, CpuKernel, flat, nhwc, take
from layertime.backends.cpu.boxes import Box, Boxes
from layertime.backends.cpu.copying import Copier, filled
from layertime.backends.cpu.pooling import DisjointMaxPooling, MaxPooling
from layertime.backends.cpu.slider import Piece
from layertime.backends.cpu.team import Worker
from layertime.graph.plan import Step
from layertime.layers.base import Array, Tensors
from layertime.layers.pooling import Pooling
from layertime.layers.resampling import Upsample
from layertime.units import ceil_div

LINE = 16  # channels: threads that wrote to the same cache lines would hold each other up


class MaskedMaxPooling(MaxPooling):
    @classmethod
    def supports(cls, step: Step) -> bool:
        assert isinstance(step.layer, Pooling)
        alone = replace(step, layer=step.layer.without_mask())
        return len(step.tops) == 2 and super().supports(alone)

    def declare(self) -> None:
        super().declare()
        self.counters = self.per_worker(3 * self.most_outputs, np.uint8)
        self.tap_rows = self.per_worker(self.most_outputs, np.uint8)

    def prepare(self, t: Tensors) -> None:
        super().prepare(t)
        first_taps = np.zeros(self.layer.pool.output_size, np.intp)
        self.first_places = self.layer.pool.places(np, first_taps).astype(self.dtype)[..., None]

    def forward(self, t: Tensors) -> None:
        x, y, mask = nhwc(t.x), nhwc(t.y), nhwc(t.tops[1])
        _, kernel_width = self.window.kernel
        skipped = self.dtype.type(self.slider.width - kernel_width)  # from a tap's row to the next

        def task(worker: Worker, piece: Piece) -> None:
            padded = self.slider.load(worker, x, piece, -math.inf)
            maxima, places = y[piece.images, piece.rows], mask[piece.images, piece.rows]
            self.reduce(worker, padded, piece, maxima, np.maximum)
            taps = self._winners(worker, self.slider.windows(padded, piece), maxima)
            rows = take(self.tap_rows, worker, len(taps))
            if self.window.kernel[0] > 1:
                np.floor_divide(taps, kernel_width, out=rows)
            else:
                rows[...] = 0
            np.multiply(rows.reshape(places.shape), skipped, out=places)
            places += taps.reshape(places.shape)
            places += self.first_places[piece.rows]

        self.team.run(task, self.pieces.all)


class MaskedDisjointMaxPooling(MaskedMaxPooling, DisjointMaxPooling):
    """With the faster backward for windows that do not overlap."""


class UnpoolingKernel(CpuKernel[Upsample]):
    """Of values sent to one place the last stays, so one thread goes through a map in order."""

    traits = ("indexing", "several_passes")

    @classmethod
    def supports(cls, step: Step) -> bool:
        assert isinstance(step.layer, Upsample)
        return step.layer.unpools

    def declare(self) -> None:
        batch, self.channels, *size = self.layer.bottoms[0]
        self.copy, self.top_pixels = Copier(self.team), math.prod(self.layer.tops[0][2:])
        # Long runs of channels are faster, so they are cut only to occupy the threads.
        shape = (batch, ceil_div(self.channels, LINE), LINE * math.prod(size))
        self.boxes = Boxes(self.team, shape, (0, 1), math.prod(shape), LEAST_SHARED // 2)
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
                places = take(self.places, worker, *mask[index].shape)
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
        self.team.run(task, self.boxes.all)

    def backward(self, t: Tensors) -> None:
        dy = flat(t.dy)

        def task(worker: Worker, box: Box) -> None:
            for dx, places in self._pieces(worker, box, t.dx, t.bottoms[1]):
                dy.take(places, out=dx, mode="clip")

        self.team.run(task, self.boxes.all)
