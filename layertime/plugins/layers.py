"""A layer type that a user has written, as two functions on arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from layertime.layers.base import MANY, Arrays, Layer, Shape, Tensors
from layertime.plugins.calling import Results, UserFunction


class PluginLayer(Layer):
    """`registering.py` makes a subclass of it for each type."""

    user_forward: ClassVar[UserFunction]
    user_backward: ClassVar[UserFunction | None]
    bottom_count = top_count = (1, MANY)
    reads_bottoms = True

    def setup(self) -> list[Shape]:
        """Only the function knows its shapes, so it is tried: twice, to see if it is random."""
        self.input_names = _names("x", len(self.bottoms))
        self.output_names = _names("y", len(self.spec.tops))
        self.tops = []
        random = np.random.default_rng(0)
        bottoms = [np.asarray(random.random(shape, np.float32)) for shape in self.bottoms]
        with np.errstate(all="ignore"):
            first, second = (self.values(np, bottoms) for _ in range(2))
        pairs = zip(first, second, strict=True)
        self.is_random = not all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)
        if empty := [name for name, y in zip(self.output_names, first, strict=True) if not y.size]:
            cause = f"{self.user_forward.title} returned an empty {empty[0]}."
            raise self.user_forward.error(self.spec.name, cause)
        return [top.shape for top in first]

    def passes_gradient(self, bottom: int) -> bool:
        return self.user_backward is not None

    def values(self, xp: object, bottoms: Arrays) -> Arrays:
        shapes: Sequence[Shape | None] = self.tops or [None for _ in self.output_names]
        return self._call(
            self.user_forward, bottoms, dict(zip(self.output_names, shapes, strict=True)), xp
        )

    def gradients(self, xp: object, bottoms: Arrays, top_diffs: Arrays) -> Arrays:
        assert self.user_backward
        names = [f"d{name}" for name in self.input_names]
        expected: Results = dict(zip(names, self.bottoms, strict=True))
        return self._call(self.user_backward, [*bottoms, *top_diffs], expected, xp)

    def forward(self, t: Tensors) -> Arrays:
        return self.values(t.xp, t.bottoms)

    def backward(self, t: Tensors) -> Arrays:
        return self.gradients(t.xp, t.bottoms, t.top_diffs)

    def _call(
        self, function: UserFunction, arrays: Arrays, expected: Results, xp: object
    ) -> Arrays:
        copies, name = [array.copy("C") for array in arrays], self.spec.name
        return function.arrays(name, function.call(name, *copies), expected, xp, copies)


def _names(letter: str, count: int) -> list[str]:
    return [letter] if count == 1 else [f"{letter}{number}" for number in range(1, count + 1)]
