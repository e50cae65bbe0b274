"""A convolution's bias as a pass of its own, for an engine that computes only the products."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from layertime.backends.cpu.base import LEAST_SHARED, PIECE, CpuKernel, PartialSums, nhwc, repeated
from layertime.backends.cpu.convolution import add_bias
from layertime.backends.cpu.team import Worker
from layertime.backends.device import UNBILLED
from layertime.layers.base import Tensors
from layertime.layers.convolution import Convolution


class ConvolutionBias(CpuKernel[Convolution]):
    def declare(self) -> None:
        batch, self.filters, height, self.width = self.layer.conv.output_shape
        row_length = self.width * self.filters
        rows = self.team.split(batch * height, PIECE // row_length, LEAST_SHARED // row_length)
        self.pieces = [slice(part.start * self.width, part.stop * self.width) for part in rows]
        if self.step.wanted.bias:
            self.ones = self.scratch(max(p.stop - p.start for p in self.pieces), kept=True)
            self.sums = PartialSums(self, self.filters, len(self.pieces))

    def prepare(self, t: Tensors) -> None:
        if self.step.wanted.bias:
            self.ones.array.fill(1)

    def forward(self, t: Tensors) -> None:
        pixels, bias_row = nhwc(t.y).reshape(-1, self.filters), repeated(t.b, self.width)
        with self._waits_unbilled():
            self.team.run(
                lambda worker, piece: add_bias(worker, pixels[piece], bias_row), self.pieces
            )

    def backward(self, t: Tensors) -> None:
        pixels = nhwc(t.dy).reshape(-1, self.filters)

        def task(worker: Worker, piece: slice) -> None:
            ones = self.ones.array[: piece.stop - piece.start]
            np.matmul(ones, pixels[piece], out=self.sums.term(worker))
            self.sums.add(worker)
            worker.lap("bias")

        self.sums.start()
        with self._waits_unbilled():
            self.team.run(task, self.pieces)
            self.sums.finish(t.db, "bias")

    @contextlib.contextmanager
    def _waits_unbilled(self) -> Iterator[None]:
        """A built-in engine's threads are already at work when they come to the bias.

        Here they must be woken, which can take milliseconds while BLAS's own threads still spin.
        """
        stages = self.team.stages
        earlier = stages.pop("wait", None)
        yield
        stages[UNBILLED] = stages.get(UNBILLED, 0) + stages.pop("wait", 0)
        if earlier is not None:
            stages["wait"] = earlier
