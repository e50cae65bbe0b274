"""cuDNN 9's convolution functions through ctypes, because CuPy 14 has no binding."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import subprocess
import sys
from ctypes import POINTER, c_char_p, c_double, c_float, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from layertime.backends.cuda.startup import cupy_cuda, first_line, install_advice, reinstall_advice
from layertime.backends.kernel import UnsupportedError
from layertime.errors import OutOfMemoryError, RunError

WITHOUT_CUDNN = "To time a net without cuDNN, use -conv im2col."
# cuDNN loads its parts as they are first called, and aborts if one is broken. These calls reach
# the three parts that we use, and need no card.
_TRIAL = """
import ctypes, sys
cudnn = ctypes.CDLL(sys.argv[1])
cudnn.cudnnGetVersion()
cudnn.cudnnCreateTensorDescriptor(ctypes.byref(ctypes.c_void_p()))
cudnn.cudnnCreateConvolutionDescriptor(ctypes.byref(ctypes.c_void_p()))
"""
_PYTHON_EXCEPTION = 1  # the exit status; the caller will meet the same exception


def repair_advice(is_missing: bool = False) -> str:
    if os.environ.get("LAYERTIME_CUDNN"):
        remedy = "Correct LAYERTIME_CUDNN, or unset it."
    elif is_missing:
        remedy = install_advice(cupy_cuda())
    else:
        remedy = reinstall_advice(cupy_cuda())
    return f"{remedy} {WITHOUT_CUDNN}"


def candidates(platform: str = sys.platform) -> list[str]:
    """Where to look: the user's choice alone, or else NVIDIA's wheel and then the system."""
    if chosen := os.environ.get("LAYERTIME_CUDNN"):
        return [chosen]
    name = "cudnn64_9.dll" if platform == "win32" else "libcudnn.so.9"
    wheels = importlib.util.find_spec("nvidia")
    folders = (wheels and wheels.submodule_search_locations) or []
    found = [str(path) for folder in folders for path in sorted(Path(folder).rglob(name))]
    # Python does not look along PATH for a DLL, but that is where NVIDIA's installer puts it.
    on_path = [str(Path(folder, name)) for folder in os.get_exec_path() if platform == "win32"]
    return [*found, *filter(os.path.isfile, on_path), name]


def load() -> ctypes.CDLL:
    failures = []
    for path in candidates():
        if sys.platform == "win32" and os.path.isabs(path):  # it loads its parts by name
            os.environ["PATH"] = os.path.dirname(path) + os.pathsep + os.environ.get("PATH", "")
        try:
            functions = ctypes.CDLL(path)
        except OSError as error:
            failures.append(first_line(error))
            continue
        _try_in_another_process(path)
        return functions
    raise RunError(f"cuDNN 9 does not load ({failures[0]}).", remedy=repair_advice(is_missing=True))


def _try_in_another_process(path: str) -> None:
    if not sys.executable:  # Python is embedded in another program
        return
    command = [sys.executable, "-I", "-S", "-c", _TRIAL, path]
    try:
        trial = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError:
        return
    if trial.returncode not in (0, _PYTHON_EXCEPTION):
        said = " ".join(f"{trial.stdout} {trial.stderr}".split())[:300]
        raise RunError(
            f"The cuDNN at {path} crashes as it loads ({said or f'status {trial.returncode}'}).",
            remedy=repair_advice(),
        )


# The values of cudnn.h's enums.
TENSOR_NCHW, TENSOR_NHWC = 0, 1
DATA_FLOAT, DATA_DOUBLE, DATA_HALF, DATA_INT8, DATA_INT32 = 0, 1, 2, 3, 4
CROSS_CORRELATION = 1
ACTIVATION_RELU, ACTIVATION_IDENTITY = 1, 5
NOT_PROPAGATE_NAN = 0
CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM = 1
DEFAULT_MATH, TENSOR_OP_MATH, FMA_MATH = 0, 1, 3
STATUS_SUCCESS = 0
STATUS_BAD_PARAM, STATUS_NOT_SUPPORTED, STATUS_INTERNAL_ERROR = 2000, 3000, 4000  # each a class
# From the one to the other, "not supported" blames the driver or the installation.
STATUS_NOT_SUPPORTED_INCOMPATIBLE_CUDA_DRIVER = 3005
STATUS_NOT_SUPPORTED_ARCH_MISMATCH = 3007  # but this is only something that the card lacks
STATUS_NOT_SUPPORTED_SUBLIBRARY_UNAVAILABLE = 3009
STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED = 4003
STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED = 4004


class Direction(NamedTuple):
    """One of the three products. Its functions take two inputs and an output, in this order."""

    function: str
    operands: str  # x for the input, w for the weights and y for the output, or their gradients
    algorithm_prefix: str
    algorithms: tuple[str, ...]  # in the order of their numbers

    def name_of(self, algorithm: int) -> str:
        name = self.algorithms[algorithm]
        return f"ALGO_{name}" if name.isdigit() else name


DIRECTIONS = {
    "forward": Direction(
        "ConvolutionForward",
        "xwy",
        "CUDNN_CONVOLUTION_FWD_ALGO_",
        (
            "IMPLICIT_GEMM",
            "IMPLICIT_PRECOMP_GEMM",
            "GEMM",
            "DIRECT",
            "FFT",
            "FFT_TILING",
            "WINOGRAD",
            "WINOGRAD_NONFUSED",
        ),
    ),
    "data_gradient": Direction(
        "ConvolutionBackwardData",
        "wyx",
        "CUDNN_CONVOLUTION_BWD_DATA_ALGO_",
        ("0", "1", "FFT", "FFT_TILING", "WINOGRAD", "WINOGRAD_NONFUSED"),
    ),
    "weight_gradient": Direction(
        "ConvolutionBackwardFilter",
        "xyw",
        "CUDNN_CONVOLUTION_BWD_FILTER_ALGO_",
        ("0", "1", "FFT", "3", "WINOGRAD", "WINOGRAD_NONFUSED", "FFT_TILING"),
    ),
}


class Performance(ctypes.Structure):
    """One result of a search; all three directions' have this layout."""

    _fields_ = (
        ("algo", c_int),
        ("status", c_int),
        ("time", c_float),
        ("memory", c_size_t),
        ("determinism", c_int),
        ("mathType", c_int),
        ("reserved", c_int * 3),
    )


