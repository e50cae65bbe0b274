"""1-D and 3-D pooling, by the 2-D kernels: first within each frame, and then along time.

In that order the first of equal maxima still wins, and the averages' divisors multiply.
"""

from __future__ import annotations

import math

from layertime.backends.cpu.base import CpuKernel
from layertime.backends.cpu.inner_layers import as_images, inner_step, inner_tensors
from layertime.backends.cpu.pooling import (
    AveragePooling,
    DisjointMaxPooling,
    MaxPooling,
    SeparablePooling,
)
from layertime.backends.kernel import Stages
from layertime.graph.plan import Layout, Step
from layertime.layers.base import Tensors
from layertime.layers.pooling import Pooling
from layertime.layers.work import WHOLE, Work

KINDS: list[type[SeparablePooling]] = [DisjointMaxPooling, MaxPooling, AveragePooling]


def _inner_steps(step: Step) -> list[Step]:
    assert isinstance(step.layer, Pooling)
    return [inner_step(step, layer, step.wanted) for layer in step.layer.as_planar()]


def _kinds_for(step: Step) -> list[type[SeparablePooling]]:
    return [kind for kind in KINDS if kind.supports(step)]


class FramePooling(CpuKernel[Pooling]):
    @classmethod
    def supports(cls, step: Step) -> bool:
        if step.bottoms[0].layout is not Layout.SERIES or len(step.tops) > 1:
            return False
        return all(map(_kinds_for, _inner_steps(step)))

    def declare(self) -> None:
        self.parts = [_kinds_for(inner)[0](inner, self.device) for inner in _inner_steps(self.step)]
        for part in self.parts:
            self.buffers += part.buffers
        self.traits = self.parts[0].traits
        self.between = math.prod(self.parts[0].layer.tops[0]) if len(self.parts) == 2 else 0
        backward = self.step.runs_backward
        self.values = self.scratch(self.between, kept=backward and self.layer.reads_bottoms)
        self.diffs = self.scratch(self.between if backward else 0)

    def _tensors(self, t: Tensors) -> list[tuple[SeparablePooling, Tensors]]:
        values, diffs = [t.x, t.y], [t.dx, t.dy]
        if self.between:
            values.insert(1, self.values.array)
            diffs.insert(1, self.diffs.array if self.step.runs_backward else None)
        pairs = []
        for index, part in enumerate(self.parts):
            [below], [above] = part.layer.bottoms, part.layer.tops
            x, dx = as_images(values[index], below), as_images(diffs[index], below)
            y, dy = as_images(values[index + 1], above), as_images(diffs[index + 1], above)
            pairs.append((part, inner_tensors(t, x, y, dx, dy)))
        return pairs

    def prepare(self, t: Tensors) -> None:
        for part, inner in self._tensors(t):
            part.prepare(inner)

    def forward(self, t: Tensors) -> None:
        for part, inner in self._tensors(t):
            part.forward(inner)

    def backward(self, t: Tensors) -> None:
        for part, inner in reversed(self._tensors(t)):
            part.backward(inner)

    def forward_stages(self) -> Stages:
        return {WHOLE: sum((part.forward_work() for part in self.parts), Work())}

    def backward_stages(self) -> Stages:
        return {WHOLE: sum((part.backward_work() for part in self.parts), Work())}
