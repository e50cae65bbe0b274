"""Layers that rearrange one blob's values."""

from __future__ import annotations

import math

from layertime.layers.axes import axis_order
from layertime.layers.base import (
    Array,
    Arrays,
    Disputed,
    Layer,
    Shape,
    Strict,
    Tensors,
    around,
    count_values,
)
from layertime.support.units import shape_text


class Reshaping(Layer):
    """Keeps the values in their order."""

    moves_values = True

    def forward(self, t: Tensors) -> Arrays:
        return [t.x]

    def backward(self, t: Tensors) -> Arrays:
        return [t.dy]


class Flatten(Reshaping):
    types = ("Flatten",)
    block = "flatten_param"

    def setup(self) -> list[Shape]:
        shape, start, stop = self.bottoms[0], self.axis(), self.axis("end_axis") + 1
        if stop < start:
            raise self.error("end_axis lies before axis.", "end_axis", remedy="Swap them.")
        return [(*shape[:start], math.prod(shape[start:stop]), *shape[stop:])]


class Reshape(Reshaping):
    types = ("Reshape",)
    block = "reshape_param"

    def setup(self) -> list[Shape]:
        shape, axis, axes = self.bottoms[0], self.config["axis"], self.config["num_axes"]
        start = axis if axis >= 0 else len(shape) + axis + 1
        stop = len(shape) if axes == -1 else start + axes
        if not 0 <= start <= stop <= len(shape):
            raise self.error(f"axis and num_axes do not fit {self.describe(0)}.", "axis")
        written = self.config["shape"]["dim"]
        # 0 copies the bottom's size on that axis, and -1 takes whatever is left.
        copies = dict(enumerate(shape[start:]))
        dims = [size or copies.get(index, 0) for index, size in enumerate(written)]
        count = math.prod(shape[start:stop])
        if len(dims) <= 32 and dims.count(-1) == 1 and 0 not in dims:
            dims[dims.index(-1)] = count // abs(math.prod(dims))
        if len(dims) > 32 or min(dims, default=1) < 1 or math.prod(dims) != count:
            raise self.error(
                f"{self.describe(0)} cannot take the shape {shape_text(written[:33])}.",
                "shape",
                remedy="The sizes must multiply to the same count; 0 copies a size and one -1 "
                "infers it.",
            )
        return [(*shape[:start], *dims, *shape[stop:])]


class Transposing(Layer):
    """Views the bottom as `grid`, and reorders those axes."""

    moves_values = True
    grid: Shape
    order: Shape

    def forward(self, t: Tensors) -> Arrays:
        return [t.x.reshape(self.grid).transpose(self.order)]

    def backward(self, t: Tensors) -> Arrays:
        dy = t.dy.reshape([self.grid[axis] for axis in self.order])
        return [dy.transpose([self.order.index(axis) for axis in range(len(self.order))])]


class Permute(Transposing):
    types = ("Permute",)
    block = "permute_param"

    def setup(self) -> list[Shape]:
        self.grid, written = self.bottoms[0], self.config["order"]
        axes = range(len(self.grid))
        self.order = (*written, *(axis for axis in axes if axis not in written))
        if len(self.order) != len(axes):
            raise self.error(f"order must name axes of {self.describe(0)}, each once.", "order")
        return [tuple(self.grid[axis] for axis in self.order)]


class Transpose(Transposing, Disputed):
    """Permute, as the text-recognition forks write it: every axis must be named."""

    types = ("Transpose",)
    block = "transpose_param"

    def setup(self) -> list[Shape]:
        self.grid, self.order = self.bottoms[0], tuple(self.config["dim"])
        if sorted(self.order) != list(range(len(self.grid))):
            cause = f"dim must name every axis of {self.describe(0)} once."
            raise self.error(cause, "dim", remedy="Count them from 0, in transpose_param.")
        return [tuple(self.grid[axis] for axis in self.order)]


