"""Pooling over windows, on maps with any number of axes."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from layertime.layers.base import Array, Arrays, Disputed, Shape, Tensors
from layertime.layers.im2col import col2im, im2col
from layertime.layers.sliding import DILATION, KERNEL, PAD, STRIDE, Sliding
from layertime.layers.window import Window, im2col_elements
from layertime.layers.work import Wanted
from layertime.support.units import ceil_div


@dataclass(frozen=True)
class Pool:
    """One way of pooling one size of map."""

    method: str
    window: Window
    size: Shape
    training: bool
    counts_pad: bool = True  # in what an average divides by

    @property
    def output_size(self) -> Shape:
        return self.window.output_size(self.size)

    @property
    def has_empty_windows(self) -> bool:
        """A long stride can step off the map, and a dilation over it. Such a window gives 0."""
        window = self.window
        for axis, length in enumerate(self.size):
            stride, pad, gap = window.stride[axis], window.pad[axis], window.dilation[axis]
            stop = self.output_size[axis] * stride - pad
            if stop - stride >= length:
                return True
            # A window that starts in the padding first comes past it at `start % gap`.
            in_padding = range(-pad, min(stop, 0), stride)
            if gap > length and any(start % gap >= length for start in in_padding):
                return True
        return False

    def starts(self, xp: Any, axis: int) -> Array:
        """Where each window starts on one axis, lying along it; negative inside the padding."""
        starts = xp.arange(self.output_size[axis]) * self.window.stride[axis]
        return _along(starts - self.window.pad[axis], axis, len(self.size))

    def counted(self, axis: int) -> tuple[int, int]:
        """The range of places that an average counts. What overhangs the padding never counts."""
        if self.counts_pad:
            return -self.window.pad[axis], self.size[axis] + self.window.pad_after[axis]
        return 0, self.size[axis]

    def areas(self, xp: Any) -> Array:
        """What each average divides by."""
        areas = 1
        for axis, gap in enumerate(self.window.dilation):
            starts, (low, high) = self.starts(xp, axis), self.counted(axis)
            first_tap = xp.maximum(ceil_div(low - starts, gap), 0)
            stop_tap = xp.minimum(ceil_div(high - starts, gap), self.window.kernel[axis])
            areas = areas * xp.maximum(stop_tap - first_tap, 1)
        return areas

    def places(self, xp: Any, taps: Array) -> Array:
        """Where each window's tap lies in the flattened map."""
        places, kernel = 0, self.window.kernel
        for axis, length in enumerate(self.size):
            offsets = taps // math.prod(kernel[axis + 1 :]) % kernel[axis]
            places = places * length + self.starts(xp, axis) + offsets * self.window.dilation[axis]
        return places

    def values_read_backward(self, maps: int) -> int:
        """dy, and which tap gave each output; or the input, if every tap had a share."""
        outputs = maps * math.prod(self.output_size)
        if self.method == "AVE":
            return outputs
        if self.method == "MAX" or self.training:
            return 2 * outputs
        return outputs + maps * self.window.covered(self.size)

    def forward(self, xp: Any, x: Array, uniform: Any) -> tuple[Array, Array]:
        """The pooled map, and the tap that each output came from if it came from just one."""
        windows = im2col(xp, x, self.window, -math.inf if self.method == "MAX" else 0)
        if self.method == "AVE":
            return windows.sum(2) / self.areas(xp).astype(x.dtype), None
        if self.method == "MAX":
            taps = windows.argmax(2)  # the first of equal maxima, as in Caffe
        elif self.training:  # stochastic: a tap's chance is its share of the window's sum
            sums = windows.cumsum(2)
            taps = (sums >= (uniform(sums[:, :, -1].shape) * sums[:, :, -1])[:, :, None]).argmax(2)
        else:
            sums = windows.sum(2)
            return (windows * windows).sum(2) / xp.where(sums > 0, sums, math.inf), None
        y = xp.take_along_axis(windows, taps[:, :, None], 2)[:, :, 0]
        return xp.where(y == -math.inf, 0, y) if self.has_empty_windows else y, taps

    def backward(self, xp: Any, x: Array, dy: Array, taps: Array) -> Array:
        dy = dy[:, :, None]
        if taps is not None:
            numbers = _along(xp.arange(self.window.taps), 0, 1 + len(self.size))
            windows = dy * (numbers == taps[:, :, None])
        elif self.method == "AVE":
            shape = (*dy.shape[:2], self.window.taps, *self.output_size)
            windows = xp.broadcast_to(dy / self.areas(xp).astype(dy.dtype), shape)
        else:
            values = im2col(xp, x, self.window)
            sums = values.sum(2, keepdims=True)
            sums = xp.where(sums > 0, sums, math.inf)
            windows = dy * (2 * values - (values * values).sum(2, keepdims=True) / sums) / sums
        return col2im(xp, windows, self.window, self.size)


def _without_far_taps(window: Window, size: Shape) -> Window:
    """A kernel many times as long as the padded map pools like one that just covers it."""
    if max(window.dilation) > 1:
        return window
    padded = [sum(parts) for parts in zip(window.pad, size, window.pad_after, strict=True)]
    kernel = [n if k > 2 * n else k for k, n in zip(window.kernel, padded, strict=True)]
    return replace(window, kernel=tuple(kernel))


def _along(values: Array, axis: int, axes: int) -> Array:
    """A list of values, shaped to broadcast along one of an array's last `axes` axes."""
    return values.reshape(-1, *[1] * (axes - axis - 1))


