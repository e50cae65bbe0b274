"""NumPy is slow on short inner loops, so a short row that repeats is first made a long one."""

from __future__ import annotations

from typing import Any

from layertime.backends.cpu.base import LEAST_SHARED
from layertime.layers.base import Array

LONGEST_ROW = 2048


def combine(operation: Any, a: Array, b: Array, out: Array) -> Array:
    """`operation(a, b, out=out)`, faster where one of them is the same for every row of `out`."""
    if out.ndim < 2 or out.size < LEAST_SHARED // 2 or a.shape == b.shape:
        return operation(a, b, out=out)
    *_, rows, length = out.shape
    repeats = min(LONGEST_ROW // length, rows // 8)
    full, row = (a, b) if a.shape == out.shape else (b, a)
    fits = full.shape == out.shape and row.shape[-2:] == (1, length)
    if repeats < 4 or not (fits and full.flags.c_contiguous and out.flags.c_contiguous):
        return operation(a, b, out=out)
    even = rows - rows % repeats

    def widened(array: Array) -> Array:
        values = array.repeat(repeats, -2) if array is row else array[..., :even, :]
        return values.reshape(*array.shape[:-2], -1, repeats * length)

    def rest(array: Array) -> Array:
        return array if array is row else array[..., even:, :]

    operation(widened(a), widened(b), out=widened(out))
    if even < rows:
        operation(rest(a), rest(b), out=rest(out))
    return out
