"""1-D and 3-D convolution and deconvolution, through whichever kernel takes the 2-D ones.

A 1-D map is an image one pixel wide. In 3-D, the frames that one output frame reads are stacked
as the channels of one image: im2col along time alone. The filters are stored in that order too.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

import numpy as np

from layertime.backends.cpu.base import (
    LEAST_SHARED,
    PIECE,
    CpuKernel,
    Threaded,
    as_images,
    flat,
    inner_step,
    inner_tensors,
    reduce_into,
)
from layertime.backends.cpu.convolution.base import bias_gradient
from layertime.backends.cpu.grid import Box, Boxes
from layertime.backends.cpu.kernels.moves import Copier, filled
from layertime.backends.cpu.threads import Worker
from layertime.backends.kernel import AnyKernel, Buffer, Stages, Wrapping
from layertime.backends.stages import bias_stage, merged
from layertime.graph.plan import Step
from layertime.layers.axes import rearranged
from layertime.layers.base import Array, Tensors
from layertime.layers.convolution import Convolution, Deconvolution
from layertime.layers.im2col import taps_along
from layertime.layers.work import Work
from layertime.options.engines import DEFAULT_ENGINE
from layertime.options.records import DeviceOptions

MOST_STACKED = 2**24  # values at once, unless one clip has more


class Choosing(Threaded, Protocol):
    """A device that can choose a kernel for the 2-D convolution."""

    options: DeviceOptions
    engines: list[str]

    def kernel(self, step: Step, engine: str | None) -> AnyKernel: ...


def frame_convolution(step: Step, device: Choosing, engine: str | None) -> PlanarConvolution:
    assert isinstance(step.layer, Convolution)
    window = step.layer.conv.window
    in_time = (window.kernel[0], window.stride[0], window.pad[0], window.pad_after[0])
    if len(window.kernel) == 1 or in_time == (1, 1, 0, 0):
        return PlanarConvolution(step, device, engine)
    if isinstance(step.layer, Deconvolution):
        return StackedDeconvolution(step, device, engine)
    if step.layer.conv.is_depthwise and step.layer.conv.group_filters == 1:
        return StackedDepthwise(step, device, engine)
    return StackedConvolution(step, device, engine)


class PlanarConvolution(Wrapping[Threaded, Convolution], CpuKernel[Convolution]):
    """Where the blobs are 2-D maps as they stand. `head` is the kernel for those."""

    def __init__(self, step: Step, device: Choosing, engine: str | None = None) -> None:
        assert isinstance(step.layer, Convolution)
        engine = engine or device.options.conv or step.layer.preferred_engine
        if engine not in device.engines:
            engine = DEFAULT_ENGINE
        self.clips = self.clips_at_once(step.layer, engine)
        planar = self.planar_layer(step.layer)
        wanted = replace(step.wanted, params=step.wanted.params[: len(planar.params)])
        super().__init__(step, device, device.kernel(inner_step(step, planar, wanted), engine))

    def clips_at_once(self, layer: Convolution, engine: str | None) -> int:
        return layer.conv.batch

    def planar_layer(self, layer: Convolution) -> Convolution:
        return layer.as_planar(self.clips, biased=True)

    def tensors(self, t: Tensors, x: Array, y: Array, dx: Array, dy: Array) -> Tensors:
        """For the head, from channels-last arrays of any shape."""
        planar = self.head.layer
        [below], [above], count = planar.bottoms, planar.tops, len(planar.params)
        params = [self.planar_filters(t.w), t.b][:count]
        diffs = [self.planar_filters(t.dw), t.db][:count]
        x, dx = as_images(x, below), as_images(dx, below)
        y, dy = as_images(y, above), as_images(dy, above)
        return inner_tensors(replace(t, params=params, param_diffs=diffs), x, y, dx, dy)

    def planar_filters(self, w: Array) -> Array:
        if w is None:
            return None
        if w.ndim == 3:
            return w[..., None]
        by_frame = rearranged(w, "filter channel frame h w -> filter frame channel h w")
        return by_frame.reshape(self.head.layer.conv.weight_shape)

    def first_tensors(self, t: Tensors) -> Tensors:
        return self.tensors(t, t.x, t.y, t.dx, t.dy)

    def prepare(self, t: Tensors) -> None:
        self.head.prepare(self.first_tensors(t))

    def load_weights(self, t: Tensors) -> None:
        self.head.load_weights(self.first_tensors(t))

    def forward(self, t: Tensors) -> None:
        self.head.forward(self.first_tensors(t))

    def backward(self, t: Tensors) -> None:
        self.head.backward(self.first_tensors(t))

    def backward_stages(self) -> Stages:
        return self.head.backward_stages()


class Stacked(PlanarConvolution):
    """`stack` and its transpose `unstack`, for a few clips at a time."""

    def clips_at_once(self, layer: Convolution, engine: str | None) -> int:
        conv = layer.conv
        if engine != DEFAULT_ENGINE:  # the others keep a transform of every input for backward
            return conv.batch
        each = conv.output_size[0] * conv.window.kernel[0] * conv.input_values // conv.size[0]
        most = max(MOST_STACKED * conv.batch // each, 1)
        return max(n for n in range(1, min(most, conv.batch) + 1) if conv.batch % n == 0)

    def declare(self) -> None:
        conv, self.copy = self.layer.conv, Copier(self.thread_pool)
        frames, height, width = conv.size
        # Before an im2col of the images, stacking is just the first part of that copy.
        self.copy_stage = self.sum_stage = "reorder"
        if self.head.columns:
            self.columns = self.layer.columns
            self.copy_stage, self.sum_stage = "im2col", "col2im"
        self.rounds = conv.batch // self.clips
        # For each tap in time: the stacks in which it lies on the clip, and the frames it meets.
        self.taps = taps_along(conv.window, conv.size, 0)
        channels = (self.groups, len(self.taps), conv.channels // self.groups)
        self.stack_shape = (self.clips, conv.output_size[0], height, width, *channels)
        self.values = self.scratch(*self.stack_shape)
        unstacked = (self.clips, frames, height, width * conv.channels)
        self.boxes = Boxes(self.thread_pool, unstacked, (0, 1, 2), PIECE, LEAST_SHARED)
        self.terms = [
            self.scratch(math.prod(param.shape) if wanted and self.rounds > 1 else 0)
            for param, wanted in zip(self.layer.params, self.step.wanted.params, strict=True)
        ]

    @property
    def groups(self) -> int:
        """Each of these holds all the frames of its channels."""
        return self.layer.conv.groups

    def each_round(self) -> Iterator[slice]:
        for start in range(0, self.layer.conv.batch, self.clips):
            yield slice(start, start + self.clips)

    def round_tensors(self, t: Tensors, clips: slice) -> Tensors:
        raise NotImplementedError

    def first_tensors(self, t: Tensors) -> Tensors:
        return self.round_tensors(t, slice(self.clips))

    def _by_group(self, clips: Array) -> Array:
        stored = rearranged(clips, "n c frame h w -> n frame h w c")
        return stored.reshape(*stored.shape[:-1], self.groups, -1)

    def stack(self, clips: Array) -> Array:
        source, stacks, pairs = self._by_group(clips), self.values.array, []
        for tap, (on_the_clip, frames) in enumerate(self.taps):
            target, (start, stop, _) = stacks[..., tap, :], on_the_clip.indices(stacks.shape[1])
            pairs.append((target[:, on_the_clip], source[:, frames]))
            pairs += filled([target[:, :start], target[:, stop:]])
        self.copy(*pairs, stage=self.copy_stage)
        return stacks

    def unstack(self, stacks: Array, clips: Array, bias: Array = None) -> None:
        """Each frame becomes the sum of its copies."""
        target = self._by_group(clips)
        copies: list[list[Array]] = [[] for _ in range(target.shape[1])]
        for tap, (on_the_clip, frames) in enumerate(self.taps):
            places = range(stacks.shape[1])[on_the_clip]
            for place, frame in zip(places, range(len(copies))[frames], strict=True):
                copies[frame].append(stacks[:, place, :, :, :, tap])

        def task(worker: Worker, box: Box) -> None:
            batch, frames, rows, _ = box.slices
            for frame in range(frames.start, frames.stop):
                total = target[batch, frame, rows]
                if copies[frame]:
                    reduce_into([copy[batch, rows] for copy in copies[frame]], total)
                else:
                    total[...] = 0
                worker.lap(self.sum_stage)
                if bias is not None:
                    total += bias.reshape(total.shape[-2:])
                    worker.lap("bias")

        self.boxes.run(task)

    def add_gradients(self, inner: Tensors, first: bool) -> None:
        """Run the head backward. After the first round, parameters' gradients add up."""
        if first:
            self.head.backward(inner)
            return
        terms = [_like(*pair) for pair in zip(self.terms, inner.param_diffs, strict=False)]
        self.head.backward(replace(inner, param_diffs=terms))
        for total, term in zip(inner.param_diffs, terms, strict=True):
            if total is not None:
                total += term

    def stages(self, heads: Stages, *own: str) -> Stages:
        moved = Work(values=self.rounds * math.prod(self.stack_shape))
        moved += Work(values=self.layer.conv.input_values)
        every = {name: work.times(self.rounds) for name, work in heads.items()}
        return merged(every, *({name: moved} for name in own))


