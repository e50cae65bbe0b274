"""What surrounds a CPU engine's three products: deconvolution, the bias and a fused epilogue."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from layertime.backends.cpu.base import (
    LEAST_SHARED,
    PIECE,
    CpuKernel,
    PartialSums,
    Threaded,
    flat,
    nhwc,
    repeated,
)
from layertime.backends.cpu.kernels.formulas import formula_of, has_formula
from layertime.backends.cpu.threads import Worker
from layertime.backends.cpu.windows import Piece
from layertime.backends.device import UNBILLED
from layertime.backends.fused import FusedConvolutionKernel
from layertime.backends.kernel import Stages
from layertime.graph.plan import Step
from layertime.layers.axes import rearranged
from layertime.layers.base import Array, Tensors
from layertime.layers.convolution import Convolution, Deconvolution
from layertime.layers.fused import FusedConvolution

MOST_PADDING = 16  # times the pixels that a map and its windows hold
SMALL_MAP = 2**14  # pixels; up to here any padding is affordable

Epilogue = Callable[[Worker, slice], None]  # on a range of the batch's rows


def taps_first(weights: Array) -> Array:
    """Weights or their gradient, with their axes as they are stored. None stays None."""
    if weights is None:
        return None
    return rearranged(weights, "filter channel row column -> row column channel filter")


def flipped(w: Array, groups: int) -> Array:
    """Taps-first weights after half a turn, with each group's channels and filters exchanged."""
    rows, columns, channels, _ = w.shape
    split = w[::-1, ::-1].reshape(rows, columns, channels, groups, -1)
    exchanged = rearranged(split, "i j channel group filter -> i j filter group channel")
    return exchanged.reshape(rows, columns, -1, groups * channels)


def add_bias(worker: Worker, outputs: Array, bias_row: Array) -> None:
    """The row may repeat the bias: NumPy is faster with a long inner loop."""
    rows = outputs.reshape(-1, len(bias_row))
    rows += bias_row
    worker.lap("bias")


def bias_gradient(kernel: CpuKernel[Any], dy: Array, db: Array) -> None:
    """In a pass of its own over channels-last maps, unless `db` is None."""
    if db is not None:
        pixels = flat(dy).reshape(-1, len(db))
        kernel.multiply(np.ones((1, len(pixels)), kernel.dtype), pixels, db[None], "bias")


class ConvolutionKernel(CpuKernel[Convolution]):
    """`convolve` and `gradients` take maps as N, H, W, C and weights with their taps first."""

    # Whether `convolve` calls `finish` for every output.
    finishes_pieces = False
    _epilogue: Epilogue | None = None

    @classmethod
    def supports(cls, step: Step) -> bool:
        if not (isinstance(step.layer, Convolution) and step.layer.is_planar):
            return False
        # These kernels make the padding, which a huge stride or dilation then steps over.
        conv = step.layer.conv
        used = math.prod(conv.size) + conv.window.taps * conv.pixels
        return math.prod(conv.window.padded_size(conv.size)) <= max(MOST_PADDING * used, SMALL_MAP)

    def declare(self) -> None:
        self.conv = self.layer.conv
        self.is_deconvolution = isinstance(self.layer, Deconvolution)
        # The stages that `convolve`'s product and dx's product are billed to.
        self.y_stage, self.dx_stage = "gemm", "data_gemm"
        if self.is_deconvolution:
            self.y_stage, self.dx_stage = "data_gemm", "gemm"

    def convolve(self, x: Array, w: Array, bias: Array, y: Array) -> None:
        raise NotImplementedError

    def gradients(self, x: Array, w: Array, dy: Array, dx: Array, dw: Array, db: Array) -> None:
        """Fill whichever of dx, dw and db is not None."""
        raise NotImplementedError

    def finish(self, worker: Worker, images: slice, rows: slice) -> None:
        """These outputs are complete: whole images, or some rows of one. Runs any epilogue."""
        if self._epilogue:
            height = self.conv.output_size[0]
            last = (images.stop - 1) * height + min(rows.stop, height)
            self._epilogue(worker, slice(images.start * height + rows.start, last))

    def add_bias_and_finish(self, worker: Worker, piece: Piece, bias_row: Array, y: Array) -> None:
        if bias_row is not None:
            add_bias(worker, y[piece.images, piece.rows], bias_row)
        self.finish(worker, piece.images, piece.rows)

    def forward(self, t: Tensors, epilogue: Epilogue | None = None) -> None:
        self._epilogue = epilogue
        x, w, y = nhwc(t.x), taps_first(t.w), nhwc(t.y)
        if not self.is_deconvolution:
            self.convolve(x, w, t.b, y)
            return
        # A deconvolution's forward is a convolution's data gradient, and the other way round.
        self.gradients(x=None, w=w, dy=x, dx=y, dw=None, db=None)
        if t.b is not None:
            bias_row = repeated(t.b, y.shape[2])
            self.thread_pool.run(lambda worker, image: add_bias(worker, image, bias_row), list(y))

    def backward(self, t: Tensors) -> None:
        x, w, dy = nhwc(t.x), taps_first(t.w), nhwc(t.dy)
        dx, dw = nhwc(t.dx), taps_first(t.dw)
        if not self.is_deconvolution:
            self.gradients(x, w, dy, dx, dw, t.db)
            return
        bias_gradient(self, dy, t.db)
        if dw is not None:
            self.gradients(x=dy, w=w, dy=x, dx=None, dw=dw, db=None)
        if dx is not None:
            self.convolve(dy, w, None, dx)


