"""Finds out whether CuPy can use a GPU, and if not, exactly what to install."""

from __future__ import annotations

import ctypes
import os
import sys
from typing import Any

from layertime.errors import RunError

OLDEST_FOR_CUDA12 = 50  # compute capability × 10: Maxwell
OLDEST_FOR_NEW_LIBRARIES = 75  # Turing, for CUDA 13 and for cuDNN from 9.11
USE_THE_CPU = "leave -gpu out to use the CPU"
# From cuda.h.
ERROR_STUB_LIBRARY, ERROR_NO_DEVICE = 34, 100
CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76


def open_driver() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def newest_cuda(number: int) -> int:
    """12 or 13: the newest CUDA that both the driver and GPU `number` support.

    Raises a `RunError` if there is none, because then no package would help.
    """
    driver, count = _start()
    if number >= count:
        raise _no_such_gpu(number, count)
    version, card = _ask(driver.cuDriverGetVersion), _ask(driver.cuDeviceGet, number)
    major, minor = (
        _ask(driver.cuDeviceGetAttribute, attribute, card)
        for attribute in (CAPABILITY_MAJOR, CAPABILITY_MINOR)
    )
    capability = 10 * major + minor
    if capability < OLDEST_FOR_CUDA12:
        raise RunError(
            f"GPU {number} has compute capability {major}.{minor}; the oldest supported is 5.0 "
            "(GTX 750).",
            remedy=f"Use another card, or {USE_THE_CPU}.",
        )
    if version < 12000:
        raise RunError(
            f"The NVIDIA driver supports only CUDA {version_text(version)}; 12 is needed.",
            remedy=f"Update it to 525 or later, or {USE_THE_CPU}.",
        )
    return 13 if version >= 13000 and capability >= OLDEST_FOR_NEW_LIBRARIES else 12


def version_text(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _start() -> tuple[Any, int]:
    """The driver, and how many cards it sees."""
    try:
        driver = open_driver()
    except OSError:
        raise _no_driver() from None
    status = driver.cuInit(0)
    if status == ERROR_STUB_LIBRARY:  # the toolkit's stand-in for linking
        raise _no_driver()
    if status == ERROR_NO_DEVICE:
        return driver, 0
    _check(status)
    return driver, _ask(driver.cuDeviceGetCount)


def _ask(function: Any, *arguments: int) -> int:
    answer = ctypes.c_int()
    _check(function(ctypes.pointer(answer), *arguments))
    return answer.value


def _check(status: int) -> None:
    if status != 0:
        raise RunError(
            f"The NVIDIA driver does not start (CUDA error {status}).",
            remedy="Check that nvidia-smi works; after a driver update, reboot.",
        )


def _no_driver() -> RunError:
    return RunError(
        "No NVIDIA driver was found.",
        remedy="With an NVIDIA card, install its driver and check that nvidia-smi works; "
        f"otherwise {USE_THE_CPU}.",
    )


def _no_such_gpu(number: int, count: int) -> RunError:
    cause = f"There is no GPU {number}: CUDA sees {count}."
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        cause += f' CUDA_VISIBLE_DEVICES is "{visible}", and numbers count within it.'
    remedies = {0: "Leave -gpu out to use the CPU.", 1: "Use -gpu 0."}
    return RunError(cause, remedy=remedies.get(count, f"Use -gpu 0 to {count - 1}."))


def install_advice(cuda: int) -> str:
    return f'Run pip install ".[cuda{cuda}]" in layertime\'s checkout.'


def reinstall_advice(cuda: int) -> str:
    """Uninstalling CuPy would leave NVIDIA's wheels behind, and the newest of them get loaded."""
    return (
        f'Make a fresh virtual environment, and in it run pip install ".[cuda{cuda}]" in '
        "layertime's checkout."
    )


def cupy_cuda() -> int:
    """The major version of CUDA that the installed CuPy was built for."""
    import cupy

    return int(cupy.cuda.runtime.runtimeGetVersion()) // 1000


def start_cupy(number: int) -> None:
    """Raise a `RunError` unless CuPy can reach GPU `number` and compile for it."""
    suitable = newest_cuda(number)
    cupy = _import_cupy(suitable)
    runtime = cupy.cuda.runtime
    try:
        runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        raise RunError(
            f"The installed CuPy does not start on this driver, which supports CUDA "
            f"{version_text(runtime.driverGetVersion())} ({first_line(error)}).",
            remedy=reinstall_advice(suitable),
        ) from None
    if cupy_cuda() > suitable:
        capability = int(cupy.cuda.Device(number).compute_capability) / 10
        raise RunError(
            f"The installed CuPy is for CUDA {cupy_cuda()}, but GPU {number} (compute capability "
            f"{capability}) and its driver need CUDA {suitable}.",
            remedy=reinstall_advice(suitable),
        )
    _check_libraries(suitable)


def _import_cupy(suitable: int) -> Any:
    try:
        import cupy
    except ImportError as error:
        if error.name == "cupy":
            cause, remedy = "is not installed", install_advice(suitable)
        else:
            cause, remedy = f"does not load ({first_line(error)})", reinstall_advice(suitable)
        raise RunError(f"-gpu needs CuPy, which {cause}.", remedy=remedy) from None
    if not cupy.__version__.startswith("14."):
        raise RunError(
            f"-gpu needs CuPy 14, not {cupy.__version__}.", remedy=reinstall_advice(suitable)
        )
    return cupy


def nvrtc_version() -> tuple[int, int]:
    from cupy_backends.cuda.libs import nvrtc

    major, minor = nvrtc.getVersion()
    return major, minor


def _check_libraries(suitable: int) -> None:
    try:
        from cupy_backends.cuda.libs import cublas  # noqa: F401

        major, minor = nvrtc_version()
    except (ImportError, OSError, RuntimeError) as error:
        raise RunError(
            f"NVRTC or cuBLAS does not load ({first_line(error)}).",
            remedy=install_advice(cupy_cuda()),
        ) from None
    if major != cupy_cuda():
        raise RunError(
            f"The installed CuPy is for CUDA {cupy_cuda()}, but it has loaded NVRTC "
            f"{major}.{minor}. Another package, such as PyTorch or an earlier CuPy, may have "
            "brought that.",
            remedy=reinstall_advice(suitable),
        )


def first_line(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if any(map(str.isalpha, line))]
    return lines[0][:300] if lines else type(error).__name__