class Pooling(Sliding):
    types: ClassVar[tuple[str, ...]] = ("Pooling", "NdPooling")
    on_images = True
    block = "pooling_param"
    top_count = (1, 2)

    def setup(self) -> list[Shape]:
        self.check_c3d()
        self.require_axes(3)
        batch, channels, *size = self.bottoms[0]
        method, window = self.config["pool"], self._read_window(tuple(size))
        if len(self.spec.tops) == 2 and method != "MAX":
            raise self.error(
                "only MAX pooling has a mask to give.", "pool", remedy="Remove the second top."
            )
        self.check_fit(window, tuple(size), instead="global_pooling")
        window = _without_far_taps(window, tuple(size))
        training, counts_pad = self.spec.phase == "TRAIN", not self.config["exclude_pad"]
        self.pool = Pool(method, window, tuple(size), training, counts_pad)
        top = (batch, channels, *self.pool.output_size)
        self.reads_bottoms, self.reads_tops = method != "AVE", method == "MAX"
        self.is_random = method == "STOCHASTIC" and self.pool.training
        self.traits = ("random",) if self.is_random else ()
        self.saved_elements = 0 if method == "AVE" else 2 * math.prod(top)
        self._count_flops()
        return [top] * len(self.spec.tops)

    def _count_flops(self) -> None:
        pool, taps = self.pool, self.pool.window.taps
        visits = taps * math.prod(pool.output_size) / math.prod(pool.size)
        self.flops_per_element = (visits, visits if pool.method == "AVE" else visits / taps)

    def without_mask(self) -> Pooling:
        return self._over(self.bottoms[0], self.pool.window)

    def as_planar(self) -> list[Pooling]:
        """For 1-D or 3-D maps, 2-D layers that do the same: within frames, and then along time."""
        (batch, channels, frames, *size), window = self.bottoms[0], self.pool.window
        pixels = math.prod(self.pool.output_size[1:])
        in_time = self._over((batch, channels, frames, pixels), window.on_axes(0, None))
        if not size:
            return [in_time]
        within = self._over((batch * frames, channels, *size), window.on_axes(1, 2))
        return [within] if window.kernel[0] == window.stride[0] == 1 else [within, in_time]

    def _over(self, shape: Shape, window: Window) -> Pooling:
        """The same method with another bottom and window, and no mask."""
        other = copy.copy(self)
        other.pool = replace(self.pool, window=window, size=shape[2:])
        other.bottoms, other.tops = [shape], [(*shape[:2], *other.pool.output_size)]
        other._count_flops()
        return other

    def _read_window(self, size: Shape) -> Window:
        config, axes = self.config, len(size)
        ones = (1,) * axes
        if config["global_pooling"]:
            return Window(size, ones, (0,) * axes, ones, round_up=True)
        kernel, pad = self.per_axis(KERNEL, axes), self.per_axis(PAD, axes)
        window = Window(
            kernel=kernel,
            stride=self.per_axis(STRIDE, axes),
            pad=pad,
            dilation=self.per_axis(DILATION, axes),
            round_up=config["round_mode"] == "CEIL" and config["ceil_mode"],
            keeps_last=self._keeps_last(pad),
            pad_end=self.read_pad_end(axes),
        )
        for name, pads in (("pad", pad), ("pad_end", window.pad_after)):
            if any(pads[axis] >= window.span[axis] for axis in range(axes)):
                cause = f"{name} must be smaller than the kernel."
                raise self.bad_setting(cause, name, remedy="Reduce it.")
        return window

    def _keeps_last(self, pad: Shape) -> Shape:
        """The axes that keep a last window which starts beyond the map.

        ONNX, whose rule comes with pad_end, always drops it, and C3D never does. Caffe drops it if
        either axis is padded, and the forks for other ranks if its own axis is.
        """
        axes = tuple(range(len(pad)))
        if "pad_end" in self.config:
            return ()
        if self.c3d_block:
            return axes
        if len(axes) != 2 or self.spec.type == "NdPooling":
            return tuple(axis for axis in axes if not pad[axis])
        return () if any(pad) else axes

    @property
    def is_ordinary(self) -> bool:
        """The case that the tuned kernels are written for."""
        pool = self.pool
        if len(pool.size) != 2 or pool.window.dilation != (1, 1) or pool.has_empty_windows:
            return False
        return pool.method != "STOCHASTIC" and len(self.tops) == 1

    def geometry(self) -> str:
        pool = self.pool
        text = f"{pool.method} over {pool.window.describe()}"
        leaves_out = pool.method == "AVE" and pool.window.is_padded and not pool.counts_pad
        return f"{text}, padding not counted" if leaves_out else text

    def values_read(self) -> int:
        return math.prod(self.bottoms[0][:2]) * self.pool.window.covered(self.pool.size)

    def values_read_backward(self, wanted: Wanted) -> int:
        return self.pool.values_read_backward(maps=math.prod(self.bottoms[0][:2]))

    def forward(self, t: Tensors) -> Arrays:
        y, taps = self.pool.forward(t.xp, t.x, t.uniform)
        t.saved["taps"] = taps
        return [y] if len(self.tops) == 1 else [y, self.pool.places(t.xp, taps)]

    def backward(self, t: Tensors) -> Arrays:
        return [self.pool.backward(t.xp, t.x, t.dy, t.saved["taps"])]

    def temporary_elements(self) -> int:
        return 2 * im2col_elements(self.pool.window, self.bottoms[0])


class Pooling3D(Pooling, Disputed):
    types = ("Pooling3D",)
    c3d_block = "pooling3d_param"
