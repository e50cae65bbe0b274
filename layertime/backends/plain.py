"""Runs a layer's own plain forward and backward, on any device."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from layertime.backends.kernel import Kernel
from layertime.layers.base import Array, Layer, Tensors


class Host(Protocol):
    """What it asks of its device."""

    threads: int

    def for_plain_layers(self) -> contextlib.AbstractContextManager[Any]: ...

    def for_plain_products(self) -> contextlib.AbstractContextManager[Any]: ...


class Plain(Kernel[Host, Layer]):
    engine = "plain"
    makes_the_layers_gemms = True

    def declare(self) -> None:
        layer = self.layer
        if layer.places_named > (exact := 2 ** (np.finfo(self.dtype).nmant + 1)):
            cause = f"its indices name {layer.places_named:,} places, but {self.precision} counts"
            remedy = f"Use -precision {'fp32' if layer.places_named <= 2**24 else 'fp64'}."
            raise layer.error(f"{cause} exactly only to {exact:,}.", remedy=remedy)
        # Half precision is for storage only: sums of many halves would lose too much.
        self.math_dtype = np.promote_types(self.dtype, np.float32)
        self.temporary_bytes = layer.temporary_elements() * self.math_dtype.itemsize
        self.saved_bytes = layer.saved_elements * self.math_dtype.itemsize
        self.functions, self.traits, self.columns = layer.functions, layer.traits, layer.columns
        if self.device.threads > 1 and not layer.macs:
            self.traits += ("one_thread",)
        self.length: int | None = None  # of the ragged axis, after the latest forward

    def prepare(self, t: Tensors) -> None:
        for name, values in self.layer.constants().items():
            dtype = self.math_dtype if values.dtype.kind == "f" else values.dtype
            t.constants[name] = t.xp.asarray(values.astype(dtype))

    def forward(self, t: Tensors) -> None:
        wide = self._widened(t, "bottoms", "params")
        with self.device.for_plain_layers(), self._threads():
            results = self.layer.forward(wide)
        for top, values in zip(t.tops, results, strict=False):
            self._store(top, values)
        for param, stored, used in zip(self.layer.params, t.params, wide.params, strict=True):
            if not param.learned and used is not stored:
                stored[...] = used  # running statistics have moved

    def backward(self, t: Tensors) -> None:
        with self.device.for_plain_layers(), self._threads():
            results = self.layer.backward(
                self._widened(t, "bottoms", "params", "tops", "top_diffs")
            )
        for target, values in zip((*t.bottom_diffs, *t.param_diffs), results, strict=False):
            if target is not None and values is not None:
                target[...] = values.reshape(target.shape)

    def _widened(self, t: Tensors, *parts: str) -> Tensors:
        if self.math_dtype == self.dtype:
            return t
        copies: dict[str, Any] = {
            part: [array.astype(self.math_dtype) for array in getattr(t, part)] for part in parts
        }
        return replace(t, **copies)

    def _threads(self) -> contextlib.AbstractContextManager[object]:
        return self.device.for_plain_products() if self.layer.macs else contextlib.nullcontext()

    def _store(self, top: Array, values: Array) -> None:
        if (axis := self.layer.ragged_axis) is not None:
            self.length = values.shape[axis]
            top[...] = 0
            top = top[(slice(None),) * axis + (slice(self.length),)]
        top[...] = values.reshape(top.shape)
