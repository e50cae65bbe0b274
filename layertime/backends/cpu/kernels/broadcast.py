"""Broadcasting, and reducing, which is its transpose. Each kernel gives formulas for a piece."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from layertime.backends.cpu.base import CpuKernel
from layertime.backends.cpu.grid import Box, Grid, Totals, can_view, combine, placed, row_major
from layertime.backends.cpu.threads import Worker
from layertime.backends.kernel import LayerT
from layertime.graph.plan import Step
from layertime.layers.arithmetic import Axpy, Broadcasting, Reduction
from layertime.layers.base import Array, Shape, Tensors
from layertime.layers.broadcasting import Binary, Expand, Reduce
from layertime.layers.shaping import Tile

TERMS: dict[str, Any] = {"ASUM": np.abs, "SUMSQ": np.square, "L2": np.square}
EXTREMES: dict[str, Any] = {"MAX": np.maximum, "MIN": np.minimum}


class Broadcast(CpuKernel[LayerT]):
    """The operands are the bottoms and then the parameters."""

    forward_passes = 1

    def shapes(self) -> tuple[Shape, list[Shape]]:
        """In which the top and the operands broadcast. Operands left off the end are not read."""
        return self.step.tops[0].shape, [edge.shape for edge in self.step.bottoms]

    def value(self, y: Array, *operands: Array) -> None:
        raise NotImplementedError

    def gradient(self, operand: int, dy: Array, out: Array, *operands: Array) -> Array:
        """In the top's shape: either `dy` itself, or `out` once filled. `out` may be `dy`."""
        raise NotImplementedError

    def declare(self) -> None:
        step = self.step
        self.top_shape, self.operand_shapes = self.shapes()
        blobs = [placed(step.tops[0], self.top_shape)]
        blobs += map(placed, step.bottoms, self.operand_shapes)
        blobs += map(row_major, self.operand_shapes[len(step.bottoms) :])
        self.grid = Grid(self, blobs)
        flags = (*step.wanted.bottoms, *step.wanted.params)
        wanted = [operand for operand, flag in enumerate(flags) if flag]
        self.totals = {
            operand: Totals(self.grid, self.operand_shapes[operand])
            for operand in wanted
            if math.prod(self.operand_shapes[operand]) < math.prod(self.top_shape)
        }
        # Those of the top's size. The first goes last, because in place its gradient overwrites dy.
        self.full = [operand for operand in reversed(wanted) if operand not in self.totals]
        self.spare = self.grid.spare(self) if self.totals else None
        self.functions = step.layer.functions
        if self.forward_passes > 1 or len(wanted) > 1 or self.totals:
            self.traits = ("several_passes",)

    def _operands(self, t: Tensors) -> list[Array]:
        pairs = zip([*t.bottoms, *t.params], self.operand_shapes, strict=False)
        return [self.grid.view(array.reshape(shape)) for array, shape in pairs]

    def forward(self, t: Tensors) -> None:
        y, operands = t.y.reshape(self.top_shape), self._operands(t)
        self.grid.run(lambda _, box, *pieces: self.value(*pieces), self.grid.view(y), *operands)

    def backward(self, t: Tensors) -> None:
        diffs, count = [*t.bottom_diffs, *t.param_diffs], len(self.full)

        def task(worker: Worker, box: Box, dy: Array, *pieces: Array) -> None:
            outs, operands = pieces[:count], pieces[count:]
            if self.spare:
                # A gradient that is about to be written has to come into the cache anyway.
                out = outs[0] if outs and t.dx is not t.dy else self.spare.like(worker, dy)
                for operand, totals in self.totals.items():
                    totals.add(box, self.gradient(operand, dy, out, *operands))
            for operand, out in zip(self.full, outs, strict=True):
                if self.gradient(operand, dy, out, *operands) is dy:
                    np.copyto(out, dy)

        dy = self.grid.view(t.dy.reshape(self.top_shape))
        dxs = [self.grid.view(diffs[i].reshape(self.operand_shapes[i])) for i in self.full]
        operands = self._operands(t) if self.step.layer.reads_bottoms else []
        self.grid.run(task, dy, *dxs, *operands)
        for operand, totals in self.totals.items():
            totals.store(diffs[operand])


