"""What will run, on which arrays, and how large those may be."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import compress

from layertime.errors import Kind, Problem
from layertime.layers.base import Array, Layer, Shape, Values
from layertime.layers.work import Wanted, Work
from layertime.options.engines import OURS
from layertime.options.records import DeviceOptions, NetOptions
from layertime.readers.files import for_a_result
from layertime.spec.batching import Batching
from layertime.spec.netspec import LayerSpec, NetSpec, Origin
from layertime.support.units import shape_text


class Layout(Enum):
    """What an array's axes mean. Each device has a stored order for each."""

    ROW_MAJOR = auto()  # as its shape says, on every device
    IMAGES = auto()  # N, C, H, W, which may be stored channels-last
    FILTERS = auto()  # a 2-D convolution's weights
    SERIES = auto()  # N, C, frames and perhaps H, W, which only the CPU stores channels-last
    SERIES_FILTERS = auto()  # a 1-D or 3-D convolution's weights


@dataclass(eq=False)
class Slot:
    """One array that a device will allocate."""

    shape: Shape
    layout: Layout = Layout.ROW_MAJOR
    stored: Array = field(default=None, repr=False)  # from a file, instead of synthetic values
    viewed: Slot | None = None  # if it is only another shape for that one's memory

    @property
    def owner(self) -> Slot:
        """The slot whose memory it uses."""
        return self.viewed or self

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False)
class Edge:
    """A value that flows between layers. An in-place layer makes a new one of the same name."""

    name: str
    shape: Shape
    loss_weight: float = 0.0
    layout: Layout = Layout.ROW_MAJOR
    aliases: set[str] = field(default_factory=set)  # the tops of skipped layers that pass it on
    data: Slot = field(init=False)
    diff: Slot = field(init=False)

    @property
    def names(self) -> list[str]:
        return [self.name, *sorted(self.aliases - {self.name})]

    @property
    def is_row_major(self) -> bool:
        """On every device. With one channel or one pixel, channels-last is the same order."""
        return self.layout is Layout.ROW_MAJOR or 1 in (self.shape[1], math.prod(self.shape[2:]))

    def is_named(self, name: str) -> bool:
        return name == self.name or name in self.aliases


@dataclass(eq=False)
class Weight:
    """A parameter, which several layers may share."""

    data: Slot
    diff: Slot
    users: int = 1


@dataclass(eq=False)
class Step:
    """One layer in its place in the net."""

    name: str
    type: str
    layer: Layer
    bottoms: list[Edge]
    tops: list[Edge]
    module: str = ""  # its path in the model, such as layer1.0.conv1; empty for the top level
    weights: list[Weight] = field(default_factory=list)
    wanted: Wanted = field(default_factory=Wanted)
    # Where backward writes each wanted gradient. A shared parameter's is added up afterwards.
    bottom_diffs: list[Slot | None] = field(default_factory=list)
    param_diffs: list[Slot | None] = field(default_factory=list)
    members: list[Step] = field(default_factory=list)  # of a fused step: the steps that it replaces
    has_fixed_weights: bool = False  # its kernel may transform them once, and not in every pass
    is_view: bool = False  # its top is a view of its bottom, so it has nothing to do

    @property
    def parameters(self) -> int:
        if self.members:
            return sum(member.parameters for member in self.members)
        return sum(math.prod(param.shape) for param in compress(self.layer.params, self.counted))

    @property
    def counted(self) -> list[bool]:
        """Which of its weights are parameters: for Caffe all, but for PyTorch no buffers."""
        return [index not in self.layer.spec.buffers for index in range(len(self.layer.params))]

    @property
    def member_names(self) -> list[str]:
        return [member.name for member in self.members]

    @property
    def gradients(self) -> list[Slot]:
        return [slot for slot in (*self.bottom_diffs, *self.param_diffs) if slot]

    @property
    def runs_backward(self) -> bool:
        return any(self.wanted.bottoms) or any(self.wanted.params)

    @property
    def is_written_in_place(self) -> bool:
        """As the net is written. `storage.py` decides whether it really overwrites its bottom."""
        return self.layer.in_place and self.bottoms[0].is_named(self.tops[0].name)

    @property
    def overwrites_bottom(self) -> bool:
        return self.layer.in_place and self.tops[0].data is self.bottoms[0].data

    def forward_work(self) -> Work:
        if self.is_view:
            return Work()
        if self.overwrites_bottom:
            return self.layer.forward_work_in_place()
        return self.layer.forward_work()

    def backward_work(self) -> Work:
        if self.is_view:
            return Work()
        if self.layer.in_place and self.tops[0].diff is self.bottoms[0].diff:
            return self.layer.backward_work_in_place(self.wanted)
        return self.layer.backward_work(self.wanted)