class ConvolutionBias(CpuKernel[Convolution]):
    """For a plug-in, whose functions leave the bias out."""

    def declare(self) -> None:
        batch, self.filters, height, self.width = self.layer.conv.output_shape
        row_length = self.width * self.filters
        rows = self.thread_pool.split(
            batch * height, PIECE // row_length, LEAST_SHARED // row_length
        )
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
            self.thread_pool.run(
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
            self.thread_pool.run(task, self.pieces)
            self.sums.finish(t.db, "bias")

    @contextlib.contextmanager
    def _waits_unbilled(self) -> Iterator[None]:
        """A built-in engine's threads are already at work when they come to the bias.

        Here they must be woken, which can take milliseconds while BLAS's own threads still spin.
        """
        stages = self.thread_pool.stages
        earlier = stages.pop("wait", None)
        yield
        stages[UNBILLED] = stages.get(UNBILLED, 0) + stages.pop("wait", 0)
        if earlier is not None:
            stages["wait"] = earlier


class CpuFusedConvolutionKernel(FusedConvolutionKernel[Threaded], CpuKernel[FusedConvolution]):
    """The engine calls the epilogue on each piece. If it cannot, that is a pass of its own."""

    def declare(self) -> None:
        layer = self.layer
        batch, filters, height, width = layer.conv.output_shape
        self.rows, self.row_length = batch * height, width * filters
        self.most_rows = min(max(PIECE // self.row_length, 1), self.rows)
        self.is_tuned = has_formula(layer.activation) and self.epilogue_work().values > 0
        borrow = partial(self.per_worker, self.most_rows * self.row_length)
        self.formula = formula_of(layer.activation, borrow) if self.is_tuned else None
        if self.formula:
            self.functions = self.formula.functions
        self.is_inside = isinstance(self.head, ConvolutionKernel) and self.head.finishes_pieces

    def prepare(self, t: Tensors) -> None:
        super().prepare(t)
        blobs = (t.y, *t.bottoms[1:])
        self.y, *self.terms = (nhwc(blob).reshape(self.rows, -1) for blob in blobs)

    def forward(self, t: Tensors) -> None:
        if not self.is_tuned:
            super().forward(t)
        elif self.is_inside:
            assert isinstance(self.head, ConvolutionKernel)
            self.head.forward(self.head_tensors, self._epilogue)
        else:
            self.head.forward(self.head_tensors)
            parts = self.thread_pool.split(
                self.rows, self.most_rows, LEAST_SHARED // self.row_length
            )
            self.thread_pool.run(self._epilogue, parts)

    def _epilogue(self, worker: Worker, rows: slice) -> None:
        for start in range(rows.start, rows.stop, self.most_rows):
            part = slice(start, min(start + self.most_rows, rows.stop))
            values = self.y[part]
            for term in self.terms:
                values += term[part]
            if self.formula:
                self.formula.apply(worker, values, values)
        worker.lap("epilogue")

    def load_weights(self, t: Tensors) -> None:
        super().load_weights(t)
        if self.formula:
            params = self.layer.share_of(self.layer.activation, t.params)
            self.formula.load(params, self.row_length)

    def forward_stages(self) -> Stages:
        stages = super().forward_stages()
        return stages | {"epilogue": self.epilogue_work()} if self.is_tuned else stages