class BinaryKernel(Broadcast[Binary]):
    operation: Any

    def value(self, y: Array, *operands: Array) -> None:
        a, b = operands
        combine(self.operation, a, b, y)


class AddKernel(BinaryKernel):
    operation = np.add

    def gradient(self, operand: int, dy: Array, out: Array, *operands: Array) -> Array:
        return dy


class SubKernel(BinaryKernel):
    operation = np.subtract

    def gradient(self, operand: int, dy: Array, out: Array, *operands: Array) -> Array:
        return dy if operand == 0 else np.negative(dy, out=out)


class MulKernel(BinaryKernel):
    operation = np.multiply

    def gradient(self, operand: int, dy: Array, out: Array, *operands: Array) -> Array:
        return combine(np.multiply, dy, operands[1 - operand], out)


class DivKernel(BinaryKernel):
    operation = np.divide

    def gradient(self, operand: int, dy: Array, out: Array, *operands: Array) -> Array:
        a, b = operands
        if operand == 1:  # −dy · a / b², in an order that does not overflow
            combine(np.divide, a, b, out)
            out *= dy
            dy = np.negative(out, out=out)
        return combine(np.divide, dy, b, out)


class PowKernel(BinaryKernel):
    operation = np.power

    def gradient(self, operand: int, dy: Array, out: Array, *operands: Array) -> Array:
        a, b = operands
        if operand == 0:
            np.power(a, b - (b != 0), out=out)  # a⁰ is flat, even at a = 0
            out *= b
        else:
            base = np.where(a > 0, a, 1)  # other bases have no logarithm
            np.power(base, b, out=out)
            out *= np.log(base, out=base)
        return np.multiply(out, dy, out=out)


class MaxKernel(BinaryKernel):
    operation: Any = np.maximum
    wins: tuple[Any, Any] = (np.greater_equal, np.less)  # when each operand gets the gradient

    def gradient(self, operand: int, dy: Array, out: Array, *operands: Array) -> Array:
        a, b = operands
        return np.multiply(dy, combine(self.wins[operand], a, b, out), out=out)


class MinKernel(MaxKernel):
    operation = np.minimum
    wins = (np.less_equal, np.greater)


class BiasKernel(Broadcast[Broadcasting]):
    def shapes(self) -> tuple[Shape, list[Shape]]:
        layer = self.layer
        others = len(layer.bottoms) - 1 + len(layer.params)
        return layer.tops[0], [layer.bottoms[0], *[layer.spread] * others]

    def value(self, y: Array, *operands: Array) -> None:
        x, bias = operands
        combine(np.add, x, bias, y)

    def gradient(self, operand: int, dy: Array, out: Array, *operands: Array) -> Array:
        return dy


class MultiplyAdd(Broadcast[LayerT]):
    """The product of the first two operands, plus the third if there is one."""

    def declare(self) -> None:
        self.forward_passes = len(self.shapes()[1]) - 1
        super().declare()

    def value(self, y: Array, *operands: Array) -> None:
        combine(np.multiply, operands[0], operands[1], y)
        if len(operands) == 3:
            combine(np.add, y, operands[2], y)

    def gradient(self, operand: int, dy: Array, out: Array, *operands: Array) -> Array:
        return dy if operand == 2 else combine(np.multiply, dy, operands[1 - operand], out)


class AnyScaleKernel(MultiplyAdd[Broadcasting], BiasKernel):
    """For a Scale that `channelwise.py` does not take, above all one by a bottom."""


