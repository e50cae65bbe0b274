"""Thin matrix products, cut so that BLAS runs them straight from where they lie.

BLAS first copies both operands into packed panels and clears the result. For a product with few
rows, columns or terms, that is a good part of the time. With AVX-512, OpenBLAS skips it all for a
product of at most a million multiply-adds, unless the second operand is transposed. So a thin
product becomes a stack of such small ones, which is still one call of `np.matmul`.
"""

from __future__ import annotations

import math
from functools import cache, lru_cache
from typing import Any

import numpy as np

from layertime.backends.cpu.base import CpuKernel
from layertime.backends.cpu.blas_threads import numpys_blas
from layertime.backends.cpu.threads import Worker
from layertime.layers.base import Array, Shape

# With fewer in a small product, the ordinary one is faster.
LEAST_ROWS, LEAST_COLUMNS, LEAST_TERMS = 24, 64, 96


@cache
def small_macs() -> int:
    """The most multiply-adds in a product that BLAS does not pack."""
    has_avx512 = numpys_blas().get("architecture") in ("SkylakeX", "Cooperlake", "SapphireRapids")
    return 100**3 if has_avx512 else 0


def product(a: Array, b: Array, out: Array) -> None:
    """out = a @ b, for matrices or stacks of them."""
    np.matmul(*tiled(a, b, out))


def tiled(a: Array, b: Array, out: Array) -> tuple[Array, Array, Array]:
    """Views for `np.matmul` that give the same product."""
    if b.strides[-1] != b.itemsize:
        return a, b, out
    rows, columns = _tile(a.shape[-2:], b.shape[-1], small_macs())
    if rows:
        return _by_rows(a, rows), b[..., None, :, :], _by_rows(out, rows)
    if columns:
        return a[..., None, :, :], _by_columns(b, columns), _by_columns(out, columns)
    return a, b, out


def multiplier(b: Array) -> Array:
    """A second operand that many pieces will use, copied if it is transposed and small."""
    is_small = b.shape[-2] * b.shape[-1] * LEAST_ROWS <= small_macs()
    return np.ascontiguousarray(b) if is_small else b


@lru_cache(maxsize=4096)
def _tile(a_shape: Shape, columns: int, macs: int) -> tuple[int, int]:
    """The rows in a tile, or else its columns. 0 leaves that side whole."""
    rows, terms = a_shape
    if rows * terms * columns <= macs:
        return 0, 0
    if rows >= columns:
        return _divisor(rows, LEAST_ROWS, macs // (terms * columns)), 0
    return 0, _divisor(columns, LEAST_COLUMNS, macs // (terms * rows), multiple=16)  # whole vectors


@lru_cache(maxsize=4096)
def _divisor(length: int, least: int, most: int, multiple: int = 1) -> int:
    """The largest in this range, or 0."""
    sizes = range(min(most, length), least - 1, -1)
    return next((size for size in sizes if length % size == size % multiple == 0), 0)


def _by_rows(matrices: Array, rows: int) -> Array:
    return matrices.reshape(*matrices.shape[:-2], -1, rows, matrices.shape[-1])


def _by_columns(matrices: Array, columns: int) -> Array:
    return matrices.reshape(*matrices.shape[:-1], -1, columns).swapaxes(-2, -3)


class SumOverRows:
    """out = aᵀ b, where a and b have a row for each window: a piece of a weight gradient.

    Only those rows can be cut, so each small product has a place of its own, and these are added.
    """

    def __init__(self, kernel: CpuKernel[Any], shape: Shape, most_rows: int, pieces: int) -> None:
        """`shape` is that of `out`: a matrix, or a stack of them."""
        self.most_terms = small_macs() // (shape[-2] * shape[-1])
        self.least_terms = max(LEAST_TERMS, self.most_terms // 3)
        is_cut = self.least_terms <= self.most_terms < most_rows
        room = math.prod(shape) * (most_rows // self.least_terms) if is_cut else 0
        self._parts = kernel.per_worker(room, pieces=pieces)

    def __call__(self, worker: Worker, a: Array, b: Array, out: Array) -> None:
        rows = a.shape[-2]
        if (terms := _divisor(rows, self.least_terms, self.most_terms)) in (0, rows):
            product(a.mT, b, out)
            return
        parts = self._parts.take(worker, *out.shape[:-2], rows // terms, *out.shape[-2:])
        np.matmul(_by_rows(a, terms).mT, _by_rows(b, terms), out=parts)
        np.add.reduce(parts, -3, out=out)
