"""Stands in for the cuBLAS functions that layertime calls through ctypes. NumPy multiplies."""

import ctypes
from ctypes import POINTER, c_int, c_longlong, c_size_t, c_void_p
from functools import partial
from types import SimpleNamespace

import numpy as np

from tests.simulator.streams import Work

TYPES = {0: np.float32, 1: np.float64, 2: np.float16, 3: np.int8, 10: np.int32}
COMPUTE_64F, COMPUTE_32I, COMPUTE_TF32 = 70, 72, 77
# The combinations of types that cuBLAS documents: A, B, C and the computation.
KNOWN = {(0, 0, 0, 68), (0, 0, 0, 77), (1, 1, 1, 70), (2, 2, 2, 68), (2, 2, 0, 68), (3, 3, 10, 72)}
MATRICES = (c_void_p, c_int, c_int, c_longlong)
GEMM = (c_void_p, *[c_int] * 5, c_void_p, *MATRICES, *MATRICES, c_void_p, *MATRICES, *[c_int] * 3)


class Cublas:
    def __init__(self, card):
        self.card, self.stream, self.workspace = card, 0, None

    def library(self):
        """Each method is looked up when it is called, so that a test can replace it."""

        def exported(method, *types):
            def call(*arguments):
                return getattr(self, method)(*arguments) or 0

            return ctypes.CFUNCTYPE(c_int, *types)(self.card.guarded(call))

        return SimpleNamespace(
            cublasCreate_v2=exported("create", POINTER(c_void_p)),
            cublasSetMathMode=exported("set_math_mode", c_void_p, c_int),
            cublasSetStream_v2=exported("set_stream", c_void_p, c_void_p),
            cublasSetWorkspace_v2=exported("set_workspace", c_void_p, c_void_p, c_size_t),
            cublasGemmStridedBatchedEx=exported("gemm", *GEMM),
        )

    def create(self, handle):
        handle[0] = 1

    def set_math_mode(self, handle, mode):
        pass

    def set_stream(self, handle, stream):
        self.stream, self.workspace = stream or 0, None

    def set_workspace(self, handle, address, size):
        assert address % 256 == 0 and size <= len(self.card.block_at(address)[1])
        self.workspace = address

    def gemm(self, handle, ta, tb, m, n, k, alpha, *rest):
        a, b, beta, c, (count, compute, _) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
        assert (a[1], b[1], c[1], compute) in KNOWN
        _, _, pitch, step = c
        one_after_another = step >= pitch * (n - 1) + m
        interleaved = step >= m and step * (count - 1) + m <= pitch
        assert count == 1 or one_after_another or interleaved, "batched outputs overlap"
        assert self.workspace or not self.card.streams.capture, "cuBLAS would allocate in a graph"
        if compute == COMPUTE_32I:
            self._hold_to_the_rules_of_int8((ta, tb), m, k, (a, b, c))
        scalar = {COMPUTE_64F: ctypes.c_double, COMPUTE_32I: c_int}.get(compute, ctypes.c_float)
        alpha, beta = (scalar.from_address(address).value for address in (alpha, beta))
        run = partial(self._multiply, (ta, tb), (m, n, k), (alpha, beta), a, b, c, count, compute)
        addresses = (a[0], b[0], c[0], self.workspace or 0)
        work = Work("gemm", compute, run, addresses, kernel=("gemm", ta, tb, compute))
        self.card.streams.submit(self.stream, work)

    def _hold_to_the_rules_of_int8(self, transposed, m, k, operands):
        """They are those of cuBLAS's tensor-core kernels, which some cards insist on."""
        assert self.card.capability >= (6, 1), "this card has no int8 product"
        assert transposed == (1, 0), "int8 needs the depth along both operands' columns"
        assert m % 4 == k % 4 == 0, "int8 needs m and k to be multiples of 4"
        for pointer, kind, pitch, step in operands:
            step_bytes = step * np.dtype(TYPES[kind]).itemsize
            assert pointer % 4 == step_bytes % 4 == 0, "int8 needs matrices aligned to 4 bytes"
            assert pitch % 4 == 0, "int8 needs leading dimensions that are multiples of 4"

    def _multiply(self, transposed, sizes, scalars, a, b, c, count, compute):
        (ta, tb), (m, n, k), (alpha, beta) = transposed, sizes, scalars
        wide = np.float64 if compute in (COMPUTE_64F, COMPUTE_32I) else np.float32
        a = self._matrices(*a, *((k, m) if ta else (m, k)), count).astype(wide)
        b = self._matrices(*b, *((n, k) if tb else (k, n)), count).astype(wide)
        if compute == COMPUTE_TF32:
            a, b = (((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(wide) for x in (a, b))
        out = self._matrices(*c, m, n, count)
        with np.errstate(all="ignore"):
            product = (a.swapaxes(1, 2) if ta else a) @ (b.swapaxes(1, 2) if tb else b)
            if compute == COMPUTE_32I:
                product = product.astype(np.int64)  # which wraps when stored, as 32 bits do
            out[...] = alpha * product + (beta * out if beta else 0)

    def _matrices(self, pointer, kind, pitch, step, rows, columns, count):
        """Column-major matrices in device memory. NumPy refuses any that overrun their block."""
        assert rows <= pitch < 2**31, "cuBLAS refuses this leading dimension"
        start, block = self.card.block_at(pointer)
        size = np.dtype(TYPES[kind]).itemsize
        shape, strides = (count, rows, columns), (step * size, size, pitch * size)
        return np.ndarray(shape, TYPES[kind], block, pointer - start, strides)
