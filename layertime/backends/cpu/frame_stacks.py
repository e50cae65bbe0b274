"""im2col and col2im along time alone, for the kernels of `frame_convolution.py`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from layertime.backends.cpu.base import LEAST_SHARED, PIECE, flat, reduce_into
from layertime.backends.cpu.boxes import Box, Boxes
from layertime.backends.cpu.copying import Copier, filled
from layertime.backends.cpu.planar_convolution import PlanarConvolution
from layertime.backends.cpu.team import Worker
from layertime.backends.kernel import Buffer, Stages
from layertime.backends.stages import merged
from layertime.engines import DEFAULT_ENGINE
from layertime.layers.axes import rearranged
from layertime.layers.base import Array, Tensors
from layertime.layers.convolution import Convolution
from layertime.layers.window import offsets_along
from layertime.layers.work import Work

MOST_STACKED = 2**24  # values at once, unless one clip has more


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
        conv, self.copy = self.layer.conv, Copier(self.team)
        frames, height, width = conv.size
        # Before an im2col of the images, stacking is just the first part of that copy.
        self.copy_stage = self.sum_stage = "reorder"
        if self.head.columns:
            self.columns = self.layer.columns
            self.copy_stage, self.sum_stage = "im2col", "col2im"
        self.rounds = conv.batch // self.clips
        # For each tap in time: the stacks in which it lies on the clip, and the frames it meets.
        self.taps = offsets_along(conv.window, conv.size, 0)
        channels = (self.groups, len(self.taps), conv.channels // self.groups)
        self.stack_shape = (self.clips, conv.output_size[0], height, width, *channels)
        self.values = self.scratch(*self.stack_shape)
        unstacked = (self.clips, frames, height, width * conv.channels)
        self.boxes = Boxes(self.team, unstacked, (0, 1, 2), PIECE, LEAST_SHARED)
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

        self.team.run(task, self.boxes.all)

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

    def bias_gradient(self, t: Tensors) -> None:
        if t.db is not None:
            pixels = flat(t.dy).reshape(-1, len(t.db))
            self.multiply(np.ones((1, len(pixels)), self.dtype), pixels, t.db[None], "bias")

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