class Reorg(Transposing, Disputed):
    """YOLOv2's: it trades each s × s block of pixels for s² channels, or the other way round."""

    types = ("Reorg",)
    block = "reorg_param"

    def setup(self) -> list[Shape]:
        batch, channels, height, width = self.image()
        s = self.positive("stride")
        if self.config["reverse"]:
            if channels % s**2:
                cause = f"{channels} channels do not divide into blocks of {s}×{s}."
                raise self.error(cause, "stride", remedy="Choose a stride whose square does.")
            self.grid = (batch, s, s, channels // s**2, height, width)
            self.order = axis_order("n down across c h w -> n c h down w across")
            return [(batch, channels // s**2, height * s, width * s)]
        if height % s or width % s:
            cause = f"{self.describe(0)} does not divide into blocks of {s}×{s} pixels."
            raise self.error(cause, "stride", remedy="Use a size that is a multiple of it.")
        if channels % s**2:  # which Darknet cannot do, so the blocks are the map's own
            self.grid = (batch, channels, height // s, s, width // s, s)
        else:  # Darknet reads the bottom as if it had fewer and larger maps
            self.grid = (batch, channels // s**2, height, s, width, s)
        self.order = axis_order("n c h down w across -> n down across c h w")
        return [(batch, channels * s**2, height // s, width // s)]


class ShuffleChannel(Transposing):
    types = ("ShuffleChannel",)
    block = "shuffle_channel_param"

    def setup(self) -> list[Shape]:
        self.require_axes(2)
        (batch, channels, pixels), groups = around(self.bottoms[0], 1), self.positive("group")
        if channels % groups:
            raise self.error(f"{channels} channels do not divide into {groups} groups.", "group")
        self.grid, self.order = (batch, groups, channels // groups, pixels), (0, 2, 1, 3)
        return super().setup()


class Mirroring(Disputed):
    """Reverses the order along some axes. Doing so again undoes it, which is the gradient."""

    keeps_layout = moves_values = True
    axes: set[int]

    def mirrored(self, array: Array) -> Array:
        steps = [-1 if axis in self.axes else 1 for axis in range(array.ndim)]
        return array[tuple(slice(None, None, step) for step in steps)]

    def forward(self, t: Tensors) -> Arrays:
        return [self.mirrored(t.x)]

    def backward(self, t: Tensors) -> Arrays:
        return [self.mirrored(t.dy)]


class Reverse(Mirroring):
    types = ("Reverse",)
    block = "reverse_param"

    def setup(self) -> list[Shape]:
        rank, written = len(self.bottoms[0]), self.config["axis"] or [0]
        for axis in written:
            if not -rank <= axis < rank:
                raise self.error(f"axis {axis} is not an axis of {self.describe(0)}.", "axis")
        self.axes = {axis % rank for axis in written}
        return super().setup()


class Flip(Mirroring):
    types = ("Flip",)
    block = "flip_param"

    def setup(self) -> list[Shape]:
        flipped = {2: self.config["flip_height"], 3: self.config["flip_width"]}
        self.axes = {axis for axis in flipped if flipped[axis]}
        return [self.image()]


class Tile(Layer):
    types = ("Tile",)
    block = "tile_param"
    keeps_layout = moves_values = True
    flops_per_element = (0, 1)

    def setup(self) -> list[Shape]:
        shape, axis, self.tiles = self.bottoms[0], self.axis(), self.positive("tiles")
        self.outer = math.prod(shape[:axis])
        return [(*shape[:axis], shape[axis] * self.tiles, *shape[axis + 1 :])]

    def forward(self, t: Tensors) -> Arrays:
        return [t.xp.tile(t.x.reshape(self.outer, -1), (1, self.tiles))]

    def backward(self, t: Tensors) -> Arrays:
        return [t.dy.reshape(self.outer, self.tiles, -1).sum(1)]


class Cutting(Layer):
    """Keeps a slice of each axis of its first bottom."""

    keeps_layout = moves_values = True
    kept: tuple[slice, ...]

    def values_read(self) -> int:
        return count_values(self.tops)

    def forward(self, t: Tensors) -> Arrays:
        return [t.x[self.kept]]

    def backward(self, t: Tensors) -> Arrays:
        dx = t.xp.zeros_like(t.x)
        dx[self.kept] = t.dy
        return [dx]


class Crop(Cutting):
    """Cuts the first bottom to the size of the second."""

    types = ("Crop",)
    block = "crop_param"
    bottoms_with_values = 1
    bottom_count = (2, 2)

    def setup(self) -> list[Shape]:
        (shape, like), axis = self.bottoms, self.axis()
        self.require_axes(len(shape), bottom=1)
        top, offsets = shape[:axis] + like[axis : len(shape)], self.config["offset"]
        if len(offsets) <= 1:
            offsets = (offsets or [0]) * (len(shape) - axis)
        if len(offsets) != len(shape) - axis:
            raise self.error("give one offset, or one for each axis that is cropped.", "offset")
        starts = [0] * axis + offsets
        self.kept = tuple(slice(start, start + n) for start, n in zip(starts, top, strict=True))
        if any(part.stop > length for part, length in zip(self.kept, shape, strict=True)):
            cause = f"{self.describe(0)} is too small to crop to {self.describe(1)} at this offset."
            raise self.error(f"{cause} Use a smaller offset or a larger input.", "offset")
        return [top]

    def passes_gradient(self, bottom: int) -> bool:
        return bottom == 0


# The axes within the deep blob, by mode, and within the wide one. `down` and `across` are a
# pixel's place in its block.
DEEP = {"DCR": "n down across c h w", "CRD": "n c down across h w"}
WIDE = "n c h down w across"


class Blocks(Transposing, Strict):
    def rearrange(self, source: str, target: str, shallow: Shape, side: int) -> None:
        """`shallow` has the wide blob's channels and the deep blob's height and width."""
        sizes = dict(zip("nchw", shallow, strict=True), down=side, across=side)
        self.grid = tuple(sizes[axis] for axis in source.split())
        self.order = axis_order(f"{source} -> {target}")


class DepthToSpace(Blocks):
    types = ("DepthToSpace",)
    block = "depth_to_space_param"
    settings = "block_size:uint mode:BlockOrder"

    def setup(self) -> list[Shape]:
        (batch, depth, height, width), side = self.image(), self.positive("block_size")
        if depth % side**2:
            cause = f"{depth} channels do not divide into blocks of {side}×{side}."
            raise self.error(cause, "block_size", remedy="Choose a size whose square divides them.")
        channels = depth // side**2
        self.rearrange(DEEP[self.config["mode"]], WIDE, (batch, channels, height, width), side)
        return [(batch, channels, height * side, width * side)]


class SpaceToDepth(Blocks):
    types = ("SpaceToDepth",)
    block = "space_to_depth_param"
    settings = "block_size:uint mode:BlockOrder"

    def setup(self) -> list[Shape]:
        (batch, channels, height, width), side = self.image(), self.positive("block_size")
        if height % side or width % side:
            cause = f"{self.describe(0)} does not divide into blocks of {side}×{side} pixels."
            raise self.error(cause, "block_size", remedy="Use a size that is a multiple of it.")
        size = (height // side, width // side)
        self.rearrange(WIDE, DEEP[self.config["mode"]], (batch, channels, *size), side)
        return [(batch, channels * side**2, *size)]