class AxpyKernel(MultiplyAdd[Axpy]):
    @classmethod
    def supports(cls, step: Step) -> bool:
        assert isinstance(step.layer, Axpy)
        return can_view(step.bottoms[0], step.layer.spread)

    def shapes(self) -> tuple[Shape, list[Shape]]:
        [top] = self.layer.tops
        return top, [self.layer.spread, top, top]


class ExpandKernel(Broadcast[Expand | Tile]):
    def shapes(self) -> tuple[Shape, list[Shape]]:
        layer, shape = self.layer, self.layer.bottoms[0]
        if isinstance(layer, Expand):
            return layer.tops[0], [shape]
        before, after = shape[: layer.axis()], shape[layer.axis() :]
        return (*before, layer.tiles, *after), [(*before, 1, *after)]

    def value(self, y: Array, *operands: Array) -> None:
        np.copyto(y, operands[0])

    def gradient(self, operand: int, dy: Array, out: Array, *operands: Array) -> Array:
        return dy


class ReduceKernel(CpuKernel[Reduce | Reduction]):
    def declare(self) -> None:
        layer, [bottom], [top] = self.layer, self.step.bottoms, self.step.tops
        self.operation = layer.operation
        if isinstance(layer, Reduce):
            self.kept = layer.kept
            self.factor = 1 / layer.terms if self.operation == "MEAN" else 1
        else:
            self.kept = top.shape + (1,) * (len(bottom.shape) - len(top.shape))
            self.factor = layer.factor
        self.grid = Grid(self, [placed(bottom), row_major(self.kept)])
        self.totals = Totals(self.grid, self.kept, EXTREMES.get(self.operation, np.add))
        if self.operation in TERMS:
            self.spare = self.grid.spare(self)
        if self.operation in EXTREMES:
            self.winners = Totals(self.grid, self.kept)
        if self.operation not in ("SUM", "MEAN"):
            self.traits = ("several_passes",)

    def forward(self, t: Tensors) -> None:
        def task(worker: Worker, box: Box, x: Array) -> None:
            if self.operation in TERMS:
                x = TERMS[self.operation](x, out=self.spare.like(worker, x))
            self.totals.add(box, x)

        self.grid.run(task, self.grid.view(t.x))
        total = self.totals.result().reshape(t.y.shape)
        if self.operation == "L2":
            np.sqrt(total, out=t.y)
        elif self.operation == "MEAN" and isinstance(self.layer, Reduce):
            np.divide(total, self.layer.terms, out=t.y)  # 41 × (1 / 41) would be just below 1
        else:
            np.multiply(total, self.factor, out=t.y)

    def backward(self, t: Tensors) -> None:
        """dx is a share of dy, times something of x's unless this is a plain sum."""
        share = t.dy.reshape(self.kept) * self.factor
        if self.operation == "SUMSQ":
            share = 2 * share
        elif self.operation == "L2":
            share = share / np.where(t.y > 0, t.y, 1).reshape(self.kept)
        elif self.operation in EXTREMES:
            share = share / self._mark_winners(t)

        def task(worker: Worker, box: Box, x: Array, share: Array, dx: Array) -> None:
            if self.operation in ("SUM", "MEAN"):
                np.copyto(dx, share)
            elif self.operation in EXTREMES:
                dx *= share
            else:
                np.multiply(np.sign(x, out=dx) if self.operation == "ASUM" else x, share, out=dx)

        self.grid.run(task, *self.grid.views(t.x, np.asarray(share), t.dx))

    def _mark_winners(self, t: Tensors) -> Array:
        """Set dx to 1 at each extreme and to 0 elsewhere. Gives how many tie for each."""

        def task(worker: Worker, box: Box, x: Array, y: Array, dx: Array) -> None:
            self.winners.add(box, np.equal(x, y, out=dx))

        self.grid.run(task, *self.grid.views(t.x, t.y.reshape(self.kept), t.dx))
        return self.winners.result()
