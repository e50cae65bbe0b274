"""Activations, alone or after a sum. `formulas.py` has the arithmetic of each."""

from __future__ import annotations

from typing import Any

import numpy as np

from layertime.backends.cpu.base import PIECE, CpuKernel, reduce_into, take
from layertime.backends.cpu.elementwise import Flat
from layertime.backends.cpu.formulas import Spare, formula_of, has_formula
from layertime.backends.cpu.team import Worker
from layertime.graph.plan import Step
from layertime.layers.activation import Activation, PReLU
from layertime.layers.base import Array, Shape, Tensors
from layertime.layers.fused import FusedSum


class Spares:
    """Each worker's spare arrays, for pieces of up to `elements` values."""

    def __init__(self, kernel: CpuKernel[Any], elements: int) -> None:
        self._floats = [kernel.per_worker(elements) for _ in range(3)]
        self._masks = kernel.per_worker(elements, bool)
        self._views: dict[tuple[int, Shape], Spare] = {}

    def like(self, worker: Worker, piece: Array) -> Spare:
        key = (worker.index, piece.shape)
        if key not in self._views:
            a, b, c, mask = (
                take(one, worker, *piece.shape) for one in (*self._floats, self._masks)
            )
            self._views[key] = Spare(a, b, c, mask)
        return self._views[key]


class ActivationKernel(Flat[Activation]):
    def declare(self) -> None:
        self.formula = formula_of(self.layer)
        self.spares = Spares(self, min(self.size, PIECE))
        self.functions = self.formula.functions
        if self.step.runs_backward or not self.formula.is_one_pass:
            self.traits = ("several_passes",)

    def forward(self, t: Tensors) -> None:
        def task(worker: Worker, x: Array, y: Array) -> None:
            self.formula.value(x, y, self.spares.like(worker, x))

        self.each_piece(task, t.x, t.y)

    def backward(self, t: Tensors) -> None:
        def task(worker: Worker, x: Array, y: Array, dy: Array, dx: Array) -> None:
            self.formula.gradient(x, y, dy, dx, self.spares.like(worker, x))

        self.each_piece(task, t.x, t.y, t.dy, t.dx)


class FusedSumKernel(Flat[FusedSum]):
    traits = ("several_passes",)

    @classmethod
    def supports(cls, step: Step) -> bool:
        assert isinstance(step.layer, FusedSum)
        activation = step.layer.activation
        return has_formula(activation) and not isinstance(activation, PReLU)

    def declare(self) -> None:
        self.formula = formula_of(self.layer.activation)
        self.functions = self.formula.functions
        self.spares = Spares(self, min(self.size, PIECE))

    def forward(self, t: Tensors) -> None:
        def task(worker: Worker, y: Array, *xs: Array) -> None:
            reduce_into(list(xs), y)
            self.formula.value(y, y, self.spares.like(worker, y))

        self.each_piece(task, t.y, *t.bottoms)

    def backward(self, t: Tensors) -> None:
        dxs = [dx for dx in t.bottom_diffs if dx is not None]

        def task(worker: Worker, y: Array, dy: Array, *arrays: Array) -> None:
            (first, *others), xs = arrays[: len(dxs)], list(arrays[len(dxs) :])
            if self.layer.reads_bottoms:  # the sum again, where its gradient is about to go
                reduce_into(xs, first)
            self.formula.gradient(first, y, dy, first, self.spares.like(worker, y))
            for dx in others:
                np.copyto(dx, first)

        self.each_piece(task, t.y, t.dy, *dxs, *t.bottoms)