def _like(buffer: Buffer, gradient: Array) -> Array:
    """Scratch that lies as this gradient does. None for None."""
    if gradient is None:
        return None
    return np.ndarray(gradient.shape, gradient.dtype, buffer.array, strides=gradient.strides)


class StackedConvolution(Stacked):
    def declare(self) -> None:
        super().declare()
        self.diffs = self.scratch(*self.stack_shape) if self.step.wanted.data else None

    def round_tensors(self, t: Tensors, clips: slice) -> Tensors:
        dx = self.diffs.array if self.diffs else None
        dy = None if t.dy is None else t.dy[clips]
        return self.tensors(t, self.values.array, t.y[clips], dx, dy)

    def forward(self, t: Tensors) -> None:
        for clips in self.each_round():
            self.forward_round(t, clips)

    def backward(self, t: Tensors) -> None:
        for clips in self.each_round():
            self.backward_round(t, clips)

    def forward_round(self, t: Tensors, clips: slice) -> None:
        self.stack(t.x[clips])
        self.head.forward(self.round_tensors(t, clips))

    def backward_round(self, t: Tensors, clips: slice) -> None:
        if any(self.head.step.wanted.params):
            self.stack(t.x[clips])
        self.add_gradients(self.round_tensors(t, clips), first=clips.start == 0)
        if self.diffs:
            self.unstack(self.diffs.array, t.dx[clips])

    def forward_stages(self) -> Stages:
        return self.stages(self.head.forward_stages(), self.copy_stage)

    def backward_stages(self) -> Stages:
        own = [self.copy_stage] if any(self.head.step.wanted.params) else []
        if self.step.wanted.data:
            own.append(self.sum_stage)
        return self.stages(self.head.backward_stages(), *own)


