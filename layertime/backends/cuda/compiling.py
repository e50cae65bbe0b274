"""Compiles the programs that some kernels will launch, on all cores.

Each takes NVRTC about a tenth of a second, during which it does not hold Python's lock.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil

from layertime.backends.cuda.launcher import compiled, rehearsal
from layertime.backends.cuda.sources import Variant
from layertime.backends.device import Call, Device
from layertime.backends.kernel import AnyKernel
from layertime.backends.plain import Plain
from layertime.layers.base import Tensors

MOST_THREADS = 32
_done: set[Variant] = set()


def compile_ahead(device: Device, layers: Iterable[tuple[AnyKernel, Tensors]], apart: bool) -> None:
    """Whatever fails here fails again when its layer runs, and is reported then."""
    jobs: list[Call] = []
    variants: set[Variant] = set()
    for kernel, t in layers:
        if apart and isinstance(kernel, Plain):  # CuPy compiles its own kernels only as they run
            jobs += [partial(_prepare_and_run, kernel, t)]
        for each in filter(None, (kernel, kernel.in_fp32)):
            with contextlib.suppress(Exception):
                variants.update(variants_of(each, t))
    jobs += [partial(_compile, variant) for variant in variants - _done]

    def work(job: Call) -> None:
        with device.running():
            job()

    threads = ThreadPoolExecutor(min(len(psutil.Process().cpu_affinity()), MOST_THREADS))
    with device.for_plain_layers():  # once for all, since that setting is not a thread's own
        try:
            for job in jobs:
                threads.submit(work, job)
            threads.shutdown()
        finally:
            threads.shutdown(cancel_futures=True)  # after Ctrl-C


def variants_of(kernel: AnyKernel, t: Tensors) -> list[Variant]:
    """Those of our programs that it launches in an iteration."""
    if kernel.is_plugin or kernel.engine == Plain.engine:
        return []
    with rehearsal() as variants:
        kernel.bind(t)
        _run(kernel, t)
    return variants


def _compile(variant: Variant) -> None:
    compiled(variant).compile()
    _done.add(variant)


def _prepare_and_run(kernel: AnyKernel, t: Tensors) -> None:
    kernel.prepare(t)
    _run(kernel, t)


def _run(kernel: AnyKernel, t: Tensors) -> None:
    kernel.forward(t)
    if kernel.step.runs_backward:
        kernel.backward(t)
