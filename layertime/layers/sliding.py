"""How layers write their window, in Caffe and its forks; and im2col as a layer."""

from __future__ import annotations

import math
from typing import ClassVar, NamedTuple

from layertime.layers.base import Arrays, Layer, Shape, Tensors
from layertime.layers.im2col import col2im, im2col
from layertime.layers.window import Window, im2col_elements
from layertime.spec.netspec import Message
from layertime.support.units import plural, shape_text


class Setting(NamedTuple):
    """One of a window's settings, and the names that it goes by."""

    name: str  # given once, or once for each axis
    stem: str  # of stem_d, stem_h and stem_w, and of the forks' stem_shape
    temporal: str  # C3D's, for the first of three axes
    default: int | None
    least: int = 1


KERNEL = Setting("kernel_size", "kernel", "kernel_depth", default=None)
STRIDE = Setting("stride", "stride", "temporal_stride", default=1)
PAD = Setting("pad", "pad", "temporal_pad", default=0, least=0)
PAD_END = Setting("pad_end", "pad_end", "", default=0, least=0)
OUTPUT_PADDING = Setting("output_padding", "output_padding", "", default=0, least=0)
DILATION = Setting("dilation", "dilation", "", default=1)
HOLE = Setting("hole", "hole", "", default=1)


def written_values(config: Message, setting: Setting) -> dict[str, list[int]]:
    """By field, the lists that a block gives for a setting. A sound file has at most one."""
    lists = {}
    for name in (setting.name, f"{setting.name}_3d"):  # the second is Intel's
        if name in config:
            lists[name] = config[name]
    if (name := f"{setting.stem}_shape") in config:
        lists[name] = config[name]["dim"]
    return lists


class Sliding(Layer):
    """Reads a window from its settings, for any number of spatial axes."""

    block = "convolution_param"
    c3d_block: ClassVar[str] = ""  # set in C3D's types, whose second version has its own blocks

    def read_input(self) -> tuple[Shape, int, Shape, Window]:
        """A convolution's leading axes, channels and spatial size, and the window over it."""
        self.check_c3d()
        shape, axis = self.bottoms[0], self.axis()
        size = shape[axis + 1 :]
        holes = any(name in self.config for name in ("hole", "hole_h", "hole_w"))
        window = Window(
            kernel=self.per_axis(KERNEL, len(size)),
            stride=self.per_axis(STRIDE, len(size)),
            pad=self.per_axis(PAD, len(size)),
            dilation=self.per_axis(HOLE if holes else DILATION, len(size)),
            pad_end=self.read_pad_end(len(size)),
        )
        return shape[:axis], shape[axis], size, window

    def read_pad_end(self, axes: int) -> Shape | None:
        return self.per_axis(PAD_END, axes) if "pad_end" in self.config else None

    def check_c3d(self) -> None:
        """For one of C3D's types, find its settings and insist on clips."""
        if not self.c3d_block:
            return
        if self.c3d_block in self.spec.fields:
            self.config = self.spec.fields[self.c3d_block]
        if len(self.bottoms[0]) != 5:
            raise self.error(f"{self.describe(0)} must have five axes: N, C, frames, H and W.")

    def check_fit(self, window: Window, size: Shape, instead: str = "more pad") -> None:
        if min(window.output_size(size), default=1) < 1:
            raise self.error(
                f"the {shape_text(window.span)} kernel is larger than its input, "
                f"{self.describe(0)}.",
                next(iter(written_values(self.config, KERNEL)), "kernel_h"),
                remedy=f"Use a smaller kernel, {instead} or a larger input.",
            )

    def per_axis(self, setting: Setting, axes: int) -> Shape:
        """A setting's value for each spatial axis."""
        if (depth := f"{setting.stem}_d") in self.config:
            if axes != 3:
                cause = f"{depth} needs a 3-D map, which {self.describe(0)} is not."
                raise self.error(cause, depth, remedy="Remove it, or give the input five axes.")
            along_depth = self.positive(depth) if setting.least else self.config[depth]
            return (along_depth, *self._listed(setting, 2))
        as_in_c3d = self.c3d_block or KERNEL.temporal in self.config
        if not (as_in_c3d and setting.temporal and axes == 3):
            return self._listed(setting, axes)
        if setting.least and (setting.temporal in self.config or setting.default is None):
            along_time = self.positive(setting.temporal)
        else:
            along_time = self.config.get(setting.temporal, setting.default)
        return (along_time, *self._listed(setting, 2))

    def _listed(self, setting: Setting, axes: int) -> Shape:
        lists = written_values(self.config, setting)
        pair = (f"{setting.stem}_h", f"{setting.stem}_w")
        halves = [half for half in pair if half in self.config]
        if len(ways := [*lists, *halves[:1]]) > 1:
            raise self.bad_setting(f"give either {ways[0]} or {ways[1]}, not both.", ways[1])
        if halves and axes != 2:
            cause = f"{halves[0]} needs a 2-D map, which {self.describe(0)} is not."
            raise self.error(cause, halves[0], remedy=f"Use {setting.name}.")
        if halves:
            return tuple(self.positive(h) if setting.least else self.config[h] for h in pair)
        if not lists:
            if setting.default is None:
                cause = f"{setting.name} is missing."
                raise self.bad_setting(cause, remedy=f"Set it in {self.config.kind}.")
            return (setting.default,) * axes
        [(name, values)] = lists.items()
        if len(values) not in (1, axes):
            remedy = f"Give one, or one for each of the {axes} spatial axes of {self.describe(0)}."
            raise self.error(f"{name} has {plural(len(values), 'value')}.", name, remedy=remedy)
        if min(values, default=1) < setting.least:
            remedy = f"It must be at least {setting.least}."
            raise self.bad_setting(f"{name} is {min(values)}.", name, remedy=remedy)
        return tuple(values if len(values) == axes else values * axes)


class Im2col(Sliding):
    types = ("Im2col",)
    ignores_propagate_down = True

    def setup(self) -> list[Shape]:
        leading, channels, size, self.window = self.read_input()
        self.check_fit(self.window, size)
        self.images = (math.prod(leading), channels, *size)
        return [(*leading, channels * self.window.taps, *self.window.output_size(size))]

    def geometry(self) -> str:
        return self.window.describe()

    def values_read(self) -> int:
        images, channels, *size = self.images
        return images * channels * self.window.covered(tuple(size))

    def forward(self, t: Tensors) -> Arrays:
        return [im2col(t.xp, t.x.reshape(self.images), self.window)]

    def backward(self, t: Tensors) -> Arrays:
        size = self.images[2:]
        columns = t.dy.reshape(*self.images[:2], -1, *self.window.output_size(size))
        return [col2im(t.xp, columns, self.window, size)]

    def temporary_elements(self) -> int:
        return 2 * im2col_elements(self.window, self.images)
