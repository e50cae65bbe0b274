"""The one cuBLAS call, through ctypes.

`cupy.matmul` would copy strided operands and ignore the precision, and CuPy refuses to call cuBLAS
while a graph is being captured, though cuBLAS allows it.
"""

from __future__ import annotations

import ctypes
from ctypes import POINTER, byref, c_int, c_longlong, c_size_t, c_void_p
from functools import cache
from typing import Any, NamedTuple

import cupy
import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib
from cupy_backends.cuda.libs import cublas

from layertime.backends.cuda.launcher import is_rehearsal
from layertime.layers.base import Array

DATA_TYPES = {  # cudaDataType
    np.float32: 0,
    np.float64: 1,
    np.float16: 2,
    np.int8: 3,
    np.int32: 10,
}
COMPUTE_TYPES = {"fp32": 68, "fp16": 68, "fp64": 70, "tf32": 77, "int8": 72}  # cublasComputeType_t
SCALAR_TYPES = {"fp64": np.float64, "int8": np.int32}  # of alpha and beta, where not float32
DEFAULT_ALGORITHM = -1
NO_REDUCED_PRECISION_SUMS = 16  # cublasMath_t: partial sums of halves stay in fp32
STATUS_NOT_SUPPORTED = 15
WORKSPACE_BYTES = 2**25  # what NVIDIA advises for Hopper, and more than enough for older cards

_MATRICES = (c_void_p, c_int, c_int, c_longlong)  # as `Matrices.arguments` gives them
SIGNATURES: dict[str, list[Any]] = {
    "cublasCreate_v2": [POINTER(c_void_p)],
    "cublasSetMathMode": [c_void_p, c_int],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasGemmStridedBatchedEx": [
        c_void_p, *[c_int] * 5, c_void_p, *_MATRICES, *_MATRICES, c_void_p, *_MATRICES, *[c_int] * 3
    ],
}  # fmt: skip


class Matrices(NamedTuple):
    """Row-major matrices inside an array. All distances count elements."""

    array: Array
    pitch: int  # from one row to the next, as stored
    step: int = 0  # from one matrix to the next; 0 uses the same one throughout
    transposed: bool = False
    offset: int = 0

    @property
    def T(self) -> Matrices:
        return self._replace(transposed=not self.transposed)

    def from_column(self, column: int) -> Matrices:
        """The same matrices without their first columns."""
        return self._replace(offset=self.offset + column * self.column_step)

    @property
    def column_step(self) -> int:
        return self.pitch if self.transposed else 1

    def arguments(self) -> tuple[int, int, int, int]:
        address = self.array.data.ptr + self.offset * self.array.itemsize
        return address, DATA_TYPES[self.array.dtype.type], self.pitch, self.step


def open_library() -> Any:
    """The same copy that CuPy uses."""
    return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)


class Handle:
    """cuBLAS on the current card. It lasts as long as the process."""

    def __init__(self) -> None:
        self._functions, self._handle = open_library(), c_void_p()
        for name, parameters in SIGNATURES.items():
            function = getattr(self._functions, name)
            function.restype, function.argtypes = c_int, parameters
        self._call("Create_v2", byref(self._handle))
        self._call("SetMathMode", self._handle, NO_REDUCED_PRECISION_SUMS)
        # Without one of ours, cuBLAS would put allocations into a graph.
        self._workspace = cupy.cuda.runtime.malloc(WORKSPACE_BYTES)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._functions, f"cublas{name}")(*arguments):
            raise cublas.CUBLASError(status)

    def gemm(self, *arguments: int) -> None:
        """On any stream but the current one, a product would miss a graph that is being made."""
        self._call("SetStream_v2", self._handle, cupy.cuda.get_current_stream().ptr)
        # In this order, because setting the stream takes the workspace away.
        self._call("SetWorkspace_v2", self._handle, self._workspace, WORKSPACE_BYTES)
        self._call("GemmStridedBatchedEx", self._handle, *arguments)


@cache
def _handle(device_number: int) -> Handle:
    return Handle()


class Blas:
    def __init__(self, device_number: int, precision: str) -> None:
        self.handle, self.compute_type = _handle(device_number), COMPUTE_TYPES[precision]
        self._scalars = np.array([0, 1], SCALAR_TYPES.get(precision, np.float32))
        self._zero, self._one = (self._scalars[i:].ctypes.data for i in (0, 1))

    def gemm(
        self,
        a: Matrices,
        b: Matrices,
        out: Matrices,
        mnk: tuple[int, int, int],
        count: int = 1,
        add: bool = False,
    ) -> None:
        """out (m × n) = a (m × k) · b (k × n), `count` times; `add` adds to what is there."""
        if is_rehearsal():
            return
        m, n, k = mnk
        if out.transposed:
            a, b, m, n = b.T, a.T, n, m
        # cuBLAS is column-major and so sees every matrix transposed: ask it for outᵀ = bᵀ aᵀ.
        alpha, beta = self._one, self._one if add else self._zero
        self.handle.gemm(
            int(b.transposed), int(a.transposed), n, m, k,
            alpha, *b.arguments(), *a.arguments(),
            beta, *out.arguments(),
            count, self.compute_type, DEFAULT_ALGORITHM,
        )  # fmt: skip
