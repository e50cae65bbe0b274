"""BatchNorm, Scale and an activation in one step, and PReLU alone or after a sum.

BatchNorm and Scale together are z = gain · x + offset for each channel, and the activation follows
while a piece of z is in cache. So z never goes to memory. Backward computes it again if the
activation's slope needs it.
"""

from __future__ import annotations

import numpy as np

from layertime.backends.cpu.activation import Spares
from layertime.backends.cpu.base import reduce_into, take
from layertime.backends.cpu.channelwise import Channelwise, Normalizer, store
from layertime.backends.cpu.formulas import formula_of, has_formula
from layertime.backends.cpu.team import Worker
from layertime.backends.kernel import LayerT
from layertime.graph.plan import Step
from layertime.layers.activation import PReLU
from layertime.layers.base import Array, Arrays, Tensors, nth
from layertime.layers.fused import FusedNormalization, FusedSum


class Activating(Channelwise[LayerT]):
    """A kernel that ends in an activation, which may have a leak for each channel."""

    sums = 3
    traits = ("several_passes",)

    def declare(self) -> None:
        super().declare()
        self.formula = formula_of(getattr(self.layer, "activation", self.layer))
        self.functions = self.formula.functions if self.formula else ()
        self.spares = Spares(self, self.spare.shape[1])

    def sum_for_leak(self, worker: Worker, out: Array, z: Array, dy: Array) -> None:
        row = take(self.row_sums, worker, self.width)
        self.formula.leak_gradient(z, dy, row, self.spares.like(worker, z))
        row.reshape(self.repeats, self.channels).sum(0, out=out[2])


def _store_leak(gradient: Array, sums: Array) -> None:
    if gradient is not None:
        store(gradient, sums[2] if gradient.ndim else sums[2].sum())


class FusedNormalizationKernel(Activating[FusedNormalization], Normalizer[FusedNormalization]):
    @classmethod
    def supports(cls, step: Step) -> bool:
        assert isinstance(step.layer, FusedNormalization)
        return super().supports(step) and has_formula(step.layer.activation)

    def forward(self, t: Tensors) -> None:
        layer, norm = self.layer, self.layer.norm
        if norm is None:
            self.mean, self.inverse_std = np.zeros(self.channels), np.ones(self.channels)
        else:
            self.find_statistics(norm, layer.share_of(norm, t.params), t.x)
        found = zip(self.layer.scales_and_shifts(t.params), (1, 0, 1, 0), strict=True)
        self.affines = [absent if array is None else array.ravel() for array, absent in found]
        inner_scale, inner_shift, scale, shift = self.affines
        self.gain = self.inverse_std * inner_scale * scale
        self.offset = inner_shift * scale + shift - self.mean * self.gain
        gains, offsets = self.rows = self.row(self.gain), self.row(self.offset)
        if self.formula:
            self.formula.load(layer.share_of(layer.activation, t.params), self.width)

        def task(worker: Worker, x: Array, y: Array) -> None:
            np.multiply(x, gains, out=y)
            y += offsets
            if self.formula:
                self.formula.value(y, y, self.spares.like(worker, y))

        self.each_piece(task, t.x, t.y, reverse=True)

    def backward(self, t: Tensors) -> None:
        layer = self.layer
        dleak = nth(layer.share_of(layer.activation, t.param_diffs), 0)
        sums = self._through_the_activation(t, wants_leak=dleak is not None)
        _store_leak(dleak, sums)
        plain_sum, along_x = sums[:2]
        along_normal = (along_x - self.mean * plain_sum) * self.inverse_std
        inner_scale, inner_shift, scale, _ = self.affines
        totals = (
            scale * along_normal,
            scale * plain_sum,
            inner_scale * along_normal + inner_shift * plain_sum,
            plain_sum,
        )
        for gradient, total in zip(
            self.layer.scales_and_shifts(t.param_diffs), totals, strict=True
        ):
            store(gradient, total)
        if t.dx is None:
            return
        dz = t.dx if self.formula else t.dy
        if layer.norm is None or not layer.norm.uses_batch:
            self.affine(dz, t.dx, self.gain, None, reverse=True)
            return
        slope = along_normal * self.inverse_std / self.pixels
        offset = plain_sum / self.pixels - self.mean * slope
        self.remove_explained(t.x, dz, t.dx, slope, offset, self.gain)

    def _through_the_activation(self, t: Tensors, wants_leak: bool) -> Array:
        """Leaves z's gradient in dx, and gives Σ dz, Σ dz · x and the leak's gradient."""
        if not self.formula:
            return self.summing(self.sum_piece, t.dy, t.x)
        needs_z = self.formula.layer.reads_bottoms
        gains, offsets = self.rows

        def task(
            worker: Worker, out: Array, x: Array, y: Array, dy: Array, dx: Array = None
        ) -> None:
            z = take(self.spare, worker, *x.shape)
            if needs_z:
                np.multiply(x, gains, out=z)
                z += offsets
            if wants_leak:
                self.sum_for_leak(worker, out, z, dy)
            dz = z if dx is None else dx
            self.formula.gradient(z, y, dy, dz, self.spares.like(worker, x))
            self.sum_piece(worker, out, dz, x)

        return self.summing(task, t.x, t.y, t.dy, *([] if t.dx is None else [t.dx]))


class PReLUKernel(Activating[PReLU | FusedSum]):
    """Its input is the sum of its bottoms, of which a PReLU alone has one."""

    @classmethod
    def supports(cls, step: Step) -> bool:
        activation = getattr(step.layer, "activation", step.layer)
        return super().supports(step) and isinstance(activation, PReLU)

    def forward(self, t: Tensors) -> None:
        self.formula.load(t.params, self.width)

        def task(worker: Worker, y: Array, *xs: Array) -> None:
            self.formula.value(self._sum(worker, xs), y, self.spares.like(worker, y))

        self.each_piece(task, t.y, *t.bottoms)

    def backward(self, t: Tensors) -> None:
        count = len(t.bottoms)

        def task(worker: Worker, out: Array, dy: Array, *arrays: Array) -> None:
            z, dxs = self._sum(worker, arrays[:count]), arrays[count:]
            if t.dw is not None:
                self.sum_for_leak(worker, out, z, dy)
            if dxs:
                self.formula.gradient(z, None, dy, dxs[0], self.spares.like(worker, z))
            for dx in dxs[1:]:
                np.copyto(dx, dxs[0])

        wanted = [dx for dx in t.bottom_diffs if dx is not None]
        _store_leak(t.dw, self.summing(task, t.dy, *t.bottoms, *wanted))

    def _sum(self, worker: Worker, xs: Arrays) -> Array:
        if len(xs) == 1:
            return xs[0]
        total = take(self.spare, worker, *xs[0].shape)
        reduce_into(list(xs), total)
        return total