def _signatures() -> dict[str, list[Any]]:
    """The parameters of each function that returns a status, without the prefix `cudnn`."""
    p, i = c_void_p, c_int
    found: dict[str, list[Any]] = {
        "Create": [POINTER(p)],
        "SetStream": [p, p],
        "SetTensor4dDescriptor": [p, i, i, i, i, i, i],
        "SetFilter4dDescriptor": [p, i, i, i, i, i, i],
        "SetConvolution2dDescriptor": [p, i, i, i, i, i, i, i, i],
        "SetConvolutionGroupCount": [p, i],
        "SetConvolutionMathType": [p, i],
        "GetConvolution2dForwardOutputDim": [p, p, p, *[POINTER(i)] * 4],
        "SetActivationDescriptor": [p, i, i, c_double],
        "ConvolutionBiasActivationForward": [*[p] * 7, i, p, c_size_t, *[p] * 8],
    }
    for kind in ("Tensor", "Filter", "Convolution", "Activation"):
        found[f"Create{kind}Descriptor"], found[f"Destroy{kind}Descriptor"] = [POINTER(p)], [p]
    for name, *_ in DIRECTIONS.values():
        found[f"Get{name}WorkspaceSize"] = [*[p] * 5, i, POINTER(c_size_t)]
        found[f"Find{name}AlgorithmEx"] = [
            *[p] * 8,
            i,
            POINTER(i),
            POINTER(Performance),
            p,
            c_size_t,
        ]
        found[name] = [*[p] * 7, i, p, c_size_t, p, p, p]
    return found


SIGNATURES = {f"cudnn{name}": (c_int, types) for name, types in _signatures().items()} | {
    "cudnnGetVersion": (c_size_t, []),
    "cudnnGetErrorString": (c_char_p, [c_int]),
    "cudnnGetLastErrorString": (None, [c_char_p, c_size_t]),
}


def is_refusal(status: int) -> bool:
    """Whether a status says that a healthy cuDNN does not take this convolution."""
    blames_the_machine = status != STATUS_NOT_SUPPORTED_ARCH_MISMATCH and (
        STATUS_NOT_SUPPORTED_INCOMPATIBLE_CUDA_DRIVER
        <= status
        <= STATUS_NOT_SUPPORTED_SUBLIBRARY_UNAVAILABLE
    )
    return STATUS_BAD_PARAM <= status < STATUS_INTERNAL_ERROR and not blames_the_machine


class Library:
    def __init__(self) -> None:
        self._functions = load()
        for name, (result, parameters) in SIGNATURES.items():
            if (function := getattr(self._functions, name, None)) is None:
                raise RunError(
                    f"This cuDNN has no {name}; version 9 is needed.", remedy=repair_advice()
                )
            function.restype, function.argtypes = result, parameters
        self.version: int = self._functions.cudnnGetVersion()

    @property
    def version_text(self) -> str:
        return f"{self.version // 10000}.{self.version // 100 % 100}.{self.version % 100}"

    def status(self, name: str, *arguments: Any) -> int:
        status: int = getattr(self._functions, f"cudnn{name}")(*arguments)
        return status

    def status_name(self, status: int) -> str:
        name: bytes = self._functions.cudnnGetErrorString(status)
        return name.decode(errors="replace")

    def call(self, name: str, *arguments: Any) -> None:
        if (status := self.status(name, *arguments)) != STATUS_SUCCESS:
            raise self.failure(name, status)

    def describe(self, name: str, *arguments: Any) -> None:
        """A call that tells cuDNN about a convolution, which it is free to refuse."""
        status = self.status(name, *arguments)
        if is_refusal(status):
            raise UnsupportedError(self._account(name, status))
        if status != STATUS_SUCCESS:
            raise self.failure(name, status)

    def failure(self, name: str, status: int) -> RunError:
        cause = f"{self._account(name, status)}."
        if status in (
            STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED,
            STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED,
        ):
            remedy = "Close other programs, or lower -batch or -workspace."
            return OutOfMemoryError(cause, remedy=remedy)
        if is_refusal(status) and name != "Create":  # of something that it had accepted
            return RunError(cause, remedy=f"Try another -workspace. {WITHOUT_CUDNN}")
        return RunError(cause, remedy=f"Check that the driver is recent. {repair_advice()}")

    def _account(self, name: str, status: int) -> str:
        details = ctypes.create_string_buffer(1024)
        self._functions.cudnnGetLastErrorString(details, len(details))
        text = f"{self.status_name(status)} {details.value.decode(errors='replace')}"
        return f"cudnn{name} failed: {' '.join(text.split())[:300]}"


@cache
def library() -> Library:
    return Library()
