"""Activations, alone or after a sum. `formulas.py` says which formula each one uses."""

from __future__ import annotations

import math

from layertime.backends.cuda.base import GpuKernel
from layertime.backends.cuda.chain import Chain
from layertime.backends.cuda.elementwise import weighted_sum
from layertime.backends.cuda.formulas import formula_of
from layertime.layers.activation import Activation, PReLU
from layertime.layers.base import Array, Tensors, nth
from layertime.layers.fused import FusedSum


class ActivationKernel(GpuKernel[Activation | PReLU | FusedSum]):
    """Its input is the sum of its bottoms, of which an activation alone has one."""

    def declare(self) -> None:
        layer, step = self.layer, self.step
        activation = layer.activation if isinstance(layer, FusedSum) else layer
        self.formula = formula_of(activation)
        self.functions = self.formula.functions
        self.chain = Chain(self, activation) if isinstance(activation, PReLU) else None
        if len(layer.bottoms) > 2:
            self.partial_sum = self.scratch(math.prod(layer.tops[0]))
        if len(layer.bottoms) > 2 or (step.wanted.data and step.wanted.weights):
            self.traits = ("several_passes",)
        # In place, a Power may have nothing to do.
        self.changes_values = step.forward_work().values > 0
        self.changes_gradient = step.runs_backward and step.backward_work().values > 0

    def _two_terms(self, t: Tensors) -> tuple[Array, Array]:
        """The kernels add two, so any others are added beforehand."""
        if len(t.bottoms) <= 2:
            return t.x, nth(t.bottoms, 1)
        weighted_sum(self.launch, self.partial_sum.array, t.bottoms[:-1])
        return self.partial_sum.array, t.bottoms[-1]

    def forward(self, t: Tensors) -> None:
        x, other = self._two_terms(t)
        if self.chain:
            self.chain.forward(self.chain.arguments(x, other, leak=t.w), t.y)
        elif self.changes_values:
            self.launch.each("activate", t.y.size, x, other, t.y, *self.formula.arguments())

    def backward(self, t: Tensors) -> None:
        if self.layer.reads_bottoms:
            signal = self._two_terms(t)
        else:
            signal = (t.y if self.layer.reads_tops else None, None)
        wanted = [diff for diff in t.bottom_diffs if diff is not None]
        dx, d_other = nth(wanted, 0), nth(wanted, 1)
        if self.chain:
            chain = self.chain.arguments(*signal, leak=t.w)
            if t.dw is not None:  # first, because dx may be dy
                self.chain.sum_in_slices(chain, t.dy, t.dw, of_z=False)
            if wanted:
                self.chain.backward(chain, t.dy, dx, d_other)
        elif self.changes_gradient:
            arrays = (*signal, t.dy, dx, d_other)
            self.launch.each("activate_backward", dx.size, *arrays, *self.formula.arguments())
        for copy in wanted[2:]:
            weighted_sum(self.launch, copy, [dx])
