"""Decides which of a race's nets replay their passes from CUDA graphs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from layertime.measure.sampler import Sampler
from layertime.options import EAGER, GRAPH, DeviceOptions


def launch_alike(rivals: Iterable[DeviceOptions]) -> bool:
    """Whether one that has to run eagerly makes all do so: unless launching is what is compared."""
    return all(options.gpu_launch != EAGER for options in rivals)


def capture_graphs(samplers: Sequence[Sampler], why_eager: str = "") -> None:
    """`why_eager` is the reason of a rival that is timed apart from these, if it has one."""
    are_alike = launch_alike(sampler.net.device.options for sampler in samplers)
    asking = [sampler for sampler in samplers if sampler.net.device.options.gpu_launch == GRAPH]
    for sampler in asking:
        if not why_eager:
            sampler.capture()
            why_eager = sampler.why_eager if are_alike else ""
    for sampler in asking if why_eager else ():
        sampler.stay_eager(f"rivals launch alike, and {why_eager}")
