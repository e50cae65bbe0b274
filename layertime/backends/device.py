"""What the rest of layertime asks of a device."""

from __future__ import annotations

import contextlib
import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from layertime.backends.fused import FusedConvolutionKernel, folded_step
from layertime.backends.kernel import AnyKernel, Buffer, Idle, UnsupportedError
from layertime.backends.plain import Plain
from layertime.errors import RunError
from layertime.graph.plan import Slot, Step
from layertime.layers.base import Array, Layer, Shape, Tensors
from layertime.layers.convolution import Convolution
from layertime.layers.fused import FusedConvolution
from layertime.options.engines import DEFAULT_ENGINE, ENGINES, INT8, PRECISIONS, engine_names
from layertime.options.records import DeviceOptions

UNLIMITED = 2**62
UNBILLED = "unbilled"  # a stage whose time counts for no layer, and not in the total
Call = Callable[[], None]
Candidates = list[tuple[str, type[AnyKernel]]]  # each with the name that results give it
DTYPES = {"fp32": np.float32, "tf32": np.float32, "fp64": np.float64, "fp16": np.float16}


class CaptureError(RunError):
    """A call did something that a graph cannot hold."""

    def __init__(self, call: Call | None, reason: str) -> None:
        super().__init__(reason)
        self.call = call  # None if that showed only at the end


@dataclass
class Profile:
    """One pass over a list of calls, in seconds."""

    total: float
    calls: list[float]
    stages: list[dict[str, float]]
    # On a GPU: the host's time to queue each call, and whether the card may have waited for it.
    launches: list[float] = field(default_factory=list)
    host_fell_behind: bool = False

    def take_stages(self, staged: Profile) -> None:
        """From another pass over the same calls."""
        self.stages = staged.stages
        self.host_fell_behind |= staged.host_fell_behind
        for call, stages in enumerate(self.stages):
            if UNBILLED in stages:  # it must come off the time of the pass that measured it
                self.calls[call] = staged.calls[call]

    def leave_out_unbilled(self) -> None:
        for call, stages in enumerate(self.stages):
            if seconds := stages.pop(UNBILLED, 0):
                self.calls[call] = max(self.calls[call] - seconds, 0)
                # On a GPU the total is from another pass, which may have been quicker.
                self.total = self.total - seconds if self.total > seconds else sum(self.calls)


@dataclass
class Readings:
    """What a device's sensors saw during a run."""

    energy: dict[str, float] | None = None
    foreign_load: float | None = None  # the share of the cores in use that other processes took
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class TimerCheck:
    """What a timer made of work whose length is known, in seconds."""

    what: str
    known: float
    measured: float
    allowed: float  # the difference

    @property
    def passed(self) -> bool:
        return abs(self.measured - self.known) <= self.allowed  # false for NaN


