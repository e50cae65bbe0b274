"""Which pixels each output of a Resize reads along one axis, and with what shares."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from layertime.layers.base import Array


class Table(NamedTuple):
    """Value j of a result is Σ over i of shares[i, j] · source[places[i, j]]."""

    places: Array
    shares: Array

    @classmethod
    def picking(cls, places: Array) -> Table:
        """Each value is a copy of the one at its place."""
        return cls(places[None], np.ones((1, len(places))))

    def transposed(self, length: int) -> Table:
        """The gradient's table, for a source of this length. It gathers, so nothing collides."""
        rows, readers = np.nonzero(self.shares)
        by_place = np.argsort(self.places[rows, readers], kind="stable")
        rows, readers = rows[by_place], readers[by_place]
        read = self.places[rows, readers]
        turn = np.arange(len(read)) - np.searchsorted(read, read)  # among the readers of a place
        shape = (turn.max() + 1, length)
        table = Table(np.zeros(shape, np.int64), np.zeros(shape))  # short columns have no share
        table.places[turn, read] = readers
        table.shares[turn, read] = self.shares[rows, readers]
        return table


@dataclass(frozen=True)
class Stretch:
    """One axis of a Resize."""

    axis: int
    length: int
    outputs: int
    scale: float  # need not be outputs / length, since outputs is rounded down

    def coordinates(self, mode: str) -> Array:
        """Where each output lies among the pixels.

        This is in single precision, as in ONNX Runtime, so that near ties round the same way.
        """
        index, scale = np.arange(self.outputs, dtype=np.float32), np.float32(self.scale)
        if self.outputs == 1 and mode in ("ALIGN_CORNERS", "PYTORCH_HALF_PIXEL"):
            return index
        if mode == "ALIGN_CORNERS":
            return index * (self.length - 1) / (self.outputs - 1)
        if mode == "ASYMMETRIC":
            return index / scale
        if mode == "TF_HALF_PIXEL_FOR_NN":
            return (index + 0.5) / scale
        if mode == "HALF_PIXEL_SYMMETRIC":
            covered = np.float32(self.outputs) / (scale * np.float32(self.length))
            offset = np.float32(self.length / 2) * (np.float32(1) - covered)
            return (offset + (index.astype(np.float64) + 0.5) / scale - 0.5).astype(np.float32)
        return (index + 0.5) / scale - 0.5

    def nearest(self, mode: str, rounding: str) -> Table:
        at = self.coordinates(mode).astype(np.float64)
        if rounding == "ROUND_PREFER_FLOOR":
            pixels = np.ceil(at - 0.5)
        elif rounding == "ROUND_PREFER_CEIL":
            pixels = np.floor(at + 0.5)
        else:
            pixels = np.floor(at) if rounding == "FLOOR" else np.ceil(at)
        return Table.picking(np.clip(pixels, 0, self.length - 1).astype(np.int64))

    def linear(self, mode: str) -> Table:
        at = np.clip(self.coordinates(mode).astype(np.float64), 0, self.length - 1)
        before = at.astype(np.int64)
        after = np.minimum(before + 1, self.length - 1)
        return Table(np.stack([before, after]), np.stack([1 - (at - before), at - before]))
