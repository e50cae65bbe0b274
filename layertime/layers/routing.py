"""Layers that send blobs, or parts of them, to other layers."""

from __future__ import annotations

import math
from itertools import accumulate, compress, pairwise

from layertime.layers.base import (
    MANY,
    Array,
    Arrays,
    Layer,
    Shape,
    Tensors,
    Values,
    count_values,
    labels,
)
from layertime.layers.dense import indices
from layertime.layers.work import Wanted, Work


class Split(Layer):
    """Gives one blob to several readers. Its tops share the data; their gradients add up."""

    types = ("Split",)
    top_count = (1, MANY)
    keeps_layout = moves_values = True

    def setup(self) -> list[Shape]:
        self.flops_per_element = (0, len(self.spec.tops) - 1)
        return [self.bottoms[0]] * len(self.spec.tops)

    def forward_work(self) -> Work:
        return Work()

    def forward(self, t: Tensors) -> Arrays:
        return [t.x] * len(self.tops)

    def backward(self, t: Tensors) -> Arrays:
        return [sum(t.top_diffs)]


class Silence(Layer):
    """Consumes blobs. HDF5Output counts as one, because timing writes no files."""

    types = ("Silence", "HDF5Output")
    bottoms_with_values = 0
    bottom_count, top_count = (1, MANY), (0, 0)

    def setup(self) -> list[Shape]:
        return []

    def forward_work(self) -> Work:
        return Work()

    def forward(self, t: Tensors) -> Arrays:
        return []

    def backward(self, t: Tensors) -> Arrays:
        return [t.xp.zeros_like(x) for x in t.bottoms]


class ConcatOrSlice(Layer):
    """One whole blob on one side, and its parts along an axis on the other."""

    keeps_layout = moves_values = True
    along: int
    edges: list[int]

    def read_axis(self, old_name: str) -> None:
        self.along = self.axis(old_name if old_name in self.config else "axis")

    def copies(self, t: Tensors, backward: bool) -> tuple[Array, Arrays, bool]:
        """The whole, its parts, and whether the copy goes into the whole."""
        below, above = (t.bottom_diffs, t.top_diffs) if backward else (t.bottoms, t.tops)
        if isinstance(self, Concat):
            return above[0], below, not backward
        return below[0], above, backward

    def parts(self, whole: Array) -> list[Array]:
        before = (slice(None),) * self.along
        return [whole[(*before, slice(start, stop))] for start, stop in pairwise(self.edges)]

    def resized(self, length: int) -> Shape:
        shape = self.bottoms[0]
        return (*shape[: self.along], length, *shape[self.along + 1 :])


class Concat(ConcatOrSlice):
    types = ("Concat",)
    block = "concat_param"
    bottom_count = (1, MANY)

    def setup(self) -> list[Shape]:
        self.read_axis("concat_dim")
        for index, shape in enumerate(self.bottoms):
            self.require_axes(self.along + 1, index)
            self.require_shape(index, self.resized(shape[self.along]))
        self.edges = [0, *accumulate(shape[self.along] for shape in self.bottoms)]
        return [self.resized(self.edges[-1])]

    def values_read_backward(self, wanted: Wanted) -> int:
        return count_values(compress(self.bottoms, wanted.bottoms))

    def forward(self, t: Tensors) -> Arrays:
        return [t.xp.concatenate(t.bottoms, self.along)]

    def backward(self, t: Tensors) -> Arrays:
        return self.parts(t.dy)


class Slice(ConcatOrSlice):
    types = ("Slice",)
    block = "slice_param"
    top_count = (1, MANY)

    def setup(self) -> list[Shape]:
        self.read_axis("slice_dim")
        length, count = self.bottoms[0][self.along], len(self.spec.tops)
        points = self.config["slice_point"]
        if not points and length % count:
            raise self.error(
                f"{self.describe(0)} has no {count} equal parts.", remedy="Set slice_point."
            )
        self.edges = [0, *points, length] if points else list(range(0, length + 1, length // count))
        if len(self.edges) != count + 1 or any(a >= b for a, b in pairwise(self.edges)):
            raise self.error(
                f"{count} tops need {count - 1} rising slice points between 0 and {length}, "
                f"the length of axis {self.along} of {self.describe(0)}.",
                "slice_point",
            )
        return [self.resized(stop - start) for start, stop in pairwise(self.edges)]

    def forward(self, t: Tensors) -> Arrays:
        return self.parts(t.x)

    def backward(self, t: Tensors) -> Arrays:
        return [t.xp.concatenate(t.top_diffs, self.along)]


class BatchReindex(Layer):
    types = ("BatchReindex",)
    traits = ("indexing",)
    bottom_count = (2, 2)
    reads_bottoms = True

    def setup(self) -> list[Shape]:
        self.require_axes(1)
        if len(self.bottoms[1]) != 1:
            raise self.error(f"{self.describe(1)} must be a list of indices, with one axis.")
        return [self.bottoms[1] + self.bottoms[0][1:]]

    def passes_gradient(self, bottom: int) -> bool:
        return bottom == 0

    def accepts(self, bottom: int) -> Values | None:
        return labels(self.bottoms[0][0]) if bottom == 1 else None

    def values_read(self) -> int:
        """The indices, and the items that they name."""
        return self.bottoms[1][0] + min(math.prod(self.bottoms[0]), math.prod(self.tops[0]))

    def values_read_backward(self, wanted: Wanted) -> int:
        return self.bottoms[1][0] + math.prod(self.tops[0])

    def forward(self, t: Tensors) -> Arrays:
        return [t.x[indices(t, t.bottoms[1], len(t.x))]]

    def backward(self, t: Tensors) -> Arrays:
        dx = t.xp.zeros_like(t.x)
        t.xp.add.at(dx, indices(t, t.bottoms[1], len(dx)), t.dy)
        return [dx]


class Filter(Layer):
    """Keeps the items for which the last bottom is not zero."""

    types = ("Filter",)
    traits = ("indexing", "data_dependent")
    bottom_count, top_count = (2, MANY), (1, MANY)
    moves_values = True
    ragged_axis = 0

    def setup(self) -> list[Shape]:
        count = len(self.bottoms) - 1
        self._check_count("top", len(self.spec.tops), count, count)
        for index in range(count):
            self.require_axes(1, index)
            self.require_count(count, self.bottoms[index][0])
        return self.bottoms[:-1]

    def passes_gradient(self, bottom: int) -> bool:
        return bottom < len(self.tops)

    def accepts(self, bottom: int) -> Values | None:
        return None if bottom < len(self.tops) else labels(2)

    def forward(self, t: Tensors) -> Arrays:
        t.saved["kept"] = kept = t.xp.nonzero(t.bottoms[-1].ravel())[0]
        return [x[kept] for x in t.bottoms[:-1]]

    def backward(self, t: Tensors) -> Arrays:
        kept, dxs = t.saved["kept"], [t.xp.zeros_like(dy) for dy in t.top_diffs]
        for dx, dy in zip(dxs, t.top_diffs, strict=True):
            dx[kept] = dy[: len(kept)]
        return dxs
