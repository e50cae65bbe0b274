"""Opens the device that the settings ask for."""

from __future__ import annotations

from layertime.backends.cpu.device import Cpu
from layertime.backends.device import Device
from layertime.settings import Settings


def open_device(settings: Settings) -> Device:
    if settings.gpu is None:
        return Cpu(settings)
    # Imported late, so that a CPU run never loads CuPy.
    from layertime.backends.cuda.startup import start_cupy

    start_cupy(settings.gpu)
    from layertime.backends.cuda.device import Gpu

    return Gpu(settings)
