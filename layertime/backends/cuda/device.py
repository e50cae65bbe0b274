"""A GPU as a device: its arrays and its clock."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from ctypes import c_void_p
from functools import cached_property
from time import perf_counter
from typing import Any

import cupy
import numpy as np

from layertime.backends.cuda import views
from layertime.backends.cuda.blas import Blas
from layertime.backends.cuda.ceilings import measure_ceilings
from layertime.backends.cuda.compiling import compile_ahead
from layertime.backends.cuda.convolution import cudnn_library
from layertime.backends.cuda.convolution.base import ConvolutionBias
from layertime.backends.cuda.convolution.cudnn import Descriptors, handle_for
from layertime.backends.cuda.convolution.fused import GpuFusedConvolutionKernel
from layertime.backends.cuda.convolution.int8 import Survey
from layertime.backends.cuda.convolution.int8_products import Int8InnerProduct
from layertime.backends.cuda.graphs import Graphs
from layertime.backends.cuda.kernel_table import KERNELS
from layertime.backends.cuda.kernels import elementwise
from layertime.backends.cuda.launcher import Launcher
from layertime.backends.cuda.pool import Pool
from layertime.backends.cuda.sensors import Sensors
from layertime.backends.cuda.startup import (
    cupy_cuda,
    first_line,
    install_advice,
    nvrtc_version,
    version_text,
)
from layertime.backends.cuda.timeline import Timeline, check_timers
from layertime.backends.device import Call, Candidates, Device, Profile, Readings, TimerCheck
from layertime.backends.kernel import AnyKernel
from layertime.errors import LayertimeError, OutOfMemoryError, RunError
from layertime.graph.plan import Slot
from layertime.layers.base import Array, Layer, Shape, Tensors
from layertime.layers.convolution import Convolution
from layertime.layers.dense import InnerProduct
from layertime.layers.window import ConvShape
from layertime.options.engines import DEFAULT_ENGINE, ENGINES, INT8
from layertime.options.records import GRAPH, DeviceOptions

LIBRARY_RESERVE = 2**28  # for the code and buffers that CUDA, cuBLAS and cuDNN load as they go
# The compute capability that brought a precision. cuDNN's int8 needs 6.1's four-way dot product.
FIRST_WITH = {"tf32": 80, INT8: 61}
_CLOCK_ATTRIBUTES = {"clock_mhz": 13, "memory_clock_mhz": 36}  # cudaDeviceAttr, in kHz
_MULTIPROCESSOR_COUNT = 16


class Gpu(Device):
    xp = cupy
    tuned = KERNELS
    fused_kernel, bias_kernel = GpuFusedConvolutionKernel, ConvolutionBias
    profiling_disturbs = needs_verifying = True

    def __init__(self, options: DeviceOptions) -> None:
        super().__init__(options)
        self.number = options.gpu or 0
        self.label, self._card = f"gpu {self.number}", cupy.cuda.Device(self.number)
        if options.precision not in self.precisions():
            missing = "int8 products" if options.precision == INT8 else "TF32"
            raise RunError(
                f"GPU {self.number} has no {missing}, which came with compute capability "
                f"{FIRST_WITH[options.precision] / 10}.",
                remedy="Use -precision fp32 or fp16.",
            )
        self._cudnn_version: str | None = None  # known only once this device has used cuDNN
        self._descriptors: dict[tuple[ConvShape, str], Descriptors] = {}
        self._launch = Launcher(self.dtype)
        self._wide_launch = Launcher(self.dtype, largest=2**62)
        self._float_launch = Launcher(np.float32, largest=2**62)
        self.timeline = Timeline()
        try:
            with self._explaining_failures(), self._card:
                total = cupy.cuda.runtime.memGetInfo()[1]
                self._pool = Pool(self, self._card, options.memory_cap(total))
                self.memory_bytes: int = min(options.memory_cap(total) or total, total)
                self.multiprocessors: int = self._attribute(_MULTIPROCESSOR_COUNT)
                self.blas = Blas(self.number, options.float_precision)
                self.int8_blas = Blas(self.number, INT8)
                self._sensors = Sensors(self._card.pci_bus_id)
        except MemoryError:
            raise OutOfMemoryError(
                f"GPU {self.number} has too little free memory to start CUDA.",
                remedy="Close the programs that nvidia-smi lists, or use another card.",
            ) from None

    @property
    def channels_last(self) -> bool:
        return self.options.layout == "nhwc"

    def _attribute(self, number: int) -> Any:
        return cupy.cuda.runtime.deviceGetAttribute(number, self.number)

    def precisions(self) -> list[str]:
        capability = int(self._card.compute_capability)
        return [name for name in super().precisions() if capability >= FIRST_WITH.get(name, 0)]

    def int8_candidates(self, layer: Layer, engine: str | None) -> Candidates:
        if isinstance(layer, InnerProduct):
            return [(Int8InnerProduct.engine, Int8InnerProduct)]
        if not isinstance(layer, Convolution):
            return []
        names = dict.fromkeys([engine or layer.preferred_engine, DEFAULT_ENGINE])
        return [(name, ENGINES[name].int8_class()) for name in names if name in self.engines]

    def survey(self, most: int) -> Survey:
        return Survey(most)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        allocator = cupy.cuda.using_allocator(self._pool.allocate)
        with self._explaining_failures(), self._card, allocator:
            yield

    @contextlib.contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except LayertimeError:
            raise
        except Exception as error:
            kind, text = type(error).__name__, first_line(error)
            if "OUT_OF_MEMORY" in text or "ALLOC" in text or "cudaErrorMemoryAllocation" in text:
                raise MemoryError from error
            if isinstance(error, ImportError) or kind == "DynamicLibNotFoundError":
                raise RunError(
                    f"A CUDA library is missing ({text}).", remedy=install_advice(cupy_cuda())
                ) from error
            if not isinstance(error, MemoryError) and type(error).__module__.startswith("cupy"):
                raise RunError(
                    f"GPU {self.number} failed ({kind}: {text}).",
                    remedy="Check that nvidia-smi works and that the driver is recent, then run "
                    f"`layertime check -gpu {self.number}`.",
                ) from error
            raise

    def seed(self, seed: int) -> None:
        with self.running():
            self._counter.set(np.array([random.Random(seed).getrandbits(64)], np.uint64))

    @cached_property
    def _counter(self) -> Array:
        return cupy.zeros(1, np.uint64)

    def draw_seed(self, seed: Array) -> None:
        self._float_launch.each("next_seed", 1, self._counter, seed)

    def descriptors(self, conv: ConvShape, precision: str) -> Descriptors:
        if (conv, precision) not in self._descriptors:
            channels_last = self.channels_last or precision == INT8
            self._descriptors[conv, precision] = Descriptors(
                self._start_cudnn(), self.timeline, conv, precision, channels_last
            )
        return self._descriptors[conv, precision]

    def _start_cudnn(self) -> c_void_p:
        self._cudnn_version = cudnn_library.library().version_text
        return handle_for(self.number)

    def load_libraries(self) -> list[str]:
        try:
            with self.running():
                self._start_cudnn()
        except RunError as error:
            return [str(error)]
        return []

    def workspace_limit(self) -> int:
        return self.options.workspace_bytes()

    def memory_limit(self) -> int:
        with self.running():
            self._pool.trim()
            free, total = cupy.cuda.runtime.memGetInfo()
        cap = self.options.memory_cap(total)
        room = max(int(free) - LIBRARY_RESERVE, 0)
        return room if cap is None else min(cap, room)

    def provide(self, kernels: Sequence[AnyKernel]) -> None:
        self._pool.trim()  # or small buffers would pin the large blocks of a search
        super().provide(kernels)

    def laid_out(self, values: Array, slot: Slot) -> Array:
        if self.channels_last and slot.layout in views.IMAGE_LAYOUTS:
            return views.as_listed(values.reshape(views.stored_shape(slot.shape)))
        return values.reshape(slot.shape)

    def clear(self, array: Array) -> None:
        (views.as_stored(array) if views.lies_channels_last(array) else array).fill(0)

    def spoil(self, array: Array) -> None:
        array.data.memset_async(0xFF, array.nbytes)

    def upload(self, target: Array, values: Array) -> None:
        if isinstance(values, cupy.ndarray):
            target[...] = values
            return
        values = np.broadcast_to(values, target.shape)
        if views.lies_channels_last(target):  # the host reorders: `set` only copies bytes
            target, values = views.as_stored(target), views.as_stored(values)
        target.set(np.array(values, target.dtype, order="C"))

    def download(self, array: Array) -> Array:
        if views.lies_channels_last(array):
            return views.as_listed(views.as_stored(array).get())
        return array.get()

    def accumulate(self, total: Array, part: Array, first: bool) -> None:
        if views.lies_channels_last(total) != views.lies_channels_last(part):
            # Filters that another kind of layer shares.
            total[...] = part.reshape(total.shape) if first else total + part.reshape(total.shape)
            return
        launch = self._launch if total.size < 2**30 else self._wide_launch
        elementwise.weighted_sum(launch, total, [part] if first else [total, part])

    def uniform(self, shape: Shape) -> Array:
        values, seed = cupy.empty(shape, np.float32), cupy.empty(1, np.uint64)
        self.draw_seed(seed)
        self._float_launch.each("uniform", values.size, values, seed)
        return values

    @contextlib.contextmanager
    def for_plain_layers(self) -> Iterator[None]:
        """Without CUB, whose kernels take seconds to compile, and are not the ones we test."""
        core = cupy._core
        reductions, routines = core.get_reduction_accelerators(), core.get_routine_accelerators()
        core.set_reduction_accelerators([])
        core.set_routine_accelerators([])
        try:
            yield
        finally:
            core.set_reduction_accelerators(reductions)
            core.set_routine_accelerators(routines)

    def compile(self, layers: Iterable[tuple[AnyKernel, Tensors]], apart: bool = False) -> None:
        with self.running():
            compile_ahead(self, layers, apart)

    def capture(self, passes: Sequence[Sequence[Call]]) -> list[Call]:
        graphs = Graphs(self._pool, self._card)
        return [graphs.capture(calls) for calls in passes]

    def profile(self, calls: Sequence[Call]) -> Profile:
        return self.timeline.profile(calls, with_stages=True)

    def profile_calls(self, calls: Sequence[Call]) -> Profile:
        profile = self.timeline.profile(calls, with_stages=False)
        self._sensors.glance()
        return profile

    def trial_time(self, calls: Sequence[Call]) -> float:
        """In a graph, Python's time does not count."""
        if self.options.gpu_launch == GRAPH:
            return self.profile_calls(calls).total
        return self.wall_time(calls)

    @contextlib.contextmanager
    def watching(self) -> Iterator[Readings]:
        with self._sensors.watching() as readings:
            yield readings

    def check_timers(self) -> list[TimerCheck]:
        with self.running():
            return check_timers(self, self.timeline)

    def stopwatch(self) -> Callable[[str], None]:
        return self.timeline.lap

    def wall_time(self, calls: Sequence[Call]) -> float:
        stream = cupy.cuda.get_current_stream()
        stream.synchronize()
        start = perf_counter()
        for call in calls:
            call()
        stream.synchronize()
        return perf_counter() - start

    def measure_energy(self, iteration: Sequence[Call], images: int) -> Readings:
        with self.running():
            return self._sensors.measure(lambda: self.wall_time(iteration), images)

    def ceilings(self, borrowed: Sequence[Array] = ()) -> dict[str, float]:
        spare = self.memory_limit() // 2
        int8_blas = self.int8_blas if self.options.precision == INT8 else None
        with self.running():
            found = measure_ceilings(self, self.blas, int8_blas, self._launch, spare)
            self._pool.trim()
        return found

    def describe(self) -> dict[str, Any]:
        runtime = cupy.cuda.runtime
        with self.running():
            free, total = runtime.memGetInfo()
            facts = {
                "name": runtime.getDeviceProperties(self.number)["name"].decode(errors="replace"),
                "compute_capability": str(int(self._card.compute_capability) / 10),
                "multiprocessors": self.multiprocessors,
                "total_memory_bytes": total,
                "free_memory_bytes": free,
                "driver_cuda": version_text(runtime.driverGetVersion()),
                "cuda": version_text(runtime.runtimeGetVersion()),
                "cupy": cupy.__version__,
                "nvrtc": ".".join(map(str, nvrtc_version())),
                "cudnn": self._cudnn_version,
                "workspace_bytes": self.workspace_limit(),
            }
            for name, attribute in _CLOCK_ATTRIBUTES.items():
                with contextlib.suppress(runtime.CUDARuntimeError):
                    facts[name] = self._attribute(attribute) // 1000
        return super().describe() | facts | self._sensors.describe()
