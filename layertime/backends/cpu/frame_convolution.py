"""1-D and 3-D convolution and deconvolution, through whichever kernel takes the 2-D ones.

A 1-D map is an image one pixel wide. In 3-D, the frames that one output frame reads are stacked
as the channels of one image: im2col along time alone. The filters are stored in that order too.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from layertime.backends.cpu.base import LEAST_SHARED, PIECE, flat, reduce_into
from layertime.backends.cpu.frame_stacks import Stacked
from layertime.backends.cpu.planar_convolution import PlanarConvolution
from layertime.backends.cpu.team import Worker
from layertime.backends.kernel import Stages
from layertime.backends.stages import bias_stage, merged
from layertime.graph.plan import Step
from layertime.layers.axes import rearranged
from layertime.layers.base import Array, Tensors
from layertime.layers.convolution import Convolution, Deconvolution
from layertime.layers.work import Work

if TYPE_CHECKING:
    from layertime.backends.cpu.device import Cpu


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
        self.team.run(task, self.team.split(len(y), PIECE // each, LEAST_SHARED // each))

    def backward(self, t: Tensors) -> None:
        self.bias_gradient(t)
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
        self.bias_gradient(t)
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


def frame_convolution(step: Step, device: Cpu, engine: str | None) -> PlanarConvolution:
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
