"""A 1-D or 3-D convolution that hands its products to a 2-D one. See `frame_convolution.py`."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from layertime.backends.cpu.base import CpuKernel
from layertime.backends.cpu.inner_layers import as_images, inner_step, inner_tensors
from layertime.backends.kernel import Stages
from layertime.engines import DEFAULT_ENGINE
from layertime.graph.plan import Step
from layertime.layers.axes import rearranged
from layertime.layers.base import Array, Tensors
from layertime.layers.convolution import Convolution

if TYPE_CHECKING:
    from layertime.backends.cpu.device import Cpu


class PlanarConvolution(CpuKernel[Convolution]):
    """Where the blobs are 2-D maps as they stand. `head` is the kernel for those."""

    def __init__(self, step: Step, device: Cpu, engine: str | None = None) -> None:
        assert isinstance(step.layer, Convolution)
        engine = engine or device.options.conv or step.layer.preferred_engine
        if engine not in device.engines:
            engine = DEFAULT_ENGINE
        self.clips = self.clips_at_once(step.layer, engine)
        planar = self.planar_layer(step.layer)
        wanted = replace(step.wanted, params=step.wanted.params[: len(planar.params)])
        self.head = head = device.kernel(inner_step(step, planar, wanted), engine)
        self.columns = head.columns
        super().__init__(step, device)
        self.buffers += head.buffers
        self.engine, self.details, self.refusals = head.engine, head.details, head.refusals
        self.traits, self.temporary_bytes = head.traits, head.temporary_bytes
        self.saved_bytes, self.knows_its_flops = head.saved_bytes, head.knows_its_flops
        self.is_plugin, self.note = head.is_plugin, head.note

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

    def forward_stages(self) -> Stages:
        return self.head.forward_stages()

    def backward_stages(self) -> Stages:
        return self.head.backward_stages()

    def executes_declared_flops(self, stage: str) -> bool:
        return self.head.executes_declared_flops(stage)
