"""Launches the kernels in `kernels/`, compiling each variant when it is first needed.

CuPy passes arguments unchecked: a Python float given for a C float arrives as nonsense. So each
argument is converted according to the kernel's own declaration.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import cupy
import numpy as np

from layertime.backends.cuda.sources import NVRTC_OPTIONS, Parameter, Variant, declarations
from layertime.backends.cuda.views import is_dense
from layertime.layers.base import Shape
from layertime.layers.window import Window
from layertime.support.units import ceil_div

BLOCK = 256
WARP = 32
PACK_BYTES = 16  # the most that a thread moves in one instruction
MOST_BLOCKS = 2**16
# An index may overshoot its array by one stride of the grid.
MOST_32_BIT_ELEMENTS = 2**31 - 1 - 2 * MOST_BLOCKS * BLOCK
MAP_AXES = 3
FLAT_AXIS: Shape = (1, 1, 1, 1, 0, 1)  # the `struct Axis` of one that a map lacks


def window_argument(window: Window, size: Shape) -> Shape:
    """The fields of a `struct Window`."""
    settings = (window.kernel, window.stride, window.pad, window.dilation)
    axes = [FLAT_AXIS] * (MAP_AXES - len(size))
    axes += zip(size, window.output_size(size), *settings, strict=True)
    return tuple(field for axis in axes for field in axis)


@cache
def settings_argument(values: tuple[float, ...], wide: np.dtype[Any]) -> Any:
    """A `struct Settings`."""
    with np.errstate(over="ignore"):  # a bound beyond the type's range is no bound
        return np.array([values], [(name, wide) for name in "abc"])


@cache
def divisor_argument(value: int, bits: int) -> Any:
    """A `struct Divisor`, by Granlund and Montgomery's method for division by invariant integers.

    CuPy passes a NumPy array of one element by value.
    """
    shift = (value - 1).bit_length()
    multiplier = 2**bits * (2**shift - value) // value + 1
    fields = [(name, f"uint{bits}") for name in ("value", "multiplier", "shift")]
    return np.array([(value, multiplier, shift)], fields)


_rehearsed: ContextVar[list[Variant] | None] = ContextVar("rehearsed", default=None)


@contextlib.contextmanager
def rehearsal() -> Iterator[list[Variant]]:
    """Inside it nothing runs, and the list gets the variants that would have been launched."""
    variants: list[Variant] = []
    token = _rehearsed.set(variants)
    try:
        yield variants
    finally:
        _rehearsed.reset(token)


def is_rehearsal() -> bool:
    return _rehearsed.get() is not None


@cache
def compiled(variant: Variant) -> Any:
    """CuPy loads it on each card that runs it, and keeps the code on disk for later runs."""
    return cupy.RawKernel(variant.program(), variant.name, options=NVRTC_OPTIONS)


@cache
def _given_by_caller(name: str) -> list[Parameter]:
    return [parameter for parameter in declarations()[name].parameters if parameter.name != "lanes"]


@cache
def _moves_packs(name: str) -> bool:
    return any(parameter.name == "lanes" for parameter in declarations()[name].parameters)


class Launcher:
    """The kernels for one type of value, with indices wide enough for `largest` elements.

    A kernel's parameter `lanes`, which must be its first FIXED one, is filled in here. It is 1 if
    an array is not aligned, or if whole packs do not make up `run` values.
    """

    def __init__(self, dtype: Any, largest: int = 0) -> None:
        self.dtype, self.wide = np.dtype(dtype), np.promote_types(dtype, np.float32)
        self.index_bits = 32 if largest <= MOST_32_BIT_ELEMENTS else 64
        self._converters: dict[str, Callable[[Any], Any]] = {
            "int": np.int32,
            "idx": np.int32 if self.index_bits == 32 else np.int64,
            "Divisor": partial(divisor_argument, bits=self.index_bits),
            "Settings": partial(settings_argument, wide=self.wide),
            "wide": self.wide.type,
            "real*": _pointer_to(self.dtype),
            "wide*": _pointer_to(self.wide),
            "int*": _pointer_to(np.dtype(np.int32)),
            "seed_t*": _pointer_to(np.dtype(np.uint64)),
            "int8*": _pointer_to(np.dtype(np.int8)),
        }

    def each(self, name: str, count: int, *arguments: Any, run: int = 0) -> None:
        """Launch a kernel whose first parameter is the number of elements to loop over."""
        arguments = (count, *arguments)
        lanes = self._lanes(name, arguments, run)
        blocks = min(ceil_div(count, lanes * BLOCK), MOST_BLOCKS)
        self._launch(name, blocks, lanes, arguments)

    def blocks(self, name: str, blocks: int, *arguments: Any, run: int = 0) -> None:
        self._launch(name, blocks, self._lanes(name, arguments, run), arguments)

    def _lanes(self, name: str, arguments: Sequence[Any], run: int) -> int:
        lanes: int = PACK_BYTES // self.dtype.itemsize
        if not _moves_packs(name) or run % lanes:
            return 1
        for parameter, value in zip(_given_by_caller(name), arguments, strict=True):
            if parameter.type.endswith("*") and value is not None and value.data.ptr % PACK_BYTES:
                return 1
        return lanes

    def _launch(self, name: str, blocks: int, lanes: int, arguments: Sequence[Any]) -> None:
        constants, passed = [lanes] if _moves_packs(name) else [], []
        for parameter, value in zip(_given_by_caller(name), arguments, strict=True):
            if parameter.is_fixed:
                constants.append(value)
            else:
                passed.append(self._converters[parameter.type](value))
        variant = Variant(name, 8 * self.dtype.itemsize, self.index_bits, tuple(constants))
        if (rehearsed := _rehearsed.get()) is not None:
            rehearsed.append(variant)
        else:
            compiled(variant)((blocks,), (BLOCK,), tuple(passed))


def _pointer_to(dtype: np.dtype[Any]) -> Callable[[Any], Any]:
    def pointer(array: Any) -> Any:
        if array is not None and (array.dtype != dtype or not is_dense(array)):
            raise TypeError(
                f"a kernel needs a contiguous {dtype} array, not this {array.dtype} one"
            )
        return array  # None becomes a null pointer

    return pointer
