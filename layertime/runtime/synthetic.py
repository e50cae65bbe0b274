"""Seeded random data. It is drawn on the host in Caffe's order, so every device gets the same."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from layertime.backends.device import Device
from layertime.layers.base import Array, Values

SLAB = 2**20
SAMPLE_RUNS, SAMPLE_RUN = 16, 2**14


class Stream(IntEnum):
    """Part of each array's seed, so that no two arrays get the same numbers."""

    INPUTS = 0
    PARAMS = 1
    GRADIENTS = 2
    RANDOM_OUTPUTS = 3
    PLUGIN_CHECK = 4


def fill(
    device: Device, array: Array, values: Values, seed: Sequence[int], gain: float = 1
) -> None:
    random = np.random.default_rng(seed)
    low, high = (np.array(bound, np.float32).ravel() for bound in (values.low, values.high))
    rows = array.reshape(1) if array.ndim == 0 else array
    step = max(SLAB * len(rows) // rows.size, 1)
    for start in range(0, len(rows), step):
        target = rows[start : start + step]
        shape = (target.size // len(low), len(low))
        if target.size % len(low):  # boxes that some layer has cut up: any one bound will do
            shape, low, high = (target.size, 1), low[:1], high[:1]
        if values.gaussian:
            drawn: Array = (random.standard_normal(shape, np.float32) + 1) / 2
        else:
            drawn = random.random(shape, np.float32)
        drawn *= (high - low) * gain
        drawn += low * gain
        if values.whole:
            drawn = np.floor(np.minimum(drawn, np.nextafter(high, low)))
        device.upload(target, drawn.reshape(target.shape))


def sample(device: Device, array: Array) -> Array:
    """A host copy of a small array, or of runs spread evenly through a large one."""
    stored = array.transpose(np.argsort(array.strides)[::-1].tolist()).reshape(-1)
    if len(stored) <= SAMPLE_RUNS * SAMPLE_RUN:
        return np.array(device.download(stored))
    starts = np.linspace(0, len(stored) - SAMPLE_RUN, SAMPLE_RUNS).astype(int).tolist()
    return np.concatenate([device.download(stored[i : i + SAMPLE_RUN]) for i in starts])


def root_mean_square(device: Device, array: Array) -> float:
    return math.sqrt(np.square(sample(device, array), dtype=np.float64).mean())
