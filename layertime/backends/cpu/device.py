"""The CPU as a device: its arrays, its clock, and which kernel runs which layer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from layertime.backends.cpu import blas_threads, host
from layertime.backends.cpu.blas_threads import wait_for_other_threads
from layertime.backends.cpu.ceilings import measure_ceilings
from layertime.backends.cpu.convolution.base import ConvolutionBias, CpuFusedConvolutionKernel
from layertime.backends.cpu.convolution.frames import frame_convolution
from layertime.backends.cpu.kernel_table import KERNELS
from layertime.backends.cpu.threads import ThreadPool, numpy_settings
from layertime.backends.device import Call, Device, Profile, Readings
from layertime.backends.kernel import AnyKernel
from layertime.backends.plain import Plain
from layertime.graph.plan import Layout, Slot, Step
from layertime.layers.axes import rearranged
from layertime.layers.base import Array, Shape
from layertime.layers.convolution import Convolution
from layertime.options.records import DeviceOptions
from layertime.support.units import round_up

# For each layout and number of axes: the axes as shapes list them, and as they lie in memory.
_AXES = {
    (Layout.IMAGES, 4): ("n c h w", "n h w c"),
    (Layout.FILTERS, 4): ("filter channel row column", "row column channel filter"),
    (Layout.SERIES, 3): ("n c frame", "n frame c"),
    (Layout.SERIES, 5): ("n c frame h w", "n frame h w c"),
    (Layout.SERIES_FILTERS, 3): ("filter channel frame", "frame channel filter"),
    (Layout.SERIES_FILTERS, 5): ("filter channel frame h w", "h w frame channel filter"),
}
CACHE_LINE = 64
MOST_FOREIGN_LOAD = 0.1
LEAST_WATCHED_S = 0.4


class Cpu(Device):
    xp = np
    label = "cpu"
    tuned = KERNELS
    fused_kernel, bias_kernel = CpuFusedConvolutionKernel, ConvolutionBias

    def __init__(self, options: DeviceOptions) -> None:
        super().__init__(options)
        self.threads = options.threads or host.default_threads()
        self.thread_pool = ThreadPool(self.threads)
        self._has_lent_threads = False
        self.seed(0)

    def kernel(self, step: Step, engine: str | None) -> AnyKernel:
        if isinstance(step.layer, Convolution) and step.layer.is_on_series:
            kernel = frame_convolution(step, self, engine)
            return Plain(step, self) if kernel.engine == Plain.engine else kernel
        return super().kernel(step, engine)

    def seed(self, seed: int) -> None:
        self.seeds = np.random.SeedSequence(seed)
        self._random = np.random.default_rng(self.seeds.spawn(1)[0])

    def memory_limit(self) -> int:
        total, free = host.memory()
        cap = self.options.memory_cap(total)
        return free if cap is None else min(cap, free)

    def bytes(self, count: int) -> Array:
        memory = np.zeros(count + CACHE_LINE, np.uint8)
        start = round_up(memory.ctypes.data, CACHE_LINE) - memory.ctypes.data
        return memory[start : start + count]

    def laid_out(self, values: Array, slot: Slot) -> Array:
        if slot.layout is Layout.ROW_MAJOR:
            return values.reshape(slot.shape)
        listed, stored = _AXES[slot.layout, len(slot.shape)]
        sizes = dict(zip(listed.split(), slot.shape, strict=True))
        array = values.reshape([sizes[axis] for axis in stored.split()])
        return rearranged(array, f"{stored} -> {listed}")

    def upload(self, target: Array, values: Array) -> None:
        target[...] = values

    def download(self, array: Array) -> Array:
        return array

    def accumulate(self, total: Array, part: Array, first: bool) -> None:
        if first:
            total[...] = part.reshape(total.shape)
        else:
            total += part.reshape(total.shape)

    def uniform(self, shape: Shape) -> Array:
        return self._random.random(shape, np.float32)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with blas_threads.limited_to(1), numpy_settings():
            yield

    def for_plain_products(self) -> contextlib.AbstractContextManager[Any]:
        self._has_lent_threads = self.thread_pool.size > 1
        return blas_threads.limited_to(self.thread_pool.size)

    def settle(self) -> bool:
        if not self._has_lent_threads:
            return False
        with self.running():  # in which OpenBLAS's threads sleep at once
            return wait_for_other_threads()

    def profile(self, calls: Sequence[Call]) -> Profile:
        seconds, stages = [], []
        begin = perf_counter()
        for call in calls:
            self.thread_pool.stages = {}
            start = perf_counter()
            call()
            seconds.append(perf_counter() - start)
            stages.append(self.thread_pool.stages)
        total = perf_counter() - begin
        self.thread_pool.stages = {}
        return Profile(total, seconds, stages)

    def stopwatch(self) -> Callable[[str], None]:
        return self.thread_pool.caller().lap

    def wall_time(self, calls: Sequence[Call]) -> float:
        start = perf_counter()
        for call in calls:
            call()
        return perf_counter() - start

    @contextlib.contextmanager
    def watching(self) -> Iterator[Readings]:
        readings, start, before = Readings(), perf_counter(), host.seconds_used_by_others()
        yield readings
        elapsed = perf_counter() - start
        if elapsed < LEAST_WATCHED_S:  # the system counts in ticks, too coarse for less
            return
        taken = (host.seconds_used_by_others() - before) / elapsed
        spare = max(len(host.allowed_cores()) - self.thread_pool.size, 0)
        readings.foreign_load = round(max(taken - spare, 0) / self.thread_pool.size, 3)
        if readings.foreign_load > MOST_FOREIGN_LOAD:
            remedy = (
                "Close them, or lower -threads." if self.thread_pool.size > 1 else "Close them."
            )
            readings.warnings.append(
                f"Other processes kept {taken:.1f} of {len(host.allowed_cores())} cores busy "
                f"during the run, so these times are too long. {remedy}"
            )

    def ceilings(self, borrowed: Sequence[Array] = ()) -> dict[str, float]:
        with self.running():
            return measure_ceilings(
                self.thread_pool, self.dtype, self.memory_limit() // 2, borrowed
            )

    def describe(self) -> dict[str, Any]:
        found = blas_threads.numpys_blas()
        if found:
            parts = (found.get(key) for key in ("internal_api", "version", "architecture"))
            blas = " ".join(part for part in parts if part)
        else:  # Apple's Accelerate, which threadpoolctl cannot see
            blas = str(np.show_config("dicts")["Build Dependencies"]["blas"]["name"])
        total, free = host.memory()
        return super().describe() | {
            "name": host.processor_name(),
            "threads": self.thread_pool.size,
            "cores": host.usable_cores(),
            "blas": blas,
            "total_memory_bytes": total,
            "free_memory_bytes": free,
        }