class Device(ABC):
    xp: Any
    label: str  # "cpu" or "gpu 0"
    threads = 1  # of the host, that share a tuned kernel's work
    tuned: ClassVar[dict[type[Layer], list[type[AnyKernel]]]]  # the kernels that are not engines
    fused_kernel: ClassVar[type[FusedConvolutionKernel[Any]]]  # wraps an engine's kernel
    bias_kernel: ClassVar[type[AnyKernel]]  # adds a convolution's bias for a plug-in
    # Whether timers change a pass, so that stages, layers and throughput each need their own.
    profiling_disturbs: ClassVar[bool] = False
    # Whether its libraries can fail silently, so that each net's convolutions are tested first,
    # and `check` tests the plain versions too.
    needs_verifying: ClassVar[bool] = False

    def __init__(self, options: DeviceOptions) -> None:
        self.options = options
        self.dtype: np.dtype[Any] = np.dtype(DTYPES[options.float_precision])
        self.engines = engine_names(options.kind, options.precision)
        self.scratch_budget = UNLIMITED  # kernels that can trade speed for memory stay within it
        self.is_under_test = False  # then a library gets all that it takes, even if it is slower

    def kernel(self, step: Step, engine: str | None) -> AnyKernel:
        """The first kernel that takes a step. `engine` is the convolution engine asked for."""
        if step.is_view:
            return Idle(step, self)
        if isinstance(step.layer, FusedConvolution):
            return self.fused_kernel(step, self, self.kernel(folded_step(step), engine))
        int8_refusals: dict[str, str] = {}
        if self.options.precision == INT8:
            candidates = self.int8_candidates(step.layer, engine)
            if kernel := self._first_to_take(step, candidates, int8_refusals):
                return kernel
        candidates = self._candidates(step.layer, engine)
        kernel = self._first_to_take(step, candidates, {}) or Plain(step, self)
        if int8_refusals:  # the last to be asked takes the most, so its reason is the one to give
            kernel.why_not_int8 = list(int8_refusals.values())[-1]
        return kernel

    def _first_to_take(
        self, step: Step, candidates: Candidates, refusals: dict[str, str]
    ) -> AnyKernel | None:
        for name, kind in candidates:
            try:
                if kind.supports(step):
                    kernel = kind(step, self)
                    kernel.engine = name
                    kernel.refusals = refusals
                    kernel.details |= {f"not_{other}": why for other, why in refusals.items()}
                    return kernel
            except UnsupportedError as refusal:
                refusals[name] = str(refusal)
        return None

    def int8_candidates(self, layer: Layer, engine: str | None) -> Candidates:
        """None for a type of layer that is never quantized."""
        return []

    def survey(self, most: int) -> Any:
        """A `Survey` of the device's arrays. Only a device that computes in int8 needs one."""
        raise NotImplementedError

    def _candidates(self, layer: Layer, engine: str | None) -> Candidates:
        def of_engine(name: str) -> Candidates:
            return [(name, kind) for kind in ENGINES[name].kernel_classes(self.options.kind)]

        kinds = [layer.own_kernel] if layer.own_kernel else self.tuned.get(type(layer), [])
        candidates = [(kind.engine, kind) for kind in kinds]
        if isinstance(layer, Convolution):
            candidates += of_engine(DEFAULT_ENGINE)
            asked = engine or layer.preferred_engine
            if asked in self.engines and asked != DEFAULT_ENGINE:
                candidates = of_engine(asked) + candidates
        return candidates

    @abstractmethod
    def seed(self, seed: int) -> None:
        """Restart the random numbers of layers such as Dropout."""

    @abstractmethod
    def memory_limit(self) -> int:
        """The bytes that a net may take now."""

    @abstractmethod
    def laid_out(self, values: Array, slot: Slot) -> Array:
        """A view of flat values in the slot's shape, with this device's strides."""

    def zeros(self, slot: Slot) -> Array:
        return self.laid_out(self.bytes(slot.size * self.dtype.itemsize).view(self.dtype), slot)

    @abstractmethod
    def upload(self, target: Array, values: Array) -> None:
        """Copy a NumPy array into one of the device's."""

    @abstractmethod
    def download(self, array: Array) -> Array: ...

    @abstractmethod
    def accumulate(self, total: Array, part: Array, first: bool) -> None:
        """total = part if `first`, else total += part."""

    @abstractmethod
    def uniform(self, shape: Shape) -> Array:
        """Fresh random numbers in [0, 1)."""

    @abstractmethod
    def profile(self, calls: Sequence[Call]) -> Profile:
        """Run the calls, timing each one and its stages."""

    def profile_calls(self, calls: Sequence[Call]) -> Profile:
        """The same without the stages, whose timers would add to the calls' times."""
        return self.profile(calls)

    def trial_time(self, calls: Sequence[Call]) -> float:
        """The seconds that the calls would add to a whole pass."""
        return self.wall_time(calls)

    def capture(self, passes: Sequence[Sequence[Call]]) -> list[Call]:
        """For each pass, one call that does all its work. They must have run before.

        Only a device that launches kernels needs this and `spoil`. It may raise `CaptureError`.
        """
        raise NotImplementedError

    def spoil(self, array: Array) -> None:
        """Set every bit of an array, which makes NaN of floats and -1 of integers."""
        raise NotImplementedError

    def compile(self, layers: Iterable[tuple[AnyKernel, Tensors]], apart: bool = False) -> None:
        """Get ready what these kernels will launch, if that is quicker than as they run.

        Layers that are `apart` have arrays of their own, which it may overwrite.
        """
        return

    @abstractmethod
    def stopwatch(self) -> Callable[[str], None]:
        """A function that bills the time since its last call, or since now, to a stage."""

    @abstractmethod
    def wall_time(self, calls: Sequence[Call]) -> float:
        """Run the calls undisturbed, and give the seconds until the last has finished."""

    @abstractmethod
    def ceilings(self, borrowed: Sequence[Array] = ()) -> dict[str, float]:
        """Measure `gemm_flops_per_s` and `memory_bytes_per_s`, and what a call itself costs.

        It may stream through `borrowed` arrays instead of allocating, and leaves them unchanged.
        """

    def describe(self) -> dict[str, Any]:
        """The hardware and libraries; never a host or user name."""
        return {
            "device": self.label,
            "system": f"{platform.system()} {platform.machine()}",
            "python": platform.python_version(),
            "numpy": np.__version__,
        }

    def load_libraries(self) -> list[str]:
        """Load those that only some engines need, for `describe`. Gives why any failed."""
        return []

    def check_timers(self) -> list[TimerCheck]:
        """Nothing, where the timer is the host's own clock."""
        return []

    def precisions(self) -> list[str]:
        return list(PRECISIONS[self.options.kind])

    def running(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which to allocate and to run kernels."""
        return contextlib.nullcontext()

    def for_plain_layers(self) -> contextlib.AbstractContextManager[Any]:
        """The context for any plain layer."""
        return contextlib.nullcontext()

    def for_plain_products(self) -> contextlib.AbstractContextManager[Any]:
        """The context for a plain layer whose time goes into matrix products."""
        return contextlib.nullcontext()

    def settle(self) -> bool:
        """Wait for any threads that `for_plain_products` left busy. Whether there were some."""
        return False

    @contextlib.contextmanager
    def watching(self) -> Iterator[Readings]:
        """Watch for whatever would spoil the timing that runs inside."""
        yield Readings()

    def measure_energy(self, iteration: Sequence[Call], images: int) -> Readings:
        """Repeat an iteration for as long as the device's sensors need, if it has any."""
        return Readings()

    def provide(self, kernels: Sequence[AnyKernel]) -> None:
        """Allocate the kernels' buffers. Those not kept all lie in one shared arena."""
        size = max((kernel.buffer_bytes(kept=False) for kernel in kernels), default=0)
        arena = self.bytes(size)
        for kernel in kernels:
            offset = 0
            for buffer in kernel.buffers:
                if buffer.kept:
                    _carve(buffer, self.bytes(buffer.bytes))
                else:
                    _carve(buffer, arena[offset:])
                    offset += buffer.bytes

    def clear(self, array: Array) -> None:
        array.fill(0)

    def bytes(self, count: int) -> Array:
        return self.xp.zeros(count, np.uint8)


def _carve(buffer: Buffer, memory: Array) -> None:
    count = int(np.prod(buffer.shape, dtype=np.int64))
    buffer.array = memory[: buffer.bytes].view(buffer.dtype)[:count].reshape(buffer.shape)