class StackedDepthwise(StackedConvolution):
    """Stacking would make groups of a few channels, which multiply slowly.

    So each channel of each frame stays a group of its own, and the frames' results are added up.
    """

    groups = 1

    def planar_layer(self, layer: Convolution) -> Convolution:
        return layer.as_planar(self.clips, biased=False, frames_apart=True)

    def declare(self) -> None:
        super().declare()
        conv = self.layer.conv
        pixels = self.clips * conv.pixels
        self.results = self.scratch(pixels, len(self.taps), conv.channels)

    def planar_filters(self, w: Array) -> Array:
        if w is None:
            return None
        by_frame = rearranged(w, "filter channel frame h w -> frame filter channel h w")
        return by_frame.reshape(self.head.layer.conv.weight_shape)

    def round_tensors(self, t: Tensors, clips: slice) -> Tensors:
        dx, results = self.diffs.array if self.diffs else None, self.results.array
        return self.tensors(t, self.values.array, results, dx, results)

    def forward_round(self, t: Tensors, clips: slice) -> None:
        super().forward_round(t, clips)
        y = flat(t.y[clips]).reshape(len(self.results.array), -1)
        by_tap = rearranged(self.results.array, "pixel tap c -> tap pixel c")

        def task(worker: Worker, part: slice) -> None:
            reduce_into(list(by_tap[:, part]), y[part])
            worker.lap(self.sum_stage)
            if t.b is not None:
                y[part] += t.b
                worker.lap("bias")

        each = self.results.array[0].size
        self.thread_pool.run(
            task, self.thread_pool.split(len(y), PIECE // each, LEAST_SHARED // each)
        )

    def backward(self, t: Tensors) -> None:
        bias_gradient(self, t.dy, t.db)
        for clips in self.each_round() if self.head.step.runs_backward else ():
            dy = flat(t.dy[clips]).reshape(len(self.results.array), 1, -1)
            self.copy((self.results.array, dy), stage=self.copy_stage)
            self.backward_round(t, clips)

    def _results_work(self) -> Work:
        return Work(values=(len(self.taps) + 1) * self.layer.conv.output_values)

    def forward_stages(self) -> Stages:
        own = {self.sum_stage: self._results_work()} | bias_stage(self.step, backward=False)
        return merged(super().forward_stages(), own)

    def backward_stages(self) -> Stages:
        stages = bias_stage(self.step, backward=True)
        if self.head.step.runs_backward:
            stages |= merged({self.copy_stage: self._results_work()}, super().backward_stages())
        return stages


class StackedDeconvolution(Stacked):
    """The stacks are on the top's side, so the bias is added when they have been summed."""

    def planar_layer(self, layer: Convolution) -> Convolution:
        return layer.as_planar(self.clips, biased=False)

    def round_tensors(self, t: Tensors, clips: slice) -> Tensors:
        dx = None if t.dx is None else t.dx[clips]
        return self.tensors(t, t.x[clips], self.values.array, dx, self.values.array)

    def forward(self, t: Tensors) -> None:
        for clips in self.each_round():
            self.head.forward(self.round_tensors(t, clips))
            self.unstack(self.values.array, t.y[clips], t.b)

    def backward(self, t: Tensors) -> None:
        bias_gradient(self, t.dy, t.db)
        for clips in self.each_round() if self.head.step.runs_backward else ():
            self.stack(t.dy[clips])
            self.add_gradients(self.round_tensors(t, clips), first=clips.start == 0)

    def forward_stages(self) -> Stages:
        stages = self.stages(self.head.forward_stages(), self.sum_stage)
        return stages | bias_stage(self.step, backward=False)

    def backward_stages(self) -> Stages:
        stages = bias_stage(self.step, backward=True)
        if self.head.step.runs_backward:
            stages |= self.stages(self.head.backward_stages(), self.copy_stage)
        return stages
