"""The fastest that this card multiplies matrices and moves memory."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import cupy
import numpy as np

from layertime.backends.cuda.blas import Blas, Matrices
from layertime.backends.cuda.launcher import Launcher
from layertime.backends.device import Call, Device
from layertime.layers.base import Array

LONG_ENOUGH_S = 0.005  # a size that takes this long hides the launch
LARGEST_SIDE, LARGEST_COPY = 8192, 2**30
REPEATS, LAUNCHES = 5, 200


def measure_ceilings(
    device: Device, blas: Blas, int8_blas: Blas | None, launch: Launcher, spare_bytes: int
) -> dict[str, float]:
    """With `int8_blas`, the GEMM ceiling is int8's, and fp32 gets one of its own."""
    size, seed = device.dtype.itemsize, cupy.zeros(1, np.uint64)

    def random(count: int) -> Array:
        array = cupy.empty(count, device.dtype)
        launch.each("uniform", count, array, seed)  # zeros would draw less power and run faster
        return array

    def product(side: int) -> Call:
        a, out = (Matrices(random(side * side), side) for _ in range(2))
        return partial(blas.gemm, a, a, out, (side, side, side))

    def int8_product(side: int) -> Call:
        a = Matrices(random(side * side // size).view(np.int8), side)
        out = Matrices(cupy.empty(side * side, np.int32), side)
        assert int8_blas is not None
        return partial(int8_blas.gemm, a, a.T, out, (side, side, side))

    def flops_per_s(make: Callable[[int], Call]) -> float:
        most_side = min(int((spare_bytes / 2 / size) ** 0.5), LARGEST_SIDE)
        side, seconds = _grown(device, make, 256, most_side)
        return 2 * side**3 / seconds

    def copy(count: int) -> Call:
        source, target = random(count // size), cupy.empty(count // size, device.dtype)
        return partial(target.data.copy_from_device_async, source.data, count)

    gemms = {"gemm_flops_per_s": flops_per_s(int8_product if int8_blas else product)}
    if int8_blas:
        gemms["fp32_gemm_flops_per_s"] = flops_per_s(product)
    count, copy_s = _grown(device, copy, 2**20, min(spare_bytes // 2, LARGEST_COPY))
    tiny = partial(launch.each, "uniform", 1, random(1), seed)
    return gemms | {
        "memory_bytes_per_s": 2 * count / copy_s,
        "call_overhead_s": device.wall_time([tiny] * LAUNCHES) / LAUNCHES,
    }


def _grown(device: Device, make: Callable[[int], Call], size: int, most: int) -> tuple[int, float]:
    """Double the size until it takes long enough. Gives the size and its best time."""
    while True:
        calls = [make(size)] * REPEATS
        device.wall_time(calls[:1])
        seconds = max(min(device.profile_calls(calls).calls), 1e-9)
        if seconds >= LONG_ENOUGH_S or 2 * size > most:
            return size, seconds
        size *= 2
        del calls
