"""A kernel runs one layer on one device."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np

from layertime.errors import RunError
from layertime.graph.plan import Step
from layertime.layers.base import Array, Shape, Tensors
from layertime.layers.work import WHOLE, Columns, Trait, Work
from layertime.support.units import round_up

DeviceT = TypeVar("DeviceT")
LayerT = TypeVar("LayerT")
ALIGNMENT = 512
Stages = dict[str, Work]


class UnsupportedError(RunError):
    """A kernel found, as it was being made, that it cannot take its layer."""


@dataclass
class Buffer:
    """Working memory that a kernel asks for. `array` arrives once the whole net is known to fit."""

    shape: Shape
    dtype: Any
    kept: bool  # from forward until backward; otherwise other layers use it in between
    constant: bool = False  # set-up fills it, and no pass does
    array: Array = None

    @property
    def bytes(self) -> int:
        exact: int = math.prod(self.shape) * np.dtype(self.dtype).itemsize
        return round_up(exact, ALIGNMENT)


class Kernel(Generic[DeviceT, LayerT]):
    """Making one allocates nothing: `declare` only says what it will need."""

    engine = "tuned"  # what results call it; an engine's kernel gets its name from the registry

    is_plugin = False  # it calls a user's function
    note = ""  # for the result, to follow "In conv1, ". {engine} stands for its engine.

    knows_its_flops = True  # false where a library does not tell what it executes
    makes_the_layers_gemms = False  # true if, with no stages, it multiplies as the layer declares
    functions: tuple[str, ...] = ()  # the transcendental ones that it evaluates
    traits: tuple[Trait, ...] = ()
    columns: Columns | None = None  # if it works on an im2col matrix

    # An int8 kernel has one that computes the same layer in fp32, and once it has been prepared,
    # the largest input that it was calibrated for.
    in_fp32: AnyKernel | None = None
    input_range = math.nan
    why_not_int8 = ""  # for a convolution or inner product that runs in fp32 under int8

    def __init__(self, step: Step, device: DeviceT) -> None:
        self.step, self.device = step, device
        self.layer: LayerT = step.layer  # type: ignore[assignment]
        self.dtype = device.dtype  # type: ignore[attr-defined]
        self.buffers: list[Buffer] = []
        self.details: dict[str, str] = {}  # choices worth reporting, such as a tile size
        # A library's choice for "forward", "data_gradient" and "weight_gradient", once prepared.
        self.algorithms: dict[str, str] = {}
        self.faults: list[str] = []  # algorithms that a fault in the library has ruled out
        self.refusals: dict[str, str] = {}  # the engines that were tried first, and their reasons
        self.dropped: dict[str, str] = {}  # faster engines that `auto` found wrong, and how
        # What it allocates as it runs, besides its buffers: for a moment, and until backward.
        self.temporary_bytes = self.saved_bytes = 0
        self.declare()

    @property
    def precision(self) -> str:
        precision: str = self.device.options.float_precision  # type: ignore[attr-defined]
        return precision

    @classmethod
    def supports(cls, step: Step) -> bool:
        return True

    def declare(self) -> None:
        """Choose sizes and ask for buffers."""

    def bind(self, t: Tensors) -> None:
        """Find what `forward` needs besides `t`, without computing anything."""

    def prepare(self, t: Tensors) -> None:
        """Compile, search and fill constants, before any timing. It may overwrite its results."""

    def load_weights(self, t: Tensors) -> None:
        """For a step with fixed weights, derive from them what every forward will use."""

    def forward(self, t: Tensors) -> None:
        raise NotImplementedError

    def backward(self, t: Tensors) -> None:
        raise NotImplementedError

    def forward_work(self) -> Work:
        """The direct algorithm's FLOPs, and the blobs and parameters that this kernel touches."""
        return self.step.forward_work()

    def backward_work(self) -> Work:
        return self.step.backward_work()

    def forward_stages(self) -> Stages:
        """What it really executes, under the names by which it times its stages."""
        return self._as_one_stage(self.forward_work())

    def backward_stages(self) -> Stages:
        return self._as_one_stage(self.backward_work())

    def _as_one_stage(self, work: Work) -> Stages:
        return {WHOLE: work if self.makes_the_layers_gemms else replace(work, gemms=())}

    def executes_declared_flops(self, stage: str) -> bool:
        """False if the stage may do fewer than the direct algorithm's, which it declares."""
        return self.knows_its_flops

    def scratch(
        self, *shape: int, dtype: Any = None, kept: bool = False, constant: bool = False
    ) -> Buffer:
        self.buffers.append(Buffer(shape, dtype or self.dtype, kept or constant, constant))
        return self.buffers[-1]

    def buffer_bytes(self, kept: bool) -> int:
        return sum(buffer.bytes for buffer in self.buffers if buffer.kept == kept)


AnyKernel = Kernel[Any, Any]


class Idle(Kernel[Any, Any]):
    """For inputs and views, whose data is already in place."""

    engine = "none"

    def forward(self, t: Tensors) -> None:
        pass

    def backward(self, t: Tensors) -> None:
        pass


class Wrapping(Kernel[DeviceT, LayerT]):
    """Another kernel, the `head`, does its products, and results report that one's choices."""

    def __init__(self, step: Step, device: DeviceT, head: AnyKernel) -> None:
        self.head, self.columns = head, head.columns
        super().__init__(step, device)
        self.buffers += head.buffers
        self.temporary_bytes += head.temporary_bytes
        self.saved_bytes += head.saved_bytes
        self.engine, self.knows_its_flops = head.engine, head.knows_its_flops
        self.is_plugin, self.note, self.traits = head.is_plugin, head.note, head.traits
        self.details, self.algorithms = head.details, head.algorithms
        self.faults, self.refusals = head.faults, head.refusals
        self.why_not_int8 = head.why_not_int8

    @property
    def precision(self) -> str:
        return self.head.precision

    def forward_stages(self) -> Stages:
        return self.head.forward_stages()

    def executes_declared_flops(self, stage: str) -> bool:
        return self.head.executes_declared_flops(stage)