@dataclass
class Plan:
    name: str
    options: NetOptions
    steps: list[Step]
    inputs: dict[Edge, Values]
    outputs: list[Edge]
    blobs: dict[str, Edge]
    # The gradients that backward starts from and no loss supplies; true if it overwrites one.
    given_diffs: dict[Slot, bool]
    unfused: list[Step]  # `steps` as they were before fusion. They own the parameters.
    spec: NetSpec | None = None  # to plan again from; None for a layer on its own
    batching: Batching = field(default_factory=lambda: Batching(None))
    origin: Origin = field(default_factory=Origin)
    gradients: str = "all"  # or "parameters", as `caffe time` on a deploy net, or "none"
    skipped: list[str] = field(default_factory=list)
    kept: int = 0  # the file's layers that run, not counting inputs
    warnings: list[Problem] = field(default_factory=list)
    notes: list[Problem] = field(default_factory=list)
    # The names whose last value lies inside a fused step, and so has no array.
    fused_away: dict[str, Step] = field(default_factory=dict)
    # Under `share_arrays`: the arrays that take turns in one block, and where each starts in it.
    offsets: dict[Slot, int] = field(default_factory=dict)

    def remarks(self, device: DeviceOptions) -> tuple[list[str], list[str]]:
        """The warnings and the notes in words, for a run on this device."""
        warnings, notes = self.warnings, self.notes
        if device.runtime == OURS:
            notes = notes + (self.spec.notes_on_precision(device.kind) if self.spec else [])
        elif self.spec and self.spec.source:
            ours = (Kind.OUR_LIMIT, Kind.UNKNOWN_TYPE, Kind.ASSUMPTION)
            warnings, notes = (
                [x for x in each if x.kind not in ours] for each in (warnings, notes)
            )
        return list(map(for_a_result, warnings)), list(map(for_a_result, notes))

    @property
    def batch(self) -> int | None:
        return self.batching.size

    @property
    def parameters(self) -> int:
        """A shared one counts once."""
        weights = {each for step in self.unfused for each in compress(step.weights, step.counted)}
        return sum(weight.data.size for weight in weights)

    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(weight for step in self.steps for weight in step.weights))

    def shared_parameters(self) -> dict[Step, int]:
        """By step, those of its parameters that an earlier one also has."""
        seen, shared = set[Weight](), dict.fromkeys(self.steps, 0)
        for step in self.steps:
            for member in step.members or [step]:
                for weight in compress(member.weights, member.counted):
                    shared[step] += weight.data.size * (weight in seen)
                    seen.add(weight)
        return shared

    def block_size(self, slots: Iterable[Slot]) -> int:
        """How far into the shared block these arrays reach."""
        return max((self.offsets[s] + s.size for s in slots if s in self.offsets), default=0)

    def elements(self) -> dict[str, int]:
        """How many numbers the net holds, by purpose. Gradients count what they add to the data."""
        data = {edge.data.owner for step in self.steps for edge in step.tops}
        gradients: set[Slot] = set()
        for step in filter(lambda step: step.runs_backward, self.steps):
            gradients.update(edge.diff.owner for edge in step.tops)
            gradients.update(slot.owner for slot in step.gradients)
            gradients.update(weight.diff for weight in compress(step.weights, step.wanted.params))
        copies = [slot for slot, overwritten in self.given_diffs.items() if overwritten]

        def private(slots: Iterable[Slot]) -> int:
            return sum(slot.size for slot in slots if slot not in self.offsets)

        for_data, block = self.block_size(data), self.block_size(self.offsets)
        return {
            "data": private(data) + for_data,
            "gradients": private((*gradients, *copies)) + block - for_data,
            "parameters": sum(weight.data.size for weight in self.weights()),
        }


MAX_AXES = 32
MAX_ELEMENTS = 2**48


def check_size(spec: LayerSpec, shape: Shape) -> None:
    if len(shape) > MAX_AXES:
        raise spec.error(f"a blob has {len(shape)} axes; the limit is {MAX_AXES}.")
    if min(shape, default=1) < 1:
        raise spec.error(
            f"a blob would be {shape_text(shape)}.", remedy="Every size must be at least 1."
        )
    if math.prod(shape) > MAX_ELEMENTS:
        raise spec.error(f"a blob would be {shape_text(shape)}, too large for any machine.")
